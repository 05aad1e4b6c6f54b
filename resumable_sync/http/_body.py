"""A response's bytes."""

import time
from collections.abc import Callable
from typing import Self

from .._errors import (
    BackendUnavailable,
    ResumableStreamError,
    StreamCancelled,
    StreamFailed,
    StreamNotFound,
    StreamRestarted,
)
from .._following.reader import StreamReader
from .._states import StreamState
from ._formats import Encoder

_STATES: dict[type, StreamState] = {StreamFailed: StreamState.FAILED, StreamCancelled: StreamState.CANCELLED}


class Body:
    """A class and not a generator, whose `close` would do nothing before the first item."""

    def __init__(
        self,
        reader: StreamReader,
        reopen: Callable[[], StreamReader],
        encoder_class: type[Encoder],
        heartbeat: float | None,
        *,
        reset: bool,
    ) -> None:
        self.on_handover: list[Callable[[], object]] = []  # run once, when the server takes the response
        self._reopen = reopen
        self._encoder_class = encoder_class
        self._heartbeat = heartbeat if encoder_class.heartbeat else None
        self._closed = False
        self._follow(reader)
        # Servers send the headers with the first item, so there is one before the first chunk.
        self._opening: str | None = self._encoder.reset() if reset else encoder_class.heartbeat

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if self._closed:
            raise StopIteration
        if (text := self._opening) is not None:
            self._opening = None
            self._hand_over()
            return text.encode()
        try:
            text = self._next_text()
        except ResumableStreamError as error:
            text = self._interrupt(error)
        return text.encode("utf-8", "replace")  # a lone surrogate becomes "?", which keeps the count

    def close(self) -> None:
        self._closed = True
        self._track.close()
        self._hand_over()

    def _hand_over(self) -> None:
        while self.on_handover:
            self.on_handover.pop(0)()

    def _follow(self, reader: StreamReader) -> None:
        self._track = reader._track
        self._encoder = self._encoder_class(self._track.life)

    def _next_text(self) -> str:
        track, patience, deadline = self._track, self._heartbeat, 0.0
        while chunks := track.pull(patience):
            self._encoder.life = track.life  # it can change until the first chunk
            if text := self._encoder.chunks(chunks, track.offset):
                return text
            if self._heartbeat:  # half an event is held back, and is no sign of life for the client
                deadline = deadline or time.monotonic() + self._heartbeat
                patience = deadline - time.monotonic()
        if chunks is not None:
            return self._encoder.heartbeat
        if self._closed:  # by another thread, which is no ending of the stream's
            raise StopIteration
        text = self._encoder.end(StreamState.DONE, track.offset) or ""
        self.close()
        if not text:
            raise StopIteration
        return text

    def _interrupt(self, error: ResumableStreamError) -> str:
        if isinstance(error, StreamRestarted) and self._encoder.event_source:
            try:
                self._follow(self._reopen())
                return self._encoder.reset()
            except StreamNotFound:
                error = StreamCancelled(error.stream_id)
            except ResumableStreamError as another:
                error = another
        if isinstance(error, BackendUnavailable | StreamRestarted):
            text = self._encoder.broken("restarted" if isinstance(error, StreamRestarted) else "unavailable")
        else:
            text = self._encoder.end(_STATES.get(type(error), StreamState.LOST), self._track.offset)
        self.close()
        if text is None:
            raise error  # the server drops the connection, and the client sees that the text is cut
        return text
