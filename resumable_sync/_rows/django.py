"""A `Table` on Django's ORM."""

import contextvars
import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from django.db import IntegrityError, connections, transaction
from django.db.models import QuerySet
from django.urls import (
    URLResolver,
    get_resolver,
    get_script_prefix,
    get_urlconf,
    reverse,
    set_script_prefix,
    set_urlconf,
)

from .._context import ResumableStreamContext, engine_of
from .._engine import Engine
from .._request.django import on_transaction_end, release_connections
from .._request.surroundings import Surroundings
from .table import Result, Row


def route_name(model: Any) -> str:
    return f"resumable_sync.{model._meta.label_lower}"


class DjangoTable:
    conflict = IntegrityError

    def __init__(self, get_context: Callable[[], ResumableStreamContext], model: Any, alias: str) -> None:
        self._get_context, self._model, self._alias = get_context, model, alias
        self.has_stream_ended = hasattr(model, "stream_ended")
        self._surroundings = Surroundings.without_request()  # capture it now, while the tenant is known

    @cached_property
    def engine(self) -> Engine:
        return engine_of(self._get_context())

    def surroundings(self) -> Surroundings:
        return copy.copy(self._surroundings)

    def without_request(self, work: Callable[[], Result]) -> Result:
        urlconf, prefix = get_urlconf(), get_script_prefix()

        def with_the_same_urls() -> Result:
            set_urlconf(urlconf)
            set_script_prefix(prefix)
            return work()

        # An empty context hides the request. Connections belong to the thread, so the transaction stays.
        return contextvars.Context().run(with_the_same_urls)

    def load(self, *, with_text: bool = True, **where: Any) -> list[Row]:
        rows: Any = QuerySet(self._model, using=self._alias).filter(**where).order_by()
        return list(rows if with_text else rows.defer("stream_text"))

    def unfinished(self, **where: Any) -> list[Row]:
        children = {
            f"{each.name}__isnull": True for each in self._model._meta.related_objects if each.parent_link
        }
        return self.load(with_text=False, **where, **children)

    def column(self, name: str, **where: Any) -> list[Any]:
        return list(self._rows(where).values_list(name, flat=True))

    def update(self, values: dict[str, Any], **where: Any) -> bool:
        return bool(self._rows(where).update(**values))

    def pk_of(self, row: Row) -> Any:
        return row.pk

    def note_values(self, row: Row, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(row, name, value)
        row._note_saved_text()

    @contextmanager
    def saving(self, row: Row) -> Iterator[None]:
        pk, adding = row.pk, row._state.adding
        try:
            with transaction.atomic(self._alias):
                row.save(using=self._alias)
                yield
        except BaseException:
            row.pk, row._state.adding = pk, adding
            raise

    def transaction(self) -> AbstractContextManager[object]:
        return transaction.atomic(self._alias)

    savepoint = transaction

    def in_transaction(self) -> bool:
        return connections[self._alias].in_atomic_block

    def on_transaction_end(self, on_commit: Callable[[], object], on_rollback: Callable[[], object]) -> None:
        on_transaction_end(connections[self._alias], on_commit, on_rollback)

    def release(self) -> None:
        release_connections()

    def url_of(self, stream_id: str) -> str:
        resolver = get_resolver(get_urlconf())
        for model in self._model.__mro__:
            if hasattr(model, "_meta") and (name := _full_name(resolver, route_name(model))):
                return reverse(name, args=[stream_id])
        raise RuntimeError(
            f'{self._model.__name__} has no routes: add path("streams/", stream_urls(...)) to your URLconf'
        )

    def _rows(self, where: dict[str, Any]) -> Any:
        # Use the model that has the columns. Through a child, Django selects and then updates, which races.
        owner = self._model._meta.get_field("stream_id").model
        return QuerySet(owner, using=self._alias).filter(**where).order_by()


def _full_name(resolver: URLResolver, name: str) -> str | None:
    """The route's name, with the namespaces that it has been included under."""
    if name in resolver.reverse_dict:
        return name
    for namespace, (_, inner) in resolver.namespace_dict.items():
        if found := _full_name(inner, name):
            return f"{namespace}:{found}"
    return None
