"""Gets one stream's text and ending to Redis: decides when to send, and is the job that a sender runs."""

import logging
import time
from _thread import RLock
from typing import Any, Protocol

from .._process.runtime import Condition, short_lock
from .._process.services import Services
from .._process.threads import on_shared_thread
from .._redis import scripts
from .._redis.client import Client
from .._redis.keys import Keys
from .._states import Phase
from .link import CLOSED, SENDING, Link
from .local import LocalFeed
from .state import Event, ProducerState

_UNFOLLOWED_WAIT = 0.45  # for text that nobody elsewhere is waiting for, and for a retry
_POLLED_WAIT = 0.075  # a poller's text is late by this, and by the time between its polls
_BACKLOG_BYTES = 512 * 1024  # a source with more than this unsent waits for Redis
_OUTAGE_BYTES = 64 * 2**20  # in an outage it runs on, until the process holds this much
_WRITER_PATIENCE = 1


class Owner(Protocol):
    """The producer, which is told what Redis answers."""

    state: ProducerState

    def handle(self, event: Event, detail: object = None) -> bool: ...
    def stop(self, phase: Phase) -> bool: ...


class Backlogs:
    """How many bytes of unsent text each of a process's jobs holds. Any thread may call it."""

    def __init__(self) -> None:
        self.total = 0
        self.sizes: dict[SendJob, int] = {}
        self._lock = short_lock()

    def note(self, job: "SendJob", size: int) -> None:
        with self._lock:
            self.total += size - self.sizes.pop(job, 0)
            if size:
                self.sizes[job] = size


