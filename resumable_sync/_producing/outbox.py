"""One thread that sends every producer's text, renewals and endings, many streams to a round trip."""

import logging
import time
from collections import deque
from contextlib import suppress

from .. import _shutdown
from .._errors import LimitExceeded
from .._runtime import Signal, short_lock
from .._states import Phase
from .._storage.keys import Keys, inbox_channel
from .._storage.store import Change, ClaimMode, Store, new_token
from .._storage.transport import RETRY_DELAY, Channels, Setting, Trouble
from .producer import Producer
from .shipment import Shipment
from .withdrawals import Withdrawals

_UNFOLLOWED_GAP = 0.45
_CROWDED_GAP = 0.008  # between rounds when several followed streams are busy: it lets batches form
_LONE_GAP = 0.001
_ROUND_BYTES = 2**20
_LINGER = 5  # how long the thread and the inbox outlast the last producer

_COUNTERS = {
    Phase.REPLACED: "superseded",
    Phase.PENDING: "released",
    Phase.DELETED: "cancelled",
    Phase.UNREACHABLE: "released",
}


class Outbox:
    def __init__(self, setting: Setting, store: Store, channels: Channels | None) -> None:
        self.inbox = inbox_channel(setting.options.key_prefix, new_token())
        self.shipments: dict[str, Shipment] = {}  # by owner
        self.latest: dict[str, Shipment] = {}  # by stream id
        self.progress = Signal(setting.runtime)
        self.settled_at = 0.0
        self._setting = setting
        self._store = store
        self._channels = channels
        self._due: deque[Shipment] = deque()
        self._later: deque[Shipment] = deque()
        self.withdrawals = Withdrawals(setting.options, store)
        self._bell = setting.runtime.bell()
        self._lock = short_lock()
        self._running = self._resting = self._hurry = self._leave = False
        self._renew_at = 0.0
        self._last_sender: Shipment | None = None

        options = setting.options
        self._renewal_gap = min(options.lease, options.idle_timeout or options.lease) / 4
        if channels is None:  # with no inbox, a silent producer learns of a cancel only by asking
            self._renewal_gap = min(self._renewal_gap, options.watchdog_interval)
        self._later_gap = min(_UNFOLLOWED_GAP, options.lease / 8)

    def claim(self, keys: Keys, mode: ClaimMode, *, may_idle: bool) -> Producer | Phase:
        """Become the stream's producer, or return the phase that stands in the way."""
        options = self._setting.options
        self.withdrawals.send_one(keys.stream_id)
        shipment = Shipment(self._setting, keys, self.progress, self._post)
        with self._lock:
            if len(self.shipments) >= options.max_producers:
                raise LimitExceeded(keys.stream_id, f"max_producers is {options.max_producers}")
            self.shipments[shipment.owner] = (
                shipment  # before the claim, since a cancel may overtake its reply
            )
            start, self._running, self._leave = not self._running, True, False
        try:
            if start:
                self._start(keys)
            claim = self._store.claim(keys, mode, shipment.owner, self.inbox, options.lease)
            if isinstance(claim, Phase):
                return claim
            producer = shipment.producer
            producer.feed.life, producer.replaced = claim.life, claim.replaced
            shipment.followed = claim.followed
            shipment.silent_since = None if may_idle else time.monotonic()
            self.latest[keys.stream_id] = shipment
            shipment.claimed = True
        except BaseException:
            self.withdrawals.add(keys, shipment.owner, mode)
            raise
        finally:
            if not shipment.claimed:
                del self.shipments[shipment.owner]
                self.progress.notify()
        if producer.stopping or shipment.called:
            producer.post(True)
        return producer

    def notice(self, owner: str, phase: Phase) -> None:
        if shipment := self.shipments.get(owner):
            shipment.notice(phase)

    def inbox_opened(self) -> None:
        """Ask for the cancels, and assume the followers, that could not be heard until now."""
        for shipment in list(self.shipments.values()):
            shipment.notice(Phase.RUNNING)
        self._renew_at = 0.0
        self._bell.ring()

    def abandon(self) -> None:
        for shipment in list(self.shipments.values()):
            if shipment.producer.stop(Phase.LOST):
                message = "Stream %r was given up: its source had not finished at shutdown"
                self._setting.monitor.log(logging.WARNING, message, shipment.producer.feed.keys.stream_id)

    def close(self) -> None:
        self._leave = True
        self._bell.ring()

    def _start(self, keys: Keys) -> None:
        try:
            self._setting.crew.spawn("outbox", self._run)
        except RuntimeError as error:
            self._running = False
            raise LimitExceeded(keys.stream_id, str(error)) from None

    def _post(self, shipment: Shipment, now: bool) -> None:
        if now or shipment.followed or shipment.producer.flushed:
            self._due.append(shipment)
            if now:
                self._hurry = True
            if now or self._resting:
                self._bell.ring()
        else:
            self._later.append(shipment)

    def _run(self) -> None:
        while self._setting.runtime.alive:
            try:
                with suppress(RuntimeError):  # out of threads: renewals hear of cancels too
                    if self._channels:
                        self._channels.add(self.inbox)
                self._serve()
                if self._channels and self._setting.runtime.alive:
                    self._channels.remove(self.inbox)
                self._setting.monitor.idle(self)
            except BaseException as error:
                self._setting.survive("outbox", error)
                for shipment in list(self.shipments.values()):
                    shipment.unsure = True
                    self._later.append(shipment)
                time.sleep(RETRY_DELAY)
            with self._lock:
                if not self.shipments:
                    self._running, self._last_sender = False, None
                    return

    def _serve(self) -> None:
        busy_at = time.monotonic()
        later_at, send_at = busy_at + self._later_gap, 0.0
        self._renew_at = min(self._renew_at, busy_at + self._renewal_gap)
        while self._setting.runtime.alive:
            self._resting = False
            now = time.monotonic()
            if self.shipments or (self.withdrawals.waiting and not self._leave):
                busy_at = now
            elif self._leave or now > busy_at + _LINGER:
                return
            if now >= self._renew_at:
                self._renew_at = now + self._renewal_gap
                self._renew(now)
            if now >= later_at:
                later_at = now + self._later_gap
                self._due.extend(self._later.popleft() for _ in range(len(self._later)))
                self.withdrawals.send_all()
                self._setting.callbacks.retry_postponed()
                if _shutdown.out_of_time():
                    self.abandon()
            if self._due and (self._hurry or now >= send_at):
                send_at = now + self._send_due()
                continue
            wake_at = min(later_at, self._renew_at)
            self._resting = True  # set before the last look, so that a post either is seen or rings
            if self._due:
                self._resting, wake_at = False, min(wake_at, send_at)
            self._bell.wait_until(wake_at)

    def _send_due(self) -> float:
        """Send one round. Returns how long after its start the next may begin."""
        self._hurry = False
        due, changes, size = self._due, list[Change](), 0
        senders: list[Shipment] = []
        seen: dict[Shipment, None] = {}
        unfinished = []
        # In an outage the inbox may be down too, and a follower's greeting unheard.
        always_publish = self._setting.monitor.redis_down or not self._store.tracks_followers
        for _ in range(len(due)):
            shipment = due.popleft()
            if shipment in seen:
                continue
            seen[shipment] = None
            if not shipment.claimed or shipment.producer.settled:
                continue
            try:
                if shipment.collect(changes, always_publish=always_publish):
                    unfinished.append(shipment)
            except Exception as error:
                self._setting.monitor.log(logging.ERROR, "A stream could not be sent", error=error)
                self._retry(shipment)
            while len(senders) < len(changes):
                size += len(changes[len(senders)][-1])
                senders.append(shipment)
            if shipment.outcome:
                self._settle(shipment, shipment.outcome)
            if size > _ROUND_BYTES:
                self._hurry = True
                break
        self._send(senders, changes)
        for shipment in unfinished:
            if not shipment.producer.cut_off:
                self._post(shipment, True)
        if not senders:
            return 0
        lone = senders[0] is senders[-1] and self._last_sender in (senders[0], None)
        self._last_sender = senders[-1]
        return _LONE_GAP if lone else _CROWDED_GAP

    def _renew(self, now: float) -> None:
        idle_timeout = self._setting.options.idle_timeout
        shipments = [shipment for shipment in list(self.shipments.values()) if shipment.claimed]
        for shipment in shipments:
            producer = shipment.producer
            if producer.stopping:  # in case a signal cut its `stop` short
                self._later.append(shipment)
            if idle_timeout is None or shipment.silent_since is None:
                continue
            if producer.active:
                producer.active, shipment.silent_since = False, now
            elif now - shipment.silent_since >= idle_timeout:
                detail = f"its source was silent for idle_timeout, {idle_timeout:g} seconds"
                if producer.stop(Phase.FAILED, error := LimitExceeded(producer.feed.keys.stream_id, detail)):
                    self._setting.monitor.log(logging.ERROR, "Stream %r failed", error.stream_id, error=error)
        shipments = [shipment for shipment in shipments if not shipment.forgotten]
        self._send(shipments, [shipment.renewal() for shipment in shipments])

    def _send(self, senders: list[Shipment], changes: list[Change]) -> None:
        if changes:
            answers = self._store.append(changes)
            if not self._setting.runtime.alive:
                return
            trouble = None
            for shipment, change, answer in zip(senders, changes, answers, strict=True):
                if isinstance(answer, Trouble):
                    trouble = answer
                    self._retry(shipment)
                    shipment.refused(change)
                    continue
                shipment.accept(change, answer)
                if shipment.outcome:
                    self._settle(shipment, shipment.outcome)
            if trouble:
                self._setting.monitor.failing(self, trouble)
            elif self._setting.monitor.redis_down and not any(
                shipment.failing_since for shipment in list(self.shipments.values())
            ):
                self._setting.monitor.working(self)
        self.progress.notify()

    def _retry(self, shipment: Shipment) -> None:
        producer, options, now = shipment.producer, self._setting.options, time.monotonic()
        shipment.failing_since = shipment.failing_since or now
        shipment.unsure = producer.cut_off = producer.queued = True
        self._later.append(shipment)
        if ending := producer.stopping:
            # Readers here have all the text, and need not wait for a Redis that is down.
            producer.feed.finish(ending, cause=producer.cause)
            if self._leave or now - shipment.failing_since > options.lease + options.retention:
                stream_id = producer.feed.keys.stream_id
                self._setting.monitor.log(
                    logging.ERROR, "The end of stream %r could not be stored", stream_id
                )
                self._settle(shipment, Phase.LOST)

    def _settle(self, shipment: Shipment, outcome: Phase) -> None:
        producer = shipment.producer
        if producer.settled:
            return
        stream_id = producer.feed.keys.stream_id
        with self._lock:
            if self.latest.get(stream_id) is shipment:
                del self.latest[stream_id]
        self._setting.monitor.count(_COUNTERS.get(outcome, outcome.value))
        self.settled_at = time.monotonic()
        self.shipments.pop(shipment.owner)
        producer.settle(outcome)
