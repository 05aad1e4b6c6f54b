"""The responses of the list, follow and stop routes, and the element that the template tag renders."""

import json
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from html import escape
from typing import Any

from .._engine import Engine
from .._errors import BackendUnavailable, LimitExceeded, StreamRestarted
from .._feed import Feed
from .._following.positions import Position
from .._following.reader import Follower
from .._producing.surrogates import storable
from .._redis.batches import utf16_length
from .._redis.keys import Keys
from .._redis.store import Page
from .._states import Phase
from ..http._formats import parse_sse
from ..http._protocols import ENCODERS, format_name
from ..http._recovery import Recovering
from ..http._request import Start
from ..http._response import Arguments, Exchange, StreamResponse
from .answer import Answer, Step
from .methods import is_framed
from .table import ID_LENGTH, UNFINISHED, Row, Table, text_id_of

_LISTED_FOR = 60  # a row stays in the list for this many seconds after it has ended
_CLOCKS_DIFFER_BY = 86_400  # at most, between the workers
_LOST_POLL = 0.5


def check_arguments(model: object, visible: object, stoppable: object) -> None:
    if not (isinstance(model, type) and hasattr(model, "start_stream")):
        raise TypeError(f"model must be a streamed model's class, not {model!r}")
    if not callable(visible) or not (stoppable is None or callable(stoppable)):
        raise TypeError("visible and stoppable must be functions, which are called for each request")


def could_be_an_id(stream_id: str) -> bool:
    """Check this before a query: PostgreSQL raises an error for a NUL character instead of finding no row."""
    return len(stream_id) <= ID_LENGTH and stream_id.isprintable()


def follow(table: Table, row: Row | None, environ: Mapping[str, Any]) -> StreamResponse:
    """`row` is fresh from the primary database, and need not have its text."""
    if row is not None and row.stream_state not in UNFINISHED:
        row = next(iter(table.load(stream_id=row.stream_id)), None)
    if row is None:
        return _json(404, {"error": "There is no such stream."})
    arguments, engine = Arguments(format_name(row.stream_format)), table.engine
    if row.stream_state in UNFINISHED:
        exchange: Exchange = _UnfinishedExchange(engine, environ, arguments, Answer(table, row))
    else:
        exchange = _EndedExchange(engine, environ, arguments, row)
    headers = {}
    # Tell the client where to resume after a disconnect. A GET whose path has the stream id needs no such
    # header: the client repeats that request, which keeps that view's own access check.
    names_it = row.stream_id in environ.get("PATH_INFO", "")
    if exchange.method == "POST" or (exchange.resumable == "start" and not names_it):
        with suppress(RuntimeError):
            headers["Content-Location"] = table.url_of(row.stream_id)
    return exchange.respond(row.stream_id, headers)


def follow_afresh(table: Table, stream_id: str | None, environ: Mapping[str, Any]) -> StreamResponse:
    """As `follow`, but reload the row first: the app's instance may be stale or from a replica."""
    rows = table.load(stream_id=stream_id, with_text=False) if stream_id else []
    return follow(table, next(iter(rows), None), environ)


def stop(table: Table, row: Row) -> StreamResponse:
    if row.stream_state not in UNFINISHED:
        return _json(200, {"stopped": False})
    try:
        return _json(200, {"stopped": Answer(table, row).stop()})
    except BackendUnavailable:
        return _json(503, {"error": "Streams are unavailable for now."})


def recently() -> tuple[int, int]:
    """The range of `stream_ended_at` in which an ended row is listed.

    An open range could find the unfinished rows too, but PostgreSQL then reads all of the user's rows.
    """
    now = int(time.time())
    return now - _LISTED_FOR, now + _CLOCKS_DIFFER_BY


def listing(path: str, rows: Iterable[tuple[Any, str, str]]) -> StreamResponse:
    """Each of `rows` is a primary key, a state and a stream id. A join may have repeated one."""
    streams = [
        {"id": pk, "state": state, "url": path + stream_id} for pk, state, stream_id in sorted(set(rows))
    ]
    return _json(200, {"streams": streams})


