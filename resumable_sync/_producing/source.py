"""Checks, opens, drains and closes a user's source."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import contextmanager

from .._monitor import logger
from .._runtime import Runtime
from .._states import Phase
from .._surroundings import Surroundings
from .producer import Producer

Source = Callable[[], Iterable[str]] | Iterable[str]


def check_source(make_stream: object) -> None:
    if inspect.iscoroutinefunction(make_stream) or inspect.isasyncgenfunction(make_stream):
        raise TypeError("make_stream is async; it must give a blocking iterable of str")
    if not callable(make_stream):
        _check_iterable(make_stream, "is")


def _check_iterable(source: object, verb: str) -> None:
    kind = type(source).__name__
    if isinstance(source, str | bytes | bytearray):
        raise TypeError(f"make_stream {verb} a bare {kind}; give an iterable of str, such as [text]")
    if not isinstance(source, Iterable):
        blocking = "a blocking" if isinstance(source, AsyncIterable) or inspect.isawaitable(source) else "an"
        raise TypeError(f"make_stream {verb} {kind}; it must give {blocking} iterable of str")


def discard(source: object) -> None:
    """Close a source, if it can be closed. Its text is settled by now, so a failure is only logged."""
    try:
        if isinstance(source, Iterable) and hasattr(source, "close"):
            source.close()
    except Exception:
        logger.exception("Closing a source failed")


@contextmanager
def opened(make_stream: Source) -> Iterator[Iterator[str]]:
    source = make_stream() if callable(make_stream) else make_stream
    iterator: object = source
    try:
        _check_iterable(source, "returned")
        yield (iterator := iter(source))
    finally:
        discard(iterator)
        if iterator is not source:
            discard(source)


def drain(runtime: Runtime, producer: Producer, make_stream: Source, surroundings: Surroundings) -> None:
    def work() -> None:
        if producer.state.ending:
            return discard(make_stream)
        try:
            with surroundings.entered():
                try:
                    with opened(make_stream) as chunks:
                        producer.add(chunks)
                        if not runtime.alive:
                            runtime.park()
                except BaseException as error:
                    if not producer.state.ending:
                        surroundings.report(error)
                    raise
        except BaseException as error:
            if producer.stop(Phase.FAILED, error):
                logger.error("Stream %r failed", producer.keys.stream_id, exc_info=error)
            runtime.pass_on_exit(error)
        else:
            producer.stop(Phase.DONE)

    if not surroundings.run(work):
        discard(make_stream)
