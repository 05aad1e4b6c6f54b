"""A context's working parts in one process, wired together.

`Engine`'s public methods are also the interface for the integrations: `http`, `celery` and the others get
one from `engine_of(context)`, and use nothing else that is private to the context.
"""

import time
from contextlib import closing, suppress
from functools import partial

from ._errors import (
    BackendUnavailable,
    LimitExceeded,
    ProducerLost,
    StreamCancelled,
    StreamExists,
    StreamExpired,
    StreamInterrupted,
    StreamNotFound,
    StreamRestarted,
)
from ._errors import ResumableStreamError as Error
from ._feed import Feed
from ._following import stored
from ._following.feeds import Feeds
from ._following.positions import Position
from ._following.reader import Follower
from ._options import Options, StreamId, checked_id
from ._process import shutdown
from ._process.monitor import Observer, Stats
from ._process.runtime import Runtime
from ._process.services import Services
from ._producing.forms import Source, StreamOptions, check_source, discard
from ._producing.launcher import Launcher
from ._producing.outbox import Outbox
from ._producing.producer import Producer
from ._producing.state import End
from ._producing.writer import StreamWriter
from ._redis.backends import Backend
from ._redis.keys import Keys, stream_keys
from ._redis.operations import Operations
from ._redis.store import ClaimMode, Page, Store, new_token
from ._request.surroundings import (
    Surroundings,
    after_transactions,
    in_transaction,
    note_poll,
    wait_for_withdrawal,
    watch_reader,
)
from ._states import Phase, StreamState

