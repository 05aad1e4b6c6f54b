"""Under Flask: where a request begins and ends, and what a source takes from it."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import IO, Any

from flask import (
    Flask,
    current_app,
    got_request_exception,
    has_app_context,
    has_request_context,
    request,
    request_started,
    session,
)
from flask.globals import app_ctx
from werkzeug.exceptions import HTTPException

from .view import KEPT_BYTES, View

_KEY = "resumable_sync.view"  # in the WSGI environ, which copies of the request's context share
_KEEP_SESSION = "resumable_sync.keep_session"  # a key in the environ, and a mark on our `save_session`
_OF_A_SOURCE = "resumable_sync.of_a_source"  # an attribute that marks a source's app context
_serving: ContextVar[View | None] = ContextVar("resumable_sync.serving", default=None)


def view_of_request() -> View | None:
    return request.environ.get(_KEY) if has_request_context() else None


def _noting_outcome(wsgi_method: Any) -> Any:
    """Some apps commit in a teardown function or in WSGI middleware, after every signal.

    So wrap the methods that return later. When one calls the other, they share the view.
    """

    @wraps(wsgi_method)
    def serve(app: Flask, environ: Any, start_response: Any, *args: Any, **kwargs: Any) -> Any:
        def note_status(status: str, *rest: Any, **more: Any) -> Any:
            view.note(failed=status[0] in "45", answered=True)
            return start_response(status, *rest, **more)

        outer = _serving.get()
        token = _serving.set(view := outer if outer and not outer.over else View())
        view.enter()
        try:
            return wsgi_method(app, environ, note_status, *args, **kwargs)
        except BaseException:
            view.note(failed=True)
            raise
        finally:
            _serving.reset(token)
            for gate in view.leave():
                gate.wait_until_withdrawn()

    return serve


def _as_a_failure(handle: Any) -> Any:
    """No signal tells of an exception that an error handler turns into a redirect."""

    @wraps(handle)
    def handle_user_exception(*args: Any, **kwargs: Any) -> Any:
        if view := view_of_request():
            view.note(failed=True)
        return handle(*args, **kwargs)

    return handle_user_exception


def _not_for_sources(tear_down: Any) -> Any:
    """From Flask 3.2 a source's app context holds the request, but only the view may tear that down."""

    @wraps(tear_down)
    def do_teardown_request(app: Flask, *args: Any, **kwargs: Any) -> Any:
        if args and getattr(args[0], _OF_A_SOURCE, False):  # those releases pass the context first
            return None
        return tear_down(app, *args, **kwargs)

    return do_teardown_request


@request_started.connect
def _note_view(app: Flask, **_: object) -> None:
    # A WebSocket's handler returns only when the socket closes, so its sources must not wait for it.
    if not (request.url_rule and request.url_rule.websocket):
        request.environ[_KEY] = _serving.get()
    _serving.set(None)  # a request that this one makes, as through a test client, has a view of its own


# Middleware that was set up before this import has kept the old `wsgi_app`, so `__call__` is wrapped too.
Flask.wsgi_app, Flask.__call__ = map(_noting_outcome, (Flask.wsgi_app, Flask.__call__))  # type: ignore[method-assign]
Flask.handle_user_exception = _as_a_failure(Flask.handle_user_exception)  # type: ignore[method-assign]
Flask.do_teardown_request = _not_for_sources(Flask.do_teardown_request)  # type: ignore[method-assign]


def keep_session(environ: Any) -> None:
    if not has_request_context():
        return
    request.environ[_KEEP_SESSION] = True
    # Skip `save_session` itself. Dropping the cookie is not enough when sessions are kept on the server.
    interface: Any = current_app.session_interface
    if not hasattr(interface.save_session, _KEEP_SESSION):
        interface.save_session = _unless_kept(interface.save_session)


