"""Resumable streams as Flask responses."""

from collections.abc import Callable
from typing import Any, Unpack

from flask import Blueprint, Flask, Response, current_app, has_app_context, request

from ._context import ResumableStreamContext
from ._options import StreamId, settings_to_arguments
from ._producing.forms import Source
from ._request import flask  # noqa: F401 (it wraps Flask's methods)
from ._rows.routes import check_arguments
from .http._response import ResponseArguments, respond

__all__ = ["ResumableStreams"]

_NAME = "resumable_sync"
_STATIC = Blueprint(_NAME, __name__, static_folder=f"static/{_NAME}", static_url_path=f"/{_NAME}")


class ResumableStreams:
    """The extension. It reads `RESUMABLE_SYNC_URL` and `RESUMABLE_SYNC_<OPTION>` from `app.config`."""

    def __init__(self, app: Flask | None = None, *, session: Any = None) -> None:
        """`session` is a `scoped_session`, such as `db.session`, for models with `StreamedMixin`."""
        self._apps: list[Flask] = []
        self._session = session
        self._site: Any = None  # the `Site` of the app that was set up last
        self._routes: list[tuple[Any, ...]] = []
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, *, session: Any = None) -> None:
        """Make the app's context, without any I/O. A wrong setting raises `TypeError` or `ValueError`."""
        if "RESUMABLE_SYNC" in app.config:
            raise ValueError("app.config['RESUMABLE_SYNC'] is not read: set RESUMABLE_SYNC_URL and the like")
        arguments = settings_to_arguments(app.config.get_namespace("RESUMABLE_SYNC_"))
        app.extensions[_NAME] = ResumableStreamContext(**arguments)
        self._apps[:] = [app]
        if _NAME not in app.blueprints:
            app.register_blueprint(_STATIC)
        if (session := self._session if session is None else session) is not None:
            from ._rows.site import Site  # imported here, since SQLAlchemy is optional

            self._site = Site(app, app.extensions[_NAME], session)
            for route in self._routes:
                self._site.add_routes(*route)

    def add_routes(
        self, prefix: str, model: type, visible: Callable[[], Any], stoppable: Callable[[], Any] | None = None
    ) -> None:
        """Serve a `StreamedMixin` model's list, follow and Stop under `prefix`, such as `"/streams/"`.

        `visible` and `stoppable` return a `select` of the rows that this request may read and stop. Any other
        row gets a 404. `stoppable` is `visible` by default.
        """
        check_arguments(model, visible, stoppable)
        route = prefix, model, visible, stoppable or visible
        if self._site:
            self._site.add_routes(*route)
        elif self._apps:
            raise RuntimeError("add_routes needs ResumableStreams(app, session=db.session)")
        else:  # there is no app yet, so `init_app` adds the routes to each app
            self._routes.append(route)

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
