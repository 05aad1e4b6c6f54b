"""Resumable text streams for WSGI apps and Celery, through Redis."""

from ._context import ResumableStreamContext
from ._errors import (
    BackendUnavailable,
    LaneBusy,
    LimitExceeded,
    ProducerLost,
    PublicError,
    ResumableStreamError,
    StreamCancelled,
    StreamExists,
    StreamExpired,
    StreamFailed,
    StreamInterrupted,
    StreamNotFound,
    StreamRestarted,
    StreamSuperseded,
)
from ._following.positions import Utf16Offset
from ._following.reader import StreamReader
from ._following.stored import Snapshot
from ._process import shutdown as _shutdown
from ._process.monitor import Stats
from ._producing.current import CurrentStream, current_stream
from ._producing.hang_up import hang_up, hanging_up
from ._producing.on_end import Ending
from ._producing.tools import in_own_thread
from ._producing.writer import StreamWriter
from ._redis.custom import Publisher, Subscriber
from ._redis.operations import StreamInfo
from ._request import surroundings as _surroundings
from ._states import StreamState

# Both must happen early: before the first request, and in the main thread.
_surroundings.watch_frameworks()
_shutdown.catch_term()

__all__ = [
    "BackendUnavailable",
    "CurrentStream",
    "Ending",
    "LaneBusy",
    "LimitExceeded",
    "ProducerLost",
    "PublicError",
    "Publisher",
    "ResumableStreamContext",
    "ResumableStreamError",
    "Snapshot",
    "Stats",
    "StreamCancelled",
    "StreamExists",
    "StreamExpired",
    "StreamFailed",
    "StreamInfo",
    "StreamInterrupted",
    "StreamNotFound",
    "StreamReader",
    "StreamRestarted",
    "StreamState",
    "StreamSuperseded",
    "StreamWriter",
    "Subscriber",
    "Utf16Offset",
    "current_stream",
    "hang_up",
    "hanging_up",
    "in_own_thread",
]
