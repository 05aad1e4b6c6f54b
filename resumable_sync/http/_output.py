"""Turns one text's chunks into what one client is sent. No I/O."""

from collections.abc import Callable

from .._following.positions import Position
from .._process.monitor import logger
from .._states import StreamState
from ._formats import EVENTS_MARK, Encoder, End, come_back, mark

POLL_MILLISECONDS = 250


class Output:
    """Adds the app's `render` and `resumableFetch`'s marks to a format's encoder."""

    def __init__(
        self,
        encoder: type[Encoder],
        render: Callable[[str], object] | None,
        stream_id: str,
        start: Position,
        last_event_id: str,
        *,
        marks: bool,
    ) -> None:
        """`last_event_id` is empty if the client has none of this text."""
        self.start = start
        self.is_resumed = bool(last_event_id)
        self.render_failed_at: int | None = None  # the offset of the chunk for which `render` raised
        self.encoder = encoder(last_event_id or start.cursor)
        self._render, self._stream_id, self._marks = render, stream_id, marks
        self._start_id = start.cursor + "".join(last_event_id.partition(EVENTS_MARK)[1:])
        self._has_sent_id = False

    def chunks(self, chunks: list[str], text_id: str, end: int) -> str:
        """`end` is the offset after the last chunk."""
        if self._render:
            text = self._rendered(self._render, chunks, text_id, end)
        else:
            text = self.encoder.chunks(chunks, text_id, end)
        self._has_sent_id = self._has_sent_id or "\nid: " in text
        if self._marks and text and self.encoder.can_be_resumed:
            held_back = self.encoder.held_back
            # A part of rendered text has no offset in the stream, so there is no position to mark.
            if not (self._render and (held_back or self.render_failed_at is not None)):
                text += mark(Position(text_id, end - held_back).cursor)
        return text

    def end(self, end: End, text_id: str, offset: int) -> str | None:
        """None if the format cannot tell of this ending, so that the connection must be dropped."""
        if end.state is not StreamState.DONE and not self._render:
            offset -= self.encoder.held_back  # if the text goes on later, that half event must be sent whole
        text = self.encoder.end(end, text_id, offset)
        return f"{text}{mark('end')}" if self._marks else text

    def come_back(self) -> str:
        return come_back(POLL_MILLISECONDS, "" if self._has_sent_id else self._start_id)

    def _rendered(self, render: Callable[[str], object], chunks: list[str], text_id: str, end: int) -> str:
        offset, out = end - sum(map(len, chunks)), []
        for chunk in chunks:
            try:
                if not isinstance(text := render(chunk), str):
                    raise TypeError(f"render must return a str, not {type(text).__name__}")
            except Exception:
                logger.exception("render failed for stream %r", self._stream_id)
                self.render_failed_at = offset
                break
            offset += len(chunk)
            if text:
                out.append(self.encoder.rendered(str.__str__(text), text_id, offset - len(chunk), offset))
        return "".join(out)
