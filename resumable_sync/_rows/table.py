"""What the rows' logic needs from an ORM, and what the columns hold. docs/internals.md lists them all."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from .._engine import Engine
from .._request.surroundings import Surroundings

Row = Any  # an instance of the app's model
Result = TypeVar("Result")

UNFINISHED = ("pending", "running")
FINAL = ("done", "failed", "cancelled", "lost")
# `stream_ended_at` of an unfinished row, so that one index finds both unfinished and recently ended rows.
NOT_ENDED = 2**53 - 1
ID_LENGTH = 32

# Each column, with its value before the first start.
COLUMNS: dict[str, Any] = {
    "stream_id": None,
    "stream_state": "",
    "stream_text": "",
    "stream_message": "",
    "stream_text_key": "",
    "stream_attempt": 0,
    "stream_ended_at": None,
    "stream_timeout": None,
    "stream_lane": None,
    "stream_slot": None,
    "stream_stopping": False,
}


class Table(Protocol):
    """One model in its primary database, for one tenant. Any thread may call it, inside `surroundings`.

    Rows are chosen as in Django's `filter`: by `pk` or a column, with `__in`, `__lte` or `__range`.
    """

    has_stream_ended: bool

    @property
    def engine(self) -> Engine: ...

    @property
    def conflict(self) -> type[Exception]:
        """The exception that a violated unique constraint raises."""

    def surroundings(self) -> Surroundings:
        """The state that another thread needs to work on this table. It holds nothing from a request."""

    def without_request(self, work: Callable[[], Result]) -> Result:
        """Call `work` in this thread and its transaction, without access to the current request."""

    def load(self, *, with_text: bool = True, **where: Any) -> list[Row]: ...

    def unfinished(self, **where: Any) -> list[Row]:
        """As `load` without the text, for a sweep. Skips rows that a child model's own sweep will find."""

    def column(self, name: str, **where: Any) -> list[Any]: ...

    def update(self, values: dict[str, Any], **where: Any) -> bool:
        """One UPDATE. Returns whether it found a row."""

    def pk_of(self, row: Row) -> Any: ...

    def note_values(self, row: Row, values: dict[str, Any]) -> None:
        """Set values on the instance that the database has already, so that they are not saved again."""

    def saving(self, row: Row) -> AbstractContextManager[object]:
        """Saves the row in a transaction. If the block raises, its updates and a new row are undone."""

    def transaction(self) -> AbstractContextManager[object]:
        """Commits at the end of the block."""

    def savepoint(self) -> AbstractContextManager[object]: ...

    def in_transaction(self) -> bool: ...

    def on_transaction_end(self, on_commit: Callable[[], object], on_rollback: Callable[[], object]) -> None:
        """Call only in a transaction. Neither callback may query, and `on_rollback` must not wait."""

    def release(self) -> None:
        """Give this thread's connection back before a long wait."""

    @property
    def url_of(self) -> Callable[[str], str]:
        """Gives a stream id's follow route. It raises `RuntimeError` if the model has no routes."""


def text_key(text_id: str, text: str, *, replaced: bool) -> str:
    """The value of `stream_text_key`: the text id, and a checksum that shows if the app edits the text."""
    return f"{text_id}{'+' if replaced else '.'}{_checksum(text)}"


def text_id_of(key: str, text: str) -> tuple[str, bool]:
    """The text id, and whether the stream has had another text. A text that the app edited gets a new id."""
    checksum = _checksum(text)
    return (key[:12], key[12] == "+") if key[13:] == checksum else (f"ffff{checksum}", True)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
