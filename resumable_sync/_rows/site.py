"""Sets up streamed rows in one Flask app: the routes, the template function, the command and the sweep."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet

import click
import sqlalchemy as sa
from flask import (
    Flask,
    Response,
    abort,
    current_app,
    has_app_context,
    has_request_context,
    request,
    request_finished,
    url_for,
)
from markupsafe import Markup
from sqlalchemy.orm import ORMExecuteState, Session, scoped_session

from .._context import ResumableStreamContext, engine_of
from .._errors import BackendUnavailable
from .._process import servers
from .._request.surroundings import keep_session
from ..http import StreamResponse
from . import routes
from .answer import erase
from .sqlalchemy import SqlTable, on_transaction_end
from .sweep import sweep_and_wait, sweep_if_due
from .table import Row

_NAME = "resumable_sync.rows"

Rows = Callable[[], Any]  # gives a `select`


def as_response(answer: StreamResponse) -> Response:
    return current_app.response_class(answer.body, answer.status, answer.headers)


class Site:
    models: ClassVar[WeakSet[type]] = WeakSet()  # every streamed model in this process
    _last: ClassVar["Site | None"] = None

    def __init__(self, app: Flask, context: ResumableStreamContext, sessions: object) -> None:
        if not isinstance(sessions, scoped_session):
            raise TypeError(
                f"session must be a scoped_session, such as db.session, not {type(sessions).__name__}"
            )
        self.context, self._app, self._sessions = context, app, sessions
        self._routes: dict[type, tuple[str, str]] = {}  # by model: the follow route's endpoint and prefix
        app.extensions[_NAME] = Site._last = self
        app.add_template_global(_stream, "stream")
        app.cli.command("recover-streams")(self._recover_streams)
        request_finished.connect(self._sweep, app)
        if not sa.event.contains(sessions, "do_orm_execute", _erase_at_bulk_delete):
            sa.event.listen(sessions, "do_orm_execute", _erase_at_bulk_delete)

    @classmethod
    def current(cls) -> "Site":
        """The current app's site. Outside an app context, the site that was set up last."""
        site: Site | None = current_app.extensions.get(_NAME) if has_app_context() else cls._last
        if not site:
            raise RuntimeError("streamed rows need ResumableStreams(app, session=db.session)")
        return site

    def table(self, model: Any, session: Session | None = None) -> SqlTable:
        """`session` is the one that a row belongs to."""
        if session is not None and session is not self._sessions():
            raise ValueError(
                "this row belongs to another session than the one that ResumableStreams was given"
            )
        return SqlTable(self._app, self.context, self._sessions, model, partial(self._url_of, model))

    def add_routes(self, prefix: str, model: Any, visible: Rows, stoppable: Rows) -> None:
        def find(table: SqlTable, rows: Rows, stream_id: str) -> Row:
            select = _selected(rows)
            found = routes.could_be_an_id(stream_id) and table.load_from(
                select, with_text=False, stream_id=stream_id
            )
            return found[0] if found else abort(404)

        def listing(**_: object) -> Response:
            keep_session(request.environ)
            found = self.table(model).listed(_selected(visible), routes.recently())
            return as_response(routes.listing(request.script_root + request.path, found))

        def follow(stream_id: str, **_: object) -> Response:
            keep_session(request.environ)
            return as_response(
                routes.follow(table := self.table(model), find(table, visible, stream_id), request.environ)
            )

        def stop(stream_id: str, **_: object) -> Response:
            return as_response(routes.stop(table := self.table(model), find(table, stoppable, stream_id)))

        prefix = "/".join(["", *filter(None, prefix.strip().split("/")), ""])
        name = f"resumable_sync{prefix}".replace(".", "_")  # a dot would name a blueprint
        self._app.add_url_rule(prefix, f"{name}list", listing)
        self._app.add_url_rule(f"{prefix}<stream_id>", f"{name}follow", follow)
        self._app.add_url_rule(f"{prefix}<stream_id>/stop", f"{name}stop", stop, methods=["POST"])
        self._routes.setdefault(model, (f"{name}follow", prefix))

    def _url_of(self, model: type, stream_id: str) -> str:
        for endpoint, prefix in filter(None, map(self._routes.get, model.__mro__)):
            return url_for(endpoint, stream_id=stream_id) if has_request_context() else prefix + stream_id
        raise RuntimeError(f'{model.__name__} has no routes: call streams.add_routes("/streams/", ...)')

    def _sweep(self, app: Flask, **_: object) -> None:
        if not servers.is_test_client(request.environ):
            for model in list(self.models):
                sweep_if_due(partial(self._key_of, model), partial(self.table, model))

    def _key_of(self, model: type) -> Hashable:
        return model, self._sessions().get_bind(mapper=sa.inspect(model), clause=sa.update(model))

    def _recover_streams(self) -> None:
        """Recover or save the answers that dead workers have left, and wait for them."""
        try:
            click.echo(f"Recovered or saved: {sweep_and_wait(map(self.table, list(self.models)))}")
        except BackendUnavailable as error:
            raise click.ClickException(str(error)) from None


def erase_selected(session: Any, stream_ids: Iterable[str | None]) -> None:
    for stream_id in filter(None, stream_ids):
        on_transaction_end(
            session, partial(erase, lambda: engine_of(Site.current().context), stream_id), lambda: None
        )


def _erase_at_bulk_delete(state: ORMExecuteState) -> None:
    """A `delete()` statement does not fire the mapper's `before_delete`, so erase its streams here."""
    if state.is_delete and (mapper := state.bind_mapper) and mapper.base_mapper.class_ in Site.models:
        where = state.statement.whereclause  # type: ignore[attr-defined]
        select = sa.select(mapper.class_.stream_id).where(sa.true() if where is None else where)
        connection = state.session.connection(bind_arguments=dict(state.bind_arguments))
        erase_selected(state.session, connection.scalars(select, state.parameters))


def _selected(rows: Rows) -> Any:
    if not isinstance(select := rows(), sa.Select):
        raise TypeError(f"visible and stoppable must return a select(), not {type(select).__name__}")
    return select


def _stream(row: Row, **attributes: object) -> Markup:
    """The row's text so far, in an element that follows the rest. Further arguments become its attributes."""
    csrf = {}
    if has_request_context() and "csrf" in current_app.extensions:  # Flask-WTF's
        token = current_app.jinja_env.globals["csrf_token"]()  # type: ignore[operator]
        csrf = {"csrf-header": current_app.config["WTF_CSRF_HEADERS"][0], "csrf-token": token}
    return Markup(
        routes.element(row, url_for("resumable_sync.static", filename="element.js"), csrf, attributes)
    )
