"""The producing end of one stream: takes chunks into memory, and does what its life and link decide."""

import logging
import time
from collections.abc import Callable, Iterable
from os import getpid
from typing import Any

from .._errors import LimitExceeded, message_of
from .._process.monitor import on_shared_thread
from .._process.runtime import TIME_SLICE, Condition, short_lock
from .._process.scheduler import next_multiple
from .._process.services import Services
from .._redis import scripts
from .._redis.client import Client
from .._redis.keys import Keys
from .._redis.store import Claim
from .._states import Phase
from .life import (
    END_READERS,
    INTERRUPT,
    OPEN,
    OPEN_WITH_ON_END,
    SAVE,
    SEND,
    SETTLE,
    Effect,
    End,
    Event,
    Life,
    Saving,
    Settled,
    Storing,
    step,
)
from .link import CLOSED, SENDING, Link
from .local import Backlogs, LocalFeed

_UNFOLLOWED_WAIT = 0.45  # for text that nobody elsewhere is waiting for, and for a retry
_CHECK_INTERVAL = 50e-6  # between looks for a fork, which itself takes longer
_POLLED_WAIT = 0.075  # a poller's text is late by this, and by the time between its polls
_WATCH_INTERVAL = 0.75  # between renewals that look for readers; append.lua has it too
_STREAMS_A_TURN = 128
_BACKLOG_BYTES = 512 * 1024  # a source with more than this unsent waits for Redis
_OUTAGE_BYTES = 64 * 2**20  # in an outage it runs on, until the process holds this much
_NOTHING_TO_SAVE = (Phase.UNREACHABLE, Phase.PENDING, Phase.REPLACED)  # withdrawn, or left to another attempt