_CLEANUP_TIME = 1.0  # at shutdown, for sources to run their `finally`
_LOCKED_WAIT = 2  # for `on_end`, in a transaction; the rest of the wait comes after the commit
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
        self._outbox = Outbox(services, store, listener, owner=self)
        self.launcher = Launcher(services, store, self._outbox, observers)
        self._feeds = Feeds(services, store, listener, self._outbox, watch_reader)
        store.tell_readers, store.tell_owner = self._feeds.on_message, self._outbox.on_message
        self._waited_for: set[Producer] = set()
        self._exit_deadline = 0.0
        shutdown.watch(self)

    def keys(self, stream_id: StreamId) -> Keys:
        return stream_keys(self.services.options.key_prefix, checked_id(stream_id))

    def follow(
        self, keys: Keys, position: Position, last_lines: int | None = None, *, poll: bool = False
    ) -> Follower:
        """A `poll` subscribes to nothing, and gets only the text that there is now."""
        while last_lines is not None:
            with suppress(StreamRestarted):  # between the two steps
                start = stored.start_of_last_lines(self._feeds, keys, last_lines)
                return Follower(self._feeds, keys, start, poll=poll)
        return Follower(self._feeds, keys, position, poll=poll)

    def follow_text(self, feed: Feed, page: Page, position: Position) -> Follower:
        """Read a text that is at hand, as if Redis had answered with this page."""
        return Follower(self._feeds, feed.keys, position, feed, page=page)

    def snapshot(self, keys: Keys, position: Position, last_lines: int | None) -> stored.Snapshot:
        note_poll(keys.sentinel)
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
        poll: bool = False,
    ) -> Follower:
        """With `after_view`, a source that is started in a request waits for that to succeed."""

        def follow_instead(refusal: Error | None = None) -> Follower | None:
            """Follow an id that seemed taken. None means that it was deleted since, and can be claimed."""
            try:
                return self.follow(keys, Position(), last_lines, poll=poll)
            except StreamNotFound:
                if refusal:
                    raise refusal from None
                return None

        check_source(source)
        wait_for_withdrawal(keys.sentinel)
        try:
            follower = self.follow(keys, position) if position.past_start else None
            if follower is None and self._feeds.local_producer(keys.stream_id):  # following it needs no Redis
                follower = follow_instead()
            while follower is None:
                began = time.monotonic()
                try:
                    claimed = self.launcher.start(
                        keys, "new", source, options, Surroundings(), after_view=after_view
                    )
                except (LimitExceeded, BackendUnavailable) as refusal:
                    # A full process or a full Redis can still follow. A silent Redis is not asked twice.
                    if time.monotonic() - began >= self.services.options.io_timeout:
                        raise
                    self._outbox.withdrawals.send_and_wait(keys.stream_id)
                    follower = follow_instead(refusal)
                else:
                    if isinstance(claimed, Producer):
                        return self.follow_own(claimed)
                    follower = follow_instead()
        except Error as error:
            # A retry with a closed generator would store an empty answer as done.
            if not isinstance(error, BackendUnavailable | LimitExceeded):
                discard(source)
            raise
        discard(source)
        return follower

    def create(self, keys: Keys, source: Source, options: StreamOptions, *, after_view: bool) -> Producer:
        check_source(source)
        claimed = self.launcher.start(keys, "create", source, options, Surroundings(), after_view=after_view)
        if isinstance(claimed, Phase):
            discard(source)
            raise _refusal(keys, claimed)
        return claimed

    def follow_own(self, producer: Producer) -> Follower:
        return Follower(self._feeds, producer.keys, Position(), producer.feed)

    def recover(self, keys: Keys, source: Source | None, options: StreamOptions) -> bool:
        if source is not None:
            check_source(source)
        elif not options.on_end:
            raise ValueError("recover needs a make_stream, an on_end or both")
        recovered = self.launcher.may_recover and isinstance(
            self.launcher.start(keys, "recover", source, options, Surroundings(), after_view=True), Producer
        )
        if not recovered:
            discard(source)
        return recovered

    def run(
        self,
        keys: Keys,
        source: Source,
        options: StreamOptions,
        surroundings: Surroundings,
        *,
        append: bool,
        retry_for: float,
    ) -> StreamState:
        """If its queue will try again, readers wait `retry_for` seconds for that."""
        check_source(source)
        delivery = self.launcher.deliver(keys, options, surroundings, append=append, retry_for=retry_for)
        if isinstance(delivery, Phase):
            discard(source)
            return delivery.state or StreamState.CANCELLED  # None: deleted
        try:
            delivery.drain(source)
        except BaseException as error:
            delivery.finish(End(Phase.PENDING, None, retry_for) if retry_for else End(Phase.FAILED, error))
            raise
        if (phase := delivery.finish(End(Phase.DONE))) in (Phase.LOST, Phase.PENDING):
            raise ProducerLost(keys.stream_id, "its context was closed")
        return phase.as_ending

    def writer(self, keys: Keys, mode: ClaimMode, *, append: bool) -> StreamWriter:
        if isinstance(writer := self.launcher.writer(keys, mode, append=append), Phase):
            raise _refusal(keys, writer)
        return writer

    def reserve(self, keys: Keys, timeout: float, mode: ClaimMode = "reserve") -> str:
        """Returns the reservation's token."""
        claim = self.store.claim(keys, mode, token := new_token(), b"", timeout)
        if isinstance(claim, Phase):
            raise StreamExists(keys.stream_id, f"it is {claim.state or claim}")
        return token

    def fail_reservation(self, keys: Keys, token: str, *, timed_out: bool) -> None:
        """Fail the stream if it is pending, under `token` if that is not empty.

        With `timed_out`, also if its producer is about to make it pending.
        """
        self.store.claim(keys, "time out" if timed_out else "fail", token, b"", 0)

    def cancel(self, keys: Keys, *, wait: bool) -> bool:
        producer = self._feeds.local_producer(keys.stream_id)
        try:
            stopped, text_id = self.store.cancel(keys)
        except BackendUnavailable:
            if producer is None:
                raise
            stopped, text_id = False, ""
        # A producer here can be stopped even when Redis is down or has forgotten it.
        if producer:
            stopped, text_id = producer.stop(Phase.CANCELLED) or stopped, text_id or producer.feed.text_id
        # `on_end` may be waiting for a row that the caller's transaction has locked.
        if (
            wait
            and text_id
            and not self._wait_for_end(keys, text_id, _LOCKED_WAIT if in_transaction() else None)
        ):
            after_transactions(partial(self._wait_after_transaction, keys, text_id))
        return stopped

    def _wait_for_end(self, keys: Keys, text_id: str, timeout: float | None) -> bool:
        with (
            suppress(StreamInterrupted, StreamNotFound, StreamExpired),  # each means that it has ended
            closing(Follower(self._feeds, keys, Position(text_id, _PAST_ANY_END))) as follower,
        ):
            return follower.pull(timeout) is None
        return True

    def _wait_after_transaction(self, keys: Keys, text_id: str, committed: bool) -> None:
        if committed:
            with suppress(BackendUnavailable):  # the cancel stands, and the caller's later callbacks must run
                self._wait_for_end(keys, text_id, None)

    def delete(self, keys: Keys) -> None:
        producer = self._outbox.latest.get(keys.stream_id)
        self.store.delete(keys)
        if producer:
            producer.notice(Phase.DELETED)  # if Redis has lost the stream, it sends no notice

    def stats(self) -> Stats:
        producers, monitor = self._outbox.producers, self.services.monitor
        return Stats(
            producers=len(producers),
            readers=len(self._feeds.readers),
            subscriptions=len(self._feeds.by_channel),
            unsent_characters=sum(producer.feed.end - producer.link.stored for producer in producers),
            redis_down=monitor.redis_down,
            saving=len(self._outbox.saving),
            **monitor.counters,
        )

    def close(self, timeout: float) -> None:
        services = self.services
        try:
            self._outbox.wait_until_empty(timeout)
        finally:  # also on a second Ctrl-C
            self._outbox.close()
        cleanup_time = _CLEANUP_TIME if timeout > 0 or shutdown.stopping() else _CLEANUP_TIME / 5
        services.user_threads.wait(shutdown.bounded(cleanup_time))
        self._feeds.close()
        self.store.client.close()
        services.scheduler.close()
        services.shared_threads.wait(shutdown.bounded(_CLEANUP_TIME))
        services.monitor.forget_failures()

    @property
    def shutdown_timeout(self) -> float:
        return self.services.options.shutdown_timeout

    def has_producers(self) -> bool:
        return self.services.runtime.alive and bool(self._outbox.producers)

    def finish_at_exit(self, since: float, patient: bool, *, final: bool) -> None:
        if not self.services.runtime.alive:
            return
        producers = set(self._outbox.producers)
        if not (producers and producers <= self._waited_for):  # else an earlier exit hook's deadline holds
            self._waited_for, self._exit_deadline = producers, since + self.shutdown_timeout
        timeout = self._exit_deadline - time.monotonic() if patient else 0
        if final:
            self.close(timeout)
        else:
            self._outbox.wait_until_empty(timeout)


def _refusal(keys: Keys, phase: Phase) -> Error:
    if phase.state in (StreamState.CANCELLED, None):  # None: deleted
        return StreamCancelled(keys.stream_id)
    return StreamExists(keys.stream_id, f"it is {phase.state}")
