"""The feed of a stream that is produced elsewhere, and the checks that find what its messages missed."""

import math
import time
from collections.abc import Callable
from functools import partial

from .._errors import LimitExceeded
from .._feed import SEGMENT_CHUNKS, Feed
from .._process.runtime import short_lock
from .._process.services import Services
from .._redis import batches
from .._redis.keys import Keys
from .._redis.scripts import Unavailable
from .._redis.store import Status, Store, public_message
from .._states import Phase

_POLL_INTERVAL = 0.25
_LONGEST_TICK = 0.5  # also how long a subscription outlasts its last reader
_LONGEST_GRACE = 2


class RemoteFeed(Feed):
    """Messages may be lost, repeated or out of order: what does not follow on is left to the log."""

    __slots__ = ("_lock", "heard", "lost_since", "report_at", "subscribed_in")

    def __init__(self, keys: Keys, text_id: str, start: int, now: float) -> None:
        super().__init__(keys, text_id, start)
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
        return status.text_id == self.text_id and (ended or status.length > max(self.end, self.logged))

    def take_status(self, status: Status) -> None:
        phase = status.phase
        if status.text_id != self.text_id:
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


class Watchdog:
    """Any thread may call it. The scheduler calls `_sweep`, and the answers come on a sender's thread."""

    def __init__(
        self, services: Services, store: Store, open_feeds: Callable[[], list[RemoteFeed]], *, polling: bool
    ) -> None:
        self._services = services
        self._store = store
        self._open_feeds = open_feeds
        self._polling = polling
        interval = services.options.watchdog_interval
        self._tick = min(interval, _POLL_INTERVAL) if polling else min(interval / 2, _LONGEST_TICK)
        self._patience = 0.0 if polling else interval - self._tick
        self._grace = min(services.options.lease / 2, _LONGEST_GRACE)
        self._stalled_at = -math.inf
        self._checking: set[RemoteFeed] = set()

    def watch(self, keys: Keys) -> None:
        if not self._services.scheduler.call_at(time.monotonic() + self._tick, self._sweep):
            raise LimitExceeded(keys.stream_id, "no thread can be started")

    def close(self) -> None:
        self._services.scheduler.call_at(0, self._sweep)

    def check(self, feed: RemoteFeed) -> None:
        self._checking.add(feed)
        self._store.follow(feed.keys, partial(self._take_answer, feed, time.monotonic(), feed.subscribed_in))

    def _sweep(self) -> float | None:
        now = time.monotonic()
        feeds = self._open_feeds()
        for feed in feeds:
            if now - feed.heard >= self._patience + self._services.options.lease and feed in self._checking:
                feed.finish(Phase.UNREACHABLE, cause=Unavailable("no answer came"))
            elif (now - feed.heard >= self._patience or now >= feed.report_at) and feed not in self._checking:
                self.check(feed)
        return now + self._tick if feeds else None

    def _take_answer(
        self, feed: RemoteFeed, asked_at: float, subscribed_in: int, answer: Status | Unavailable
    ) -> None:
        self._checking.discard(feed)
        if isinstance(answer, Status) and answer.stalled and not feed.has_missed(answer):
            answer, self._stalled_at = Unavailable("it is refusing the producer's writes"), time.monotonic()
        if isinstance(answer, Unavailable):
            feed.lost_since = 0.0
            if time.monotonic() - feed.heard >= self._patience + self._services.options.lease:
                feed.finish(Phase.UNREACHABLE, cause=answer)
            return
        feed.lost_since = (
            (feed.lost_since or asked_at) if answer.phase in (Phase.LOST, Phase.UNKNOWN) else 0.0
        )
        if feed.lost_since and asked_at < self._believed_at(feed, answer.phase):
            answer = answer._replace(phase=Phase.RUNNING, text_id=answer.text_id or feed.text_id)
        if answer.unsubscribed and not self._services.monitor.redis_down:
            self._store.client.note_missing_subscription(subscribed_in)
        if answer.unwatched_timeout:
            feed.report_at = asked_at + answer.unwatched_timeout / 3
        was_quiet = asked_at - feed.heard >= self._patience and not self._polling
        if was_quiet and feed.has_missed(answer):  # first, so that a reader who has the text finds it counted
            self._services.monitor.count("repairs")
        feed.take_status(answer)
        feed.heard = max(feed.heard, asked_at)

    def _believed_at(self, feed: RemoteFeed, phase: Phase) -> float:
        """When to believe that a stream is lost or unknown. Until then a live producer may put that right."""
        if phase is Phase.UNKNOWN:  # its producer would put it back at the next renewal
            return feed.lost_since + self._services.options.lease / 2
        # Right after an outage, the producer may not have renewed yet.
        return min(feed.lost_since, max(self._store.client.failed_at, self._stalled_at)) + self._grace
