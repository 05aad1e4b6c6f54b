"""Which Django request is being served, and how its view ends.

Django has no current request, and no hook for the end of a view but middleware, which would be set-up for
users to forget. So its handler's calls are wrapped. Outside them, as when a test calls a view or a process's
first request imports this library, the request and the response are found among the callers' variables.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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

_GATES, _SERVED = "resumable_sync_gates", "resumable_sync_served"  # attributes of the request
_HANDLERS = ("django.core.handlers.", "asgiref.sync")
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LONGEST_TEST_TRANSACTION = 10


class Caller:
    """The request, if any, that the code which makes this is serving."""

    def __init__(self) -> None:
        self._view = view = current_view.get()
        self.request: Any = view.request if view else next((each for _, each in _requests()), None)
        self._too_late = view.over if view else hasattr(self.request, _SERVED)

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
        if isinstance(view, _Serving) and view.over and not view.succeeded:
            gate.refuse()  # the view was cancelled while this thread made the claim
        elif isinstance(view, _Serving) and view.whole:
            # For a handler that was cancelled. Sync middleware runs on, and may yet roll back.
            gate.overdue = _for_a_while(lambda: view.over and not transactions.open())
        else:
            _decide_on_close(request, gate)
            gate.overdue = _for_a_while(_Handler(view).returned)
        return True


class _Serving(View):
    """One request's way through the handler and, inside that, its view. It is over when both have ended.

    The view ends last if an ASGI client has left: the handler is then cancelled, and a sync view runs on.
    """

    def __init__(self, request: Any, thread: int | None, *, whole: bool) -> None:
        super().__init__(request, thread)
        self.whole = whole  # it takes in the middleware too
        self.calls: set[_Call] = set()
        self.succeeded = False
        self.answered = False  # by the handler, whose word is final


class _Call:
    """A call of the handler (`whole`) or of the view. As a context manager, it notes how that ends."""

    def __init__(self, request: Any, thread: int | None, *, whole: bool) -> None:
        view = current_view.get()
        if not isinstance(view, _Serving) or view.request is not request:
            view = _Serving(request, thread, whole=whole)
        self._view, self._request, self._whole = view, request, whole
        self._succeeded = False
        self.refused: list[Gate] = []  # left to the caller, since a refusal waits for Redis

    def __enter__(self) -> None:
        self._view.calls.add(self)
        self._token = current_view.set(self._view)

    def returned(self, response: Any) -> Any:
        self._succeeded = getattr(response, "status_code", 200) < 400  # middleware may make a response of it
        return response

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        view, client_left = self._view, self._whole and kind is asyncio.CancelledError
        if not client_left and not view.answered:
            view.succeeded, view.answered = self._succeeded, self._whole
        view.calls.discard(self)
        if not view.calls:
            view.over, view.request = True, None  # a task or a connection may keep this context for long
            if view.whole:
                setattr(self._request, _SERVED, True)
        with suppress(ValueError):  # a coroutine that was dropped is closed in any context
            current_view.reset(self._token)
        if client_left and not view.over:
            return
        for gate in getattr(self._request, _GATES, ()):
            if not view.succeeded or gate.rolled_back():
                gate.rolled_back = lambda: True  # so that nothing opens it while it waits for its refusal
                self.refused.append(gate)
            elif self._whole and not client_left:
                gate.open()


def _watched(function: Any, *, whole: bool) -> Any:
    def call(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = _Call(request, threading.get_ident(), whole=whole)
        try:
            with watch:
                return watch.returned(function(request, *args, **kwargs))
        finally:
            _refuse(watch.refused)

    async def call_async(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = _Call(request, None, whole=whole)
        try:
            with watch:
                return watch.returned(await function(request, *args, **kwargs))
        finally:
            if watch.refused:  # not in the loop's pool, which readers of these streams may have filled
                thread = ThreadPoolExecutor(1)
                refusal = thread.submit(_refuse, watch.refused)
                thread.shutdown(wait=False)
                await asyncio.shield(asyncio.wrap_future(refusal))

    return call_async if iscoroutinefunction(function) else call


def _refuse(gates: Iterable[Gate]) -> None:
    for gate in gates:
        gate.refuse()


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
    _refuse(() if from_stream else getattr(request, _GATES, ()))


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
        self._view = view
        self._task: asyncio.Task[Any] | None = None
        if not view and not self._frame:  # in async middleware, whose frame cannot be asked
            with suppress(RuntimeError):
                self._task = asyncio.current_task()

    def returned(self) -> bool:
        if self._frame:
            with suppress(RuntimeError):  # which is how a frame that is still running answers
                self._frame.clear()
                self._frame = None
        return not self._frame and (self._view.over if self._view else not self._task or self._task.done())


def _for_a_while(condition: Callable[[], bool]) -> Callable[[], bool]:
    """True the second time in a row that it holds. By then an error response is closed, and a commit seen."""
    held = False

    def again() -> bool:
        nonlocal held
        before, held = held, condition()
        return before and held

    return again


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
