"""This process's claims: makes and undoes them, passes notices to their producers, and ends them at exit."""

import logging
import math
import time
from contextlib import suppress
from functools import partial

from .._errors import BackendUnavailable, LimitExceeded, StreamCancelled, StreamSuperseded
from .._process import shutdown
from .._process.runtime import Condition, short_lock
from .._process.services import Services
from .._redis import batches
from .._redis.keys import Keys, inbox_channel
from .._redis.listener import Listener
from .._redis.scripts import APPEND, Unavailable
from .._redis.store import ClaimMode, Request, Store, Terms, new_token, offsets
from .._states import Phase
from .lease import Leases
from .link import ANY_HEAD, Change
from .on_end import Saves
from .producer import Producer
from .send_job import Backlogs
from .state import SETTLE, Event, Saving, Sealing

_RETRY_INTERVAL = 0.45
_TICK = 0.1
_LINGER = 5  # how long the inbox outlasts the last producer
_COUNTER_FOR_PHASE = {
    Phase.REPLACED: "superseded",
    Phase.PENDING: "released",
    Phase.UNREACHABLE: "released",
    Phase.DELETED: "cancelled",
}


class Withdrawals:
    """Any thread may call it. A withdrawal names its owner, so sending it twice or late does no harm."""

    def __init__(self, services: Services, store: Store) -> None:
        self._services, self._store = services, store
        self._waiting: dict[Change, tuple[Keys, float]] = {}  # with the time at which to give up

    def add(self, keys: Keys, owner: bytes) -> None:
        options, now = self._services.options, time.monotonic()
        if len(self._waiting) < options.max_producers:
            self._waiting[owner, ANY_HEAD, b"unreachable", b"", b""] = keys, now + options.retention
            self._services.scheduler.call_at(now + _RETRY_INTERVAL, self._retry)

    def send(self, stream_id: str | None = None) -> None:
        """Send this id's withdrawals, or all, without waiting for Redis."""
        for change, (keys, _) in dict(self._waiting).items():
            if stream_id in (keys.stream_id, None):
                self._store.client.submit(Request(APPEND, keys, change, partial(self._answered, change)))

    def send_and_wait(self, stream_id: str) -> Phase:
        """Send this id's withdrawals. Returns REPLACED if an earlier stream is back, else UNREACHABLE."""
        answer = None
        for change, (keys, _) in dict(self._waiting).items():
            if keys.stream_id == stream_id:
                self._answered(change, answer := self._store.call(APPEND, keys, *change))
        return Phase.REPLACED if answer == b"replaced" else Phase.UNREACHABLE

    def close(self) -> None:
        self._services.scheduler.cancel(self._retry)
        self.send()

    def _retry(self) -> float | None:
        self.send()
        return time.monotonic() + _RETRY_INTERVAL if self._waiting else None

    def _answered(self, change: Change, answer: object) -> None:
        if not isinstance(answer, Unavailable) or time.monotonic() > self._waiting.get(change, (None, 0))[1]:
            self._waiting.pop(change, None)


