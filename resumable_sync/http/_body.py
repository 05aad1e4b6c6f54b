"""A response's body: follows the stream, across recoveries, until the response is to end."""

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
from .._following.positions import Position
from .._following.reader import Follower
from .._states import StreamState
from . import _held
from ._formats import EVENTS_MARK, Encoder, End
from ._outcomes import Action, Client, decide
from ._output import Output
from ._recovery import Recovering

_ENDINGS = ProducerLost, StreamFailed, StreamCancelled


class Settings(NamedTuple):
    encoder: type[Encoder]
    heartbeat: float | None
    render: Callable[[str], object] | None
    client: Client
    recovery: Recovering | None
    last_event_id: str  # as the client has it, though the text may have gone on under another text id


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
        self._settings, self._client = settings, settings.client
        self._heartbeat = settings.heartbeat if settings.encoder.heartbeat else None
        self._beat = settings.encoder.heartbeat if settings.heartbeat else ""
        self._beat_at = time.monotonic() + (self._heartbeat or 0)
        self._closed = False
        self._follower = follower
        self._pull: Callable[[float | None], list[str] | None] = follower.pull
        self._begin_text(
            settings.last_event_id.partition(EVENTS_MARK)[0] if reset else settings.last_event_id
        )
        # Servers send the headers with the first item, so there is one before the first chunk.
        self._opening: str | None = opening + (
            self._output.encoder.reset(follower.state.text_id) if reset else self._beat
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
                text = self._stop_following(error)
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
        return self._output.start

    @property
    def waits(self) -> bool:
        """False for a poll, which sends what is ready and closes."""
        return self._follower.waits

    def give_way(self) -> None:
        """Send what is ready, tell the client to come back, and close. Any thread may call it."""
        self._follower.stop_waiting()

    def on_stopping(self, *, out_of_time: bool) -> None:
        if out_of_time or (self._client.reconnects and not self._follower.is_local):
            self.give_way()

    def has_news(self, told: StreamState | None) -> bool:
        """For a stream that has ended, before the first item: whether it has more text, or another ending."""
        text = ""
        try:
            while not text and (chunks := self._pull(0)):
                text = self._encode(chunks)
        except _ENDINGS as error:
            return told not in (None, decide(error, self._client, has_begun=True))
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
        state, settings = self._follower.state, self._settings
        start = Position(state.text_id, 0) if state.position == Position() else state.position
        self._output = Output(
            settings.encoder,
            settings.render,
            self._follower.keys.stream_id,
            start,
            last_event_id,
            marks=self._client.marks,
        )

    def _follow_again(self, position: Position) -> None:
        waits = self._follower.waits
        self._follower = self._reopen(position)
        self._pull = self._follower.pull
        if not waits:
            self.give_way()

    def _recovered(self, *, lost: bool) -> bool:
        """At the stream's end: whether there is reason to look at it again, which this then does."""
        if not (recovery := self._settings.recovery) or not (lost or self._follower.state.unsaved):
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
        if self._client.reconnects and recovery.may_get_further(lost=lost):
            raise BackendUnavailable(self._follower.keys.stream_id, "its end may change")  # so ask again
        return False

    def _encode(self, chunks: list[str]) -> str:
        state = self._follower.state
        text = self._output.chunks(chunks, state.text_id, state.offset)
        if (offset := self._output.render_failed_at) is not None:  # only this response fails, not the stream
            self._pull = partial(_raise, StreamFailed(self._follower.keys.stream_id, "render failed", offset))
        return text

    def _no_text(self, chunks: list[str] | None) -> str:
        """What to send after a pull that gave nothing to send."""
        while chunks:  # only half an event has come, so the heartbeat is still due at its old time
            chunks = self._pull(self._heartbeat and max(self._beat_at - time.monotonic(), 0))
            if chunks and (text := self._encode(chunks)):
                return text
        if chunks is not None and self._follower.waits:
            self._beat_at = time.monotonic() + (self._heartbeat or 0)
            return self._beat
        if chunks is None:
            return self._stop_following(None)
        # It is giving way. A client that reconnects gets the rest from its next request.
        raise BackendUnavailable(self._follower.keys.stream_id, "this worker is stopping")

    def _stop_following(self, error: ResumableStreamError | None) -> str:
        """What to send when the follower has no more. `error` is None after the whole of a done text."""
        if self._closed:  # The server closed the response, or its end was sent. Send no end event.
            raise StopIteration
        try:
            has_ended = error is None or (isinstance(error, _ENDINGS) and self._follower.has_ended)
            if has_ended and self._recovered(lost=isinstance(error, ProducerLost)):
                return self._beat
        except ResumableStreamError as another:
            error = another
        # A worker that was killed may have shown this client text that it never stored.
        has_too_much = self._output.is_resumed and self._follower.state.past_the_text
        if decide(error, self._client, has_begun=True) is Action.START_OVER or (
            has_too_much and self._client.starts_over
        ):
            try:
                self._follow_again(Position())
                self._begin_text()
                return self._output.encoder.reset(self._follower.state.text_id)
            except StreamNotFound as missing:
                error = StreamCancelled(missing.stream_id)
            except ResumableStreamError as another:
                error = error if has_too_much and isinstance(another, StreamExpired) else another
        text = self._last_text(error)
        self.close()
        if text is None and error:
            raise error  # the server drops the connection, and the client sees that the text is cut
        if not text:
            raise StopIteration
        return text

    def _last_text(self, error: ResumableStreamError | None) -> str | None:
        state, action = (
            self._follower.state,
            decide(error, self._client._replace(starts_over=False), has_begun=True),
        )
        if action is Action.COME_BACK:
            return self._output.come_back()
        if isinstance(action, Action):
            return self._output.encoder.broken("restarted" if action is Action.RESTARTED else "unavailable")
        offset = error.offset if isinstance(error, StreamFailed) else state.offset
        return self._output.end(
            End(action, getattr(error, "message", None), state.unsaved), state.text_id, offset
        )


def _raise(error: Exception, timeout: float | None) -> NoReturn:
    raise error
