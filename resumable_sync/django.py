"""Resumable streams as Django responses."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections, transaction
from django.db.models import Manager, Q, QuerySet
from django.dispatch import receiver
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    StreamingHttpResponse,
)
from django.urls import include, path
from django.views.decorators.http import require_POST, require_safe

from ._context import ResumableStreamContext
from ._options import StreamId, settings_to_arguments
from ._producing.forms import Source
from ._request.django import release_connections
from ._request.surroundings import keep_session
from ._rows import routes
from ._rows.django import DjangoTable, route_name
from ._rows.table import NOT_ENDED
from .http._body import Body
from .http._response import ResponseArguments, StreamResponse, respond

__all__ = ["get_context", "stream_response", "stream_urls"]

Rows = Callable[[HttpRequest], Any]  # gives a queryset

_SETTING = "RESUMABLE_SYNC"
_contexts: dict[str, ResumableStreamContext] = {}


def get_context() -> ResumableStreamContext:
    """The project's context, made from `settings.RESUMABLE_SYNC`: `{"URL": ..., "<OPTION>": ...}`."""
    if context := _contexts.get(_SETTING):
        return context
    given = getattr(settings, _SETTING, {})
    if not isinstance(given, Mapping):
        raise TypeError(
            f'settings.{_SETTING} must be a dict such as {{"URL": ...}}, not {type(given).__name__}'
        )
    return _contexts.setdefault(_SETTING, ResumableStreamContext(**settings_to_arguments(given)))


@receiver(setting_changed)
def _forget_context(setting: str, **_: object) -> None:
    if context := _contexts.pop(setting, None):
        context.close(0)


def stream_response(
    request: HttpRequest,
    stream_id: StreamId | None,
    make_stream: Source | None = None,
    **arguments: Unpack[ResponseArguments],
) -> HttpResponseBase:
    """Start or resume the stream for this request. Without `make_stream`, only resume.

    The arguments are those of `resumable_sync.http.respond`. Trouble with a stream or Redis becomes
    a status. A wrong argument raises `TypeError` or `ValueError`.
    """
    return as_response(request, respond(get_context(), request.META, stream_id, make_stream, **arguments))


def stream_urls(model: Any, visible: Rows, stoppable: Rows | None = None) -> Any:
    """A `StreamedModel`'s routes, for `path("streams/", ...)`: its list, follow and Stop.

    `visible` and `stoppable` map a request to a queryset of the rows that it may read and stop. Any other
    row gets a 404. `stoppable` is `visible` by default.
    """
    routes.check_arguments(model, visible, stoppable)

    def on_primary(rows: Rows, request: HttpRequest) -> Any:
        if not isinstance(found := rows(request), QuerySet | Manager):
            raise TypeError(f"visible and stoppable must return a queryset, not {type(found).__name__}")
        # `select_for_update()` makes `.db` the database for writes, which is the primary. No query runs.
        return found.using(found.select_for_update().db).order_by()

    def find(rows: Rows, request: HttpRequest, stream_id: str) -> tuple[DjangoTable, Any]:
        queryset = on_primary(rows, request).prefetch_related(None).defer("stream_text")
        if not (found := routes.could_be_an_id(stream_id) and queryset.filter(stream_id=stream_id)[:1]):
            raise Http404("There is no such stream.")
        return DjangoTable(get_context, type(found[0]), queryset.db), found[0]

    @require_safe
    def listing(request: HttpRequest, **_: object) -> HttpResponseBase:
        keep_session(request.META)
        is_listed = Q(stream_ended_at=NOT_ENDED) | Q(stream_ended_at__range=routes.recently())
        listed = on_primary(visible, request).filter(is_listed)
        found = listed.prefetch_related(None).values_list("pk", "stream_state", "stream_id")
        return as_response(request, routes.listing(request.path, found))

    @require_safe
    def follow(request: HttpRequest, stream_id: str, **_: object) -> HttpResponseBase:
        keep_session(request.META)
        return as_response(request, routes.follow(*find(visible, request, stream_id), request.META))

    @require_POST
    def stop(request: HttpRequest, stream_id: str, **_: object) -> HttpResponseBase:
        return as_response(request, routes.stop(*find(stoppable or visible, request, stream_id)))

    patterns = [
        path("", listing),
        path("<stream_id>", follow, name=route_name(model)),
        path("<stream_id>/stop", stop),
    ]
    for pattern, alias in itertools.product(patterns, connections):
        # Opt out of ATOMIC_REQUESTS: Stop waits for another connection's save, and polls need no transaction.
        pattern.callback = transaction.non_atomic_requests(alias)(pattern.callback)
    return include(patterns)


def as_response(request: HttpRequest, answer: StreamResponse) -> HttpResponseBase:
    body = answer.body
    if not isinstance(body, Body):
        return HttpResponse(body, status=answer.status, headers=answer.headers)

    if body.waits:  # a poll leaves its connections to `CONN_MAX_AGE`, or each poll would reconnect
        body.on_handover.append(release_connections)
    content = _AsyncBody(body) if hasattr(request, "scope") else body
    return StreamingHttpResponse(content, status=answer.status, headers=answer.headers)


class _AsyncBody:
    """An async body. Under ASGI, Django reads a blocking iterator to its end before sending any of it."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self.close = body.close

    async def __aiter__(self) -> AsyncIterator[bytes]:
        take: Any = next
        loop = asyncio.get_running_loop()
        # Each response gets its own thread, since a few waiting readers would use up the loop's shared pool.
        thread = ThreadPoolExecutor(1, "resumable-sync-response")
        try:
            # The first read runs in the view's thread, since it releases that thread's database connections.
            data = await sync_to_async(take)(self._body, None)
            while data is not None:
                yield data
                data = await loop.run_in_executor(thread, take, self._body, None)
        finally:
            self._body.close()
            thread.shutdown(wait=False)
