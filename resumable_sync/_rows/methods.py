"""The methods that the Django model and the SQLAlchemy mixin share, as plain functions.

A base class would do, but Django would name it in the app's migrations.
"""

from dataclasses import dataclass, field
from functools import partial

from .._errors import ResumableStreamError, StreamExists
from .._following.positions import Position, position_of
from .._following.stored import Snapshot
from .._options import Seconds, seconds
from .._process.monitor import logger
from .._request.surroundings import in_transaction
from .._states import StreamState
from ..http._formats import Event, FramedEncoder, parse_sse, whole_events
from ..http._protocols import ENCODERS, format_name
from . import starting
from .answer import Answer
from .starting import Limits, Name
from .table import FINAL, UNFINISHED, Row, Table, text_id_of


@dataclass(frozen=True, slots=True)
class RowSnapshot:
    """The `text` to show now, the `cursor` from which to follow, and the row's `state`."""

    text: str = field(repr=False)
    cursor: str
    state: str


def table_of(row: Row) -> Table:
    table: Table = row._stream_table()
    return table


def is_framed(row: Row) -> bool:
    return issubclass(ENCODERS[format_name(row.stream_format)], FramedEncoder)


def start_stream(
    self: Row, *, lane: Name | None = None, owner: Name | None = None, limit: int | str | None = None
) -> None:
    """Save the row, and start `stream_source` once it is committed and the view has succeeded.

    Raises `LaneBusy` if an unfinished row has this `lane`, `LimitExceeded` if `limit` of them have this
    `owner`, `StreamExists` if this row is unfinished, and `BackendUnavailable` if Redis is down.
    A refused start leaves no new row. An ended row loses its answer, and gets a new one.
    """
    starting.start(table_of(self), self, Limits.parse(lane, owner, limit))


def reserve_stream(
    self: Row,
    *,
    timeout: Seconds = 3600,
    lane: Name | None = None,
    owner: Name | None = None,
    limit: int | str | None = None,
) -> None:
    """As `start_stream`, but the row is `pending` until a task calls `run_stream`.

    It becomes `lost` once `timeout` seconds have passed with no task running it.
    """
    starting.reserve(table_of(self), self, Limits.parse(lane, owner, limit), seconds("timeout", timeout))


def run_stream(self: Row, *, append: bool = False, will_retry: bool = False) -> StreamState:
    """Run a reserved row's source in this thread, and return the state once it is saved.

    A final row is not run. With `append`, an earlier try's text is kept. The source's exception is raised
    again; with `will_retry` the row then goes back to `pending`.
    """
    table = table_of(self)
    return table.without_request(partial(_run, table, table.pk_of(self), append, will_retry))


def _run(table: Table, pk: object, append: bool, will_retry: bool) -> StreamState:
    if not (rows := table.load(pk=pk, with_text=False)):
        return StreamState.CANCELLED
    if (row := rows[0]).stream_state in FINAL:
        return StreamState(row.stream_state)
    if not row.stream_id:
        raise ValueError("run_stream needs a row that reserve_stream has reserved")
    if not row.stream_timeout:
        raise StreamExists(row.stream_id, "start_stream has started it, so no task may run it")
    answer = Answer(table, row)
    answer.may_be_uncommitted = in_transaction()
    retry_for = row.stream_timeout if will_retry else 0
    table.release()
    if table.in_transaction() and not answer.may_be_uncommitted:
        raise RuntimeError("run_stream cannot save under Django's TestCase; use TransactionTestCase")
    try:
        state = answer.engine.run(
            answer.keys,
            answer.source,
            answer.options,
            table.surroundings(),
            append=append,
            retry_for=retry_for,
        )
    except BaseException:
        if will_retry:
            answer.note_retry()
        raise
    if not answer.attempt and state is not StreamState.LOST:
        # The source never ran: the stream had ended already, perhaps while its task was queued.
        answer.save_from_redis()
    return state


def stop_stream(self: Row) -> None:
    """Cancel the answer, and wait until its text is saved. A row that has ended is left alone.

    In a transaction, that happens once it commits, but the row's lane is free for this transaction at once.
    """
    if self.stream_state not in UNFINISHED:
        return
    answer = Answer(table := table_of(self), self)
    if table.in_transaction():
        answer.note_stopping()
        message = "Stream %r goes on, since the transaction of its stop_stream() was not committed"
        table.on_transaction_end(
            partial(_stop_after_commit, answer), partial(logger.warning, message, self.stream_id)
        )
    else:
        answer.stop()


def _stop_after_commit(answer: Answer) -> None:
    try:
        answer.stop()
    except Exception:  # the commit has happened, and the callbacks after this one must run
        logger.exception("Stream %r could not be stopped", answer.keys.stream_id)


def stream_snapshot(self: Row) -> RowSnapshot:
    """The row's state, with the text and cursor to show now.

    They come from the row if it has ended, else from Redis, and else from what the row has saved so far.
    """
    if self.stream_state not in UNFINISHED:
        return _saved_snapshot(self)
    engine = table_of(self).engine
    try:
        found: Snapshot | RowSnapshot = engine.snapshot(engine.keys(self.stream_id), Position(), None)
    except ResumableStreamError:
        found = _saved_snapshot(self)
    text = whole_events(found.text) if is_framed(self) else found.text  # a cursor must not split an event
    return RowSnapshot(
        text, position_of(0, found.cursor)._replace(offset=len(text)).cursor, self.stream_state
    )


def _saved_snapshot(row: Row) -> RowSnapshot:
    text = row.stream_text or ""
    text_id, _ = text_id_of(row.stream_text_key or "", text)
    return RowSnapshot(text, Position(text_id if text else None, len(text)).cursor, row.stream_state or "")


def stream_events(self: Row) -> list[Event]:
    """For a framed format: the saved text as a list of events, each with `event` and `data`."""
    if not is_framed(self):
        raise ValueError(f"stream_events needs a framed stream_format, not {self.stream_format!r}")
    text = self.stream_text or ""
    return parse_sse(f"{text}\n\n" if self.stream_state == "done" else text)  # a last event may lack "\n\n"


def stream_url(self: Row) -> str:
    """The route that follows this answer, or `""` before the first start."""
    return table_of(self).url_of(self.stream_id) if self.stream_id else ""
