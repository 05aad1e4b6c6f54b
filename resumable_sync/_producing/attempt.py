"""One run of a source, in a thread of its own or in a task's: opens it, drains it and closes it."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from .._errors import LimitExceeded
from .._process.monitor import logger
from .._process.services import Services
from .._request.surroundings import Surroundings, after_transactions, has_session_transaction
from .._states import Phase
from . import event_loop
from .current import CurrentStream, running
from .forms import Source, check_chunks, discard, is_async
from .on_end import PendingSave
from .producer import Caller, Producer, plain_chunk
from .replay import Outcome, Replay
from .state import End, Saving, Sealing


class Attempt:
    """One run of a source. For the thread that drains it."""

    def __init__(
        self,
        services: Services,
        producer: Producer,
        surroundings: Surroundings,
        stream: CurrentStream,
        replay: Replay | None,
        save: PendingSave | None,
    ) -> None:
        self.producer, self.save = producer, save
        self.runtime = services.runtime
        self._surroundings = surroundings
        self._stream = stream
        self._replay = replay

    def drain(self, make_stream: Source) -> None:
        """Raises what the source raises, and leaves the ending to the caller."""
        token, chunks, source = running.set(self._stream), None, None
        try:
            opened: Any = make_stream() if callable(make_stream) else make_stream
            if is_async(opened):
                event_loop.drain(self.runtime, self.producer, self._add, opened, self._surroundings)
            else:
                check_chunks(source := opened, "returned")
                self._add(chunks := iter(opened), "source")
        finally:
            discard(chunks)
            if source is not chunks:
                discard(source)
            running.reset(token)
        if self._replay:
            self.producer.add(self._apply(self._replay.finish()), "source")
        if self._stream._check_text and not self.producer.state.end:
            self._stream._check_text("".join(self.producer.feed.chunks()))

    def drain_and_end(self, make_stream: Source) -> None:
        """What a source's own thread does."""
        producer, began, failure = self.producer, False, None
        if end := producer.state.end:
            discard(make_stream)
            return self.finish(end)
        running.set(self._stream)  # for the teardown functions too
        try:
            with self._surroundings.entered():
                began = True
                try:
                    self.drain(make_stream)
                except BaseException as error:
                    failure = error
                    # A stop often makes a source raise, so only an error from before a stop is reported.
                    if isinstance(error, Exception) and not producer.interrupted:
                        self._surroundings.report(error)
                    raise
        except BaseException as error:
            if not began:
                failure = error
            elif error is not failure:  # the source had ended, so this does not change the ending
                logger.exception("A teardown function failed after a stream's source")
        self.finish(End(Phase.DONE if failure is None else Phase.FAILED, failure))
        if failure is not None:
            if not producer.interrupted:
                logger.error("Stream %r failed", producer.keys.stream_id, exc_info=failure)
            self.runtime.pass_on_exit(failure)

    def finish(self, end: End) -> None:
        """The source is closed. End the stream, unless it has ended."""
        if not self.runtime.alive:  # in a forked child, where the stream is still the parent's
            return
        if self.save:
            self.save.note_source_closed()
        self.producer.finish(end)

    def _add(self, chunks: Iterable[str | None], caller: Caller) -> bool:
        """As `Producer.add`, but what only repeats an earlier attempt's text is left out."""
        if self._replay:
            for chunk in (chunks := iter(chunks)):
                # Adding nothing looks for a stop, and counts against `idle_timeout`.
                if not self.producer.add(("",), caller):
                    return False
                if outcome := self._replay.push(plain_chunk(chunk)):
                    chunks = chain(self._apply(outcome), chunks)
                    break
            else:  # some iterators, such as gevent's queue, block if they are asked again after their end
                return True
        return self.producer.add(chunks, caller)

    def _apply(self, outcome: Outcome) -> list[str]:
        self._replay = None
        if outcome.replaces:
            self.producer.replace_text()
        return outcome.chunks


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
            and (end := self.producer.state.end)
            and isinstance(end.cause, LimitExceeded)
        ):
            raise end.cause

    def finish(self, end: End) -> Phase:
        """End the stream, unless it has ended. Returns how, once `on_end` has returned and that is stored."""
        self._attempt.finish(end)
        if not self._attempt.runtime.alive:  # a forked child has only had its source cut short
            return Phase.LOST
        if self._in_transaction:
            self.producer.wait_until_sealed(self._lease)
        else:
            self._wait_until_stored()
        return (self.producer.state.end or end).phase

    def _after_transaction(self, committed: bool) -> None:
        self._in_transaction = False
        if self._attempt.save:
            self._attempt.save.note_transaction_over()
        if committed and self.producer.state.end:  # a rollback is told by a finalizer, which must not wait
            self._wait_until_stored()

    def _wait_until_stored(self) -> None:
        """Waits for `on_end` however long it takes, and for Redis about two leases."""
        producer, stream_id = self.producer, self.producer.keys.stream_id
        while not producer.wait_until_settled(self._lease):
            if not isinstance(producer.state, Sealing | Saving):
                if not producer.wait_until_settled(self._lease):
                    logger.warning(
                        "The end of stream %r is not stored yet; retrying in the background", stream_id
                    )
                break
            if has_session_transaction():
                logger.warning("on_end of stream %r may be waiting for this session's transaction", stream_id)
                break
