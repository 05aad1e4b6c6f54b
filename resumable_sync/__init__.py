"""Resumable text streams for WSGI apps and Celery, through Redis."""

from ._context import ResumableStreamContext
from ._errors import (
    BackendUnavailable,
    LimitExceeded,
    ProducerLost,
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
from ._monitor import Stats
from ._producing.writer import StreamWriter
from ._states import StreamState
from ._storage.custom import Publisher, Subscriber

__all__ = [
    "BackendUnavailable",
    "LimitExceeded",
    "ProducerLost",
    "Publisher",
    "ResumableStreamContext",
    "ResumableStreamError",
    "Stats",
    "StreamCancelled",
    "StreamExists",
    "StreamExpired",
    "StreamFailed",
    "StreamInterrupted",
    "StreamNotFound",
    "StreamReader",
    "StreamRestarted",
    "StreamState",
    "StreamSuperseded",
    "StreamWriter",
    "Subscriber",
    "Utf16Offset",
]
