"""A producer for code that pushes text."""

import io
from collections.abc import Callable
from types import TracebackType
from typing import Self

from .._errors import LimitExceeded, ProducerLost, StreamCancelled, StreamSuperseded
from .._options import Seconds, seconds
from .._process.monitor import logger
from .._process.services import Services
from .._states import Phase
from .current import CurrentStream
from .life import End
from .producer import Producer


class StreamWriter(io.TextIOBase):
    """A text file that pushes into a stream, from any number of threads.

    Leaving its `with` block ends the stream: as `DONE`, or as `FAILED` after an exception. A writer that is
    dropped without that, or `close`, ends it as `LOST`.
    """

    __slots__ = ("_closed", "_producer", "_services")  # on an io class, slots are faster

    encoding = "utf-8"
    errors = "strict"
    mode = "w"

    def __init__(self, services: Services, producer: Producer) -> None:
        self._services = services
        self._producer = producer
        self._closed = False

    @property
    def name(self) -> str:
        """The stream's id."""
        return self._producer.keys.stream_id

    @property
    def closed(self) -> bool:
        """Whether its block has been left, or `close` or `release` called."""
        return self._closed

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
        If a timeout or a signal interrupts it, `offset` tells whether the chunk was added. A chunk that ends
        in half a surrogate pair is counted only at the next write.
        """
        if text is None:
            raise TypeError("a chunk must be a str, not NoneType")
        if self._producer.add((text,)):
            return len(text)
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
        self._producer.flush()

    def release(self, timeout: Seconds = 3600) -> None:
        """Make the stream `PENDING` again for `timeout` seconds, for another attempt to take over."""
        self._producer.finish(End(Phase.PENDING, pending_for=seconds("timeout", timeout)))
        self._closed = True
        self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._closed = True
        if not self._services.runtime.alive:
            return
        ended_now = self._producer.finish(End(Phase.DONE if error is None else Phase.FAILED, error))
        if kind is GeneratorExit:  # the garbage collector may be closing it, in a thread that holds any lock
            return
        if ended_now or self._phase in (Phase.CANCELLED, Phase.FAILED):
            self._wait()

    def __del__(self) -> None:
        if self._services.runtime.alive:
            self._producer.finish(End(Phase.LOST))  # or the outbox would renew its lease for ever

    @property
    def _phase(self) -> Phase | None:
        return end.phase if (end := self._producer.life.end) else None

    def _wait(self) -> None:
        if not self._services.runtime.alive or self._producer.blocks_sender:
            return
        if not self._producer.wait_until_settled(self._services.options.lease):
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
        if (end := self._producer.life.end) and isinstance(end.cause, LimitExceeded) and not self._closed:
            return LimitExceeded(*end.cause.args)
        if self._phase is None:
            return ValueError(f"the writer of stream {stream_id!r} belongs to the parent process")
        return ValueError(f"the writer of stream {stream_id!r} is closed")
