"""The feed of a stream that is produced elsewhere. No I/O or clock."""

import math

from .._feed import SEGMENT_CHUNKS, Feed
from .._process.runtime import short_lock
from .._redis import batches
from .._redis.keys import Keys
from .._redis.store import Status, public_message
from .._states import Phase


class RemoteFeed(Feed):
    """Messages may be lost, repeated or out of order: what does not follow on is left to the log."""

    __slots__ = ("_lock", "heard", "lost_since", "report_at", "subscribed_in")

    def __init__(self, keys: Keys, life: str, start: int, now: float) -> None:
        super().__init__(keys, life, start)
        self.heard = now  # when Redis last spoke of this stream
        self.subscribed_in = -1  # the client's generation when the subscription was confirmed
        self.lost_since = 0.0  # since when Redis has said so
        self.report_at = math.inf  # when to tell a producer with `unwatched_timeout` of its readers here
        self._lock = short_lock()  # listeners and senders both bring news

    def take_message(self, start: int, end: int, kind: str, body: str) -> bool:
        """Returns whether it shows that an earlier message was missed. The caller wakes the readers."""
        missed = False
        with self._lock:
            if kind == batches.ENDING:
                phase, _, message = body.partition(" ")
                self.finish(Phase(phase), end, message=public_message(message), unsaved=start < 0)
            elif end <= self.end or self.ending:
                pass
            elif kind in batches.WHOLE:
                if start != self.end:
                    missed = start > max(self.end, self.logged)
                    self.skip_to(start)
                elif end > self.full_at or len(self.tail) >= SEGMENT_CHUNKS:
                    self.start_segment()
                    self.forget_before(end)
                    self.wake()  # now, before a reader falls out of the window
                self.end = end
                self.tail += batches.chunks_of(kind, body)
            else:  # only a length, or part of a long chunk: readers turn to the log
                self.skip_to(end)
        return missed

    def has_missed(self, status: Status) -> bool:
        """Whether the status shows text or an ending that no message has brought."""
        ended = status.phase in (Phase.DONE, Phase.FAILED) and not self.ending
        return status.life == self.life and (ended or status.length > max(self.end, self.logged))

    def take_status(self, status: Status) -> None:
        phase = status.phase
        if status.life != self.life:
            self.finish(phase if phase.state is None else Phase.REPLACED)
            return
        self.extend(status.length)
        if not phase.live:
            with self._lock:
                self.finish(phase, status.length, message=status.message, unsaved=status.unsaved)

    def extend(self, length: int) -> None:
        """Note that the log is `length` long."""
        with self._lock:
            if length <= max(self.end, self.logged):
                return
            self.logged = length
        self.wake()