def _unless_kept(save: Any) -> Any:
    @wraps(save)
    def save_session(*args: Any, **kwargs: Any) -> Any:
        if has_request_context() and _KEEP_SESSION in request.environ and not _session_has_changed():
            return None
        return save(*args, **kwargs)

    setattr(save_session, _KEEP_SESSION, True)
    return save_session


def _session_has_changed() -> bool:
    """Compare with the stored session: `modified` is also set by writing a value that has not changed."""
    if not session.modified:
        return False
    interface = current_app.session_interface
    stored, sid = interface.open_session(current_app, request), getattr(session, "sid", None)
    if not stored and sid and sid in request.cookies.get(interface.get_cookie_name(current_app), ""):
        return False  # it was kept on the server, and has been deleted meanwhile
    return dict(session) != dict(stored or {})


def has_session_transaction() -> bool:
    extension = current_app.extensions.get("sqlalchemy") if has_app_context() else None
    return bool(extension and extension.session().in_transaction())


def capture(view: View | None) -> "_Flask | None":
    if not has_app_context():
        return None
    if view and has_request_context():
        _keep_body()
    # From Flask 3.2 the request is part of the app context, and only a copy of that keeps it.
    return _Flask(app_ctx.app, getattr(app_ctx, "copy", app_ctx.app.app_context), app_ctx.g)


def capture_app(app: Flask) -> "_Flask":
    return _Flask(app, app.app_context, app.app_ctx_globals_class())


class _Flask:
    def __init__(self, app: Flask, new_context: Callable[[], Any], g: object) -> None:
        self._app, self._new_context, self._callers_g = app, new_context, g
        # The view may still run beside the source, and its teardown will close what can be closed.
        self._g = _shareable(g, unless_it_has=("close", "rollback"))

    def copy_g_again(self) -> None:
        """The teardown has removed what it closes, so copy all that is left except database sessions."""
        self._g = _shareable(self._callers_g, unless_it_has=("rollback",))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Push a new app context, which also gives the source its own Flask-SQLAlchemy session."""
        inherited, context = self._g, self._new_context()
        setattr(context, _OF_A_SOURCE, True)
        values = vars(context.g)
        values.update(inherited)
        with context:
            try:
                yield
            finally:  # teardown functions must see only what the source itself has put in `g`
                for name, value in inherited.items():
                    if values.get(name) is value:
                        values.pop(name, None)

    def report(self, error: Exception) -> None:
        got_request_exception.send(self._app, _async_wrapper=self._app.ensure_sync, exception=error)


def _shareable(g: object, unless_it_has: tuple[str, ...]) -> dict[str, Any]:
    values = {}
    for name, value in dict(vars(g)).items():
        # Look at the class, since reading an attribute of a lazy proxy would make it load.
        if hasattr(type(value), "_sa_class_manager") and value._sa_instance_state.session:
            # An SQLAlchemy object would load its attributes through the view's session. A copy is detached.
            with suppress(TypeError):  # it holds something that cannot be copied, such as a lock
                values[name] = copy.deepcopy(value)
        elif not any(callable(getattr(type(value), method, None)) for method in unless_it_has):
            values[name] = value
    return values


def _keep_body() -> None:
    length, chunked = (
        request.content_length,
        "chunked" in request.headers.get("Transfer-Encoding", "").lower(),
    )
    with suppress(HTTPException):  # the body is too large or cut short; its reader will get the error
        if chunked if length is None else 0 < length <= KEPT_BYTES:
            request.stream = _read_ahead(request.stream)


def _read_ahead(stream: IO[bytes]) -> IO[bytes]:
    """A stream with the same bytes. If there are at most `KEPT_BYTES`, they are all held in memory."""
    start = bytearray()
    while len(start) <= KEPT_BYTES:
        if not (piece := stream.read(64 * 1024)):
            return io.BytesIO(start)
        start += piece
    return io.BufferedReader(_Continued(io.BytesIO(start), stream))


class _Continued(io.RawIOBase):
    def __init__(self, start: IO[bytes], rest: IO[bytes]) -> None:
        self._start = start
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)
