"""From a request and a stream to a status, headers and a body."""

import contextvars
import logging
import math
import re
import string
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, Unpack
from urllib.parse import quote
from wsgiref.types import StartResponse, WSGIEnvironment
from wsgiref.util import is_hop_by_hop

from .._context import ResumableStreamContext, engine_of
from .._engine import Engine
from .._errors import BackendUnavailable, LimitExceeded, ResumableStreamError, StreamNotFound, StreamRestarted
from .._following.positions import Position, last_lines_of
from .._following.reader import Follower
from .._options import Seconds, StreamId, blocking_function, checked_id, seconds
from .._process import servers, shutdown
from .._process.monitor import logger
from .._producing.forms import Source, StreamOptionArguments, StreamOptions, check_source, discard
from .._redis.keys import Keys
from .._request.surroundings import keep_session, running_view
from .._states import Phase, StreamState
from . import _held
from ._body import Body, Settings
from ._formats import End, come_back, mark
from ._outcomes import Action, Client, decide
from ._output import POLL_MILLISECONDS
from ._protocols import ENCODERS, Format, format_name
from ._recovery import Recover, Recovering, Recovery, checked_recover
from ._request import Start, asks_to_poll, parameters_of, start_of

_HEADERS = {
    "Cache-Control": "no-cache, no-store, no-transform",
    "X-Content-Type-Options": "nosniff",
}
_UNBUFFERED = {
    "X-Accel-Buffering": "no",
    "Content-Encoding": "identity",  # compressing middleware buffers, but leaves an encoded response alone
}
_HEARTBEAT = 15
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")


class ResponseArguments(StreamOptionArguments, total=False):
    format: Format
    heartbeat: Seconds | None
    headers: Mapping[str, str] | None
    render: Callable[[str], str] | None
    last_lines: int | None
    recover: Recover


@dataclass
class StreamResponse:
    """What to send. It is a WSGI application too: `return response(environ, start_response)`."""

    status: int
    headers: dict[str, str]
    body: Iterable[bytes]

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        start_response(f"{self.status} {HTTPStatus(self.status).phrase}", list(self.headers.items()))
        return self.body


def respond(
    context: ResumableStreamContext,
    environ: Mapping[str, Any],
    stream_id: StreamId | None,
    make_stream: Source | None = None,
    *,
    format: Format = "events",
    heartbeat: Seconds | None = _HEARTBEAT,
    headers: Mapping[str, str] | None = None,
    render: Callable[[str], str] | None = None,
    last_lines: int | None = None,
    recover: Recover = None,
    **stream_options: Unpack[StreamOptionArguments],
) -> StreamResponse:
    """Answer a request with the stream, from where the request asks. Without `make_stream`, only resume.

    `render` maps each chunk, for this response only. `last_lines` is where a request with no position starts.
    `recover` makes the source with which to finish a lost stream, or is True to call only `on_end`.
    Trouble with a stream or Redis becomes a status. A wrong argument raises `TypeError` or `ValueError`.
    """
    name, extra_headers = format_name(format), _checked(headers or {})
    if last_lines is not None and not ENCODERS[name].has_lines:
        raise ValueError(f"last_lines would start inside an event of the {format!r} format")
    arguments = Arguments(
        name,
        None if heartbeat is None else seconds("heartbeat", heartbeat),
        # The server reads the response after the view is over, and `render` may need the view's app.
        None
        if render is None
        else partial(contextvars.copy_context().run, blocking_function("render", render)),
        last_lines_of(last_lines),
        options := StreamOptions.parse(stream_options),
        checked_recover(recover, options),
    )
    if make_stream is not None:
        check_source(make_stream)
    return Exchange(engine_of(context), environ, arguments, make_stream).respond(stream_id, extra_headers)


class Arguments(NamedTuple):
    format: str
    heartbeat: float | None = _HEARTBEAT
    render: Callable[[str], object] | None = None
    last_lines: int | None = None
    options: StreamOptions = StreamOptions()
    recover: Recover = None


