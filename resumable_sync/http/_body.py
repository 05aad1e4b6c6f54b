"""A response's bytes."""

import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Self

from .._errors import (
    BackendUnavailable,
    ResumableStreamError,
    StreamCancelled,
    StreamFailed,
    StreamNotFound,
    StreamRestarted,
)
from .._following.follower import Follower
from .._process.monitor import logger
from .._states import StreamState
from ._formats import Encoder, End

_STATES: dict[type, StreamState] = {StreamFailed: StreamState.FAILED, StreamCancelled: StreamState.CANCELLED}


class Body:
    """A class and not a generator, whose `close` would do nothing before the first item."""

    def __init__(
        self,
        follower: Follower,
        reopen: Callable[[], Follower],
        encoder_class: type[Encoder],
        heartbeat: float | None,
        *,
        reset: bool,
        render: Callable[[str], object] | None,
    ) -> None:
        self.on_handover: list[Callable[[], object]] = []  # run once, when the server takes the response
        self._reopen = reopen
        self._render = render
        self._encoder_class = encoder_class
        self._heartbeat = heartbeat if encoder_class.heartbeat else None
        self._beat_at = time.monotonic() + (self._heartbeat or 0)
        self._closed = False
        self._follow(follower)
        # Servers send the headers with the first item, so there is one before the first chunk.
        self._opening: str | None = (
            self._encoder.reset(self._follower.state.life) if reset else encoder_class.heartbeat
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        text = self._opening
        if text is None:
            state = self._follower.state
            try:
                chunks = self._pull(self._heartbeat)
                text = (chunks and self._encode(chunks, state.life, state.offset)) or self._no_text(chunks)
            except ResumableStreamError as error:
                text = self._interrupt(error)
        else:
            self._opening = None
            self._hand_over()
        return text.encode("utf-8", "replace")  # a lone surrogate becomes "?", which keeps the count

    def close(self) -> None:
        self._closed, self._opening = True, None
        self._follower.close()
        self._hand_over()

    def _hand_over(self) -> None:
        while self.on_handover:
            self.on_handover.pop(0)()

    def _follow(self, follower: Follower) -> None:
        self._follower = follower
        self._pull: Callable[[float | None], list[str] | None] = follower.pull
        self._encoder = self._encoder_class()

    def _encode(self, chunks: list[str], life: str, end: int) -> str:
        if not self._render:
            return self._encoder.chunks(chunks, life, end)
        offset, out = end - sum(map(len, chunks)), []
        for chunk in chunks:
            try:
                if not isinstance(text := self._render(chunk), str):
                    raise TypeError(f"render must return a str, not {type(text).__name__}")
            except Exception:  # it ends this response after the chunks before it, and leaves the stream alone
                logger.exception("render failed for stream %r", stream_id := self._follower.keys.stream_id)
                self._pull = partial(_raise, StreamFailed(stream_id, "render failed", offset))
                break
            offset += len(chunk)
            if text:
                out.append(self._encoder.rendered(str.__str__(text), life, offset))
        return "".join(out)

    def _no_text(self, chunks: list[str] | None) -> str:
        """What to send after a pull that gave nothing to send."""
        follower = self._follower
        while chunks:  # half an event is held back, and is no sign of life for the client
            chunks = self._pull(self._heartbeat and max(self._beat_at - time.monotonic(), 0))
            if chunks and (text := self._encode(chunks, follower.state.life, follower.state.offset)):
                return text
        if chunks is not None:
            self._beat_at = time.monotonic() + (self._heartbeat or 0)
            return self._encoder.heartbeat
        if self._closed:  # which is no ending of the stream's
            raise StopIteration
        state = follower.state
        text = self._encoder.end(End(StreamState.DONE, None, state.unsaved), state.life, state.offset) or ""
        self.close()
        if not text:
            raise StopIteration
        return text

    def _interrupt(self, error: ResumableStreamError) -> str:
        if self._closed:  # the ending has been sent, and the follower repeats it
            raise StopIteration
        if isinstance(error, StreamRestarted) and self._encoder.event_source:
            try:
                self._follow(self._reopen())
                return self._encoder.reset(self._follower.state.life)
            except StreamNotFound:
                error = StreamCancelled(error.stream_id)
            except ResumableStreamError as another:
                error = another
        if isinstance(error, BackendUnavailable | StreamRestarted):
            text = self._encoder.broken("restarted" if isinstance(error, StreamRestarted) else "unavailable")
        else:
            state, message = self._follower.state, getattr(error, "message", None)
            offset = error.offset if isinstance(error, StreamFailed) else state.offset
            end = End(_STATES.get(type(error), StreamState.LOST), message, state.unsaved)
            text = self._encoder.end(end, state.life, offset)
        self.close()
        if text is None:
            raise error  # the server drops the connection, and the client sees that the text is cut
        return text


def _raise(error: Exception, timeout: float | None) -> NoReturn:
    raise error
