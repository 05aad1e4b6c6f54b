"""`StreamedModel`: a Django model whose rows are answers. It is abstract, so this app has no table."""

from collections.abc import Hashable, Iterable
from functools import cache, partial, wraps
from typing import Any, Self

from django.apps import apps
from django.core.signals import request_finished
from django.db import connections, models, router
from django.db.models.signals import class_prepared, pre_delete
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponseBase

from ._options import Seconds
from ._rows import methods, routes
from ._rows.answer import erase_at_commit
from ._rows.django import DjangoTable
from ._rows.sweep import sweep_if_due
from ._rows.table import ID_LENGTH
from .django import as_response, get_context
from .http import Format

__all__ = ["StreamedModel"]

_SHOWN_IN_ADMIN = ("stream_id", "stream_state", "stream_text", "stream_message")


class _Column(models.Field):
    """A column that an ordinary `save()` does not overwrite, since the instance may hold a stale value."""

    def pre_save(self, model_instance: Any, add: bool) -> Any:
        if add or (self.attname == "stream_text" and model_instance._has_new_text()):
            return super().pre_save(model_instance, add)
        return models.F(self.attname)

    def deconstruct(self) -> Any:
        name, _, args, kwargs = super().deconstruct()
        # Migrations name Django's own field class, so that they do not import this private one.
        return name, f"django.db.models.{self.get_internal_type()}", args, kwargs


def _column(kind: Any, **options: Any) -> Any:
    # A default in the database lets workers of the app's last release insert rows during a deploy.
    empty = {"db_default": options["default"]} if "default" in options else {"null": True}
    return type(kind.__name__, (_Column, kind), {})(editable=False, blank=True, **empty, **options)


class StreamedModel(models.Model):
    """A row that holds one answer. Define `stream_source()`, and call `start_stream()`.

    `stream_ended(ending)`, if you define it, is called once, in the transaction that saves the ending.
    """

    stream_id = _column(models.CharField, max_length=ID_LENGTH, unique=True)
    stream_state = _column(models.CharField, max_length=16, default="")
    stream_text = _column(models.TextField, default="")
    stream_message = _column(models.TextField, default="")
    stream_text_key = _column(models.CharField, max_length=32, default="")
    stream_attempt = _column(models.IntegerField, default=0)
    stream_ended_at = _column(models.BigIntegerField, db_index=True)
    stream_timeout = _column(models.FloatField)
    stream_lane = _column(models.CharField, max_length=64, unique=True)
    stream_slot = _column(models.CharField, max_length=64, unique=True)
    stream_stopping = _column(models.BooleanField, default=False)

    stream_recovers: bool = False
    stream_format: Format = "json"
    stream_unwatched_timeout: Seconds | None = None

    start_stream = methods.start_stream
    reserve_stream = methods.reserve_stream
    run_stream = methods.run_stream
    stop_stream = methods.stop_stream
    stream_snapshot = methods.stream_snapshot
    stream_events = property(methods.stream_events)
    stream_url = property(methods.stream_url)

    _saved_text: object = ""

    class Meta:
        abstract = True

    def stream_response(self, request: HttpRequest) -> HttpResponseBase:
        """Return the follow route's response for this row, from a view of your own."""
        return as_response(request, routes.follow_afresh(self._stream_table(), self.stream_id, request.META))

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        row = super().from_db(*args, **kwargs)
        row._note_saved_text()
        return row

    def refresh_from_db(self, using: Any = None, fields: Any = None, *args: Any, **kwargs: Any) -> None:
        """Reload the fields as Django does, which shows an ending that was saved in the meantime."""
        super().refresh_from_db(using, fields, *args, **kwargs)
        self._note_saved_text(fields)

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Save as Django does, but keep what the database has in the stream's columns.

        `stream_text` is written only if you changed it.
        """
        super().save(*args, **kwargs)
        self._note_saved_text(kwargs.get("update_fields"))

    save.alters_data = True  # type: ignore[attr-defined]

    def _note_saved_text(self, fields: Iterable[str] | None = None) -> None:
        if fields is None or "stream_text" in fields:
            self._saved_text = vars(self).get("stream_text")

    def _has_new_text(self) -> bool:
        return bool(self.stream_text != self._saved_text)

    def _stream_table(self) -> DjangoTable:
        return DjangoTable(get_context, type(self), router.db_for_write(type(self), instance=self))


def swept_models() -> list[Any]:
    streamed = [each for each in apps.get_models() if issubclass(each, StreamedModel)]
    return [each for each in streamed if hasattr(each, "stream_source") and not each._meta.proxy]


def table_to_sweep(model: Any, alias: str) -> DjangoTable | None:
    """None if django-tenants keeps the model in another schema than the present one."""
    if hasattr(connections[alias], "set_tenant") and not router.allow_migrate_model(alias, model):
        return None
    return DjangoTable(get_context, model, alias)


@receiver(class_prepared)
def _watch_model(sender: Any, **_: object) -> None:
    """Connect signals only for streamed models: a `pre_delete` receiver turns off Django's fast deletes."""
    if issubclass(sender, StreamedModel):
        pre_delete.connect(_erase_at_commit, sender)
        request_finished.connect(_sweep)
        if apps.is_installed("django.contrib.admin"):
            _show_in_admin()


def _erase_at_commit(sender: Any, instance: Any, using: str, origin: Any = None, **_: object) -> None:
    table = DjangoTable(get_context, sender, using)
    # The rows of a cascade have just been loaded. The app's own instance may hold a stale stream id.
    for stream_id in (
        table.column("stream_id", pk=instance.pk) if instance is origin else [instance.stream_id]
    ):
        erase_at_commit(table, stream_id)


def _sweep(sender: object, **_: object) -> None:
    for model in swept_models() if sender else ():  # `sender` is None under the test client: no sweep
        alias = router.db_for_write(model)
        sweep_if_due(partial(_key_of, model, alias), partial(table_to_sweep, model, alias))


def _key_of(model: Any, alias: str) -> Hashable:
    return model, alias, getattr(connections[alias], "schema_name", None)


@cache
def _show_in_admin() -> None:
    """The admin hides fields that are not editable, so add ours to its read-only fields."""
    from django.contrib.admin import ModelAdmin

    named = ModelAdmin.get_readonly_fields

    @wraps(named)
    def get_readonly_fields(admin: Any, *args: Any, **kwargs: Any) -> Any:
        fields = named(admin, *args, **kwargs)
        if not issubclass(admin.model, StreamedModel):
            return fields
        return type(fields)(dict.fromkeys([*fields, *_SHOWN_IN_ADMIN]))

    ModelAdmin.get_readonly_fields = get_readonly_fields  # type: ignore[method-assign,assignment]
