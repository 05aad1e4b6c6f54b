"""Which Django request is being served, and how its view ends.

Django has no current request, and no hook for the end of a view but middleware, which would be set-up for
users to forget. So each view is wrapped as Django calls it. Outside a wrapped view, as in middleware or a
test, the request and the response are found among the callers' local variables.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from types import FrameType
from typing import Any

from asgiref.sync import iscoroutinefunction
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


def current_request() -> Any:
    if view := current_view.get():
        return view.request
    return next((request for _, request in _callers_with("request", HttpRequest)), None)


def hold(request: Any, gate: Gate) -> bool:
    """Arrange for the gate to be opened or refused when the view is over. False if there is no view."""
    view = current_view.get()
    if request is None or (view and view.over):
        return False
    transactions = _Transactions()
    gate.rolled_back = transactions.rolled_back
    in_handler = (frame.f_globals.get("__name__", "").startswith(_HANDLERS) for frame in _callers())
    if view or (request.resolver_match and any(in_handler)):
        _decide_on_close(request, gate)
        gate.overdue = _Handler(view).returned_a_while_ago
        return True
    # A test has called the view itself. A TestCase's transaction never ends.
    until = time.monotonic() + _LONGEST_TEST_TRANSACTION
    gate.overdue = lambda: not transactions.open() or time.monotonic() > until
    return transactions.open()


def open_gates(request: object) -> None:
    for gate in getattr(request, _GATES, ()):
        gate.open()


@receiver(got_request_exception)
def _refuse_gates(request: object = None, from_stream: bool = False, **_: object) -> None:
    for gate in () if from_stream else getattr(request, _GATES, ()):
        gate.refuse()


def _wrap_views(make_view_atomic: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Django calls this method after it has imported the views, so even a first request is wrapped."""

    @wraps(make_view_atomic)
    def wrap(handler: Any, view: Any) -> Any:
        view = make_view_atomic(handler, view)

        def call(request: Any, /, *args: Any, **kwargs: Any) -> Any:
            with _watching(request, threading.get_ident()) as note:
                return note(view(request, *args, **kwargs))

        async def call_async(request: Any, /, *args: Any, **kwargs: Any) -> Any:
            with _watching(request, None) as note:
                return note(await view(request, *args, **kwargs))

        return call_async if iscoroutinefunction(view) else call

    return wrap


BaseHandler.make_view_atomic = _wrap_views(BaseHandler.make_view_atomic)  # type: ignore[method-assign,assignment]


@contextmanager
def _watching(request: Any, thread: int | None) -> Iterator[Callable[[Any], Any]]:
    """Gives a function to pass the response through. Without that, the view has raised or been cancelled."""
    view, succeeded = View(request, thread), False

    def note(response: Any) -> Any:
        nonlocal succeeded
        succeeded = getattr(response, "status_code", 500) < 400
        return response

    token = current_view.set(view)
    try:
        yield note
    finally:
        current_view.reset(token)
        if not succeeded:
            _refuse_gates(request)
        view.over = True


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
        frames = [frame for frame, _ in _callers_with("request", HttpRequest)]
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
    vars(request).setdefault(_GATES, []).append(gate)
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


def _callers_with(name: str, kind: type) -> Iterator[tuple[FrameType, Any]]:
    """The calls in progress that have such a variable, innermost first."""
    for frame in _callers():
        code = frame.f_code
        if name in code.co_varnames and frame.f_globals is not globals():
            value = frame.f_locals.get(name)
            if issubclass(type(value), kind):  # `isinstance` would make a lazy object load
                yield frame, value
