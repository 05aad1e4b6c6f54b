"""Which Django request is being served, and how its view ends.

Django has no current request, and no hook for the end of a view but middleware, which would be set-up for
users to forget. So its handler's calls are wrapped. Outside them, as when a test calls a view or a process's
first request imports this library, the request and the response are found among the callers' variables.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, wraps
from types import FrameType
from typing import Any

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.handlers.base import BaseHandler
from django.core.signals import got_request_exception
from django.db import connections
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponseBase

from .gate import Gate, View, current_view

_GATES = "resumable_sync_gates"  # an attribute of the request
_HANDLERS = ("django.core.handlers.", "asgiref.sync")
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LONGEST_TEST_TRANSACTION = 10


class Caller:
    """The request, if any, that the code which makes this is serving."""

    def __init__(self) -> None:
        self._view = view = current_view.get()
        self.request: Any = view.request if view else next((each for _, each in _requests()), None)
        self._too_late = bool(view and view.over)

    def hold(self, gate: Gate) -> bool:
        """Arrange for the gate to be opened or refused when the view is over. False if there is no view."""
        view, request = self._view, self.request
        if request is None or self._too_late:
            return False
        transactions = _Transactions()
        gate.rolled_back = transactions.rolled_back
        in_handler = (frame.f_globals.get("__name__", "").startswith(_HANDLERS) for frame in _callers())
        if not view and not (request.resolver_match and any(in_handler)):
            # A test has called the view itself. A TestCase's transaction never ends.
            until = time.monotonic() + _LONGEST_TEST_TRANSACTION
            gate.overdue = lambda: not transactions.open() or time.monotonic() > until
            return transactions.open()
        vars(request).setdefault(_GATES, []).append(gate)
        if not (isinstance(view, _Serving) and view.whole):
            _decide_on_close(request, gate)
            gate.overdue = _Handler(view).returned_a_while_ago
        if isinstance(view, _Serving) and view.over:  # it was cancelled while this thread made the claim
            view.decide(request)
        return True


class _Serving(View):
    """One request's way through the handler and, inside that, its view. The last call to end decides.

    That is the view if an ASGI client has left: the handler is then cancelled, and a sync view runs on.
    """

    def __init__(self, request: Any, thread: int | None, *, whole: bool) -> None:
        super().__init__(request, thread)
        self.whole = whole  # it takes in the middleware too
        self.calls: set[_Call] = set()
        self.raised = False
        self.status = 500

    def decide(self, request: Any) -> None:
        for gate in getattr(request, _GATES, ()):
            if self.raised or self.status >= 400:
                gate.refuse()
            elif self.whole:
                gate.open()


class _Call:
    """A call of the handler or of the view. As a context manager, it notes how that ends."""

    def __init__(self, request: Any, thread: int | None, *, whole: bool) -> None:
        view = current_view.get()
        if not isinstance(view, _Serving) or view.request is not request:
            view = _Serving(request, thread, whole=whole)
        self.view, self._whole = view, whole

    def __enter__(self) -> None:
        self.view.calls.add(self)
        self._token = current_view.set(self.view)

    def returned(self, response: Any) -> Any:
        self.view.status = getattr(response, "status_code", 200)  # middleware may make a response of it
        return response

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        view = self.view
        view.raised |= kind is not None and not (self._whole and kind is asyncio.CancelledError)
        view.calls.discard(self)
        if not view.calls:
            view.over, view.request = True, None  # a task or a connection may keep this context for long
        with suppress(ValueError):  # a coroutine that was dropped is closed in any context
            current_view.reset(self._token)


def _watched(function: Any, *, whole: bool) -> Any:
    def call(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = _Call(request, threading.get_ident(), whole=whole)
        try:
            with watch:
                return watch.returned(function(request, *args, **kwargs))
        finally:
            if watch.view.over:
                watch.view.decide(request)

    async def call_async(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = _Call(request, None, whole=whole)
        try:
            with watch:
                return watch.returned(await function(request, *args, **kwargs))
        finally:
            if watch.view.over and hasattr(request, _GATES):  # in a thread, since a refusal waits for Redis
                await sync_to_async(watch.view.decide, thread_sensitive=False)(request)

    return call_async if iscoroutinefunction(function) else call


def _wrap_handler(base: Any) -> None:
    get, get_async, make_atomic = base.get_response, base.get_response_async, base.make_view_atomic

    @wraps(get)
    def get_response(handler: Any, request: Any) -> Any:
        return _watched(partial(get, handler), whole=True)(request)

    @wraps(get_async)
    async def get_response_async(handler: Any, request: Any) -> Any:
        return await _watched(partial(get_async, handler), whole=True)(request)

    @wraps(make_atomic)
    def make_view_atomic(handler: Any, view: Any) -> Any:
        return _watched(make_atomic(handler, view), whole=False)

    base.get_response, base.get_response_async = get_response, get_response_async
    base.make_view_atomic = make_view_atomic  # called after the views are imported, also in a first request


_wrap_handler(BaseHandler)


@receiver(got_request_exception)
def _refuse_gates(request: object = None, from_stream: bool = False, **_: object) -> None:
    for gate in () if from_stream else getattr(request, _GATES, ()):
        gate.refuse()


class _Transactions:
    """The transactions that the current thread is in."""

    def __init__(self) -> None:
        self._uncommitted = {each for each in connections.all(initialized_only=True) if each.in_atomic_block}
        for connection in list(self._uncommitted):
            # Django drops this callback if the transaction, or the savepoint that it is in, rolls back.
            connection.on_commit(partial(self._uncommitted.discard, connection))

    def open(self) -> bool:
        return any(connection.in_atomic_block for connection in list(self._uncommitted))

    def rolled_back(self) -> bool:
        return any(not connection.in_atomic_block for connection in list(self._uncommitted))


class _Handler:
    """The outermost call that holds the request. It returns long before a streaming response is closed."""

    def __init__(self, view: View | None) -> None:
        frames = [frame for frame, _ in _requests()]
        self._frame = frames[-1] if frames and not frames[-1].f_code.co_flags & _SUSPENDABLE else None
        self._returned = False
        self._view = view
        self._task: asyncio.Task[Any] | None = None
        if not view and not self._frame:  # in async middleware, whose frame cannot be asked
            with suppress(RuntimeError):
                self._task = asyncio.current_task()
        self._can_tell = bool(view or self._frame or self._task)

    def returned_a_while_ago(self) -> bool:
        """True from the second time that it is found so: an error response is closed by then."""
        returned = self._returned
        if self._frame:
            with suppress(RuntimeError):  # which is how a frame that is still running answers
                self._frame.clear()
                self._frame = None
        running = (
            self._frame or (self._view and not self._view.over) or (self._task and not self._task.done())
        )
        self._returned = self._can_tell and not running
        return returned


def _decide_on_close(request: Any, gate: Gate) -> None:
    """Django has the response call `request.close` once it has been sent."""
    close = request.close

    def decide_and_close() -> None:
        if any(response.status_code >= 400 for _, response in _callers_with("self", HttpResponseBase)):
            gate.refuse()
        gate.open()
        request.close = close
        close()

    request.close = decide_and_close


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def _requests() -> Iterator[tuple[FrameType, Any]]:
    return _callers_with("request", HttpRequest)


def _callers_with(name: str, kind: type) -> Iterator[tuple[FrameType, Any]]:
    """The calls in progress that have such a variable, innermost first."""
    for frame in _callers():
        code = frame.f_code
        if name in code.co_varnames and frame.f_globals is not globals():
            value = frame.f_locals.get(name)
            if issubclass(type(value), kind):  # `isinstance` would make a lazy object load
                yield frame, value
