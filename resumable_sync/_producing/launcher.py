"""Every way to become a stream's producer: claims it, and sets its source and callbacks going."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from .._errors import BackendUnavailable, LimitExceeded, PublicError
from .._process import shutdown
from .._process.monitor import Observer, Report, logger
from .._process.services import Services
from .._redis.keys import Keys
from .._redis.store import Claim, ClaimMode, Store, Terms
from .._request.surroundings import Surroundings, in_transaction, wait_for_withdrawal
from .._request.view import PATIENCE
from .._states import Phase, StreamState
from .attempt import Attempt, Delivery
from .current import CurrentStream
from .forms import Source, StreamOptions, discard
from .on_end import PendingSave, call_on_end
from .outbox import Outbox
from .producer import Producer
from .replay import Replay
from .state import SAVE, SETTLE, End
from .writer import StreamWriter

_SAVE_POLL = 0.25


class Launcher:
    """Any thread may call it. A method returns a `Phase` if that stands in the way of its claim."""

    def __init__(self, services: Services, store: Store, outbox: Outbox, observers: list[Observer]) -> None:
        self._services, self._store, self._outbox, self._observers = services, store, outbox, observers

    @property
    def may_recover(self) -> bool:
        """Not while stopping, nor just after an outage, when live producers have yet to renew."""
        return not (shutdown.stopping() or self._store.client.just_back)

    def start(
        self,
        keys: Keys,
        mode: ClaimMode,
        source: Source | None,
        options: StreamOptions,
        surroundings: Surroundings,
        *,
        after_view: bool,
    ) -> Producer | Phase:
        """Run the source in a thread of its own. With `after_view`, that waits for the request to succeed."""
        wait_for_withdrawal(keys.sentinel)
        recovers, has_on_end = mode == "recover", options.on_end is not None
        idle_timeout = self._services.options.idle_timeout
        terms = Terms(
            recovers, has_on_end, options.unwatched_timeout, idle_timeout, recovers and source is not None
        )
        producer = self._outbox.claim(keys, mode, terms)
        if isinstance(producer, Phase):
            return producer
        try:
            if after_view:
                surroundings.wait_for_view(self._services.runtime, keys.sentinel)
                producer.feed.wake()  # a reader that is already waiting must now tell the gate so
            attempt = self._attempt(producer, options, surroundings, replays=recovers)
            # A partial would deepen the C stack, which a greenlet copies at each switch.
            self._services.user_threads.spawn("source", lambda: self._run(attempt, source, surroundings))
        except BaseException as error:
            self._outbox.withdraw(producer)
            surroundings.note_withdrawn()
            if isinstance(error, RuntimeError):  # out of threads
                raise LimitExceeded(keys.stream_id, str(error)) from None
            raise
        if surroundings.gate and self._services.options.wait_until:
            # The view may be waiting for `wait_until`'s future. That cannot be detected, so open on a timer.
            opens_at = time.monotonic() + PATIENCE
            self._services.scheduler.call_at(opens_at, partial(surroundings.gate.decide, True))
        self._announce(producer)
        return producer

    def unless_view_succeeds(
        self, keys: Keys, surroundings: Surroundings, undo: Callable[[], object]
    ) -> None:
        """As `start` does for a claim, undo a reservation whose view or transaction fails."""

        def watch() -> None:
            if not surroundings.run(lambda: None):
                surroundings.note_refused(self._services.options.lease)
                with suppress(BackendUnavailable):  # the reservation then runs out
                    undo()
                surroundings.note_withdrawn()

        surroundings.wait_for_view(self._services.runtime, keys.sentinel)
        self._services.user_threads.spawn_soon(watch)

    def submit_save(self, call: Callable[[], object]) -> None:
        """Have `call` take its turn with the calls of `on_end`."""
        self._outbox.saves.submit(call)

    def deliver(
        self,
        keys: Keys,
        options: StreamOptions,
        surroundings: Surroundings,
        *,
        append: bool,
        retry_for: float = 0,
    ) -> Delivery | Phase:
        """With `retry_for`, a shutdown leaves the stream pending for that long."""
        terms = Terms(append, options.on_end is not None, options.unwatched_timeout, retry_for=retry_for)
        # RECOVERED says that an earlier try has yet to save. It will do so, or its lease will run out.
        deadline = time.monotonic() + self._services.options.lease + 2 * _SAVE_POLL
        while (producer := self._outbox.claim(keys, "deliver", terms)) is Phase.RECOVERED:
            if time.monotonic() > deadline:  # it is alive, and its save may be waiting for the caller's locks
                return self._store.status(keys).phase
            time.sleep(_SAVE_POLL)
        if isinstance(producer, Producer):
            return self._delivery(producer, options, surroundings)
        if options.on_end:  # an earlier try may have ended without its save
            saver = self._outbox.claim(keys, "save", Terms(has_on_end=True))
            if isinstance(saver, Producer):
                self._delivery(saver, options, surroundings).finish(_stored_end(saver.claim))
        return producer

    def writer(self, keys: Keys, mode: ClaimMode, *, append: bool) -> StreamWriter | Phase:
        producer = self._outbox.claim(keys, mode, Terms(append))
        if isinstance(producer, Phase):
            return producer
        writer = StreamWriter(self._services, producer)
        self._observe(producer, None)
        self._announce(producer)
        return writer

    def _delivery(self, producer: Producer, options: StreamOptions, surroundings: Surroundings) -> Delivery:
        waits = options.on_end is not None and in_transaction()
        attempt = self._attempt(producer, options, surroundings, replays=False, in_transaction=waits)
        self._announce(producer)
        return Delivery(attempt, self._services.options.lease, in_transaction=waits)

    def _attempt(
        self,
        producer: Producer,
        options: StreamOptions,
        surroundings: Surroundings,
        *,
        replays: bool,
        in_transaction: bool = False,
    ) -> Attempt:
        self._observe(producer, surroundings)
        save = None
        if options.on_end:
            submit = partial(
                self._outbox.saves.submit, partial(call_on_end, options.on_end, producer, surroundings)
            )
            save = PendingSave(self._services, submit, in_transaction=in_transaction)
            producer.call_on(SAVE, save.note_ending)
        # A task's log can be long, so it is read only if the source asks for it.
        read_log = partial(self._store.read_chunks, producer.keys, producer.feed.text_id, producer.feed.end)
        stored = "".join(producer.feed.chunks()) if replays else ""
        read_earlier = (lambda: stored) if replays else lambda: "".join(read_log())
        stream = CurrentStream(self._services, producer, surroundings, read_earlier)
        return Attempt(
            self._services, producer, surroundings, stream, Replay(stored) if stored else None, save
        )

    def _run(self, attempt: Attempt, source: Source | None, surroundings: Surroundings) -> None:
        producer, claim = attempt.producer, attempt.producer.claim
        if claim.ending or source is None:  # only `on_end` is left to call
            ran = surroundings.run(partial(attempt.finish, _stored_end(claim)))
        else:
            ran = surroundings.run(lambda: attempt.drain_and_end(source))
        if not ran:
            surroundings.note_refused(self._services.options.lease)
            self._outbox.withdraw(producer)
            surroundings.note_withdrawn()
        if claim.ending or not ran:
            discard(source)

    def _observe(self, producer: Producer, surroundings: Surroundings | None) -> None:
        for observer in self._observers:
            scope, take_report = observer(producer.keys.stream_id)
            if surroundings:
                surroundings.add_scope(scope)
            self._when_settled(producer, take_report)

    def _announce(self, producer: Producer) -> None:
        if not (wait_until := self._services.options.wait_until):
            return
        future: Future[StreamState] = Future()
        future.set_running_or_notify_cancel()
        self._when_settled(producer, lambda report: future.set_result(report.state))
        try:
            wait_until(future)
        except Exception:
            logger.exception("wait_until failed")

    def _when_settled(self, producer: Producer, take_report: Callable[[Report], None]) -> None:
        def report() -> None:
            end, feed = producer.state.end, producer.feed
            assert end
            error = None if end.cause is None else type(end.cause).__name__
            take_report(Report(end.phase.as_ending, feed.end, feed.first_chunk_at, error, producer.unsaved))

        producer.call_on(SETTLE, partial(self._services.user_threads.spawn_soon, report))


def _stored_end(claim: Claim) -> End:
    """The ending that a claim which only saves is to give to `on_end`."""
    assert claim.ending
    return End(claim.ending, None if claim.message is None else PublicError(claim.message))
