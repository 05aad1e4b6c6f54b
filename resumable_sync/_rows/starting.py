"""Begins a row's answer: takes its lane and one of its owner's slots, and claims its stream.

A lane allows one unfinished row at a time, and an owner's slots limit how many unfinished rows it has.
Both are values in unique columns, so the database decides every race.
"""

import hashlib
import itertools
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from .._errors import LaneBusy, LimitExceeded, StreamExists
from .._options import count
from .._producing.on_end import Ending
from .._states import Phase, StreamState
from ..http._protocols import format_name
from .answer import Answer, erase_at_commit
from .table import COLUMNS, FINAL, ID_LENGTH, NOT_ENDED, Row, Table

Name = str | int | UUID

_LANE_TRIES = 3  # after a conflict, the lane's holder may end or be found dead, which frees the lane
_SLOT_DIGITS = 8


class Limits(NamedTuple):
    lane: str | None  # lane and owner are digests, so that neither length nor collation matters
    owner: str | None
    limit: int | None

    @classmethod
    def parse(cls, lane: Name | None, owner: Name | None, limit: int | str | None) -> "Limits":
        if limit is not None and owner is None:
            raise ValueError("limit needs an owner, whose unfinished rows it counts")
        most = None if limit is None else count("limit", limit, least=0)
        return cls(_digest("lane", lane), _digest("owner", owner), most)


def start(table: Table, row: Row, limits: Limits) -> None:
    def claim(answer: Answer) -> None:
        failed = Ending(answer.keys.stream_id, StreamState.FAILED, None, 1, [])
        surroundings = table.surroundings()
        surroundings.wait_for_commit(table.on_transaction_end, partial(answer.save, failed))
        claimed = answer.engine.launcher.start(
            answer.keys, "new", answer.source, answer.options, surroundings, after_view=True
        )
        if isinstance(claimed, Phase):
            raise StreamExists(answer.keys.stream_id)

    _begin(table, row, limits, claim, stream_state="running", stream_attempt=1)


def reserve(table: Table, row: Row, limits: Limits, timeout: float) -> None:
    def claim(answer: Answer) -> None:
        engine, surroundings = answer.engine, table.surroundings()
        token = engine.reserve(answer.keys, timeout)
        fail = partial(engine.fail_reservation, answer.keys, token, timed_out=False)

        def fail_and_save() -> None:
            fail()  # this does nothing if a task has already claimed the stream
            answer.save_from_redis()

        surroundings.wait_for_commit(table.on_transaction_end, fail_and_save)
        engine.launcher.unless_view_succeeds(answer.keys, surroundings, fail)

    _begin(table, row, limits, claim, stream_state="pending", stream_timeout=timeout)


def _begin(table: Table, row: Row, limits: Limits, claim: Callable[[Answer], None], **values: Any) -> None:
    if not callable(getattr(row, "stream_source", None)):
        raise TypeError(f"{type(row).__name__} must define stream_source(), which gives the text")
    format_name(row.stream_format)
    old_id, stream_id = row.stream_id, secrets.token_hex(ID_LENGTH // 2)
    values = COLUMNS | {"stream_id": stream_id, "stream_ended_at": NOT_ENDED, **values}
    answer = Answer(table, row, stream_id)
    answer.queue_timeout = values["stream_timeout"]
    with table.saving(row):
        # The old id is part of the condition, so the loser of a race fails even if the winner has ended.
        where = {"pk": table.pk_of(row), "stream_id": old_id, "stream_state__in": ("", *FINAL)}
        if not _take_lane(table, values, limits.lane, where):
            raise StreamExists(old_id or stream_id, "its row is unfinished, or has been started again")
        if limits.owner:
            _take_slot(table, stream_id, limits.owner, limits.limit)
        claim(answer)
        erase_at_commit(table, old_id)
    table.note_values(row, values)


def _take_lane(table: Table, values: dict[str, Any], lane: str | None, where: dict[str, Any]) -> bool:
    """Write the values and the lane. Returns False if the row does not meet the condition."""
    if not lane:
        return table.update(values, **where)
    for _ in range(_LANE_TRIES):
        try:
            with table.savepoint():
                return table.update(values | {"stream_lane": lane}, **where)
        except table.conflict:
            holders = table.load(stream_lane=lane)
        if holders and not _finish_if_dead(Answer(table, holders[0])):
            raise LaneBusy(holders[0].stream_id, row=holders[0])
    raise LaneBusy("")


def _finish_if_dead(holder: Answer) -> bool:
    """End the holder's row if its stream is not live. Another connection could block on our transaction."""
    phase = holder.engine.store.status(holder.keys).phase
    if phase.live or (phase is Phase.UNKNOWN and not holder.is_missing()):
        return False
    if phase is Phase.LOST:
        holder.engine.cancel(holder.keys, wait=False)
    if ending := holder.stored_ending():
        holder.finish(ending)
    return ending is not None


def _take_slot(table: Table, stream_id: str, owner: str, limit: int | None) -> None:
    """Concurrent starts try the same free slots in the same order, so together they stay within `limit`."""
    taken = set(
        table.column("stream_slot", stream_slot__range=(_slot(owner, 0), _slot(owner, 10**_SLOT_DIGITS - 1)))
    )
    free = (slot for n in itertools.count() if (slot := _slot(owner, n)) not in taken)
    for slot in itertools.islice(free, None if limit is None else max(limit - len(taken), 0)):
        try:
            with table.savepoint():
                table.update({"stream_slot": slot}, stream_id=stream_id)
        except table.conflict:
            continue
        return
    raise LimitExceeded(stream_id, f"its owner's limit of unfinished answers is {limit}")


def _slot(owner: str, number: int) -> str:
    return f"{owner}{number:0{_SLOT_DIGITS}}"


def _digest(argument: str, name: object) -> str | None:
    if name is None:
        return None
    if isinstance(name, bool) or not isinstance(name, str | int | UUID):
        raise TypeError(f"{argument} must be a str, an int or a UUID, not {type(name).__name__}")
    if name == "":
        raise ValueError(f"{argument} must not be empty")
    return hashlib.sha256(str(name).encode(errors="surrogatepass")).hexdigest()[:40]
