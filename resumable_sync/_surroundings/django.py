"""A source's surroundings under Django.

Django has no current request, and no hook for the end of a view but middleware, which would be set-up for
users to forget. So the request and the response are found among the callers' local variables.
"""

import inspect
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

from asgiref.sync import SyncToAsync, async_to_sync
from django.apps import apps
from django.core.exceptions import RequestDataTooBig
from django.core.signals import got_request_exception
from django.db import connections
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponseBase, RawPostDataException, UnreadablePostError
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from .body import KEPT_BYTES
from .gate import Gate

_GATES = "resumable_sync_gates"  # an attribute of the request
_HANDLERS = ("django.core.handlers.", "asgiref.sync")
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LONGEST_TEST_TRANSACTION = 10


def capture() -> "_Django | None":
    return _Django() if apps.ready else None


class _Django:
    def __init__(self) -> None:
        # Django keeps these for each thread, so a copy of the context variables does not carry them.
        self._language, self._zone = translation.get_language(), timezone.get_current_timezone()
        self._urlconf, self._prefix = get_urlconf(), get_script_prefix()
        opened: Any = connections.all(initialized_only=True)
        self._tenants = [  # django-tenants keeps the tenant on the connection
            (each.alias, each.tenant, each.include_public_schema)
            for each in opened
            if hasattr(each, "set_tenant")
        ]
        self._request: Any = next((request for _, request in _callers_with("request", HttpRequest)), None)
        if self._request:
            _keep_body(self._request)

    def hold(self, gate: Gate) -> bool:
        if self._request is None:
            return False
        transactions = _Transactions()
        gate.rolled_back = transactions.rolled_back
        if self._request.resolver_match and any(
            frame.f_globals.get("__name__", "").startswith(_HANDLERS) for frame in _callers()
        ):
            _decide_on_close(self._request, gate)
            gate.overdue = _Handler().returned_a_while_ago
            return True
        # A test has called the view itself. A TestCase's transaction never ends.
        until = time.monotonic() + _LONGEST_TEST_TRANSACTION
        gate.overdue = lambda: not transactions.open() or time.monotonic() > until
        return transactions.open()

    @contextmanager
    def entered(self) -> Iterator[None]:
        set_urlconf(self._urlconf)
        set_script_prefix(self._prefix)
        try:
            for alias, tenant, include_public in self._tenants:
                connections[alias].set_tenant(tenant, include_public)  # type: ignore[attr-defined]
            with translation.override(self._language), timezone.override(self._zone):
                yield
        finally:
            connections.close_all()

    def run_on_loop(self, loop: object, work: Any) -> bool:
        """Through asgiref, the ORM's async calls run in this thread, with its connections and tenant."""
        local = SyncToAsync.threadlocal  # where asgiref looks for the loop that it is to use
        local.main_event_loop, local.main_event_loop_pid = loop, os.getpid()
        try:
            async_to_sync(work)()
        finally:
            local.main_event_loop = local.main_event_loop_pid = None
        return True

    def report(self, error: Exception) -> None:
        if self._request:
            got_request_exception.send(sender=None, request=self._request, from_stream=True)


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

    def __init__(self) -> None:
        frames = [frame for frame, _ in _callers_with("request", HttpRequest)]
        self._frame = None if frames[-1].f_code.co_flags & _SUSPENDABLE else frames[-1]
        self._returned = False

    def returned_a_while_ago(self) -> bool:
        """True from the second time that it is found so: an error response is closed by then."""
        returned = self._returned
        if self._frame:
            with suppress(RuntimeError):  # which is how a frame that is still running answers
                self._frame.clear()
                self._frame, self._returned = None, True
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


@receiver(got_request_exception)
def _refuse_before_the_error_is_sent(request: object = None, from_stream: bool = False, **_: object) -> None:
    for gate in () if from_stream else getattr(request, _GATES, ()):
        gate.refuse()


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


def _keep_body(request: HttpRequest) -> None:
    # It has been read already, or is not to be read.
    with suppress(RawPostDataException, RequestDataTooBig, UnreadablePostError, ValueError, AttributeError):
        if int(request.META.get("CONTENT_LENGTH") or 0) <= KEPT_BYTES:
            request.body  # noqa: B018 (it is cached)