class Producer:
    """Any thread may call it. Its lock guards `life`, `link` and the feed's text.

    It is also a job for a sender, whose thread calls `prepare`, `receive` and `fail`.
    """

    route = scripts.Route()

    def __init__(
        self,
        services: Services,
        client: Client,
        backlogs: Backlogs,
        keys: Keys,
        claim: Claim,
        earlier: list[str],
    ) -> None:
        self.script = scripts.APPEND  # that of the exchange in flight
        self.keys, self.claim = keys, claim
        self.life: Life = OPEN_WITH_ON_END if claim.terms.has_on_end else OPEN
        self.feed = LocalFeed(keys, claim, services.options.max_stream_size, earlier)
        self.link = Link(claim, self.feed)
        self._found: LocalFeed | None = None  # an earlier attempt's text, once this one has replaced it
        self._services, self._client, self._backlogs = services, client, backlogs
        self._send_arranged = False  # so a new chunk need not arrange another
        self._yielded_at = time.monotonic()
        self._callbacks: dict[Effect, list[Callable[[], object]]] = {INTERRUPT: [], SAVE: [], SETTLE: []}
        self._changed = Condition(services.runtime)
        self._lock = short_lock()

    @property
    def interrupted(self) -> bool:
        """Whether it was stopped while its source was running."""
        return INTERRUPT not in self._callbacks

    @property
    def unsaved(self) -> bool:
        """Whether it has an `on_end` that has not returned for its present ending."""
        life = self.life
        if not self.claim.terms.has_on_end or not life.end or life.end.phase in _NOTHING_TO_SAVE:
            return False
        return not isinstance(life, Storing | Settled) or life.saved is not life.end.phase.as_ending

    @property
    def blocks_sender(self) -> bool:
        """Whether the caller must not wait: it is a finalizer or a signal handler inside our own code."""
        return on_shared_thread() or self._lock._is_owned()  # type: ignore[attr-defined]

    def add(self, chunks: Iterable[str | None], may_wait: bool = True, may_pause: bool = False) -> bool:
        """Add the chunks as they come. Returns False at the first that is refused: the stream has stopped.

        It `may_wait` for Redis, and `may_pause` for other threads. Only a source's own thread may pause: a
        writer's caller can be an event loop, or a handler that holds a lock which the scheduler needs.
        """
        feed, lock, runtime = self.feed, self._lock, self._services.runtime
        for chunk in chunks:
            self._yielded_at = now = time.monotonic()
            if not 0.0 < now - runtime.checked_at < _CHECK_INTERVAL:
                if getpid() != runtime.pid:
                    return False  # after a fork the lock may be held for ever, so return before taking it
                runtime.checked_at = now
            if type(chunk) is not str:
                chunk = plain_chunk(chunk)
            try:  # `with` costs twice as much. Inside `try`, a signal handler cannot leave the lock held.
                lock.acquire()  # `stop` takes it too, so whatever a reader here is shown is also sent
                if self.life.end:
                    return False
                tail = feed.tail
                fits = not chunk or feed.add(chunk)
            finally:
                try:  # noqa: SIM105 (contextlib.suppress costs more than the rest of this loop)
                    lock.release()
                except RuntimeError:  # a signal handler raised during the wait for it
                    pass
            if not fits:
                self._fail_at_size_limit()
                return False
            if chunk and feed.awaited:
                feed.wake_soon(self._services.pacer, feed.woken_at)
            if chunk and not self._send_arranged:
                self._send_later(awaited=self.link.followed)
            if feed.tail is not tail:
                self._segment_filled(may_wait)
            if abs(now - runtime.paced_at) >= TIME_SLICE:  # last, so that the chunk is passed on first
                self._services.throttle.after_chunk(self, now, may_pause=may_pause)
        return True

    def replace_text(self) -> None:
        """Begin another life of the stream, with no text. For the thread that adds."""
        with self._lock:
            if self.life.end:
                return
            self._found = old = self._begin_text([])
        self._drop(old)
        self._act_on_link()

    def flush(self) -> None:
        if self._send_arranged and not self.link.failing_since:
            self._send_later(awaited=True)

    def has_room(self) -> bool:
        link = self.link
        if self.life.end or link.state is CLOSED or not self._services.runtime.alive:
            return True
        return self._note_backlog() <= _BACKLOG_BYTES or bool(
            link.failing_since and self._backlogs.total <= _OUTAGE_BYTES
        )

    def finish(self, end: End) -> bool:
        """The source has ended by itself. Returns False if the stream had been stopped before."""
        with self._lock:
            fits = self.life.end or self.feed.add_held()
        if not fits:
            self._fail_at_size_limit()
        return self.handle(Event.FINISHED, end)

    def stop(self, phase: Phase, cause: BaseException | None = None) -> bool:
        """Take no more text, and interrupt the source. Returns False if the stream had ended before."""
        return self.handle(Event.STOPPED, End(phase, cause))

    def stop_at_shutdown(self) -> bool:
        retry_for = self.claim.terms.retry_for
        return self.handle(Event.STOPPED, End(Phase.PENDING if retry_for else Phase.LOST, None, retry_for))

    def fail_at_limit(self, detail: str) -> None:
        if self.stop(Phase.FAILED, error := LimitExceeded(self.keys.stream_id, detail)):
            self._services.monitor.log(logging.ERROR, "Stream %r failed", error.stream_id, error=error)

    def notice(self, phase: Phase) -> None:
        """Act on a notice that a follower came, or that the stream was cancelled, deleted or taken over."""
        if phase is Phase.STOPPING:
            self.stop(Phase.CANCELLED)
            return
        with self._lock:
            self.link.note_follower() if phase is Phase.RUNNING else self.link.close(phase)
        self._act_on_link()

    def give_up(self) -> None:
        """Stop trying to store the end."""
        self._services.monitor.log(
            logging.ERROR, "The end of stream %r could not be stored", self.keys.stream_id
        )
        self.handle(Event.REDIS_FAILED)
        self.notice(Phase.LOST)

    def handle(self, event: Event, detail: object = None) -> bool:
        """Take one step in the life, and do what that calls for. Returns whether the state has changed."""
        with self._lock:
            old = None
            while old is not self.life:  # a writer's finalizer may take a step in the middle of this one
                old = self.life
                life, effects = step(old, event, detail, time.monotonic())
            self.life = life
            shorter = self._put_back_found(life.end) if self._found and life.end else None
            callbacks: list[Callable[[], object]] = []
            for effect in effects:
                callbacks += self._callbacks.pop(effect, ())
            if SEND in effects:
                self.link.mark_due()
            if SETTLE in effects:
                self.link.close(None)
                for unused in self._callbacks.values():
                    unused.clear()  # they would keep this object in a reference cycle
        if shorter:
            self._drop(shorter)
        if SETTLE in effects:
            self._services.scheduler.cancel(self.keep_alive)
            self._services.scheduler.cancel(self.send)
            if self._services.monitor.redis_down:
                self._services.monitor.idle(self)
            if self.feed in self._backlogs.sizes:
                self._note_backlog()
        for callback in callbacks:
            callback()
        if END_READERS in effects and (end := life.end):
            self.feed.finish(end.phase, cause=end.cause, message=message_of(end.cause), unsaved=self.unsaved)
        if SEND in effects:
            self._act_on_link()
        self._changed.notify()
        return life is not old

    def call_on(self, effect: Effect, callback: Callable[[], object]) -> None:
        """Have `callback` called at that effect, or now if it is past. It must not block."""
        with self._lock:
            if effect in self._callbacks:
                return self._callbacks[effect].append(callback)
        callback()

    def remove_stop_callback(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if callback in (waiting := self._callbacks.get(INTERRUPT, [])):
                waiting.remove(callback)

    def call_stop_callbacks(self) -> None:
        """Run the `on_stop` callbacks without stopping the stream, as a task's time limit needs."""
        with self._lock:
            waiting = self._callbacks.get(INTERRUPT, [])
            callbacks, waiting[:] = waiting[:], []
        for callback in callbacks:
            callback()

    def wait_until_settled(self, timeout: float) -> bool:
        return self._changed.wait_for(lambda: isinstance(self.life, Settled) and self.feed.ending, timeout)

    def wait_until_sealed(self, timeout: float) -> bool:
        return self._changed.wait_for(lambda: isinstance(self.life, Saving | Settled), timeout)

    def send(self) -> None:
        with self._lock:
            self.link.mark_due()
        self._client.submit(self, urgent=False)

    def renew(self) -> None:
        with self._lock:
            self.link.mark_renewal_due()
            if self.life.end:  # Redis may have lost the seal
                self.link.mark_due()
        self._act_on_link()

    def keep_alive(self) -> float | None:
        """Renew the lease, or try again after a failure, and look at the time limits. For the scheduler."""
        now, life, options = time.monotonic(), self.life, self._services.options
        idle_timeout, failing_since = self.claim.terms.idle_timeout, self.link.failing_since
        self.renew()
        if idle_timeout and not life.end and now >= self._yielded_at + idle_timeout:
            self.fail_at_limit(f"its source was silent for idle_timeout, {idle_timeout:g} seconds")
        elif isinstance(life, Saving) and now >= life.since + options.lease:
            self.handle(Event.SAVE_OVERDUE)
        elif (
            isinstance(life, Storing)
            and failing_since
            and now > failing_since + options.lease + options.retention
        ):
            self.give_up()
        if isinstance(self.life, Settled):
            return None
        due = self.next_renewal(now)
        overdue_at = life.since + options.lease if isinstance(life, Saving) else due
        return min(due, overdue_at) if now < overdue_at else due

    def next_renewal(self, now: float) -> float:
        options, terms = self._services.options, self.claim.terms
        interval = min(options.lease, terms.idle_timeout or options.lease) / 4
        if not terms.has_inbox:  # it learns of a cancel only by asking
            interval = min(interval, options.watchdog_interval)
        return self._next_turn(now, min(interval, _WATCH_INTERVAL) if terms.unwatched_timeout else interval)

    def prepare(self) -> scripts.Runs:
        link, services = self.link, self._services
        # In an outage a follower's notice may go unheard.
        always_publish = link.followed or services.monitor.redis_down or not self._client.counts_listeners
        with self._lock:
            if not link.has_work:
                return ()
            self._send_arranged &= link.state is not SENDING
            life = self.life
            self.script, runs, chunks = link.next_changes(life, always_publish=always_publish)
            if self.life is not life:  # a writer's finalizer has ended it meanwhile
                link.mark_due()
        if link.followed:
            services.pacer.count(chunks)
        return runs

    def receive(self, answers: list[Any]) -> None:
        link, monitor = self.link, self._services.monitor
        with self._lock:
            failing, losses, closed = link.failing_since, link.losses, link.state is CLOSED
            news = link.answered(answers)
        if failing and not link.failing_since:
            monitor.working(self)
        if link.losses > losses:
            monitor.count("repairs")
        if link.state is CLOSED and not (closed or link.outcome):
            message = "Redis has lost or refused stream %r; only this process can still read it"
            monitor.log(logging.ERROR, message, self.keys.stream_id)
        if self.feed in self._backlogs.sizes:
            self._note_backlog()
            self._changed.notify()
        if news:
            self.notice(news) if news is Phase.STOPPING else self.handle(Event.SEALED, news)
        self._act_on_link()

    def fail(self, error: scripts.Unavailable) -> None:
        now = time.monotonic()
        with self._lock:
            self.link.failed(now)
            self._send_arranged = True  # so that new chunks cause no send before the retry
        if self.link.failing_since:
            if error.code != "TRYAGAIN":  # a slot that is moving is no outage
                self._services.monitor.failing(self, error)
            self._services.scheduler.call_at(self._next_turn(now, self._unfollowed_wait()), self.keep_alive)
            self.handle(Event.REDIS_FAILED)

    def _begin_text(self, chunks: list[str]) -> LocalFeed:
        """Needs the lock. Returns the old feed, for `_drop`."""
        old, self.claim = self.feed, self.claim.for_new_text()
        self.feed = LocalFeed(self.keys, self.claim, self._services.options.max_stream_size, chunks)
        self.link.replace_text(self.claim, self.feed)
        return old

    def _put_back_found(self, end: End) -> LocalFeed | None:
        """Needs the lock. An attempt that fails or is lost with less than it found leaves what it found."""
        found, self._found = self._found, None
        if found and end.phase in (Phase.FAILED, Phase.LOST) and self.feed.end < found.end:
            return self._begin_text(found.chunks())
        return None

    def _drop(self, feed: LocalFeed) -> None:
        self._backlogs.note(feed, 0)
        feed.finish(Phase.REPLACED)

    def _act_on_link(self) -> None:
        """Tell the life how the link stands, and send what is due."""
        link = self.link
        if link.state is CLOSED:
            if link.outcome and not self.life.end:
                self.stop(link.outcome)
            self.handle(Event.CLOSED, link.outcome)
            return
        if link.failing_since:
            self.handle(Event.REDIS_FAILED)
        if link.has_work:
            self._client.submit(self, urgent=link.state is not SENDING)

    def _send_later(self, *, awaited: bool) -> None:
        services, self._send_arranged = self._services, True
        if awaited and not self.link.stored:
            self.send()  # a first chunk never waits
        elif awaited and not services.options.batch_interval:
            services.pacer.pass_on(self.send)
        else:
            wait = services.options.batch_interval or (
                _POLLED_WAIT if self.link.polled else self._unfollowed_wait()
            )
            services.scheduler.call_at(self._next_turn(time.monotonic(), wait), self.send)

    def _next_turn(self, now: float, interval: float) -> float:
        """A time within `interval`. Streams share it, and so a round trip, but a crowd takes turns.

        While a turn is sent, the sources that yield queue up, and a long queue of threads may never clear.
        """
        turns = 1 + self._services.user_threads.count // _STREAMS_A_TURN
        shift = interval * (self.keys.slot % turns) / turns
        return next_multiple(now - shift, interval) + shift

    def _unfollowed_wait(self) -> float:
        return min(_UNFOLLOWED_WAIT, self._services.options.lease / 8)

    def _segment_filled(self, may_wait: bool) -> None:
        self.feed.wake()
        self._note_backlog()
        if self.link.state is CLOSED and self._backlogs.total > _OUTAGE_BYTES:
            self.link.drop_unsent()  # it was kept only for slow readers here, and memory is now short
        with self._lock:
            self.feed.forget_before(self.link.stored)
        if not self.link.failing_since:
            self.send()
        while may_wait and not self.blocks_sender and not self._changed.wait_for(self.has_room, 0.25):
            pass

    def _note_backlog(self) -> int:
        with self._lock:  # or an entry could be made after the producer has settled
            size = 0 if isinstance(self.life, Settled) else self.feed.bytes_from(self.link.stored)
            self._backlogs.note(self.feed, size)
        return size

    def _fail_at_size_limit(self) -> None:
        self.fail_at_limit(f"max_stream_size is {self._services.options.max_stream_size} characters")


def plain_chunk(chunk: object) -> str:
    """Readers here must get what Redis would give them, whatever a subclass does when it is formatted."""
    if chunk is None:
        return ""
    if not isinstance(chunk, str):
        advice = (
            "; make one with json.dumps or resumable_sync.http.sse" if isinstance(chunk, dict | list) else ""
        )
        raise TypeError(f"a chunk must be a str, not {type(chunk).__name__}{advice}")
    return str.__str__(chunk)
