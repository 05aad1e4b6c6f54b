"""One producer's dealings with Redis: what to send next, and what an answer means. No I/O.

Text is sent once, in the hope that it arrives. After any doubt, a renewal asks where the log stands and
sending resumes from there. That one path covers a lost reply, an outage and a failover that lost the tail.
"""

import logging
import time
from collections.abc import Callable

from .._feed import Tap
from .._runtime import Signal
from .._states import Phase
from .._storage import batches
from .._storage.batches import BATCH_CHARACTERS
from .._storage.keys import Keys
from .._storage.store import Change, milliseconds, new_token, offsets
from .._storage.transport import Setting
from .producer import Producer

_BATCHES_A_TURN = 8
_RENEW = b"running"


class Shipment:
    def __init__(
        self, setting: Setting, keys: Keys, progress: Signal, post: Callable[["Shipment", bool], None]
    ) -> None:
        self.producer = Producer(setting, keys, progress, lambda now: post(self, now))
        self.owner = new_token()
        self.claimed = False
        self.followed = False
        self.called = False  # a follower has announced itself since the last send
        self.unsure = False
        self.forgotten = False  # Redis has lost the stream; the source runs on for this process's readers
        self.outcome: Phase | None = None
        self.silent_since: float | None = None  # None for a writer, which may be silent for ever
        self.failing_since = 0.0
        self._refused_since = 0.0  # since when Redis has answered renewals and refused text
        self._lease = setting.options.lease
        self._monitor = setting.monitor
        self._keys = keys
        self._token = self.owner.encode()
        self._tap = Tap(self.producer.feed)
        self._offset = self._units = 0
        self._head = b"0-0"
        self._unpublished = False
        self._long_chunk, self._long_at = "", 0
        self._farewell: Phase | None = None  # an ending to send with no more text before it

    def renewal(self) -> Change:
        return self._keys, self._token, self._head, _RENEW, b"", b""

    def collect(self, changes: list[Change], *, always_publish: bool) -> bool:
        """Add this stream's next changes. Returns whether there are more than one turn allows."""
        producer = self.producer
        ending = producer.stopping  # read first: once it is set, the text is complete
        if self.called:
            self.called, self.followed = False, True
        if self.forgotten:
            self.outcome = ending
            return False
        producer.queued = producer.flushed = False
        if self._farewell:
            ending = self._farewell
        elif self.unsure:
            changes.append(self.renewal())
            return False
        else:
            feed, turns = producer.feed, _BATCHES_A_TURN
            action = b"publish" if self.followed or always_publish else b"store"
            if self._unpublished and self.followed:  # text may have been stored just after it looked
                self._unpublished, length = False, batches.announcement(feed.life, self._offset)
                changes.append((self._keys, self._token, self._head, b"announce", length, b""))
            while self._offset < feed.end:
                if not turns:
                    return True
                turns -= 1
                chunks, part = self._tap.take(self._offset) if not self._long_chunk else [], False
                if self._long_chunk or (chunks and len(chunks[0]) > BATCH_CHARACTERS):
                    chunks, part = self._next_part(chunks)
                elif not chunks:
                    # `pour` is between its two steps; or, after a failover, it has just dropped this text.
                    self.unsure = self._offset < feed.segments[0][0]
                    return True
                batch, self._offset, units = batches.encode(feed.life, self._offset, chunks, part)
                self._units += units
                self._unpublished = action == b"store"
                head, self._head = self._head, b"%d-%d" % (self._offset, self._units)
                changes.append((self._keys, self._token, head, action, self._head, batch))
        if ending:
            changes.append(
                (self._keys, self._token, self._head, ending.encode(), milliseconds(producer.span), b"")
            )
        return False

    def accept(self, change: Change, answer: int | bytes) -> None:
        producer = self.producer
        _, _, _, action, new_head, batch = change
        if action == b"announce":
            return
        if isinstance(answer, int) or (answer == b"stopping" and batch):
            producer.stored = int(new_head.partition(b"-")[0])
            self.failing_since = self._refused_since = 0.0
            if isinstance(answer, int):
                self.followed = answer > 0
            else:
                producer.stop(Phase.CANCELLED)
        elif not answer.startswith(b"@"):
            self._accept_phase(action, Phase(answer.decode()))
        elif action == _RENEW:
            self._resume_from(answer[1:])
        elif self._farewell:
            self._head = answer[1:]
            producer.post(True)
        else:
            # Changes behind this one may have moved the log since, so only a lone renewal is believed.
            self.unsure = True
            producer.post(True)

    def refused(self, change: Change) -> None:
        """Give up on a Redis that renews the lease but takes no text, or readers elsewhere would hang."""
        if change[3] == _RENEW:
            self._refused_since = 0.0
        elif not self._refused_since:
            self._refused_since = time.monotonic()
        elif time.monotonic() - self._refused_since > self._lease:
            self._farewell = self._farewell or Phase.LOST

    def notice(self, phase: Phase) -> None:
        """Take word from another caller's script. Runs in any thread."""
        producer = self.producer
        if phase is Phase.RUNNING:
            self.called = True
        elif phase is Phase.STOPPING:
            producer.stop(Phase.CANCELLED)
        else:  # deleted or replaced: the text is void
            self._farewell = Phase.CANCELLED
            producer.stop(phase)
            producer.feed.finish(phase)
        producer.post(True)

    def _accept_phase(self, action: bytes, phase: Phase) -> None:
        producer = self.producer
        if phase in (Phase.RUNNING, Phase.STOPPING):
            if phase is Phase.STOPPING:
                producer.stop(Phase.CANCELLED)
            if self.unsure:
                self._resume_from(self._head)
        elif phase is Phase.UNKNOWN or (phase is Phase.LOST and self._farewell is Phase.LOST):
            self._forget()
        else:
            producer.stop(phase)
            self.outcome = phase

    def _resume_from(self, head: bytes) -> None:
        producer = self.producer
        self._head, (self._offset, self._units) = head, offsets(head)
        if self._offset < producer.stored:
            self._monitor.count("repairs")
        if self._offset > producer.stored or self._offset == producer.feed.end:
            self.failing_since = self._refused_since = 0.0
        producer.stored = self._offset
        producer.cut_off = self.unsure = False
        self._tap, self._long_chunk = Tap(producer.feed), ""
        if self._offset < producer.feed.segments[0][0]:
            self._farewell = self._farewell or Phase.LOST  # Redis lost text that memory no longer has
        producer.post(True)

    def _forget(self) -> None:
        producer = self.producer
        if not self.forgotten and not producer.feed.ending:
            self._monitor.log(
                logging.ERROR,
                "Redis has lost or refused stream %r; only this process can still read it",
                self._keys.stream_id,
            )
        self.forgotten = producer.cut_off = producer.queued = True
        self.failing_since = 0.0
        producer.stored = 0  # keep what memory has: the log cannot serve a slow reader any more
        self.outcome = producer.stopping

    def _next_part(self, chunks: list[str]) -> tuple[list[str], bool]:
        if chunks:
            [self._long_chunk], self._long_at = chunks, 0  # a long chunk has a segment to itself
        part = self._long_chunk[self._long_at : self._long_at + BATCH_CHARACTERS]
        self._long_at += BATCH_CHARACTERS
        if self._long_at >= len(self._long_chunk):
            self._long_chunk = ""
        return [part], bool(self._long_chunk)
