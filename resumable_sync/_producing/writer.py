"""A producer for code that pushes text."""

import logging
from types import TracebackType
from typing import Self

from .._errors import LimitExceeded, ProducerLost, StreamCancelled, StreamSuperseded
from .._monitor import logger
from .._options import Seconds, seconds
from .._services import Services
from .._states import Phase
from .producer import Producer


class StreamWriter:
    """Pushes text into a stream, from any number of threads. Leaving its `with` block ends the stream."""

    def __init__(self, services: Services, producer: Producer) -> None:
        self._services = services
        self._producer = producer

    @property
    def offset(self) -> int:
        """How many characters have been written."""
        return self._producer.feed.end

    @property
    def cancelled(self) -> bool:
        """Whether the stream was cancelled or deleted."""
        return self._phase in (Phase.CANCELLED, Phase.DELETED)

    def write(self, text: str) -> int:
        """Add one chunk, and return its length."""
        try:
            if self._producer.add((text,)):
                return len(text)
        except LimitExceeded as error:
            if self._producer.stop(Phase.FAILED, error):
                self._services.monitor.log(logging.ERROR, "Stream %r failed", error.stream_id, error=error)
            raise
        raise self._refusal()

    def flush(self) -> None:
        """Send what was written soon, whether or not anybody follows. Never waits."""
        self._producer.flush()

    def release(self, timeout: Seconds = 3600) -> None:
        """Make the stream `PENDING` again for `timeout` seconds, for another attempt to take over."""
        self._producer.stop(Phase.PENDING, span=seconds("timeout", timeout))
        self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._producer.stop(Phase.DONE if error is None else Phase.FAILED, error) or self._phase in (
            Phase.CANCELLED,
            Phase.FAILED,
        ):
            self._wait()

    def __del__(self) -> None:
        if self._services.runtime.alive:
            self._producer.stop(Phase.LOST)  # or the outbox would renew its lease for ever

    @property
    def _phase(self) -> Phase | None:
        return self._producer.feed.ending or self._producer.state.ending

    def _wait(self) -> None:
        if self._services.runtime.alive and not self._producer.wait_until_settled(
            self._services.options.lease
        ):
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
        if self._phase is None:
            return ValueError(f"the writer of stream {stream_id!r} belongs to the parent process")
        return ValueError(f"the writer of stream {stream_id!r} is closed")
