"""The generator that users read."""

from collections.abc import Generator
from operator import length_hint
from types import TracebackType
from typing import Any, Self

from .follower import Follower


class StreamReader(Generator[str, None, None]):
    """Yields a stream's chunks: first what exists, then the rest as it comes.

    It ends cleanly only after the whole text of a done stream. Closing it never stops the producer.
    Any other ending raises, after the last chunk: `StreamFailed`, `StreamCancelled`, `ProducerLost`,
    `StreamRestarted`, `StreamExpired`, or `BackendUnavailable` after a `lease` without Redis.
    """

    __slots__ = ("__weakref__", "_ahead", "_batch", "_counted", "_follower", "_ready", "_uncounted")

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        # The offset is worked out only when asked for: most readers never ask.
        self._batch: list[str] = []
        self._ahead = self._ready = iter(self._batch)  # `close` empties only the second, to keep the offset
        self._counted = self._uncounted = 0  # chunks of the batch that are passed; characters after them

    @property
    def offset(self) -> int:
        """How many characters have been passed, skipped ones included."""
        if batch := self._batch:
            passed = len(batch) - length_hint(self._ahead)
            if self._counted:
                self._uncounted -= sum(map(len, batch[self._counted : passed]))
            else:
                self._uncounted = sum(map(len, batch[passed:]))
            self._counted = passed
        return self._follower.state.offset - self._uncounted

    @property
    def cursor(self) -> str:
        """Where this reader stands, for `resume_existing_stream(after=...)`. Opaque and URL-safe."""
        return self._follower.state.position_at(self.offset).cursor

    def __next__(self) -> str:
        for chunk in self._ready:
            return chunk
        if chunks := self._follower.pull():
            self._batch, self._ahead, self._counted = chunks, iter(chunks), 0
            self._ready = self._ahead
            if self._follower.is_open:  # asked last, since another thread may close it at any time
                return next(self._ahead)
            self.close()
        raise StopIteration

    def send(self, value: None) -> str:
        """The same as `next`."""
        return next(self)

    def throw(self, typ: Any, val: Any = None, tb: TracebackType | None = None) -> str:
        """Close the reader, and raise the exception, as a generator would."""
        self.close()
        return super().throw(typ, val, tb)

    def close(self) -> None:
        """Stop reading. The stream goes on."""
        self._follower.close()
        self._ready = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
