"""Every error that the library raises for a stream."""

from contextlib import suppress
from typing import Any


class ResumableStreamError(Exception):
    """The base of every error that the library raises for a stream. Each has a `stream_id`."""

    _summary = "went wrong"

    def __init__(self, stream_id: str, detail: str = "") -> None:
        # Both stay in `args`, from which pickle and Celery rebuild an exception.
        super().__init__(stream_id, detail)
        self.stream_id = stream_id

    def __str__(self) -> str:
        detail = self.args[1]
        subject = f"stream {self.stream_id!r}" if self.stream_id else "streams"
        return f"{subject} {self._summary}" + (f": {detail}" if detail else "")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class StreamNotFound(ResumableStreamError):
    """No stream has this id."""

    _summary = "is unknown"


class StreamExpired(ResumableStreamError):
    """The outcome is known, but the text is gone."""

    _summary = "no longer has its text"


class StreamExists(ResumableStreamError):
    """The id is taken."""

    _summary = "already exists"


class StreamSuperseded(ResumableStreamError):
    """Another producer took the stream over."""

    _summary = "was taken over by another producer"


class LimitExceeded(ResumableStreamError):
    """`max_producers`, `max_stream_size`, `idle_timeout` or an owner's `limit` was passed."""

    _summary = "passed a limit"


class LaneBusy(ResumableStreamError):
    """An unfinished row has this lane. `row` is that one, or None if this transaction cannot see it."""

    def __init__(self, stream_id: str, detail: str = "", row: Any = None) -> None:
        super().__init__(stream_id, detail)
        self.row = row

    def __str__(self) -> str:
        return "another answer in this lane is unfinished"


class BackendUnavailable(ResumableStreamError):
    """Redis cannot be reached, or refuses."""

    _summary = "cannot be served by Redis"


class StreamInterrupted(ResumableStreamError):
    """The text stops short of a clean end, after `offset` characters."""

    _summary = "was interrupted"

    def __init__(self, stream_id: str, detail: str = "", offset: int = 0) -> None:
        super().__init__(stream_id, detail)
        self.args: tuple[Any, ...] = (stream_id, detail, offset)
        self.offset = offset


class StreamFailed(StreamInterrupted):
    """The source raised, or passed a limit. `message` is a `PublicError`'s, and else None."""

    _summary = "failed"

    def __init__(self, stream_id: str, detail: str = "", offset: int = 0, message: str | None = None) -> None:
        super().__init__(stream_id, detail, offset)
        self.message = message


class StreamCancelled(StreamInterrupted):
    """The stream was cancelled or deleted."""

    _summary = "was cancelled"


class ProducerLost(StreamInterrupted):
    """The producer's process went silent or shut down."""

    _summary = "lost its producer"


class StreamRestarted(StreamInterrupted):
    """The text that this reader had begun was replaced."""

    _summary = "was restarted with new text"


_LONGEST_MESSAGE = 1000


class PublicError(Exception):
    """For a source to raise. Unlike any other exception's, its message is stored and shown to every reader.

    The message is cut at 1,000 characters.
    """

    def __init__(self, message: str) -> None:
        if not isinstance(message, str) and not hasattr(message, "encode"):  # Django's lazy text has it
            raise TypeError(f"a PublicError's message must be a str, not {type(message).__name__}")
        self.message = str(message)[:_LONGEST_MESSAGE]
        super().__init__(self.message)


def message_of(error: BaseException | None) -> str | None:
    """What readers may be told of an exception. A subclass may have set `message` in its own way, or not."""
    if isinstance(error, PublicError):
        with suppress(Exception):
            return str(getattr(error, "message", error))[:_LONGEST_MESSAGE]
    return None