class SendJob:
    """Any thread may call it. A sender's thread calls `prepare`, and then `receive` or `fail`.

    `lock` is the producer's. It guards the link, the producer's state and the feed's text.
    """

    route = scripts.Route()

    def __init__(
        self, services: Services, client: Client, backlogs: Backlogs, link: Link, lock: RLock, producer: Owner
    ) -> None:
        self.script = scripts.APPEND  # that of the exchange in flight
        self.keys: Keys = link.feed.keys
        self.is_arranged = False  # a send is coming, so a new chunk need not arrange another
        self.changed = Condition(services.runtime)  # the backlog has shrunk, or the producer's state changed
        self._services, self._client, self._backlogs = services, client, backlogs
        self._link, self._lock = link, lock
        self._stalled_at = -1  # the stored length at which a writer last stopped waiting
        self._producer: Owner | None = producer

    def close(self) -> None:
        """The producer has settled. Forget it, so that both are freed without the garbage collector."""
        with self._lock:
            self._producer = None
        self._services.scheduler.cancel(self.send)
        if self._services.monitor.redis_down:
            self._services.monitor.idle(self)
        self.update_backlog()

    def send_soon(self, *, awaited: bool) -> None:
        """Arrange a send. It comes sooner if the text is `awaited` by a reader in another process."""
        services, self.is_arranged = self._services, True
        if awaited and not self._link.stored:
            self.send()  # a first chunk never waits
        elif awaited and not services.options.batch_interval:
            services.pacer.send(self.send)
        else:
            wait = _POLLED_WAIT if self._link.polled else self._unfollowed_wait()
            services.scheduler.call_at(self._next_turn(services.options.batch_interval or wait), self.send)

    def flush(self) -> None:
        if self.is_arranged and not self._link.failing_since:
            self.send_soon(awaited=True)

    def send(self) -> None:
        with self._lock:
            self._link.mark_due()
        self._client.submit(self, urgent=False)

    def renew(self) -> None:
        """Renew the lease. That also asks where the log stands, so it is the way to retry after a failure."""
        with self._lock:
            self._link.mark_renewal_due()
            if (producer := self._producer) and producer.state.end:  # Redis may have lost the seal
                self._link.mark_due()
        self.advance()

    def advance(self) -> None:
        """Tell the producer how the link stands, and send what is due."""
        link = self._link
        if not (producer := self._producer):
            return
        if link.state is CLOSED:
            if link.outcome and not producer.state.end:
                producer.stop(link.outcome)
            producer.handle(Event.CLOSED, link.outcome)
            return
        if link.failing_since:
            producer.handle(Event.REDIS_FAILED)
        if link.has_work:
            self._client.submit(self, urgent=link.state is not SENDING)

    def segment_filled(self, feed: LocalFeed) -> None:
        """The feed has begun another segment. Send the full one, and free what Redis has by now."""
        link = self._link
        self._note_backlog()
        if link.state is CLOSED and self._backlogs.total > _OUTAGE_BYTES:
            link.drop_unsent()  # it was kept only for slow readers here, and memory is now short
        with self._lock:
            feed.forget_before(link.stored)
        if not link.failing_since:
            self.send()

    def has_room(self) -> bool:
        """Whether the source may go on, or must wait for Redis to take more of its text."""
        link, producer = self._link, self._producer
        if not producer or producer.state.end or link.state is CLOSED or not self._services.runtime.alive:
            return True
        if self._note_backlog() <= _BACKLOG_BYTES:
            return True
        is_outage = bool(link.failing_since) or link.stored == self._stalled_at
        return is_outage and self._backlogs.total <= _OUTAGE_BYTES

    def wait_for_room(self, *, patiently: bool) -> None:
        """Slow down a source or a writer that is faster than Redis.

        A writer must not wait `patiently`. It may be a log handler, whose lock the sender's thread needs if
        redis-py or a credential provider logs something. So once Redis has taken nothing for a moment, it
        goes on as it would in an outage.
        """
        if on_shared_thread():
            return
        patience, stored = min(_WRITER_PATIENCE, self._services.options.lease / 16), self._link.stored
        while not self.changed.wait_for(self.has_room, patience):
            if not patiently and self._link.stored == stored:
                self._stalled_at = stored
                return
            stored = self._link.stored

    def update_backlog(self) -> None:
        if self in self._backlogs.sizes:
            self._note_backlog()
            self.changed.notify()

    def prepare(self) -> scripts.Runs:
        link, services = self._link, self._services
        # In an outage a follower's notice may go unheard.
        always_publish = link.followed or services.monitor.redis_down or not self._client.counts_listeners
        with self._lock:
            if not (link.has_work and (producer := self._producer)):
                return ()
            if link.state is SENDING:
                self.is_arranged = False
            self.script, runs, chunks = link.next_changes(producer.state, always_publish=always_publish)
        if link.followed:
            services.pacer.count(chunks)
        return runs

    def receive(self, answers: list[Any]) -> None:
        link, monitor = self._link, self._services.monitor
        with self._lock:
            was_failing, losses, was_closed = link.failing_since, link.losses, link.state is CLOSED
            news = link.answered(answers)
        if was_failing and not link.failing_since:
            monitor.working(self)
        if link.losses > losses:
            monitor.count("repairs")
        if link.state is CLOSED and not (was_closed or link.outcome):
            message = "Redis has lost or refused stream %r; only this process can still read it"
            monitor.log(logging.ERROR, message, self.keys.stream_id)
        self.update_backlog()
        if news and (producer := self._producer):
            producer.stop(Phase.CANCELLED) if news is Phase.STOPPING else producer.handle(Event.SEALED, news)
        self.advance()

    def fail(self, error: scripts.Unavailable) -> None:
        with self._lock:
            self._link.failed(time.monotonic())
            self.is_arranged = True  # so that new chunks cause no send before the retry
        if self._link.failing_since and (producer := self._producer):
            if error.code != "TRYAGAIN":  # a cluster slot that is moving is no outage
                self._services.monitor.failing(self, error)
            self._services.scheduler.call_at(self._next_turn(self._unfollowed_wait()), self.renew)
            producer.handle(Event.REDIS_FAILED)

    def _next_turn(self, interval: float) -> float:
        return self._services.pacer.next_turn(time.monotonic(), interval, self.keys.slot)

    def _unfollowed_wait(self) -> float:
        return min(_UNFOLLOWED_WAIT, self._services.options.lease / 8)

    def _note_backlog(self) -> int:
        with self._lock:  # or an entry could be made after `close` has looked for one
            size = self._link.feed.bytes_from(self._link.stored) if self._producer else 0
            self._backlogs.note(self, size)
        return size
