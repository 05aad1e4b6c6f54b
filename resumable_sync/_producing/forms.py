"""The forms that `make_stream` can take, and the options that go with it."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from .._options import Seconds, blocking_function, optional_seconds
from .._process.monitor import logger
from . import event_loop
from .on_end import Ending

_Chunks = Iterable[str | None] | AsyncIterable[str | None]
Source = Callable[[], _Chunks | Awaitable[_Chunks]] | _Chunks


class StreamOptionArguments(TypedDict, total=False):
    on_end: Callable[[Ending], object] | None
    unwatched_timeout: Seconds | None


class StreamOptions(NamedTuple):
    on_end: Callable[[Ending], object] | None = None
    unwatched_timeout: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "StreamOptions":
        if not given:
            return _NO_OPTIONS
        for name in given.keys() - cls._fields:
            raise TypeError(f"unknown argument {name!r}; the stream options are {', '.join(cls._fields)}")
        on_end = given.get("on_end")
        return cls(
            None if on_end is None else blocking_function("on_end", on_end),
            optional_seconds("unwatched_timeout", given.get("unwatched_timeout")),
        )


_NO_OPTIONS = StreamOptions()


def is_async(source: object) -> bool:
    return not isinstance(source, Iterable) and (
        isinstance(source, AsyncIterable) or inspect.isawaitable(source)
    )


def check_source(make_stream: object) -> None:
    if not callable(make_stream):
        check_chunks(make_stream, "is")


def check_chunks(source: object, verb: str) -> None:
    kind = type(source).__name__
    if isinstance(source, (str, bytes, bytearray)):
        raise TypeError(f"make_stream {verb} a bare {kind}; give an iterable of str, such as [text]")
    if not (isinstance(source, Iterable) or is_async(source)):
        raise TypeError(f"make_stream {verb} {kind}; it must give an iterable or an async iterable of str")


def discard(source: Any) -> None:
    """Close a source, if it can be closed. Its text is settled by now, so a failure is only logged."""
    try:
        close = getattr(source, "close", None)
        if close and (isinstance(source, Iterable) or inspect.iscoroutine(source)):
            close()
        elif hasattr(type(source), "__aiter__") and not inspect.isasyncgen(source):  # such as an open reply
            event_loop.close_unused(source)
    except Exception:
        logger.exception("Closing a source failed")
