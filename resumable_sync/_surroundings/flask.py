"""A source's surroundings under Flask."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flask import Response, got_request_exception, has_app_context, has_request_context, request_finished
from flask.globals import app_ctx, request_ctx
from werkzeug.exceptions import HTTPException

from .body import KEPT_BYTES, read_ahead
from .gate import Gate

_VIEW = "resumable_sync.view"  # a key of the WSGI environ


def capture() -> "_Flask | None":
    return _Flask() if has_app_context() else None


class _Flask:
    def __init__(self) -> None:
        self._app = app_ctx.app
        self._callers_g = app_ctx.g
        # The view may still run beside the source, and its teardown will close what can be closed.
        self._g = _shareable(self._callers_g, unless_it_has=("close", "rollback"))
        # Flask clears this entry when the request is over, as it is inside another source. So does a copy of
        # the request's context, which is why a call from within Flask counts too.
        self._in_view = has_request_context() and (
            request_ctx.request.environ.get("werkzeug.request")
            or any(frame.f_globals.get("__name__") == "flask.app" for frame, _ in traceback.walk_stack(None))
        )
        if self._in_view:
            _keep_body(request_ctx.request)

    def hold(self, gate: Gate) -> bool:
        if not self._in_view:
            return False
        environ = request_ctx.request.environ
        view = environ.get(_VIEW) or environ.setdefault(_VIEW, _View())
        view.waiting.append((self, gate))
        # A start from a teardown function comes too late for the wrapper, or even for its list.
        gate.overdue = lambda: not view.context._cv_tokens and not view.deciding
        return True

    def copy_g_again(self) -> None:
        """After the teardown, whatever is left on `g` is meant to be used, but for a database session."""
        self._g = _shareable(self._callers_g, unless_it_has=("rollback",))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """An app context of its own, which also gives the source its own Flask-SQLAlchemy session."""
        inherited, context = self._g, self._app.app_context()
        values = vars(context.g)
        values.update(inherited)
        context.push()
        error = None
        try:
            yield
        except Exception as failure:
            error = failure
            raise
        finally:
            for name, value in inherited.items():
                if values.get(name) is value:
                    values.pop(name, None)  # it is for the request's teardown to deal with
            context.pop(error)

    def run_on_loop(self, loop: object, work: object) -> bool:
        return False  # all of Flask's state is in context variables

    def report(self, error: Exception) -> None:
        got_request_exception.send(self._app, _async_wrapper=self._app.ensure_sync, exception=error)


class _View:
    """Learns how the current request ends, and then opens or refuses its gates.

    No signal of Flask's tells of an exception that an error handler took, or of one in a teardown function,
    which is where some apps commit. So the two methods that see those are wrapped.
    """

    def __init__(self) -> None:
        self.waiting: list[tuple[_Flask, Gate]] = []
        self.failed = self.deciding = False
        self.context: Any = request_ctx._get_current_object()  # type: ignore[attr-defined]
        self._pop = request_ctx.pop
        request_ctx.pop = self._pop_and_decide  # type: ignore[method-assign,assignment]
        _watch_for_failures(app_ctx.app)

    def _pop_and_decide(self, *error: Any) -> None:
        del request_ctx.pop
        succeeded, self.deciding, environ = False, True, request_ctx.request.environ
        try:
            self._pop(*error)
            succeeded = not self.failed and not any(each is not None for each in error)
        finally:
            for surroundings, gate in self.waiting:
                if succeeded:
                    surroundings.copy_g_again()
                    gate.open()
                else:
                    gate.refuse()
            self.deciding = False
            del environ[_VIEW]


def _note_status(app: object, response: Response) -> None:
    if view := request_ctx.request.environ.get(_VIEW):
        view.failed |= response.status_code >= 400


def _watch_for_failures(app: Any) -> None:
    if app.extensions.get(_VIEW):
        return
    request_finished.connect(_note_status, app)  # which comes after every `after_request` function
    app.extensions[_VIEW] = handle = app.handle_user_exception

    def handle_user_exception(error: Exception) -> Any:
        if view := request_ctx.request.environ.get(_VIEW):
            view.failed = True
        return handle(error)

    app.handle_user_exception = handle_user_exception


def _shareable(g: object, unless_it_has: tuple[str, ...]) -> dict[str, Any]:
    values = {}
    for name, value in list(vars(g).items()):
        # Asking the class, so that a lazy proxy is not made to load.
        if hasattr(type(value), "_sa_class_manager") and value._sa_instance_state.session:
            # An SQLAlchemy object would load its attributes through the view's session. A copy is detached.
            with suppress(TypeError):  # it holds something that cannot be copied, such as a lock
                values[name] = copy.deepcopy(value)
        elif not any(callable(getattr(type(value), method, None)) for method in unless_it_has):
            values[name] = value
    return values


def _keep_body(request: Any) -> None:
    with suppress(HTTPException):  # too large or cut short: whoever reads it will be told
        if request.content_length is None:
            if "chunked" in request.environ.get("HTTP_TRANSFER_ENCODING", "").lower():
                request.stream = read_ahead(request.stream)
        elif 0 < request.content_length <= KEPT_BYTES:
            request.stream = read_ahead(request.stream)
