"""The feed of a stream that is produced here. No I/O or lock: its producer holds one to change it."""

import time

from .._feed import SEGMENT_CHUNKS, Feed, unpacked
from .._redis.keys import Keys
from .._redis.store import Claim, offsets
from .surrogates import SurrogateJoiner, has_half

_CHUNK_BYTES = 64  # what Python spends on a str beyond its characters


class LocalFeed(Feed):
    __slots__ = ("_held", "_limit", "_room_until", "first_chunk_at", "replaced")

    def __init__(self, keys: Keys, claim: Claim, limit: int, earlier: list[str]) -> None:
        """`earlier` is all of the text that the claim has kept, or empty if that is left to the log."""
        length = offsets(claim.head)[0]
        super().__init__(
            keys, claim.text_id, 0 if earlier else length, keeps_all=claim.terms.has_on_end or bool(earlier)
        )
        self.replaced = claim.replaced  # readers may have seen an earlier text of this stream
        # Text that was stored under a higher limit is kept whole.
        self._limit = max(limit, length, sum(map(len, earlier)))
        self._held = ""  # a chunk that ends in half a character, and waits for the other half
        self.first_chunk_at, self._room_until = 0.0, -1
        for chunk in earlier:
            self.add(chunk, joined=True)
        self.first_chunk_at, self._room_until = 0.0, -1  # so that the first new chunk notes its time

    def chunks(self) -> list[str]:
        return [chunk for _, chunks in self.segments for chunk in unpacked(chunks)]

    def add(self, chunk: str, joined: bool = False) -> bool:
        """Returns False if the text would be too long."""
        if (self._held or (not chunk.isascii() and has_half(chunk))) and not joined:
            return self._add_joined(chunk)
        size = len(chunk)
        if self.end + size > self._room_until or len(self.tail) >= SEGMENT_CHUNKS:
            if self.end + size > self._limit:
                return False
            self.first_chunk_at = self.first_chunk_at or time.monotonic()
            if self.tail:
                self.start_segment()
            self._room_until = min(self.full_at, self._limit)
        # Keep these lines together. Celery's soft time limit can raise at any call, but not between them.
        self._held = ""  # a held chunk is always the next to be added
        self.end += size
        self.tail.append(chunk)
        return True

    def add_held(self) -> None:
        """Add the chunk that was held for a character's second half, which will not come now."""
        if self._held:
            self.add(self._held, joined=True)

    def bytes_from(self, offset: int) -> int:
        """An estimate of the memory that the full segments from there on take."""
        total, segments = 0, self.segments
        for n in range(len(segments) - 1, 0, -1):
            (start, chunks), end = segments[n - 1], segments[n][0]
            if end <= offset:
                break
            if isinstance(chunks, bytes):
                total += len(chunks)
            else:
                total += (end - start) * (1 if chunks[-1].isascii() else 3) + len(chunks) * _CHUNK_BYTES
        return total

    def _add_joined(self, chunk: str) -> bool:
        joiner = SurrogateJoiner(self._held)
        if not all(self.add(each, joined=True) for each in joiner.push(chunk)):
            return False
        if self.end + len(joiner.held) > self._limit:  # refused now, so that a held chunk always fits
            return False
        self._held = joiner.held
        return True
