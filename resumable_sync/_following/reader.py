"""The generator that users read."""

from collections.abc import Generator
from types import TracebackType
from typing import Any, Self

from .positions import Position
from .track import Track


class StreamReader(Generator[str, None, None]):
    """Yields a stream's chunks: first what exists, then the rest as it comes.

    It ends cleanly only after the whole text of a done stream. Closing it never stops the producer.
    """

    __slots__ = ("__weakref__", "_ahead", "_offset", "_track")

    def __init__(self, track: Track) -> None:
        self._track = track
        self._ahead: list[str] = []  # the next chunks, last first
        self._offset = 0

    @property
    def offset(self) -> int:
        """How many characters have been passed, skipped ones included."""
        return self._offset if self._track.begun else self._track.offset

    @property
    def cursor(self) -> str:
        """Where this reader stands, for `resume_existing_stream(after=...)`. Opaque and URL-safe."""
        track = self._track
        return (Position(track.life, self._offset) if track.begun else track.start).cursor

    def __next__(self) -> str:
        ahead = self._ahead
        if not ahead:
            chunks = self._track.pull()
            if chunks is None:
                raise StopIteration
            if len(chunks) == 1:
                self._offset = self._track.offset
                return chunks[0]
            self._offset = self._track.offset - len("".join(chunks))
            self._ahead = ahead = chunks[::-1]
        chunk = ahead.pop()
        self._offset += len(chunk)
        return chunk

    def send(self, value: None) -> str:
        return next(self)

    def throw(self, typ: Any, val: Any = None, tb: TracebackType | None = None) -> str:
        self.close()
        return super().throw(typ, val, tb)

    def close(self) -> None:
        self._ahead = []
        self._track.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
