"""Resumable streams as Django responses."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections
from django.dispatch import receiver
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    StreamingHttpResponse,
)

from ._context import ResumableStreamContext
from ._options import StreamId, settings_to_arguments
from ._producing.forms import Source
from ._request import django  # noqa: F401 (it wraps the handler)
from .http._body import Body
from .http._response import ResponseArguments, respond

__all__ = ["get_context", "stream_response"]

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
    answer = respond(get_context(), request.META, stream_id, make_stream, **arguments)
    body = answer.body
    if not isinstance(body, Body):
        return HttpResponse(body, status=answer.status, headers=answer.headers)

    body.on_handover.append(_release_connections)
    content = _AsyncBody(body) if hasattr(request, "scope") else body
    return StreamingHttpResponse(content, status=answer.status, headers=answer.headers)


def _release_connections() -> None:
    """Django would close them when the response ends, which may be an hour away."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:  # a TestCase's, which must stay
            connection.close()


class _AsyncBody:
    """Under ASGI, Django reads a blocking iterator to its end before it sends any of it."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self.close = body.close

    async def __aiter__(self) -> AsyncIterator[bytes]:
        take: Any = next
        loop = asyncio.get_running_loop()
        # Its own thread: a few waiting readers would use up the loop's shared pool.
        thread = ThreadPoolExecutor(1, "resumable-sync-response")
        try:
            data = await sync_to_async(take)(
                self._body, None
            )  # in the view's thread, which has its connections
            while data is not None:
                yield data
                data = await loop.run_in_executor(thread, take, self._body, None)
        finally:
            self._body.close()
            thread.shutdown(wait=False)
