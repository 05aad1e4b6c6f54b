"""`StreamedMixin`: an SQLAlchemy model whose rows are answers. Needs the `sqlalchemy` extra."""

from typing import TYPE_CHECKING, Any, ClassVar

import sqlalchemy as sa
from flask import Response, request
from sqlalchemy.dialects.mysql import LONGTEXT
from sqlalchemy.orm import Mapped, mapped_column, object_session
from sqlalchemy.orm.attributes import set_committed_value

from ._options import Seconds
from ._rows import methods, routes
from ._rows.site import Site, as_response, erase_selected
from ._rows.table import COLUMNS, ID_LENGTH
from .http import Format

__all__ = ["StreamedMixin"]

_LONG_TEXT = sa.Text().with_variant(LONGTEXT(), "mysql", "mariadb")


def _text_column(kind: Any) -> Any:
    # The default fills the rows that a table has already. For a long text, MySQL takes only an expression.
    return mapped_column(kind, nullable=False, default="", server_default=sa.text("('')"))


class StreamedMixin:
    """A row that holds one answer. Define `stream_source()`, call `start_stream()`, and commit.

    `stream_ended(ending)`, if you define it, is called once, in the transaction that saves the ending.
    """

    if TYPE_CHECKING:  # with annotations, a dataclass model would take the columns as its arguments
        stream_id: Mapped[str | None]
        stream_state: Mapped[str]
        stream_text: Mapped[str]
        stream_message: Mapped[str]

    # These use unique indexes, since SQLite cannot add a constraint to an existing table.
    stream_id = mapped_column(sa.String(ID_LENGTH), unique=True, index=True)
    stream_state = _text_column(sa.String(16))
    stream_text = _text_column(_LONG_TEXT)
    stream_message = _text_column(sa.Text)
    stream_text_key = _text_column(sa.String(32))
    stream_attempt = mapped_column(sa.Integer, nullable=False, default=0, server_default=sa.text("0"))
    stream_ended_at = mapped_column(sa.BigInteger, index=True)
    stream_timeout = mapped_column(sa.Double)
    stream_lane = mapped_column(sa.String(64), unique=True, index=True)
    stream_slot = mapped_column(sa.String(64), unique=True, index=True)
    stream_stopping = mapped_column(sa.Boolean, nullable=False, default=False, server_default="0")

    stream_recovers: ClassVar[bool] = False
    stream_format: ClassVar[Format] = "json"
    stream_unwatched_timeout: ClassVar[Seconds | None] = None

    start_stream = methods.start_stream
    reserve_stream = methods.reserve_stream
    run_stream = methods.run_stream
    stop_stream = methods.stop_stream
    stream_snapshot = methods.stream_snapshot
    stream_events = property(methods.stream_events)
    stream_url = property(methods.stream_url)

    def stream_response(self) -> Response:
        """Return the follow route's response for this row, from a view of your own."""
        return as_response(routes.follow_afresh(self._stream_table(), self.stream_id, request.environ))

    def _stream_table(self) -> Any:
        return Site.current().table(type(self), object_session(self))


@sa.event.listens_for(StreamedMixin, "after_mapper_constructed", propagate=True)
def _note_model(mapper: Any, model: type) -> None:
    if not mapper.inherits:  # a subclass's rows are loaded with its base's
        Site.models.add(model)


@sa.event.listens_for(StreamedMixin, "before_update", propagate=True)
def _keep_the_answer(mapper: Any, connection: Any, row: Any) -> None:
    """Keep `merge` from writing stale stream columns. `stream_text` is written if only it has changed."""
    changed = [name for name in COLUMNS if sa.inspect(row).attrs[name].history.added]
    for name in changed if changed != ["stream_text"] else ():
        set_committed_value(row, name, getattr(row, name))


@sa.event.listens_for(StreamedMixin, "before_delete", propagate=True)
def _erase_at_commit(mapper: Any, connection: Any, row: Any) -> None:
    # The instance may hold a stale stream id, so the id is read from the database.
    key = [
        column == value for column, value in zip(mapper.primary_key, sa.inspect(row).identity, strict=True)
    ]
    erase_selected(
        object_session(row), connection.scalars(sa.select(mapper.columns["stream_id"]).where(*key))
    )
