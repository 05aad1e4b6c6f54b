"""Takes one unfinished row to its end: runs its source, recovers it, stops it and saves it.

The row overrides Redis. Every save is one UPDATE that matches the stream id and requires an unfinished row,
so any number of processes may try it at any time. The first save of a final state wins.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from enum import Enum, auto
from functools import partial
from typing import Any

from .._engine import Engine
from .._errors import BackendUnavailable, PublicError, message_of
from .._options import blocking_function
from .._process.monitor import logger
from .._producing.current import current_stream
from .._producing.forms import StreamOptions
from .._producing.on_end import Ending
from .._producing.producer import Producer
from .._producing.surrogates import storable
from .._redis.store import Status
from .._states import Phase, StreamState
from ..http._closing import SUCCEEDED, check_closing
from ..http._protocols import format_name
from .table import UNFINISHED, Result, Row, Table, text_id_of, text_key

_STOP_POLL = 0.25
_NOTE_WAIT = 1  # the update may be waiting for a lock of the task's own transaction

_saves_to_come: dict[str, Future[bool]] = {}  # by stream id, so that many polls of a row share one save


class Step(Enum):
    """What an unfinished row needs."""

    FOLLOW = auto()  # its stream has a producer, or is reserved for one
    WAIT = auto()  # it is too early to say how it ends
    SAVE = auto()  # copy its ending from Redis to the row


class Answer:
    """Manages one row's stream. It holds no model instance, so any thread may call it."""

    def __init__(self, table: Table, row: Row, stream_id: str | None = None) -> None:
        self.table = table
        self.engine = table.engine
        self.keys = self.engine.keys(stream_id or row.stream_id)
        self.options = StreamOptions.parse(
            {"on_end": self.save, "unwatched_timeout": row.stream_unwatched_timeout}
        )
        self.producer: Producer | None = None  # set when `advance` has begun a recovery
        self.attempt = 0  # the attempt's number, once this object has run the source
        self.may_be_uncommitted = False
        self.queue_timeout: float | None = row.stream_timeout
        self._rows_attempt: int = row.stream_attempt or 1
        self._recovers = bool(row.stream_recovers)
        self._is_stopping = bool(row.stream_stopping)
        self._calls_stream_ended = table.has_stream_ended

    def source(self) -> Any:
        """The producer's source. It loads the row afresh, since it may run in any process."""
        table, stream_id = self.table, self.keys.stream_id
        self.attempt = current_stream().attempt
        if self.attempt > 1 or self.queue_timeout:  # from here on, an earlier attempt's late save is refused
            if self.may_be_uncommitted:
                # Use another connection: the task's transaction would keep the row locked and block a stop.
                wait([self.in_background(self._note_running)], _NOTE_WAIT)
            else:
                self._note_running()
        if not (rows := table.load(stream_id=stream_id)):
            raise LookupError(f"the row of stream {stream_id!r} was deleted, or was never committed")
        if rows[0].stream_state not in UNFINISHED or rows[0].stream_stopping:
            # The row has ended or is being stopped, but Redis does not know. Cancel the stream there too.
            self.engine.cancel(self.keys, wait=False)
            return []
        if (format := format_name(rows[0].stream_format)) in SUCCEEDED:
            current_stream()._check_text = partial(check_closing, format)
        source = rows[0].stream_source()
        table.release()
        return source

    def save(self, ending: Ending) -> None:
        """The stream's `on_end`."""
        guard = {"stream_attempt__lte": ending.attempt}
        if ending.state is StreamState.LOST and (self._recovers or self.queue_timeout):
            state = "pending" if self.queue_timeout else "running"  # a recovery or a retry may continue it
            saved = self._commit(partial(self._update, guard, stream_state=state, **_text_columns(ending)))
        else:
            saved = self._commit(partial(self.finish, ending, guard))
        if not (
            saved or self.may_be_uncommitted or self.table.column("stream_id", stream_id=ending.stream_id)
        ):
            erase(lambda: self.engine, ending.stream_id)

    def finish(self, ending: Ending, guard: dict[str, Any] | None = None) -> bool:
        """Make the row final, in the caller's transaction. Returns False if it was final already."""
        saved = self._update(
            guard,
            stream_state=ending.state.value,
            stream_message=storable(message_of(ending.error) or ""),
            stream_ended_at=int(time.time()),
            stream_lane=None,
            stream_slot=None,
            **_text_columns(ending),
        )
        if saved and self._calls_stream_ended:
            self.table.without_request(partial(self._call_stream_ended, ending))
        return saved

    def note_retry(self) -> None:
        update = partial(self._update, {"stream_attempt": self.attempt}, stream_state="pending")
        wait([self.in_background(partial(self._commit, update))], _NOTE_WAIT)

    def note_stopping(self) -> None:
        """Mark the row as stopping, in the caller's transaction, which can then reuse the row's lane."""
        self._update(stream_stopping=True, stream_lane=None, stream_slot=None)

    def advance(self, status: Status | None = None) -> Step:
        """Recover the stream if that is due, and say what the row needs next. It makes no query."""
        store, launcher = self.engine.store, self.engine.launcher
        if self._is_stopping and self.engine.cancel(self.keys, wait=False):
            status = None
        status = status or store.status(self.keys)
        if status.phase.live:
            return Step.FOLLOW
        if status.phase is Phase.UNKNOWN:
            return Step.SAVE if self.is_missing() else Step.WAIT
        if status.phase is not Phase.LOST:
            return Step.SAVE
        if not launcher.may_recover:
            return Step.WAIT
        if self.queue_timeout:  # its queue may deliver it again
            return Step.SAVE if status.lost_for >= self.queue_timeout else Step.WAIT
        source = self.source if self._recovers else None
        claimed = launcher.start(
            self.keys, "recover", source, self.options, self.table.surroundings(), after_view=False
        )
        if isinstance(claimed, Producer):
            self.producer = claimed
            return Step.WAIT if claimed.claim.ending else Step.FOLLOW
        return Step.SAVE if claimed is Phase.LOST else Step.FOLLOW if claimed.live else Step.WAIT

    def is_missing(self) -> bool:
        """Whether the stream has been missing from Redis for a lease. A live producer restores it sooner."""
        return self.engine.store.missed(self.keys, self.engine.services.options.lease) is Phase.UNKNOWN

    def stored_ending(self, without_text: StreamState = StreamState.LOST) -> Ending | None:
        """The ending in Redis, or None if the stream is live. If Redis has lost the text, use the row's."""
        store, stream_id = self.engine.store, self.keys.stream_id
        page = store.read(self.keys, 0)
        if page.phase.live:
            return None
        state, error = page.phase.as_ending, None if page.message is None else PublicError(page.message)
        if page.phase.state and (page.has_text or not page.length):
            chunks = store.read_chunks(self.keys, page.text_id, page.length)
            return Ending(stream_id, state, error, self._rows_attempt, [chunks], page.text_id, page.replaced)
        if page.phase is Phase.UNKNOWN:
            store.cancel(self.keys)  # leave a marker, so that a producer that comes back stops
        if not (rows := self.table.load(stream_id=stream_id)):
            return None
        text = rows[0].stream_text
        state = without_text if state in (StreamState.DONE, StreamState.LOST) else state
        text_id = text_id_of(rows[0].stream_text_key, text)
        return Ending(stream_id, state, error, self._rows_attempt, [[text] if text else []], *text_id)

    def save_from_redis(self, without_text: StreamState = StreamState.LOST) -> bool:
        """Returns whether this call has made the row final."""
        ending = self.stored_ending(without_text)
        return self._commit(lambda: bool(ending and self.finish(ending)))

    def save_soon(self) -> Future[bool]:
        """As `save_from_redis`, in another thread. A request that waited would hold a second connection."""
        stream_id = self.keys.stream_id
        if not (future := _saves_to_come.get(stream_id)):
            future = _saves_to_come[stream_id] = self.in_background(self.save_from_redis)
            future.add_done_callback(lambda _: _saves_to_come.pop(stream_id, None))
        return future

    def stop(self) -> bool:
        """Cancel it, and wait until the row is final. Returns whether this call has stopped it."""
        self.table.release()
        stopped = self.engine.cancel(self.keys, wait=True)
        deadline = time.monotonic() + 2 * self.engine.services.options.lease
        while (was_open := self.in_background(self._save_if_open).result()) is None:
            if time.monotonic() > deadline:
                raise BackendUnavailable(self.keys.stream_id, "it was cancelled, but has not ended")
            time.sleep(_STOP_POLL)
            stopped = self.engine.cancel(self.keys, wait=True) or stopped  # Redis may have lost the first
        return stopped or was_open

    def in_background(self, work: Callable[[], Result]) -> Future[Result]:
        """Run `work` in the queue for `on_end` calls. Its exceptions are reported like those of `on_end`."""
        future: Future[Result] = Future()
        results: list[Result] = []
        failure: list[BaseException] = []

        def noting_outcome() -> None:
            try:
                results.append(work())
            except BaseException as error:
                failure.append(error)
                raise

        def call() -> None:
            try:
                surroundings.call(f"The save of stream {self.keys.stream_id!r}", noting_outcome)
            finally:  # resolve the future only after the database connection has been released
                if results:
                    future.set_result(results[0])
                else:
                    future.set_exception(failure[0] if failure else RuntimeError("the save could not begin"))

        surroundings = self.table.surroundings()
        self.engine.launcher.submit_save(call)
        return future

    def _save_if_open(self) -> bool | None:
        """Whether this call has saved it as cancelled, or None if it is too early to save it."""
        if not self.table.column("stream_id", stream_id=self.keys.stream_id, stream_state__in=UNFINISHED):
            return False
        phase = self.engine.store.status(self.keys).phase
        if phase.live or phase is Phase.LOST or (phase is Phase.UNKNOWN and not self.is_missing()):
            return None
        return self.save_from_redis(StreamState.CANCELLED) and phase is Phase.UNKNOWN

    def _note_running(self) -> None:
        self._commit(partial(self._update, stream_state="running", stream_attempt=self.attempt))

    def _commit(self, work: Callable[[], bool]) -> bool:
        try:
            with self.table.transaction():
                return work()
        except self.table.conflict as error:  # a deferred constraint has refused what `stream_ended` wrote
            self._report(error)
        self._calls_stream_ended = False
        with self.table.transaction():
            return work()

    def _update(self, guard: dict[str, Any] | None = None, **values: Any) -> bool:
        return self.table.update(
            values, stream_id=self.keys.stream_id, stream_state__in=UNFINISHED, **guard or {}
        )

    def _call_stream_ended(self, ending: Ending) -> None:
        try:
            with self.table.savepoint():
                [row] = self.table.load(stream_id=ending.stream_id)
                blocking_function("stream_ended", row.stream_ended)(ending)
        except Exception as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        logger.exception("stream_ended of stream %r failed", self.keys.stream_id)
        self.table.surroundings().report(error)


def erase(get_engine: Callable[[], Engine], stream_id: str) -> None:
    """Stop the stream and erase it. It never raises: after a failure, a later save or the TTL erases it."""
    try:
        engine = get_engine()
        if engine.store.client.just_back:
            # Redis has just failed. Do not wait, or a cascading delete would take one timeout for each row.
            engine.store.delete_soon(engine.keys(stream_id))
        else:
            engine.delete(engine.keys(stream_id))
    except Exception as error:
        logger.warning("Stream %r could not be erased from Redis: %s", stream_id, error)


def erase_at_commit(table: Table, stream_id: str | None) -> None:
    if stream_id:
        table.on_transaction_end(partial(erase, lambda: table.engine, stream_id), lambda: None)


def _text_columns(ending: Ending) -> dict[str, str]:
    return {
        "stream_text": ending.text,
        "stream_text_key": text_key(ending.text_id, ending.text, replaced=ending._replaced),
    }
