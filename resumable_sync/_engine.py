"""A context's working parts in one process, wired together.

`Engine`'s public methods are also the interface for the integrations: `http`, `celery` and the others get
one from `engine_of(context)`, and use nothing else that is private to the context.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from . import _shutdown
from ._errors import (
    BackendUnavailable,
    LimitExceeded,
    StreamCancelled,
    StreamExists,
    StreamExpired,
    StreamInterrupted,
    StreamNotFound,
    StreamRestarted,
)
from ._errors import ResumableStreamError as Error
from ._following import stored
from ._following.feeds import Feeds
from ._following.follower import Follower
from ._following.positions import Position
from ._monitor import Observer, Report, Stats, logger
from ._operations import Operations
from ._options import Options, StreamId, checked_id
from ._pacer import Pacer
from ._producing.outbox import Outbox
from ._producing.producer import Producer
from ._producing.writer import StreamWriter
from ._runtime import Runtime
from ._services import Services
from ._sources.drain import drain
from ._sources.ending import call_on_end
from ._sources.forms import Source, StreamOptions, check_source, discard
from ._states import Phase, StreamState
from ._storage.backends import Backend
from ._storage.keys import Keys, stream_keys
from ._storage.store import ClaimMode, Store, Terms, new_token
from ._surroundings import Surroundings

_CLEANUP_TIME = 1.0  # at shutdown, for sources to run their `finally`
_PAST_ANY_END = 2**52


class Engine:
    """Any thread may call it. Each part starts its thread when it has work."""

    def __init__(
        self, runtime: Runtime, backend: Backend, options: Options, observers: list[Observer]
    ) -> None:
        self.services = services = Services(runtime, options)
        client, listener = backend.open(services)
        self.store = store = Store(services, client)
        self.operations = Operations(services, store, listener)
        self._observers = observers
        self._pacer = Pacer(services)
        self._outbox = Outbox(services, store, listener, self._pacer)
        self._feeds = Feeds(services, store, listener, self._outbox)
        store.tell_readers, store.tell_owner = self._feeds.on_message, self._outbox.on_message
        self._waited_for: set[str] = set()
        _shutdown.watch(self)

    def keys(self, stream_id: StreamId) -> Keys:
        return stream_keys(self.services.options.key_prefix, checked_id(stream_id))

    def follow(self, keys: Keys, position: Position, last_lines: int | None = None) -> Follower:
        while last_lines is not None:
            with suppress(StreamRestarted):  # between the two steps
                return Follower(self._feeds, keys, stored.start_of_last_lines(self._feeds, keys, last_lines))
        return Follower(self._feeds, keys, position)

    def snapshot(self, keys: Keys, position: Position, last_lines: int | None) -> stored.Snapshot:
        return stored.snapshot(self._feeds, keys, position, last_lines)

    def start_or_follow(
        self,
        keys: Keys,
        source: Source,
        options: StreamOptions,
        position: Position,
        *,
        after_view: bool,
        last_lines: int | None = None,
    ) -> Follower:
        """With `after_view`, a source that is started in a request waits for that to succeed."""
        check_source(source)
        try:
            follower = self.follow(keys, position) if position.past_start else None
            if follower is None and self._feeds.local_producer(keys.stream_id):  # which needs no Redis
                follower = self._follow_instead(keys, None, last_lines)
            while follower is None:
                surroundings, began = Surroundings(), time.monotonic()
                try:
                    claimed = self._outbox.claim(keys, "new", _terms(options), may_idle=False)
                except (LimitExceeded, BackendUnavailable) as refusal:
                    # A full process or a full Redis can still follow. A silent Redis is not asked twice.
                    if time.monotonic() - began >= self.services.options.io_timeout:
                        raise
                    self._outbox.withdrawals.send_and_wait(keys.stream_id)
                    follower = self._follow_instead(keys, refusal, last_lines)
                else:
                    if isinstance(claimed, Producer):
                        return self._run(claimed, source, options, surroundings, after_view)
                    follower = self._follow_instead(keys, None, last_lines)
        except Error as error:
            # A retry with a closed generator would store an empty answer as done.
            if not isinstance(error, BackendUnavailable | LimitExceeded):
                discard(source)
            raise
        discard(source)
        return follower

    def create(self, keys: Keys, source: Source, options: StreamOptions, *, after_view: bool) -> Follower:
        check_source(source)
        surroundings = Surroundings()
        claimed = self._outbox.claim(keys, "create", _terms(options), may_idle=False)
        if isinstance(claimed, Phase):
            discard(source)
            raise _refusal(keys, claimed)
        return self._run(claimed, source, options, surroundings, after_view)

    def writer(self, keys: Keys, mode: ClaimMode, *, append: bool) -> StreamWriter:
        claimed = self._outbox.claim(keys, mode, Terms(append=append), may_idle=True)
        if isinstance(claimed, Phase):
            raise _refusal(keys, claimed)
        writer = StreamWriter(self.services, claimed)
        self._observe(claimed, None)
        self._announce(claimed)
        return writer

    def reserve(self, keys: Keys, timeout: float, *, again: bool = False) -> None:
        """With `again`, an earlier reservation gets the new timeout, and a deleted one stays deleted."""
        claim = self.store.claim(keys, "queue" if again else "reserve", new_token(), b"", timeout)
        if isinstance(claim, Phase):
            raise StreamExists(keys.stream_id, f"it is {claim.state or claim}")

    def fail_reservation(self, keys: Keys, *, timed_out: bool) -> None:
        """Fail the stream if it is pending. With `timed_out`, also if its producer is about to make it so."""
        self.store.claim(keys, "time out" if timed_out else "fail", new_token(), b"", 0)

    def cancel(self, keys: Keys, *, wait: bool) -> bool:
        producer = self._feeds.local_producer(keys.stream_id)
        try:
            stopped, life = self.store.cancel(keys)
        except BackendUnavailable:
            if producer is None:
                raise
            stopped, life = False, ""
        # A producer here can be stopped even when Redis is down or has forgotten it.
        if producer:
            stopped, life = producer.stop(Phase.CANCELLED) or stopped, life or producer.feed.life
        if wait and life:
            with suppress(StreamInterrupted, StreamNotFound, StreamExpired):  # each of them is an end
                Follower(self._feeds, keys, Position(life, _PAST_ANY_END)).pull()
        return stopped

    def delete(self, keys: Keys) -> None:
        producer = self._outbox.latest.get(keys.stream_id)
        self.store.delete(keys)
        if producer:
            producer.notice(Phase.DELETED)  # Redis does not tell a producer that it has forgotten

    def stats(self) -> Stats:
        producers, monitor = list(self._outbox.producers.values()), self.services.monitor
        return Stats(
            producers=len(producers),
            readers=len(self._feeds.readers),
            subscriptions=len(self._feeds.by_channel),
            unsent_characters=sum(producer.feed.end - producer.state.stored for producer in producers),
            redis_down=monitor.redis_down,
            saving=sum(bool(producer.state.ending) for producer in self._outbox.unsaved()),
            **monitor.counters,
        )

    def close(self, timeout: float) -> None:
        outbox, services = self._outbox, self.services
        try:
            self._wait_for_producers(timeout)
        finally:  # also on a second Ctrl-C
            outbox.abandon()
            outbox.close()
            self._wait_for_saves()
            outbox.cut_saves()
            outbox.emptied.wait_for(outbox.only_failing, _within_time_left(services.options.io_timeout))
            outbox.give_up_failing()
        cleanup_time = _CLEANUP_TIME if timeout > 0 or _shutdown.under_gunicorn() else _CLEANUP_TIME / 5
        services.user_threads.wait(_within_time_left(outbox.removed_at + cleanup_time - time.monotonic()))
        self._feeds.close()
        self._pacer.close()
        self.store.client.close()
        services.shared_threads.wait(_within_time_left(_CLEANUP_TIME))

    def finish_at_exit(self, since: float, patient: bool, *, final: bool) -> None:
        if not self.services.runtime.alive:
            return
        timeout = since + self.services.options.shutdown_timeout - time.monotonic() if patient else 0
        owners = set(self._outbox.producers)
        if owners and owners <= self._waited_for:
            timeout = 0
        self._waited_for = owners
        if final:
            self.close(timeout)
        else:
            self._wait_for_producers(timeout)

    def _wait_for_producers(self, timeout: float) -> None:
        self._outbox.emptied.wait_for(
            lambda: not self._outbox.producers, min(timeout, _shutdown.time_left() - _shutdown.SOURCES_MARGIN)
        )

    def _wait_for_saves(self) -> None:
        """For as long as the server allows. With no such limit, until no save has finished for a lease."""
        outbox, finished = self._outbox, -1
        while finished != outbox.saves.finished:
            finished, time_left = outbox.saves.finished, _shutdown.time_left() - _shutdown.SAVES_MARGIN
            patience = self.services.options.lease if math.isinf(time_left) else time_left
            outbox.emptied.wait_for(lambda: not outbox.unsaved(), patience)

    def _follow_instead(self, keys: Keys, refusal: Error | None, last_lines: int | None) -> Follower | None:
        """Follow an id that seemed taken. None means that it was deleted since, and can be claimed."""
        try:
            return self.follow(keys, Position(), last_lines)
        except StreamNotFound:
            if refusal:
                raise refusal from None
            return None

    def _run(
        self,
        producer: Producer,
        source: Source,
        options: StreamOptions,
        surroundings: Surroundings,
        after_view: bool,
    ) -> Follower:
        try:
            if after_view:
                surroundings.wait_for_view(producer.keys.sentinel, partial(self._withdraw, producer))
            follower = Follower(self._feeds, producer.keys, Position(), producer.feed)
            self._observe(producer, surroundings)
            threads = self.services.user_threads
            threads.spawn("source", partial(drain, self.services, producer, source, surroundings))
            if options.on_end:
                call = partial(call_on_end, options.on_end, producer, surroundings)
                producer.on_verdict(lambda verdict: self._outbox.saves.submit(partial(call, verdict)))
        except BaseException as error:
            self._withdraw(producer)
            if isinstance(error, RuntimeError):  # out of threads
                raise LimitExceeded(producer.keys.stream_id, str(error)) from None
            raise
        self._announce(producer)
        return follower

    def _withdraw(self, producer: Producer) -> None:
        """Free the id of a source that has not run."""
        producer.stop(Phase.UNREACHABLE)
        producer.wait_until_settled(self.services.options.io_timeout)

    def _observe(self, producer: Producer, surroundings: Surroundings | None) -> None:
        for observer in self._observers:
            scope, take_report = observer(producer.keys.stream_id)
            if surroundings:
                surroundings.scopes.append(scope)
            report = partial(_report, producer, take_report)
            producer.when_settled(partial(self.services.user_threads.spawn_soon, report))

    def _announce(self, producer: Producer) -> None:
        if not (wait_until := self.services.options.wait_until):
            return
        future: Future[StreamState] = Future()
        future.set_running_or_notify_cancel()

        def resolve() -> None:
            assert producer.state.outcome
            future.set_result(producer.state.outcome.as_ending)  # which calls users' callbacks

        producer.when_settled(partial(self.services.user_threads.spawn_soon, resolve))
        try:
            wait_until(future)
        except Exception:
            logger.exception("wait_until failed")


def _within_time_left(timeout: float) -> float:
    return min(timeout, _shutdown.time_left() - _shutdown.EXIT_MARGIN)


def _terms(options: StreamOptions) -> Terms:
    return Terms(False, options.on_end is not None, options.unwatched_timeout)


def _report(producer: Producer, take_report: Callable[[Report], None]) -> None:
    outcome = producer.state.outcome
    assert outcome
    error = type(producer.cause).__name__ if outcome is Phase.FAILED and producer.cause is not None else None
    take_report(
        Report(
            outcome.as_ending.value,
            producer.feed.end,
            producer.first_chunk_at,
            error,
            producer.unsaved(outcome),
        )
    )


def _refusal(keys: Keys, phase: Phase) -> Error:
    if phase.state in (StreamState.CANCELLED, None):  # None: deleted
        return StreamCancelled(keys.stream_id)
    return StreamExists(keys.stream_id, f"it is {phase.state}")
