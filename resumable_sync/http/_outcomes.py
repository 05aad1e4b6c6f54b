"""What a response does when its stream ends or cannot be read. No I/O."""

from enum import Enum, auto
from typing import NamedTuple

from .._errors import (
    BackendUnavailable,
    LimitExceeded,
    ResumableStreamError,
    StreamCancelled,
    StreamExpired,
    StreamFailed,
    StreamNotFound,
    StreamRestarted,
)
from .._states import StreamState


class Client(NamedTuple):
    reconnects: bool  # it asks again if the response closes without an end
    starts_over: bool  # it drops the text that it has at a `reset` event
    marks: bool  # it is `resumableFetch`, which reconnects, needs position marks and cannot start over


class Action(Enum):
    START_OVER = auto()  # send `reset`, and then the new text
    COME_BACK = auto()  # close, and have the client ask again
    UNAVAILABLE = auto()  # 503, or in a body the format's own error
    RESTARTED = auto()  # 409, or the same
    NOT_FOUND = auto()  # 404
    EXPIRED = auto()  # 410


def decide(error: ResumableStreamError | None, client: Client, *, has_begun: bool) -> Action | StreamState:
    """What to do, or the ending to send. `error` is None after the whole text of a done stream.

    Once a response `has_begun`, its status has been sent.
    """
    match error:
        case None:
            return StreamState.DONE
        case StreamRestarted() if client.starts_over:
            return Action.START_OVER
        case StreamRestarted():  # the client's next request learns whether its position still holds
            return Action.COME_BACK if has_begun and client.reconnects else Action.RESTARTED
        case BackendUnavailable() | LimitExceeded():
            return Action.COME_BACK if client.reconnects else Action.UNAVAILABLE
        case StreamNotFound() if not has_begun:
            return Action.NOT_FOUND
        case StreamExpired() if not has_begun:
            return Action.EXPIRED
        case StreamFailed():
            return StreamState.FAILED
        case StreamCancelled():
            return StreamState.CANCELLED
    return StreamState.LOST
