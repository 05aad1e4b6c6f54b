"""A response's bytes."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn, Self

from .._errors import (
    BackendUnavailable,
    LimitExceeded,
    ProducerLost,
    ResumableStreamError,
    StreamCancelled,
    StreamExpired,
    StreamFailed,
    StreamInterrupted,
    StreamNotFound,
    StreamRestarted,
)
from .._following.follower import Follower
from .._following.positions import Position
from .._process.monitor import logger
from .._states import StreamState
from . import _held
from ._formats import EVENTS_MARK, Encoder, End, come_back, mark
from ._recovery import Recovering

_STATES: dict[type, StreamState] = {StreamFailed: StreamState.FAILED, StreamCancelled: StreamState.CANCELLED}
POLL_MILLISECONDS = 250


class Settings(NamedTuple):
    encoder: type[Encoder]
    heartbeat: float | None
    render: Callable[[str], object] | None
    reconnects: bool  # the client comes back if the response closes without an end
    recovery: Recovering | None
    last_event_id: str  # as the client has it, though the text may have gone on under another life
    marks: bool  # the client is `resumableFetch`, which cannot start over


class Body:
    """A class and not a generator, whose `close` would do nothing before the first item."""

    def __init__(
        self,
        follower: Follower,
        reopen: Callable[[Position], Follower],
        settings: Settings,
        opening: str,
        *,
        reset: bool,
    ) -> None:
        self.on_handover: list[Callable[[], object]] = []  # run once, when the server takes the response
        self._reopen = reopen
        self._render, self._encoder_class = settings.render, settings.encoder
        self._reconnects, self._recovery = settings.reconnects, settings.recovery
        self._marks = settings.marks
        self._heartbeat = settings.heartbeat if settings.encoder.heartbeat else None
        self._beat = settings.encoder.heartbeat if settings.heartbeat else ""
        self._beat_at = time.monotonic() + (self._heartbeat or 0)
        self._closed = self._render_failed = False
        self._follower = follower
        self._pull: Callable[[float | None], list[str] | None] = follower.pull
        self._begin_text(
            settings.last_event_id.partition(EVENTS_MARK)[0] if reset else settings.last_event_id
        )
        # Servers send the headers with the first item, so there is one before the first chunk.
        self._opening: str | None = opening + (
            self._encoder.reset(follower.state.life) if reset else self._beat
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        text = self._opening
        if text is None:
            try:
                chunks = self._pull(self._heartbeat)
                text = (chunks and self._encode(chunks)) or self._no_text(chunks)
            except ResumableStreamError as error:
                text = self._interrupt(error)
        else:
            self._opening = None
            self._hand_over()
        return text.encode("utf-8", "replace")  # a lone surrogate becomes "?", which keeps the count

    def close(self) -> None:
        self._closed, self._opening = True, None
        self._follower.close()
        _held.release(self)
        self._hand_over()

    @property
    def start(self) -> Position:
        return self._start

    @property
    def waits(self) -> bool:
        """False for a poll, which sends what is ready and closes."""
        return self._follower.waits

    def give_way(self) -> None:
        """Send what is ready, tell the client to come back, and close. Any thread may call it."""
        self._follower.stop_waiting()

    def on_stopping(self, *, out_of_time: bool) -> None:
        if out_of_time or (self._reconnects and not self._follower.is_local):
            self.give_way()

    def has_news(self, told: StreamState | None) -> bool:
        """For a stream that has ended, before the first item: whether it has more text, or another ending."""
        text = ""
        try:
            while not text and (chunks := self._pull(0)):
                text = self._encode(chunks)
        except (ProducerLost, StreamFailed, StreamCancelled) as error:
            return told not in (None, _STATES.get(type(error), StreamState.LOST))
        except ResumableStreamError:
            return False
        self._opening = f"{self._opening}{text}"
        return bool(text or told)

    def wait_for_replay(self, length: int) -> None:
        """Before the first item: hold this much text back until it is clear that a recovery keeps it."""
        self._pull = partial(self._pull_after_replay, length)

    def _pull_after_replay(self, length: int, timeout: float | None) -> list[str] | None:
        try:
            while (chunks := self._follower.pull(timeout)) and self._follower.state.offset <= length:
                pass
            if chunks == [] or self._closed:
                return chunks
        except ProducerLost:
            with suppress(StreamRestarted):
                if self._recovered(lost=True):  # the next attempt may replace it too
                    self.wait_for_replay(length)
                    return []
        except StreamInterrupted:
            pass  # the next follower meets the same ending, or the new text
        self._follower.close()
        self._follow_again(Position())
        self._begin_text()
        return self._pull(timeout)

    def _hand_over(self) -> None:
        while self.on_handover:
            self.on_handover.pop(0)()

    def _begin_text(self, last_event_id: str = "") -> None:
        state = self._follower.state
        self._start = Position(state.life, 0) if state.position == Position() else state.position
        self._events_had = "".join(last_event_id.partition(EVENTS_MARK)[1:])
        self._encoder = self._encoder_class(last_event_id or self._start.cursor)
        self._has_sent, self._has_cursor = False, bool(last_event_id)

    def _follow_again(self, position: Position) -> None:
        waits = self._follower.waits
        self._follower = self._reopen(position)
        self._pull = self._follower.pull
        if not waits:
            self.give_way()

    def _recovered(self, *, lost: bool) -> bool:
        """At the stream's end: whether there is reason to look at it again, which this then does."""
        if not (recovery := self._recovery) or not (lost or self._follower.state.unsaved):
            return False
        try:
            if recovery.at_end(self._follower, lost=lost):
                self._follow_again(self._follower.state.position)
                return True
        except (BackendUnavailable, LimitExceeded, StreamRestarted):
            if lost:
                raise
            return False  # only a save was to be tried, and the ending stands without it
        except ResumableStreamError:  # the stream has gone
            return False
        if self._reconnects and recovery.may_get_further(lost=lost):
            raise BackendUnavailable(self._follower.keys.stream_id, "its end may change")  # so ask again
        return False

    def _encode(self, chunks: list[str]) -> str:
        state = self._follower.state
        if self._render:
            text = self._rendered(self._render, chunks, state.life, state.offset)
        else:
            text = self._encoder.chunks(chunks, state.life, state.offset)
        self._has_sent = self._has_sent or "\nid: " in text
        if self._marks and text and self._encoder.can_be_resumed:
            held_back = self._encoder.held_back
            if not (self._render and (held_back or self._render_failed)):  # its lengths are not the stream's
                text += mark(Position(state.life, state.offset - held_back).cursor)
        return text

    def _rendered(self, render: Callable[[str], object], chunks: list[str], life: str, end: int) -> str:
        offset, out = end - sum(map(len, chunks)), []
        for chunk in chunks:
            try:
                if not isinstance(text := render(chunk), str):
                    raise TypeError(f"render must return a str, not {type(text).__name__}")
            except Exception:  # it ends this response after the chunks before it, and leaves the stream alone
                logger.exception("render failed for stream %r", stream_id := self._follower.keys.stream_id)
                self._render_failed = True
                self._pull = partial(_raise, StreamFailed(stream_id, "render failed", offset))
                break
            offset += len(chunk)
            if text:
                out.append(self._encoder.rendered(str.__str__(text), life, offset - len(chunk), offset))
        return "".join(out)

    def _no_text(self, chunks: list[str] | None) -> str:
        """What to send after a pull that gave nothing to send."""
        while chunks:  # half an event is held back, and is no sign of life for the client
            chunks = self._pull(self._heartbeat and max(self._beat_at - time.monotonic(), 0))
            if chunks and (text := self._encode(chunks)):
                return text
        if chunks is not None and self._follower.waits:
            self._beat_at = time.monotonic() + (self._heartbeat or 0)
            return self._beat
        if self._closed:  # which is no ending of the stream's
            raise StopIteration
        state = self._follower.state
        if chunks is None and self._recovered(lost=False):
            return self._beat
        if chunks is None:
            text = self._end(End(StreamState.DONE, None, state.unsaved), state.offset) or ""
        elif self._reconnects:
            text = self._come_back()
        else:
            raise BackendUnavailable(self._follower.keys.stream_id, "this worker is stopping")
        self.close()
        if not text:
            raise StopIteration
        return text

    def _come_back(self) -> str:
        return come_back(POLL_MILLISECONDS, "" if self._has_sent else self._start.cursor + self._events_had)

    def _end(self, end: End, offset: int) -> str | None:
        text = self._encoder.end(end, self._follower.state.life, offset)
        return f"{text}{mark('end')}" if self._marks else text

    def _interrupt(self, error: ResumableStreamError) -> str:
        if self._closed:  # the ending has been sent, and the follower repeats it
            raise StopIteration
        try:
            ended = (
                isinstance(error, ProducerLost | StreamFailed | StreamCancelled) and self._follower.has_ended
            )
            if ended and self._recovered(lost=isinstance(error, ProducerLost)):
                return self._beat
        except ResumableStreamError as another:
            error = another
        # A worker that was killed may have shown this client text that it never stored.
        has_too_much = self._has_cursor and self._follower.state.past_the_text
        if (
            (has_too_much or isinstance(error, StreamRestarted))
            and self._encoder.event_source
            and not self._marks
        ):
            try:
                self._follow_again(Position())
                self._begin_text()
                return self._encoder.reset(self._follower.state.life)
            except StreamNotFound:
                error = StreamCancelled(error.stream_id)
            except StreamExpired as another:
                error = error if has_too_much else another
            except ResumableStreamError as another:
                error = another
        text: str | None
        # After a restart, the next request of `resumableFetch` is told whether its position still holds.
        if isinstance(error, BackendUnavailable | LimitExceeded | StreamRestarted) and self._reconnects:
            text = self._come_back()
        elif isinstance(error, BackendUnavailable | LimitExceeded | StreamRestarted):
            text = self._encoder.broken("restarted" if isinstance(error, StreamRestarted) else "unavailable")
        else:
            state, message = self._follower.state, getattr(error, "message", None)
            offset = error.offset if isinstance(error, StreamFailed) else state.offset
            end = End(_STATES.get(type(error), StreamState.LOST), message, state.unsaved)
            # The text may yet go on, and then a half event that was dropped here must be sent whole.
            text = self._end(end, offset - (0 if self._render else self._encoder.held_back))
        self.close()
        if text is None:
            raise error  # the server drops the connection, and the client sees that the text is cut
        return text


def _raise(error: Exception, timeout: float | None) -> NoReturn:
    raise error
