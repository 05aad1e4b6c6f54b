"""Resumable streams as Flask responses."""

from collections.abc import Mapping

from flask import Flask, Response, current_app, has_app_context, request

from ._context import ResumableStreamContext
from ._options import Seconds, StreamId, settings_to_arguments
from ._producing.source import Source
from .http import Format, respond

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
        answer = respond(
            self.context,
            request.environ,
            stream_id,
            make_stream,
            format=format,
            heartbeat=heartbeat,
            headers=headers,
        )
        return current_app.response_class(answer.body, answer.status, answer.headers)