class Exchange:
    """One request on its way to a response. For rows, subclasses replace `follow` to `expired`."""

    uses_redis = True

    def __init__(
        self, engine: Engine, environ: Mapping[str, Any], arguments: Arguments, source: Source | None = None
    ) -> None:
        self.method = environ.get("REQUEST_METHOD", "GET").upper()
        self.engine = engine
        self._unused_source = source
        self._is_counted = True
        self._environ = environ
        self._parameters = parameters_of(environ)
        self._arguments = arguments
        self._encoder = ENCODERS[arguments.format]
        accepts_events = "text/event-stream" in environ.get("HTTP_ACCEPT", "").lower()
        # `resumableFetch` first asks where to read, and then reads there.
        self.resumable = self._parameters["resumable"] if self._encoder.heartbeat else ""
        marks = self.resumable == "1" and self.method == "GET"
        is_event_source = self._encoder.event_source and self.method == "GET" and accepts_events
        self.client = Client(
            reconnects=marks or (is_event_source and not self.resumable),
            starts_over=self._encoder.event_source and not marks,
            marks=marks,
        )
        self._location = ""

    def respond(self, stream_id: StreamId | None, extra_headers: Mapping[str, str]) -> StreamResponse:
        if servers.is_development_server(self._environ):
            shutdown.be_impatient()
        keep_session(self._environ)
        self._location = next(
            (value for name, value in extra_headers.items() if name.lower() == "content-location"), ""
        )
        try:
            response = self._response_for(stream_id)
        finally:
            discard(self._unused_source)
        merged = {**_HEADERS, **response.headers, **extra_headers}
        response.headers = dict({key.lower(): (key, value) for key, value in merged.items()}.values())
        if self.method == "HEAD":
            discard(response.body)
            response.body = iter(())  # not a list, from which servers would work out a Content-Length
        return response

    def follow(
        self, keys: Keys, position: Position, last_lines: int | None = None, *, poll: bool
    ) -> Follower:
        return self.engine.follow(keys, position, last_lines, poll=poll)

    def recovery(self, keys: Keys) -> Recovering | None:
        recover: Any = self._arguments.recover
        return (
            Recovery(self.engine, keys, None if recover is True else recover, self._arguments.options)
            if recover
            else None
        )

    def not_found(self, keys: Keys, start: Start) -> StreamResponse:
        """A client that was following the stream is told what a held response would have told it."""
        if self.client.reconnects and self.engine.store.client.just_back:
            return self.unavailable(start)
        if self.client.reconnects and start.position.text_id and not start.after_end:
            try:
                phase = self.engine.store.missed(keys, self.engine.services.options.lease / 2)
            except BackendUnavailable:
                phase = Phase.UNREACHABLE
            if phase is Phase.DELETED:
                encoder, position = self._encoder(start.position.cursor), start.position
                text = encoder.end(End(StreamState.CANCELLED), start.position.text_id, position.offset)
                last_line = mark("end") if self.client.marks else ""
                return self._streaming([f"{self._description(start)}{text}{last_line}".encode()])
            if phase is not Phase.UNKNOWN:
                return self.unavailable(start)
        return self._missing(start, 404, "There is no such stream.")

    def expired(self, keys: Keys, start: Start) -> StreamResponse:
        return self._missing(start, 410, "The stream's text is gone.")

    def _response_for(self, stream_id: StreamId | None) -> StreamResponse:
        countable, rendered = self._encoder.countable, bool(self._arguments.render)
        try:
            start = start_of(self._environ, self._parameters, countable=countable, rendered=rendered)
            poll = asks_to_poll(self._parameters)
        except ValueError as error:
            return _plain(400, str(error))
        if (
            self.client.reconnects and start.from_event
        ):  # before any wait, during which a crowd would be counted
            self._uncount()
        if self.method == "OPTIONS":
            return _plain(204)
        if stream_id is None:
            return self._missing(start, 404, "There is no such stream.")
        starts = self._unused_source is not None and not start.resumes
        try:
            stream_id = checked_id(stream_id)
        except ValueError as error:  # ids come from URLs, so this is the client's mistake
            return (
                _plain(400, f"{error}.") if starts else self._missing(start, 404, "There is no such stream.")
            )

        keys = self.engine.keys(stream_id)
        try:
            return self._stream(keys, start, poll)
        except ResumableStreamError as error:
            if isinstance(error, StreamNotFound) and starts and self.method == "HEAD":
                return self._streaming([])
            return self._refusal(error, keys, start)

    def _refusal(self, error: ResumableStreamError, keys: Keys, start: Start) -> StreamResponse:
        match decide(error, self.client, has_begun=False):
            case Action.NOT_FOUND:
                return self.not_found(keys, start)
            case Action.EXPIRED:
                return self.expired(keys, start)
            case Action.RESTARTED | Action.START_OVER:  # where it could start over, it has done so
                return _plain(409, "The stream's text was replaced; start again from the beginning.")
            case Action.UNAVAILABLE | Action.COME_BACK:
                level = logging.WARNING if isinstance(error, LimitExceeded) else logging.INFO
                logger.log(level, "Refused a request: %s", error)
                return self.unavailable(start)
        raise error

    def _stream(self, keys: Keys, start: Start, poll: bool) -> StreamResponse:
        limit = self._limit(poll)
        poll = not _held.has_room(limit)
        arguments, recovery = self._arguments, None if self.method == "HEAD" else self.recovery(keys)
        follower, reset = self._open_or_reset(keys, start, poll)
        if recovery:
            if recovery.at_start(follower):
                follower, reset = self._open_or_reset(keys, start, poll)
            if not poll:
                recovery.keep_surroundings()
        phase = follower.page.phase if follower.page else Phase.RUNNING
        last_event_id = start.last_event_id
        settings = Settings(
            self._encoder,
            arguments.heartbeat,
            arguments.render,
            self.client,
            recovery,
            last_event_id,
        )
        body = Body(
            follower,
            partial(self._follow_for, start, keys, poll=poll),
            settings,
            self._description(start),
            reset=reset,
        )
        if start.after_end and not (reset or phase.live or body.has_news(start.told)):
            body.close()
            return _plain(204)
        if (
            phase is Phase.LOST
            and self.client.reconnects
            and self.uses_redis
            and self.engine.store.client.just_back
        ):
            body.close()
            return self.unavailable(start)
        if self.resumable == "start" and (self._location or self.method == "GET"):
            body.close()
            cursor = last_event_id or body.start.cursor
            return self._streaming(
                [f": resumable {cursor} {quote(self._location, safe=string.punctuation)}\n".encode()]
            )
        page = follower.page
        can_start_over = self._encoder.can_start_over and not self.client.marks
        may_be_replaced = page and (page.replaying or (recovery and phase is Phase.LOST))
        if page and may_be_replaced and not (can_start_over or start.position.past_start or start.events):
            body.wait_for_replay(page.length)
        time_limit = servers.time_for_response(self._environ, reconnects=self.client.reconnects)
        if view := running_view():  # a server counts from the start of the request
            time_limit -= time.monotonic() - view.began
        if poll or not _held.hold(body, limit, time_limit, self.engine.services):
            body.give_way()
            self._uncount()
        servers.limit_stalls(self._environ)
        response = self._streaming(body)
        if self._encoder.names_its_text:
            response.headers |= _text_headers(follower)
        return response

    def _limit(self, poll: bool) -> float:
        """This response gives way if the process holds that many others."""
        if not self.client.reconnects:
            return math.inf
        limit = 0 if poll else self.engine.services.options.max_held_responses
        return servers.room_for_responses(self._environ) if limit is None else limit

    def _open_or_reset(self, keys: Keys, start: Start, poll: bool) -> tuple[Follower, bool]:
        try:
            return self._open(keys, start, poll), False
        except StreamRestarted:
            if not (start.from_event and self.client.starts_over):
                raise
            return self.follow(keys, Position(), poll=poll), True

    def _open(self, keys: Keys, start: Start, poll: bool) -> Follower:
        source, lines = self._unused_source, None if start.given else self._arguments.last_lines
        if source is None or start.resumes or self.method == "HEAD":
            return self._follow_for(start, keys, start.position, lines, poll=poll)
        try:
            self._unused_source = None
            return self.engine.start_or_follow(
                keys,
                source,
                self._arguments.options,
                Position(),
                after_view=True,
                last_lines=lines,
                poll=poll,
            )
        except (BackendUnavailable, LimitExceeded):
            self._unused_source = source
            raise

    def _follow_for(
        self, start: Start, keys: Keys, position: Position, last_lines: int | None = None, *, poll: bool
    ) -> Follower:
        follower = self.follow(keys, position, last_lines, poll=poll)
        # The client has part of the next chunk, which another attempt may have yielded differently.
        page = follower.page if start.events and position == start.position else None
        if page and not page.continues(position.text_id, position.offset + 1, 0):
            follower.close()
            raise StreamRestarted(keys.stream_id)
        return follower

    def _description(self, start: Start) -> str:
        """For follow.js. A comment, since a page on another origin may be unable to read a header."""
        if not (self._parameters["describe"] and self._encoder.heartbeat):
            return ""
        heartbeat = self._arguments.heartbeat or 0
        return f": format={self._arguments.format} heartbeat={heartbeat}\n: after={start.event_id}\n"

    def _streaming(self, body: Iterable[bytes]) -> StreamResponse:
        return StreamResponse(200, {**self._encoder.headers, **_UNBUFFERED}, body)

    def _uncount(self) -> None:
        if self._is_counted:
            self._is_counted = False
            servers.uncount_request(self._environ)

    def _missing(self, start: Start, status: int, text: str) -> StreamResponse:
        return (
            _plain(status, text)
            if (self._encoder.missing_is_error or self.client.marks) and not start.after_end
            else _plain(204)
        )

    def unavailable(self, start: Start) -> StreamResponse:
        if start.after_end:
            return _plain(204)
        if self.client.reconnects:  # an EventSource gives up for good on any error
            self._uncount()
            wait = POLL_MILLISECONDS if shutdown.stopping() else 1000
            return self._streaming([come_back(wait, start.last_event_id).encode()])
        response = _plain(503, "Streams are unavailable for now.")
        response.headers["Retry-After"] = "1"
        return response


def _text_headers(follower: Follower) -> dict[str, str]:
    page = follower.page
    headers = {
        "Stream-Text-Id": follower.state.text_id,
        "Stream-State": str(page.phase.state if page else "running"),
    }
    if page and not page.phase.live:
        headers["Stream-Length"] = str(page.units)
    return headers | {"Access-Control-Expose-Headers": ", ".join(headers)}


def _plain(status: int, text: str = "") -> StreamResponse:
    if not text:
        return StreamResponse(status, {}, [])
    return StreamResponse(status, {"Content-Type": "text/plain; charset=utf-8"}, [f"{text}\n".encode()])


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    if not hasattr(headers, "items"):
        raise TypeError(f"headers must be a dict, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"headers must map str to str, but {name!r} maps to {type(value).__name__}")
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"headers: {name!r} holds a character that a header cannot carry")
    # WSGI forbids these, and the AI SDK's own set has one.
    return {name: value for name, value in headers.items() if not is_hop_by_hop(name)}