class Outbox:
    """Any thread may call it."""

    def __init__(self, services: Services, store: Store, listener: Listener | None, *, owner: object) -> None:
        # Keep the engine alive while there are producers, so its exit hook runs if the app has dropped it.
        self._owner = owner
        self.latest: dict[str, Producer] = {}  # by stream id
        self.saves = Saves(services)
        self.withdrawals = Withdrawals(services, store)
        self._services, self._store, self._listener = services, store, listener
        self._inbox = inbox_channel(services.options.key_prefix, new_token())
        self._listening, self._listen_until = False, 0.0
        self._by_owner: dict[str, Producer] = {}
        self._claiming: dict[str, bool] = {}  # by owner: whether a notice has come before the claim's answer
        self._backlogs = Backlogs()
        self._leases = Leases(services)
        self._changed = Condition(services.runtime)
        self._lock = short_lock()

    @property
    def producers(self) -> list[Producer]:
        """Oldest first."""
        return list(self._by_owner.values())

    @property
    def saving(self) -> list[Producer]:
        return [producer for producer in self.producers if isinstance(producer.state, Sealing | Saving)]

    def claim(self, keys: Keys, mode: ClaimMode, terms: Terms) -> Producer | Phase:
        """Become the stream's producer, or return the phase that stands in the way."""
        services, options, owner = self._services, self._services.options, new_token()
        terms = terms if self._listener else terms._replace(has_inbox=False)
        # An earlier claim of this id may still be in Redis, and look like a running stream. Undo it first.
        self.withdrawals.send_and_wait(keys.stream_id)
        with self._lock:
            if len(self._by_owner) + len(self._claiming) >= options.max_producers:
                raise LimitExceeded(keys.stream_id, f"max_producers is {options.max_producers}")
            self._claiming[owner] = False
        try:
            if not self._listening and not services.scheduler.call_at(0, self._tick):
                raise LimitExceeded(keys.stream_id, "no thread can be started")
            claim = self._store.claim(keys, mode, owner, self._inbox, options.lease, terms)
            if isinstance(claim, Phase):
                return claim
            needs_text = mode == "recover" or terms.has_on_end
            earlier = (
                self._store.read_chunks(keys, claim.text_id, offsets(claim.head)[0]) if needs_text else []
            )
            producer = Producer(services, self._store.client, self._backlogs, keys, claim, earlier)
            producer.call_on(SETTLE, partial(self._remove, owner))
            with self._lock:
                self._by_owner[owner] = self.latest[keys.stream_id] = producer
        except StreamCancelled:  # while its text was being read
            return Phase.DELETED
        except StreamSuperseded:
            return Phase.REPLACED
        except BaseException:
            self.withdrawals.add(keys, owner.encode())
            self.withdrawals.send(keys.stream_id)  # the client may ask another worker at once
            raise
        finally:
            with self._lock:
                missed_a_notice = self._claiming.pop(owner)
            self._changed.notify()
        if missed_a_notice:
            _catch_up(producer)
        return producer

    def withdraw(self, producer: Producer) -> None:
        """Undo the claim of a source that will never run. Waits for Redis."""
        if producer.handle(Event.WITHDRAWN):
            self.withdrawals.add(producer.keys, producer.claim.owner)
            with suppress(BackendUnavailable):
                producer.feed.finish(self.withdrawals.send_and_wait(producer.keys.stream_id))
            producer.feed.finish(Phase.UNREACHABLE)

    def wait_until_empty(self, timeout: float) -> None:
        timeout = min(timeout, shutdown.time_left() - shutdown.SOURCES_MARGIN)
        self._changed.wait_for(lambda: not (self._claiming or self._by_owner), timeout)

    def close(self) -> None:
        """Give up the sources that are left, wait for their saves, and store what Redis will take."""
        options = self._services.options
        self._give_up_sources(self.producers)
        finished = -1
        while self.saving and finished != self.saves.finished:  # a save finished during the last wait
            finished, time_left = self.saves.finished, shutdown.time_left() - shutdown.SAVES_MARGIN
            deadline = time.monotonic() + (options.lease if math.isinf(time_left) else time_left)
            while self.saving and time.monotonic() < deadline:
                self._changed.wait_for(lambda: not self._by_owner, _TICK)
        self._give_up_saves()
        for producer in self.producers:
            producer.job.renew()  # one more try for those that are waiting out an outage
        self._changed.wait_for(lambda: not self._by_owner, shutdown.bounded(options.io_timeout))
        for producer in self.producers:
            if producer.state.end:
                producer.give_up()
        self.withdrawals.close()
        self._listen_until = 0.0
        self._services.scheduler.call_at(0, self._tick)

    def on_message(self, message: bytes) -> None:
        try:
            owner, _, _, kind, body = batches.parse(message)
            with self._lock:
                if owner in self._claiming:
                    self._claiming[owner] = True
            if kind == batches.NOTICE and (producer := self._by_owner.get(owner.rstrip("+"))):
                producer.notice(Phase(body))
        except ValueError:
            pass  # another program's message, or a later release's

    def on_subscribed(self, channel: bytes) -> None:
        with self._lock:
            self._claiming.update(dict.fromkeys(self._claiming, True))
        for producer in self.producers:
            _catch_up(producer)

    def _remove(self, owner: str) -> None:
        producer, monitor = self._by_owner[owner], self._services.monitor
        end = producer.state.end
        assert end
        monitor.count(_COUNTER_FOR_PHASE.get(end.phase, end.phase))
        if producer.unsaved:
            monitor.count("unsaved")
        with self._lock:
            if self.latest.get(producer.keys.stream_id) is producer:
                del self.latest[producer.keys.stream_id]
            del self._by_owner[owner]
        self._listen_until = time.monotonic() + _LINGER
        self._changed.notify()

    def _tick(self) -> float | None:
        now, self._listening, was_listening = time.monotonic(), False, self._listening
        # A claim may begin during this check. It then finds `_listening` false, and schedules another tick.
        self._listening = bool(self._claiming or self._by_owner) or now < self._listen_until
        if self._listener and self._listening != was_listening:
            self._listener.add(self._inbox, self) if self._listening else self._listener.remove(self._inbox)
        self._services.user_threads.retry_unstarted()
        self.saves.start_more()
        self._leases.keep(self.producers, now)
        if (time_left := shutdown.time_left()) < math.inf:
            self._wind_down(time_left)
        return now + min(_TICK, self._services.options.lease / 16) if self._listening else None

    def _wind_down(self, time_left: float) -> None:
        """The server will soon kill this process. Sources with an `on_end` are stopped first, to save."""
        if time_left <= shutdown.SOURCES_MARGIN:
            self._give_up_sources(self.producers)
        elif time_left <= shutdown.time_for_saves():
            self._give_up_sources([each for each in self.producers if each.claim.terms.has_on_end])
        if time_left <= shutdown.SAVES_MARGIN:
            self._give_up_saves()

    def _give_up_sources(self, producers: list[Producer]) -> None:
        for producer in producers:
            if producer.stop_at_shutdown():
                message = "Stream %r was given up: its source had not finished at shutdown"
                self._services.monitor.log(logging.WARNING, message, producer.keys.stream_id)

    def _give_up_saves(self) -> None:
        for producer in self.saving:
            if producer.handle(Event.SAVE_ENDED):
                message = "Stream %r was not saved: its on_end had not returned at shutdown"
                self._services.monitor.log(logging.ERROR, message, producer.keys.stream_id)


def _catch_up(producer: Producer) -> None:
    """After a notice may have been missed: assume a follower, and ask Redis about the rest."""
    producer.notice(Phase.RUNNING)
    producer.job.renew()
