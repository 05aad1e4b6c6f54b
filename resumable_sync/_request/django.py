"""Under Django: where a request begins and ends, and what a source takes from it.

Django has no current request, and no hook for a view's end but middleware, which users would have to set up.
So three methods of its handler are wrapped.
"""

import asyncio
import contextvars
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any

from asgiref.sync import SyncToAsync, async_to_sync, iscoroutinefunction
from django.apps import apps
from django.conf import settings
from django.core.cache import caches
from django.core.exceptions import RequestDataTooBig
from django.core.handlers.base import BaseHandler
from django.core.signals import got_request_exception
from django.db import connections
from django.http import RawPostDataException, UnreadablePostError
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from .view import KEPT_BYTES, Gate, View, current_view

_SESSIONS = "django.contrib.sessions.middleware"
_KEEP_SESSION = "resumable_sync.keep_session"  # in the WSGI environ


@contextmanager
def _serving(request: Any, refused: list[Gate], *, is_view: bool) -> Iterator[View]:
    view = current_view.get()
    if not view or view.over or view.request is not request:
        view = View(request)
    token = current_view.set(view)
    view.enter()
    try:
        yield view
    except BaseException as error:
        # When an ASGI client leaves, the handler is cancelled. A sync view runs on, and may yet succeed.
        view.note(failed=is_view or not isinstance(error, asyncio.CancelledError))
        raise
    finally:
        with suppress(ValueError):  # `reset` fails if a dropped coroutine is closed in another context
            current_view.reset(token)
        refused += view.leave()


