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
NOT_ENDED = 2**53 - 1  # in `stream_ended_at`, so that one range of one index finds open and recent rows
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
        """What a second use of a unique value raises."""

    def surroundings(self) -> Surroundings:
        """For another thread that works on this table. They hold nothing of a request."""

    def without_request(self, work: Callable[[], Result]) -> Result:
        """Call `work` in this thread and its transaction, with the request out of its sight."""

    def load(self, *, with_text: bool = True, **where: Any) -> list[Row]: ...

    def unfinished(self, **where: Any) -> list[Row]:
        """As `load` without the text, for a sweep: rows that belong to a child model are left to that."""

    def column(self, name: str, **where: Any) -> list[Any]: ...

    def update(self, values: dict[str, Any], **where: Any) -> bool:
        """One UPDATE. Returns whether it found a row."""

    def pk_of(self, row: Row) -> Any: ...

    def note_values(self, row: Row, values: dict[str, Any]) -> None:
        """Give the instance values that its row has already."""

    def saving(self, row: Row) -> AbstractContextManager[object]:
        """Saves the row in a transaction. If the block raises, its updates and a new row are undone."""

    def transaction(self) -> AbstractContextManager[object]:
        """Commits at the end of the block."""

    def savepoint(self) -> AbstractContextManager[object]: ...

    def in_transaction(self) -> bool: ...

    def on_transaction_end(self, on_commit: Callable[[], object], on_rollback: Callable[[], object]) -> None:
        """Needs `in_transaction`. Neither callback may query, and `on_rollback` must not wait."""

    def release(self) -> None:
        """Give this thread's connection back before a long wait."""

    @property
    def url_of(self) -> Callable[[str], str]:
        """Gives a stream id's follow route. It raises `RuntimeError` if the model has no routes."""


def text_key(text_id: str, text: str, *, replaced: bool) -> str:
    """Names the text for cursors. The checksum shows whether the app has assigned another text since."""
    return f"{text_id}{'+' if replaced else '.'}{_checksum(text)}"


def text_id_of(key: str, text: str) -> tuple[str, bool]:
    """The text's id, and whether its stream has had another text."""
    checksum = _checksum(text)
    return (key[:12], key[12] == "+") if key[13:] == checksum else (f"ffff{checksum}", True)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
