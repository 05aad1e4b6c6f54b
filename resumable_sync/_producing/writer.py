"""A producer for code that pushes text."""

import io
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

from .._errors import LimitExceeded, ProducerLost, StreamCancelled, StreamSuperseded
from .._options import Seconds, seconds
from .._process.monitor import logger
from .._process.services import Services
from .._process.threads import on_shared_thread
from .._states import Phase
from .current import CurrentStream
from .producer import Producer
from .state import End

_WORTH_A_WAIT = (Phase.DONE, Phase.CANCELLED, Phase.FAILED, Phase.PENDING)  # the endings that a writer stores


class StreamWriter(io.TextIOBase):
    """A text file that pushes into a stream, from any number of threads.

    Leaving its `with` block ends the stream: as `DONE`, or as `FAILED` after an exception. A writer that is
    dropped without that, or `close`, ends it as `LOST`.
    """

    __slots__ = ("_closing", "_end", "_has_waited", "_producer", "_services", "_writing")  # for speed

    encoding = "utf-8"
    errors = "strict"
    mode = "w"

    def __init__(self, services: Services, producer: Producer) -> None:
        self._services = services
        self._producer = producer
        self._end: End | None = None  # how it was first closed
        self._has_waited = False  # for a whole lease, for its end to be stored
        self._writing: list[int] = []  # the threads that are in `write`
        self._closing: list[int] = []  # the threads that are in `_close`

    @property
    def name(self) -> str:
        """The stream's id."""
        return self._producer.keys.stream_id

    @property
    def closed(self) -> bool:
        """Whether its block has been left, or `close` or `release` called."""
        return self._end is not None

    @property
    def offset(self) -> int:
        """How many characters the stream has, those that `append` kept included."""
        return self._producer.feed.end

    @property
    def cancelled(self) -> bool:
        """Whether the stream was cancelled or deleted."""
        return self._phase in (Phase.CANCELLED, Phase.DELETED)

    def write(self, text: str) -> int:
        """Add one chunk, and return its length.

        Raises `StreamCancelled` after a cancel, `StreamSuperseded` after a takeover, `LimitExceeded`
        past `max_stream_size`, `ProducerLost` after a shutdown, and `ValueError` once it is closed.
        If a timeout or a signal interrupts it, `offset` tells whether the chunk was added. It counts a
        chunk that ends in half a surrogate pair only at the next write or the close.
        """
        if text is None:
            raise TypeError("a chunk must be a str, not NoneType")
        thread = threading.get_ident()
        if thread in self._writing and self._producer.is_locked_by_caller:  # Python's files refuse this too
            raise RuntimeError("a finalizer or a signal handler cannot write in the middle of another write")
        try:
            self._writing.append(thread)
            if not self._end and self._producer.add((text,), "writer"):
                return len(text)
        except BaseException:  # a signal handler may have raised before the chunk was passed on
            self._producer.job.send()
            self._producer.feed.wake()
            raise
        finally:
            self._writing.remove(thread)
        raise self._refusal()

    def writable(self) -> bool:
        """True."""
        return True

    def on_stop(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Have `callback` called once, from another thread, if the stream is stopped while this is open.

        If it has been stopped already, `callback` is called now. Raises `TypeError` unless it is a function.
        """
        return CurrentStream(self._services, self._producer, None).on_stop(callback)

    def close(self) -> None:
        """End the stream as leaving the `with` block does."""
        self.__exit__(None, None, None)

    def flush(self) -> None:
        """Send what was written soon, whether or not anybody follows. Never waits."""
        self._producer.job.flush()

    def release(self, timeout: Seconds = 3600) -> None:
        """Make the stream `PENDING` again for `timeout` seconds, for another attempt to take over."""
        self._close(End(Phase.PENDING, pending_for=seconds("timeout", timeout)))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        end = End(Phase.DONE if error is None else Phase.FAILED, error)
        self._close(end, in_finalizer=kind is GeneratorExit)

    def __del__(self) -> None:
        self._close(End(Phase.LOST), in_finalizer=True)  # or its lease would be renewed for ever

    def _close(self, end: End, *, in_finalizer: bool = False) -> None:
        producer = self._producer
        self._end = first = self._end or end

        def finish() -> None:
            producer.finish(first)

        if not self._services.runtime.alive:
            return
        if in_finalizer or producer.is_locked_by_caller:  # this thread may hold any lock
            if not producer.state.end:
                self._services.scheduler.call_at(0, finish)
            return
        # A close that has interrupted another must not wait for a send that the other has yet to arrange.
        is_nested = (thread := threading.get_ident()) in self._closing
        try:
            self._closing.append(thread)
            if producer.finish(first) or (self._phase in _WORTH_A_WAIT and not is_nested):
                self._wait()
        finally:
            self._closing.remove(thread)

    @property
    def _phase(self) -> Phase | None:
        return end.phase if (end := self._producer.state.end) else None

    def _wait(self) -> None:
        if on_shared_thread() or self._has_waited:
            return
        if not self._producer.wait_until_settled(self._services.options.lease):
            self._has_waited = True
            stream_id = self._producer.keys.stream_id
            logger.warning("The end of stream %r is not stored yet; retrying in the background", stream_id)

    def _refusal(self) -> Exception:
        stream_id = self._producer.keys.stream_id
        if self.cancelled:
            return StreamCancelled(stream_id, offset=self.offset)
        if self._phase is Phase.REPLACED:
            return StreamSuperseded(stream_id)
        if self._phase is Phase.LOST:
            return ProducerLost(stream_id, "its context was closed", self.offset)
        if (end := self._producer.state.end) and isinstance(end.cause, LimitExceeded) and not self._end:
            return LimitExceeded(*end.cause.args)
        if not self._services.runtime.alive:
            return ValueError(f"the writer of stream {stream_id!r} belongs to the parent process")
        return ValueError(f"the writer of stream {stream_id!r} is closed")