def element(row: Row, script_url: str, csrf: Mapping[str, object], attributes: Mapping[str, object]) -> str:
    """The HTML for the template tag. Attributes that are None are left out."""
    if not hasattr(row, "stream_snapshot"):
        raise TypeError(f"the stream tag needs a row of a streamed model, not {type(row).__name__}")
    if not ENCODERS[format_name(row.stream_format)].event_source:
        raise ValueError(f"the stream tag needs the format json, events or framed, not {row.stream_format!r}")
    snapshot, framed = row.stream_snapshot(), is_framed(row)
    if framed:  # the element gets every event again, so that the page's listeners see those with a name
        events = parse_sse(snapshot.text) if snapshot.state in UNFINISHED else row.stream_events
        text = "".join(each.data for each in events if each.event == "message")
    else:
        text = snapshot.text
    ours = {
        "id": row.stream_id and f"stream-{row.stream_id}",
        "src": row.stream_url or None,
        "state": snapshot.state,
        "after": None if framed else snapshot.cursor,
        "message": row.stream_message or None,
        "style": "white-space: pre-wrap",
        **(csrf if snapshot.state in UNFINISHED else {}),
    }
    given = ours | {name.replace("_", "-"): value for name, value in attributes.items()}
    written = "".join(
        f' {escape(name)}="{escape(str(value))}"' for name, value in given.items() if value is not None
    )
    shown = escape(storable(text)).replace("\r", "&#13;")  # an HTML parser would turn "\r" into "\n"
    script = f'<script type="module" src="{escape(script_url)}"></script>'
    return f"<resumable-stream{written}>{shown}</resumable-stream>{script}"


def _json(status: int, data: object) -> StreamResponse:
    headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
    return StreamResponse(status, headers, [json.dumps(data, default=str).encode()])


class _EndedExchange(Exchange):
    """Serves a row that has ended from its saved text, without Redis."""

    uses_redis = False

    def __init__(self, engine: Engine, environ: Mapping[str, Any], arguments: Arguments, row: Row) -> None:
        super().__init__(engine, environ, arguments)
        self._text: str = row.stream_text
        text_id, replaced = text_id_of(row.stream_text_key, self._text)
        phase, lengths = Phase(row.stream_state), (len(self._text), utf16_length(self._text))
        self._page = Page(phase, text_id, *lengths, replaced, message=row.stream_message or None)

    def follow(
        self, keys: Keys, position: Position, last_lines: int | None = None, *, poll: bool
    ) -> Follower:
        page = self._page
        if position.offset > page.length:  # a worker that was killed showed more than it had stored
            raise StreamRestarted(keys.stream_id)
        feed = Feed.of_text(keys, page.text_id, self._text)
        feed.finish(page.phase, message=page.message)
        return self.engine.follow_text(feed, page, position)


class _UnfinishedExchange(Exchange):
    """Serves an unfinished row from Redis. If the stream is gone, the client retries until the row ends."""

    def __init__(
        self, engine: Engine, environ: Mapping[str, Any], arguments: Arguments, answer: Answer
    ) -> None:
        super().__init__(engine, environ, arguments)
        self._answer = answer

    def recovery(self, keys: Keys) -> Recovering:
        return _RowRecovery(self._answer, reconnects=self.client.reconnects)

    def not_found(self, keys: Keys, start: Start) -> StreamResponse:
        with suppress(BackendUnavailable, LimitExceeded):
            if self._answer.advance() is Step.SAVE:
                self._answer.save_soon()
        return self.unavailable(start)

    expired = not_found


class _RowRecovery:
    def __init__(self, answer: Answer, *, reconnects: bool) -> None:
        self._answer, self._reconnects = answer, reconnects

    def at_start(self, follower: Follower) -> bool:
        if not follower.page or follower.page.phase.live:
            return False
        if (step := self._answer.advance()) is Step.SAVE:
            self._answer.save_soon()
        return step is Step.FOLLOW

    def keep_surroundings(self) -> None:
        """A row's source takes nothing from the request."""

    def at_end(self, follower: Follower, *, lost: bool) -> bool:
        if self._reconnects:
            return False
        if (step := self._answer.advance()) is Step.SAVE:
            wait([self._answer.save_soon()], self._answer.engine.services.options.lease)
            return False
        if lost and step is Step.WAIT:
            if follower.state.text_is_gone or not follower.waits:
                raise BackendUnavailable(follower.keys.stream_id, "it may yet go on")
            time.sleep(_LOST_POLL)
        return lost

    def may_get_further(self, *, lost: bool) -> bool:
        return True