def _in_view(function: Any, *, is_view: bool) -> Any:
    """`function` is a view, or `get_response`, which runs the middleware and the view."""

    def noted(view: View, response: Any) -> Any:
        view.note(failed=getattr(response, "status_code", 200) >= 400, answered=not is_view)
        return response

    def call(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        refused: list[Gate] = []
        try:
            with _serving(request, refused, is_view=is_view) as view:
                return noted(view, function(request, *args, **kwargs))
        finally:
            for gate in refused:
                gate.wait_until_withdrawn()

    async def call_async(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        refused: list[Gate] = []
        try:
            with _serving(request, refused, is_view=is_view) as view:
                return noted(view, await function(request, *args, **kwargs))
        finally:
            for gate in refused:
                await asyncio.to_thread(gate.wait_until_withdrawn)

    return call_async if iscoroutinefunction(function) else call


def _wrap_handler(base: Any) -> None:
    get, get_async, make_atomic = base.get_response, base.get_response_async, base.make_view_atomic

    @wraps(get)
    def get_response(handler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return _in_view(partial(get, handler), is_view=False)(request, *args, **kwargs)

    @wraps(get_async)
    async def get_response_async(handler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return await _in_view(partial(get_async, handler), is_view=False)(request, *args, **kwargs)

    @wraps(make_atomic)
    def make_view_atomic(*args: Any, **kwargs: Any) -> Any:
        return _in_view(make_atomic(*args, **kwargs), is_view=True)

    base.get_response, base.get_response_async = get_response, get_response_async
    # A first request may import this module from inside `get_response`. That request gets only this wrapper.
    base.make_view_atomic = make_view_atomic


_wrap_handler(BaseHandler)


def keep_session(environ: Any) -> None:
    if _SESSIONS in sys.modules:
        _wrap_session_middleware()
        environ[_KEEP_SESSION] = True


@cache
def _wrap_session_middleware() -> None:
    middleware = sys.modules[_SESSIONS].SessionMiddleware
    save = middleware.process_response

    @wraps(save)
    def process_response(self: Any, request: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            _KEEP_SESSION in request.META
            and hasattr(request, "session")
            and not _session_has_changed(request)
        ):
            return response
        return save(self, request, response, *args, **kwargs)

    middleware.process_response = process_response


def _session_has_changed(request: Any) -> bool:
    """Compare with the stored session: `modified` is also set by writing a value that has not changed."""
    session, key = request.session, request.COOKIES.get(settings.SESSION_COOKIE_NAME)
    if not session.modified:
        return False
    if not key or session.session_key != key:
        return True
    stored = type(session)(key)
    # A session that has been deleted meanwhile loses its key as it is read.
    return dict(session.items()) != dict(stored.items()) and stored.session_key is not None


def release_connections() -> None:
    """Close idle database connections before a long wait. They would stay open until the work ends."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


def capture(*, with_request: bool = True) -> "_Django | None":
    return _Django(with_request) if apps.ready else None


class _Django:
    def __init__(self, with_request: bool) -> None:
        # Django keeps these for each thread, so a copy of the context variables does not carry them.
        self._language = translation.get_language() if with_request else settings.LANGUAGE_CODE
        self._zone = timezone.get_current_timezone() if with_request else None
        self._urlconf, self._prefix = get_urlconf(), get_script_prefix()
        self._reports_anyway = not with_request
        opened: Any = connections.all(initialized_only=True)
        self._tenants = [  # django-tenants keeps the tenant on the connection
            (each.alias, each.tenant, each.include_public_schema)
            for each in opened
            if hasattr(each, "set_tenant")
        ]
        self._in_transaction = [each for each in opened if each.in_atomic_block and with_request]
        self.request = view.request if with_request and (view := current_view.get()) else None
        # Cache the body for the source. If it is consumed, too large or unreadable, go on without it.
        with suppress(RawPostDataException, RequestDataTooBig, UnreadablePostError, ValueError):
            if self.request and int(self.request.META.get("CONTENT_LENGTH") or 0) <= KEPT_BYTES:
                self.request.body  # noqa: B018 (it is cached)

    def transactions(self) -> int:
        """How many commits to wait for."""
        return sum(map(_will_end, self._in_transaction))

    def watch_transactions(self, gate: Gate) -> None:
        while self._in_transaction:
            on_transaction_end(self._in_transaction.pop(), gate.note_success, partial(gate.decide, False))

    @contextmanager
    def entered(self) -> Iterator[None]:
        # Before 3.14, asgiref lets a copy of the context variables share the view's cache clients.
        for variable, value in contextvars.copy_context().items():
            if variable.name == "asgiref.local" and isinstance(value, dict):
                variable.set({})
        set_urlconf(self._urlconf)
        set_script_prefix(self._prefix)
        with self.own_connections(), translation.override(self._language), timezone.override(self._zone):
            try:
                yield
            finally:
                caches.close_all()

    @contextmanager
    def own_connections(self) -> Iterator[None]:
        try:
            for alias, tenant, include_public in self._tenants:
                connections[alias].set_tenant(tenant, include_public)  # type: ignore[attr-defined]
            yield
        finally:
            for connection in connections.all(initialized_only=True):
                connection.close()
                if self._tenants and hasattr(connection, "set_schema_to_public"):
                    # A pool reuses this thread, so the tenant must not stay set.
                    connection.set_schema_to_public()

    def run_on_loop(self, loop: object, work: Any) -> bool:
        """Through asgiref, the ORM's async calls run in this thread, with its connections and tenant."""
        local = SyncToAsync.threadlocal  # asgiref looks here for the event loop to use
        local.main_event_loop, local.main_event_loop_pid = loop, os.getpid()
        try:
            async_to_sync(work)()
        finally:
            local.main_event_loop = local.main_event_loop_pid = None
        return True

    def report(self, error: Exception) -> None:
        if self.request or self._reports_anyway:
            got_request_exception.send(sender=None, request=self.request)


def _will_end(connection: Any) -> bool:
    """A TestCase's transaction never commits."""
    return not getattr(connection.atomic_blocks[0], "_from_testcase", False)


def open_transactions() -> list[Any]:
    opened = connections.all(initialized_only=True) if apps.ready else []
    return [each for each in opened if each.in_atomic_block and _will_end(each)]


def after_transactions(callback: Callable[[bool], object]) -> None:
    def note_end(connection: Any, committed: bool) -> None:
        left.remove(connection)
        if not left:
            callback(committed)

    for each in list(left := open_transactions()):
        on_transaction_end(each, partial(note_end, each, True), partial(note_end, each, False))


def on_transaction_end(
    connection: Any, on_commit: Callable[[], object], on_rollback: Callable[[], object]
) -> None:
    """Django has no hook for a rollback, but it then drops the commit's callbacks without calling them."""

    def committed() -> None:
        on_drop.detach()
        on_commit()

    on_drop = weakref.finalize(committed, on_rollback)
    connection.on_commit(committed)
