"""Resumable streams as Flask responses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flask import Flask, Response, current_app, g, has_app_context, request

from ._context import ResumableStreamContext
from ._monitor import logger
from ._options import Seconds, StreamId, settings_to_arguments
from ._producing.source import Source
from .http import Format, respond
from .http._hosted import KEPT_BODY_BYTES, HostedSource

__all__ = ["ResumableStreams"]

_NAME = "resumable_sync"


class ResumableStreams:
    """The extension. It reads `RESUMABLE_SYNC_URL` and `RESUMABLE_SYNC_<OPTION>` from `app.config`."""

    def __init__(self, app: Flask | None = None) -> None:
        self._apps: list[Flask] = []
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        if "RESUMABLE_SYNC" in app.config:
            raise ValueError("app.config['RESUMABLE_SYNC'] is not read: set RESUMABLE_SYNC_URL and the like")
        arguments = settings_to_arguments(app.config.get_namespace("RESUMABLE_SYNC_"))
        app.extensions[_NAME] = ResumableStreamContext(**arguments)
        self._apps[:] = [app]

    @property
    def context(self) -> ResumableStreamContext:
        """The current app's context; outside an app, that of the last one set up."""
        for app in [current_app] if has_app_context() else self._apps:
            if context := app.extensions.get(_NAME):
                return context  # type: ignore[no-any-return]
        raise RuntimeError("ResumableStreams has no app here: call init_app(app) first")

    def response(
        self,
        stream_id: StreamId | None,
        make_stream: Source | None = None,
        *,
        format: Format = "events",
        heartbeat: Seconds | None = 15,
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        """Start or resume the stream for this request. Without `make_stream`, only resume."""
        source = None if make_stream is None else HostedSource(make_stream, _own_app_context)
        if source and 0 < (request.content_length or 0) <= KEPT_BODY_BYTES:
            request.get_data()  # the source may ask for it after the connection has gone
        answer = respond(
            self.context,
            request.environ,
            stream_id,
            source,
            format=format,
            heartbeat=heartbeat,
            headers=headers,
        )
        if source:
            # Not before: stream_with_context pushes the request's contexts again, which would race their pop.
            source.release_with(answer)
        return current_app.response_class(answer.body, answer.status, answer.headers)


@contextmanager
def _own_app_context() -> Iterator[None]:
    """The request is torn down by now. What the source opens needs a teardown of its own."""
    inherited: dict[str, Any] = dict(vars(g))
    app_context = current_app.app_context()
    values = vars(app_context.g)
    values.update(inherited)
    app_context.push()
    error = None
    try:
        yield
    except Exception as failure:
        error = failure
        raise
    finally:
        for name, value in inherited.items():
            if values.get(name) is value:
                values.pop(name, None)  # the request's teardown has dealt with it
        try:
            app_context.pop(error)
        except Exception:
            logger.exception("A teardown function failed after a stream's source")
