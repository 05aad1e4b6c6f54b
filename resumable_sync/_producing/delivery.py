"""A source that is drained in the caller's thread, as a task queue needs."""

from .._errors import LimitExceeded
from .._process.monitor import logger
from .._request.surroundings import after_transactions, has_session_transaction
from .._states import Phase
from .drain import Attempt
from .forms import Source
from .life import End, Saving, Sealing


class Delivery:
    """For the thread that runs the task.

    `on_end` has a connection of its own, so it can neither see nor change the rows that this thread's open
    transaction has written. With `in_transaction`, the call and the wait for it come after that has ended.
    """

    def __init__(self, attempt: Attempt, lease: float, *, in_transaction: bool) -> None:
        self.producer = attempt.producer
        self._attempt = attempt
        self._lease = lease
        self._in_transaction = in_transaction
        if in_transaction:
            after_transactions(self._after_transaction)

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
        self._attempt.finish(end)
        if self._in_transaction:
            self.producer.wait_until_sealed(self._lease)
        else:
            self._wait_until_stored()
        return (self.producer.life.end or end).phase

    def _after_transaction(self, committed: bool) -> None:
        self._in_transaction = False
        if self._attempt.save:
            self._attempt.save.note_transaction_over()
        if committed and self.producer.life.end:  # a rollback is told by a finalizer, which must not wait
            self._wait_until_stored()

    def _wait_until_stored(self) -> None:
        """Waits for `on_end` however long it takes, and for Redis about two leases."""
        producer, stream_id = self.producer, self.producer.keys.stream_id
        while not producer.wait_until_settled(self._lease):
            if not isinstance(producer.life, Sealing | Saving):
                if not producer.wait_until_settled(self._lease):
                    logger.warning(
                        "The end of stream %r is not stored yet; retrying in the background", stream_id
                    )
                break
            if has_session_transaction():
                logger.warning("on_end of stream %r may be waiting for this session's transaction", stream_id)
                break
