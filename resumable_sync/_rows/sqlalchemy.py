"""A `Table` on SQLAlchemy's ORM, in a Flask app."""

import contextvars
import copy
import operator
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from flask import Flask
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.orm import ONETOMANY, Session, SessionTransaction, defer, make_transient, with_parent
from sqlalchemy.orm.attributes import set_committed_value

from .._context import ResumableStreamContext, engine_of
from .._engine import Engine
from .._request.surroundings import Surroundings
from .table import NOT_ENDED, Result, Row

_LOOKUPS: dict[str, Callable[[Any, Any], Any]] = {
    "": operator.eq,
    "lte": operator.le,
    "in": lambda column, values: column.in_(values),
    "range": lambda column, ends: column.between(*ends),
}
_WATCHER = "resumable_sync.watcher"  # in a session's `info`


class SqlTable:
    conflict = IntegrityError

    def __init__(
        self,
        app: Flask,
        context: ResumableStreamContext,
        sessions: Any,
        model: Any,
        url_of: Callable[[str], str],
    ) -> None:
        """`sessions` is a `scoped_session`."""
        self._app, self._context, self._sessions, self._model = app, context, sessions, model
        self._mapper = mapper = sa.inspect(model)
        self._table = mapper.columns["stream_id"].table
        self.url_of = url_of
        self.has_stream_ended = any(
            hasattr(each.class_, "stream_ended") for each in mapper.self_and_descendants
        )
        self.bind = self._bind_for_writing()
        self._surroundings = Surroundings.without_request(app)
        self._surroundings.add_scope(self._own_session)

    @cached_property
    def engine(self) -> Engine:
        return engine_of(self._context)

    def surroundings(self) -> Surroundings:
        return copy.copy(self._surroundings)

    def without_request(self, work: Callable[[], Result]) -> Result:
        registry, session = self._sessions.registry, self._sessions()

        def in_a_new_app_context() -> Result:
            with self._app.app_context():
                registry.set(session)
                try:
                    with self._on_rows_tenant():
                        return work()
                finally:
                    registry.clear()  # or the context's teardown would close the caller's session

        try:
            return contextvars.Context().run(in_a_new_app_context)
        finally:
            registry.set(session)

    def load(self, *, with_text: bool = True, **where: Any) -> list[Row]:
        return self.load_from(sa.select(self._model), with_text=with_text, **where)

    def load_from(self, select: Any, *, with_text: bool, **where: Any) -> list[Row]:
        select = select.where(*self._conditions(where)).execution_options(populate_existing=True)
        select = select if with_text else select.options(defer(self._model.stream_text))
        with self._on_primary() as session:
            return list(session.scalars(select).unique())

    def unfinished(self, **where: Any) -> list[Row]:
        return self.load(with_text=False, **where)

    def listed(self, select: Any, recently: tuple[int, int]) -> list[tuple[Any, str, str]]:
        model, keys = self._model, [getattr(self._model, name) for name in self._key_names()]
        select = select.with_only_columns(
            model.stream_state, model.stream_id, *keys, maintain_column_froms=True
        )
        is_listed = (model.stream_ended_at == NOT_ENDED) | model.stream_ended_at.between(*recently)
        with self._on_primary() as session:
            found = session.execute(select.where(is_listed).order_by(None))
            return [(key[0] if len(key) == 1 else tuple(key), state, name) for state, name, *key in found]

    def column(self, name: str, **where: Any) -> list[Any]:
        select = sa.select(self._mapper.columns[name]).where(*self._conditions(where))
        return list(self._connection().scalars(select))

    def update(self, values: dict[str, Any], **where: Any) -> bool:
        update = sa.update(self._table).where(*self._conditions(where)).values(values)
        return bool(self._connection().execute(update).rowcount)

    def pk_of(self, row: Row) -> Any:
        return sa.inspect(row).identity

    def note_values(self, row: Row, values: dict[str, Any]) -> None:
        for name, value in values.items():
            set_committed_value(row, name, value)

    @contextmanager
    def saving(self, row: Row) -> Iterator[None]:
        """A savepoint flushes first, so it cannot undo the INSERT. On failure, delete a new row instead."""
        session, is_new = self._sessions(), not sa.inspect(row).has_identity
        key = {name: getattr(row, name) for name in self._key_names()}
        session.add(row)
        new = session.new
        session.flush()
        # SQLite's driver begins a transaction only at a write, and a savepoint outside one would commit.
        # So begin it with an UPDATE that matches no row.
        if self.bind.dialect.name == "sqlite":
            self.update({"stream_id": None}, stream_id__in=())
        try:
            with self.savepoint():
                yield
        except DBAPIError:  # such as a deadlock, after which the caller must roll back
            raise
        except BaseException:
            if is_new and (inserted := self._inserted_with(row, new)):
                with suppress(IntegrityError):  # another row refers to it, so it stays
                    self._undo_insert(inserted, key)
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            yield
            self._sessions.commit()
        except BaseException:
            self._sessions.rollback()
            raise

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        session = self._sessions()
        savepoint = session.begin_nested()
        try:
            yield
            if session.get_nested_transaction() is savepoint:  # `stream_ended` may have committed
                savepoint.commit()
        except BaseException:
            with suppress(sa.exc.SQLAlchemyError):  # after a deadlock, MySQL has rolled everything back
                savepoint.rollback()
            raise

    def in_transaction(self) -> bool:
        return bool(self._sessions().in_transaction())

    def on_transaction_end(self, on_commit: Callable[[], object], on_rollback: Callable[[], object]) -> None:
        on_transaction_end(self._sessions(), on_commit, on_rollback)

    def release(self) -> None:
        if not (session := self._sessions()).in_transaction():
            return
        # An expired attribute would take a connection again as soon as the source reads it.
        expires, session.expire_on_commit = session.expire_on_commit, False
        try:
            session.commit()
        finally:
            session.expire_on_commit = expires

    def _inserted_with(self, row: Row, new: Container[Row]) -> list[Row]:
        """The new row, and what would be deleted with it. Nothing, if that would change an older row."""
        cascade = [each for each, *_ in self._mapper.cascade_iterator("delete", sa.inspect(row))]
        children = [
            child
            for each in self._mapper.relationships
            if each.direction is ONETOMANY and not each.viewonly
            for child in self._related(row, each)
        ]
        return [row, *cascade] if all(each in new for each in cascade + children) else []

    def _related(self, row: Row, relationship: Any) -> list[Row]:
        select = sa.select(relationship.entity).where(with_parent(row, relationship.class_attribute))
        with self._on_primary() as session:
            return list(session.scalars(select).unique())

    def _undo_insert(self, inserted: list[Row], key: dict[str, Any]) -> None:
        session, row = self._sessions(), inserted[0]
        related = [vars(row).get(each.key) for each in self._mapper.relationships if not each.uselist]
        with self.savepoint():
            session.delete(row)
        for each in inserted:
            make_transient(each)
        for name, value in key.items():
            setattr(row, name, value)
        for parent in related:  # a parent's loaded collection would add the row to the session again
            if parent is not None and parent in session:
                session.expire(parent, sa.inspect(parent).mapper.relationships.keys())

    def _key_names(self) -> list[str]:
        return [self._mapper.get_property_by_column(each).key for each in self._mapper.primary_key]

    def _conditions(self, where: dict[str, Any]) -> Iterator[Any]:
        for lookup, value in where.items():
            name, _, kind = lookup.partition("__")
            if name == "pk":
                yield from map(
                    operator.eq, self._mapper.primary_key, value or [None] * len(self._key_names())
                )
            else:
                yield _LOOKUPS[kind](self._mapper.columns[name], value)

    def _connection(self) -> Any:
        return self._sessions().connection(bind_arguments={"bind": self.bind})

    @contextmanager
    def _on_primary(self) -> Iterator[Session]:
        """Send all queries to the primary. `bind_arguments` fails if a custom `get_bind` has no `bind`."""
        session = self._sessions()
        outer, session.get_bind = vars(session).get("get_bind"), lambda *args, **kwargs: self.bind
        try:
            yield session
        finally:
            del session.get_bind
            if outer:
                session.get_bind = outer

    def _bind_for_writing(self) -> Any:
        """Find the primary database, by asking the session where it would send an UPDATE."""
        return self._sessions().get_bind(mapper=self._mapper, clause=sa.update(self._table))

    def _on_rows_tenant(self) -> AbstractContextManager[object]:
        """If the session needs a request to find the row's database, send all queries to that database."""
        with suppress(Exception):
            if self._bind_for_writing() is self.bind:
                return nullcontext()
        return self._on_primary()

    @contextmanager
    def _own_session(self) -> Iterator[None]:
        try:
            with self._on_rows_tenant():
                yield
        finally:
            self._sessions.remove()


def on_transaction_end(
    session: Session, on_commit: Callable[[], object], on_rollback: Callable[[], object]
) -> None:
    if _WATCHER not in session.info:
        session.info[_WATCHER] = _Watcher(session)
    session.info[_WATCHER].callbacks.setdefault(_innermost(session), []).append((on_commit, on_rollback))


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


class _Watcher:
    """Calls back when one session's outermost transaction commits, or the callback's own one rolls back."""

    def __init__(self, session: Session) -> None:
        self.callbacks: dict[object, list[tuple[Callable[[], object], Callable[[], object]]]] = {}
        self._committed: SessionTransaction | None = None
        sa.event.listen(session, "after_commit", self._note_commit)
        sa.event.listen(session, "after_transaction_end", self._note_end)

    def _note_commit(self, session: Session) -> None:
        self._committed = _innermost(session)

    def _note_end(self, session: Session, transaction: SessionTransaction) -> None:
        callbacks, committed = self.callbacks.pop(transaction, []), transaction is self._committed
        if committed and transaction.nested:
            self.callbacks.setdefault(_innermost(session), []).extend(callbacks)
            return
        for on_commit, on_rollback in callbacks:
            on_commit() if committed else on_rollback()
