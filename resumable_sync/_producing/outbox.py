"""This process's producers, and the times at which each of them is sent to Redis."""

import logging
import math
import time

from .. import _shutdown
from .._errors import LimitExceeded
from .._pacer import Pacer
from .._runtime import Condition, short_lock
from .._services import Services, Worker
from .._states import Phase
from .._storage import batches
from .._storage.keys import Keys, inbox_channel
from .._storage.listener import Listener
from .._storage.scripts import Unavailable
from .._storage.store import ClaimMode, Store, Terms, new_token
from .producer import Producer
from .saves import Saves
from .state import Mode
from .unwatched import Unwatched
from .withdrawals import Withdrawals

_TICK = 0.1
_UNFOLLOWED_INTERVAL = 0.45
_LINGER = 5  # how long the thread and the inbox outlast the last producer
_BACKLOG_BYTES = 64 * 2**20  # for the process
_SMALL_BACKLOG_BYTES = 512 * 1024  # a source with no more than this never waits for the others

_COUNTERS = {
    Phase.REPLACED: "superseded",
    Phase.PENDING: "released",
    Phase.DELETED: "cancelled",
}


class Outbox:
    """Any thread may call it. Its own thread only keeps time; senders do the I/O."""

    def __init__(self, services: Services, store: Store, listener: Listener | None, pacer: Pacer) -> None:
        self.services = services
        self.client = store.client
        self.pacer = pacer
        self.producers: dict[str, Producer] = {}  # by owner
        self.latest: dict[str, Producer] = {}  # by stream id
        self.backlogs: dict[Producer, int] = {}  # in bytes, of those that have a full segment unsent
        self.withdrawals = Withdrawals(services.options, store)
        self.saves = Saves(services)
        self.emptied = Condition(services.runtime)
        self.removed_at = 0.0
        self._holding: dict[Producer, float] = {}  # until when each one's readers wait for `on_end`
        self._unwatched = Unwatched(store)
        self._store = store
        self._listener = listener
        self._inbox = inbox_channel(services.options.key_prefix, new_token())
        self._unhurried: set[Producer] = set()
        self._failing: set[Producer] = set()
        self._failed_since_close: set[str] = set()
        self._silent_since: dict[Producer, float] = {}  # of those that `idle_timeout` applies to
        self._lock = short_lock()
        self._listening = self._closing = False
        self._renew_at = self._send_at = self._retry_at = 0.0
        self._worker = Worker(services, "outbox", self._tick)

        options = services.options
        self._renewal_interval = min(options.lease, options.idle_timeout or options.lease) / 4
        if listener is None:  # with no inbox, a silent producer learns of a cancel only by asking
            self._renewal_interval = min(self._renewal_interval, options.watchdog_interval)
        self._retry_interval = min(_UNFOLLOWED_INTERVAL, options.lease / 8)
        self._send_interval = options.batch_interval or self._retry_interval

    @property
    def always_publish(self) -> bool:
        # In an outage the inbox may be down too, and a follower's greeting unheard.
        return self.services.monitor.redis_down or not self.client.counts_listeners

    def claim(self, keys: Keys, mode: ClaimMode, terms: Terms, *, may_idle: bool) -> Producer | Phase:
        """Become the stream's producer, or return the phase that stands in the way."""
        options = self.services.options
        if self.withdrawals.waiting:
            self.withdrawals.send_and_wait(keys.stream_id)
        producer = Producer(self, keys, terms)
        with self._lock:
            if len(self.producers) >= options.max_producers:
                raise LimitExceeded(keys.stream_id, f"max_producers is {options.max_producers}")
            self.producers[producer.owner] = producer  # before the claim: a cancel may overtake its reply
            first, self._closing = len(self.producers) == 1, False
        try:
            if (first or not self._listening) and not self._worker.wake():
                raise LimitExceeded(keys.stream_id, "no thread can be started")
            claim = self._store.claim(keys, mode, producer.owner, self._inbox, options.lease, terms)
            if isinstance(claim, Phase):
                return claim
            if not may_idle:
                self._silent_since[producer] = time.monotonic()
            if terms.unwatched_timeout:
                self._unwatched.add(producer, terms.unwatched_timeout)
            producer.claimed(claim)
            with self._lock:
                if producer.owner in self.producers:
                    self.latest[keys.stream_id] = producer
            return producer
        except BaseException:
            self.withdrawals.add(keys, producer.owner)
            raise
        finally:
            if producer.state.mode is Mode.CLAIMING:
                self._forget(producer)

    def restoring_arguments(self, producer: Producer) -> tuple[bytes, ...]:
        terms, lease = producer.terms._replace(replaced=producer.replaced), self.services.options.lease
        return self._store.claim_arguments(
            "restore", producer.owner, producer.feed.life, self._inbox, lease, terms
        )

    def schedule(self, producer: Producer, *, soon: bool) -> None:
        """Have the producer's new text sent: `soon` if somebody is waiting for it."""
        if soon and not producer.state.stored:
            producer.send()  # a first chunk never waits
        elif soon and not self.services.options.batch_interval:
            self.pacer.schedule(producer)
        else:
            self._unhurried.add(producer)

    def note_failure(self, producer: Producer, error: Unavailable) -> None:
        self._failing.add(producer)
        if self._closing:
            self._failed_since_close.add(producer.owner)
            self.emptied.notify()
        if error.code != "TRYAGAIN":
            self.services.monitor.failing(self, error)

    def note_recovery(self, producer: Producer) -> None:
        self._failing.discard(producer)
        if not self._failing:
            self.services.monitor.working(self)

    def note_holding(self, producer: Producer) -> None:
        self._holding.setdefault(producer, time.monotonic() + self.services.options.lease)

    def unsaved(self) -> list[Producer]:
        """Those whose `on_end` is still to come, or running. Oldest first."""
        return [producer for producer in list(self.producers.values()) if producer.state.holding]

    def cut_saves(self) -> None:
        """There is no more time for any `on_end`."""
        for producer in self.unsaved():
            if producer.state.ending:
                message = "Stream %r was not saved: its on_end had not returned at shutdown"
                self.services.monitor.log(logging.ERROR, message, producer.keys.stream_id)
                producer.release_end(None)

    def _release_overdue(self, now: float) -> None:
        for producer, until in list(self._holding.items()):
            if now >= until:
                producer.show_end()
            if now >= until or not producer.state.holding:
                self._holding.pop(producer, None)

    def _wind_down(self, time_left: float) -> None:
        """Give sources up as late as lets every save finish before the server kills this process."""
        if time_left <= _shutdown.SOURCES_MARGIN:
            self.abandon()
        else:
            running = [producer for producer in self.unsaved() if not producer.state.ending]
            self.abandon(running[self.saves.capacity(time_left - _shutdown.SOURCES_MARGIN) :])
        if time_left <= _shutdown.SAVES_MARGIN:
            self.cut_saves()

    def note_backlog(self, producer: Producer, size: int) -> None:
        with self._lock:
            if size and producer.owner in self.producers:
                self.backlogs[producer] = size
            else:
                self.backlogs.pop(producer, None)

    def short_of_memory(self, producer: Producer) -> bool:
        """Whether the process holds too much unsent text, and this producer a large share of it."""
        sizes = list(self.backlogs.values())
        return self.backlogs.get(producer, 0) > _SMALL_BACKLOG_BYTES and sum(sizes) > _BACKLOG_BYTES

    def remove(self, producer: Producer) -> None:
        outcome = producer.state.outcome
        assert outcome
        withdrawn = producer.state.ending is Phase.UNREACHABLE
        self.services.monitor.count("released" if withdrawn else _COUNTERS.get(outcome, outcome))
        if producer.unsaved(outcome):
            self.services.monitor.count("unsaved")
        self.removed_at = time.monotonic()
        self._forget(producer)

    def abandon(self, producers: list[Producer] | None = None) -> None:
        for producer in list(self.producers.values()) if producers is None else producers:
            if producer.stop(Phase.LOST):
                message = "Stream %r was given up: its source had not finished at shutdown"
                self.services.monitor.log(logging.WARNING, message, producer.keys.stream_id)

    def close(self) -> None:
        """Leave as soon as the producers have."""
        self._closing, self._failed_since_close = True, set()
        self._retry_at = 0.0
        self._worker.wake()

    def only_failing(self) -> bool:
        """Whether each producer that is left has failed since `close`."""
        return self.producers.keys() <= self._failed_since_close

    def give_up_failing(self) -> None:
        for producer in list(self.producers.values()):
            if producer.state.ending and producer.state.mode is not Mode.CLAIMING:
                producer.give_up()

    def on_message(self, message: bytes) -> None:
        try:
            owner, _, _, kind, body = batches.parse(message)
            if kind == batches.NOTICE and (producer := self.producers.get(owner)):
                producer.notice(Phase(body))
        except ValueError:
            pass  # not ours, or from a later release

    def on_subscribed(self, channel: bytes) -> None:
        """Ask for the cancels, and assume the followers, that could not be heard until now."""
        for producer in list(self.producers.values()):
            producer.notice(Phase.RUNNING)
            producer.renew()

    def _forget(self, producer: Producer) -> None:
        with self._lock:
            self.producers.pop(producer.owner, None)
            self.backlogs.pop(producer, None)
            if self.latest.get(producer.keys.stream_id) is producer:
                del self.latest[producer.keys.stream_id]
        self._silent_since.pop(producer, None)
        self._unhurried.discard(producer)
        if self._closing or not self.producers:
            self.emptied.notify()
        if self._closing and not self.producers:
            self._worker.wake()

    def _tick(self) -> float | None:
        now = time.monotonic()
        wanted = bool(self.producers) or (
            not self._closing and (bool(self.withdrawals.waiting) or now < self.removed_at + _LINGER)
        )
        if self._listener and wanted != self._listening:
            self._listener.add(self._inbox, self) if wanted else self._listener.remove(self._inbox)
        if wanted and not self._listening:
            self._renew_at = now + self._renewal_interval
        self._listening = wanted
        if now >= self._send_at or not wanted:
            self._send_at = now + self._send_interval
            for producer in list(self._unhurried):
                self._unhurried.discard(producer)
                producer.send()
        if now >= self._retry_at or not wanted:
            self._retry_at = now + self._retry_interval
            self._retry(now)
        if now >= self._renew_at:
            self._renew_at = now + self._renewal_interval
            self._renew(now)
        self._unwatched.check(now)
        self._release_overdue(now)
        self.saves.start_more()
        if (time_left := _shutdown.time_left()) < math.inf:
            self._wind_down(time_left)
        return min(now + _TICK, self._send_at, self._retry_at, self._renew_at) if wanted else None

    def _retry(self, now: float) -> None:
        options = self.services.options
        self.services.user_threads.retry_unstarted()
        self.withdrawals.send_all()
        for producer in list(self._failing):
            state = producer.state
            if state.outcome or not state.failing_since:
                self._failing.discard(producer)
            elif state.ending and now - state.failing_since > options.lease + options.retention:
                producer.give_up()
            else:
                producer.send()
        if not self._failing:
            self.services.monitor.idle(self)

    def _renew(self, now: float) -> None:
        for producer in list(self.producers.values()):
            producer.renew()
        idle_timeout = self.services.options.idle_timeout
        for producer, since in list(self._silent_since.items()):
            if producer.settled:
                self._silent_since.pop(producer, None)
            elif producer.active:
                producer.active, self._silent_since[producer] = False, now
            elif idle_timeout and now - since >= idle_timeout:
                producer.pass_limit(f"its source was silent for idle_timeout, {idle_timeout:g} seconds")
