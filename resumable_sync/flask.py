"""Resumable streams as Flask responses."""

from typing import Unpack

from flask import Blueprint, Flask, Response, current_app, has_app_context, request

from ._context import ResumableStreamContext
from ._options import StreamId, settings_to_arguments
from ._producing.forms import Source
from ._request import flask  # noqa: F401 (it wraps Flask's methods)
from .http._response import ResponseArguments, respond

__all__ = ["ResumableStreams"]

_NAME = "resumable_sync"
_STATIC = Blueprint(_NAME, __name__, static_folder=f"static/{_NAME}", static_url_path=f"/{_NAME}")


class ResumableStreams:
    """The extension. It reads `RESUMABLE_SYNC_URL` and `RESUMABLE_SYNC_<OPTION>` from `app.config`."""

    def __init__(self, app: Flask | None = None) -> None:
        self._apps: list[Flask] = []
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Make the app's context, without any I/O. A wrong setting raises `TypeError` or `ValueError`."""
        if "RESUMABLE_SYNC" in app.config:
            raise ValueError("app.config['RESUMABLE_SYNC'] is not read: set RESUMABLE_SYNC_URL and the like")
        arguments = settings_to_arguments(app.config.get_namespace("RESUMABLE_SYNC_"))
        app.extensions[_NAME] = ResumableStreamContext(**arguments)
        self._apps[:] = [app]
        if _NAME not in app.blueprints:
            app.register_blueprint(_STATIC)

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
        **arguments: Unpack[ResponseArguments],
    ) -> Response:
        """Start or resume the stream for this request. Without `make_stream`, only resume.

        The arguments are those of `resumable_sync.http.respond`. Trouble with a stream or Redis becomes
        a status. A wrong argument raises `TypeError` or `ValueError`.
        """
        answer = respond(self.context, request.environ, stream_id, make_stream, **arguments)
        return current_app.response_class(answer.body, answer.status, answer.headers)
