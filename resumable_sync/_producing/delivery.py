"""A source that is drained in the caller's thread, as a task queue needs."""

from .._errors import LimitExceeded
from .._process.monitor import logger
from .._states import Phase
from .drain import Attempt
from .forms import Source
from .life import End, Saving, Sealing
from .producer import Producer


class Delivery:
    """For the thread that runs the task."""

    def __init__(self, attempt: Attempt, lease: float) -> None:
        self.producer = attempt.producer
        self._attempt = attempt
        self._lease = lease

    def drain(self, make_stream: Source) -> None:
        """Raises what the source raises, unless a stop has caused that; or the limit that it has passed."""
        try:
            self._attempt.drain(make_stream)
        except Exception:
            if not self.producer.interrupted:
                raise
        if (
            self.producer.interrupted
            and (end := self.producer.life.end)
            and isinstance(end.cause, LimitExceeded)
        ):
            raise end.cause

    def finish(self, end: End) -> Phase:
        """End the stream, unless it has ended. Returns how, once `on_end` has returned and that is stored."""
        self.producer.finish(end)
        wait_until_stored(self.producer, self._lease)
        return (self.producer.life.end or end).phase


def wait_until_stored(producer: Producer, lease: float) -> None:
    """Waits for `on_end` however long it takes, and for Redis about two leases."""
    while not producer.wait_until_settled(lease):
        if not isinstance(producer.life, Sealing | Saving) and not producer.wait_until_settled(lease):
            logger.warning(
                "The end of stream %r is not stored yet; retrying in the background", producer.keys.stream_id
            )
            break
