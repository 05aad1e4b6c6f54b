"""A stream's recent text, under one text id, shared by the readers in this process.

One party at a time adds text, and readers take no lock: a segment's list only grows, and the tuple of
segments is replaced whole. Text is added before the length or ending that speaks of it, so a reader
looks at those first and at the text second. Text can be forgotten at any time, so it looks at `oldest` last.
"""

import time
from bisect import bisect_right
from itertools import accumulate
from operator import itemgetter

from ._process.runtime import Wakeup
from ._redis import batches
from ._redis.batches import BATCH_CHARACTERS
from ._redis.keys import Keys
from ._states import Phase

SEGMENT_CHUNKS = 2048
WINDOW_SEGMENTS = 8

_start = itemgetter(0)

Chunks = list[str] | bytes  # as a list, short chunks take over ten times the memory of one packed batch


def unpacked(chunks: Chunks) -> list[str]:
    return chunks if isinstance(chunks, list) else batches.chunks_of(*batches.parse(chunks)[3:])


def _packed(chunks: Chunks) -> Chunks:
    return chunks if isinstance(chunks, bytes) or len(chunks) < 2 else batches.encode("", 0, chunks)[0]


class Feed:
    """Text in segments, each with the offset at which it starts; and the ending, once there is one."""

    __slots__ = (
        "awaited",
        "cause",
        "end",
        "ending",
        "full_at",
        "keeps_all",
        "keys",
        "logged",
        "message",
        "segments",
        "tail",
        "text_id",
        "unsaved",
        "wakeups",
        "woken_at",
    )

    def __init__(self, keys: Keys, text_id: str, start: int = 0, *, keeps_all: bool = False) -> None:
        self.keys = keys
        self.keeps_all = keeps_all  # for `on_end`: old segments are packed, and not forgotten
        self.text_id = text_id
        self.tail: list[str] = []
        self.segments: tuple[tuple[int, Chunks], ...] = ((start, self.tail),)
        self.end = start
        self.full_at = start + BATCH_CHARACTERS
        self.logged = start  # Redis is known to have this much, which may be past `end`
        self.ending: Phase | None = None
        self.cause: BaseException | None = None
        self.message: str | None = None  # of a PublicError
        self.unsaved = False  # at the ending, an `on_end` had not returned
        self.wakeups: set[Wakeup] = set()
        self.awaited = False  # a reader has looked since the last wake-up was arranged
        self.woken_at = 0.0

    @classmethod
    def of_text(cls, keys: Keys, text_id: str, text: str) -> "Feed":
        feed = cls(keys, text_id)
        for start in range(0, len(text), BATCH_CHARACTERS):
            feed.tail = [text[start : start + BATCH_CHARACTERS]]
            feed.segments = (*feed.segments, (start, feed.tail))
        feed.end = len(text)
        return feed

    @property
    def oldest(self) -> int:
        """Where the text in memory starts. What lies before is left to the log."""
        return self.segments[0][0]

    def start_segment(self) -> None:
        end, tail = self.end, list[str]()
        segments: tuple[tuple[int, Chunks], ...] = (*self.segments, (end, tail))
        if self.keeps_all and (old := len(segments) - WINDOW_SEGMENTS - 1) >= 0:
            start, chunks = segments[old]
            segments = (*segments[:old], (start, _packed(chunks)), *segments[old + 1 :])
        self.segments, self.tail, self.full_at = segments, tail, end + BATCH_CHARACTERS

    def forget_before(self, offset: int) -> None:
        """Forget the old segments that end before `offset`. The log has the text up to there."""
        segments = self.segments
        stale = max(
            len(segments) - WINDOW_SEGMENTS,
            bisect_right(segments, segments[-1][0] - WINDOW_SEGMENTS * BATCH_CHARACTERS, key=_start),
        )
        count = min(stale, bisect_right(segments, offset, key=_start) - 1)
        if count > 0 and not self.keeps_all:
            self.segments = segments[count:]

    def skip_to(self, offset: int) -> None:
        """Carry on at `offset`, and leave what lies before it to the log."""
        tail: list[str] = []
        self.segments, self.tail = ((offset, tail),), tail
        self.end, self.full_at = offset, offset + BATCH_CHARACTERS

    def finish(
        self,
        ending: Phase,
        length: int = 0,
        cause: BaseException | None = None,
        message: str | None = None,
        unsaved: bool = False,
    ) -> None:
        if self.ending is None:
            self.logged = max(self.logged, length)
            self.cause, self.message, self.unsaved = cause, message, unsaved
            self.ending = ending
            self.wake()

    def wake(self) -> None:
        self.awaited, self.woken_at = False, time.monotonic()
        for wakeup in list(self.wakeups):
            wakeup.set()


class FeedCursor:
    """Reads a feed, quickest from where it last stopped. It holds on to one segment at most."""

    __slots__ = ("_chunks", "_feed", "_index", "offset")

    def __init__(self, feed: Feed) -> None:
        start, tail = feed.segments[-1]
        self._feed, self._chunks, self._index = feed, unpacked(tail), 0
        self.offset = start  # after the last chunk that it gave

    def take(self, offset: int) -> list[str]:
        """Chunks from `offset` to the end of one segment."""
        if offset == self.offset:
            chunks = self._chunks
            growing = chunks is self._feed.tail  # asked first: a segment that was closed by then is whole
            taken = chunks[self._index :]
            if taken or growing:  # a join is quicker than a sum of lengths
                self._index, self.offset = self._index + len(taken), offset + len("".join(taken))
                return taken
        return self._seek(offset)

    def _seek(self, offset: int) -> list[str]:
        segments = self._feed.segments
        found = bisect_right(segments, offset, key=_start)
        if not found:
            return []
        start, chunks = segments[found - 1][0], unpacked(segments[found - 1][1])
        seen = chunks[:]
        taken, missing = drop(seen, offset - start)
        if not missing:
            self._chunks, self._index, self.offset = chunks, len(seen), offset + len("".join(taken))
        return taken


def drop(chunks: list[str], characters: int) -> tuple[list[str], int]:
    """The chunks without their first `characters`, and how many of those they were short of."""
    if not characters:
        return chunks, 0
    starts = list(accumulate(map(len, chunks), initial=0))
    if characters >= starts[-1]:
        return [], characters - starts[-1]
    index = bisect_right(starts, characters) - 1
    return [chunks[index][characters - starts[index] :], *chunks[index + 1 :]], 0
