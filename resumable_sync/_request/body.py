"""Reads a request's body ahead, for a source that asks for it after the connection has gone."""

import io
from typing import IO, Any

KEPT_BYTES = 2**20


def read_ahead(stream: IO[bytes]) -> IO[bytes]:
    """A stream with the same bytes. If there are at most `KEPT_BYTES`, it needs the connection no more."""
    start = bytearray()
    while len(start) <= KEPT_BYTES:
        if not (piece := stream.read(64 * 1024)):
            return io.BytesIO(start)
        start += piece
    return io.BufferedReader(_Continued(io.BytesIO(start), stream))


class _Continued(io.RawIOBase):
    def __init__(self, start: IO[bytes], rest: IO[bytes]) -> None:
        self._start = start
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)
