"""Looks at a table's unfinished rows, and recovers or saves those that nobody is reading."""

import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from .._process.monitor import logger
from .._redis.store import Status
from .._states import Phase
from .answer import Answer, Step
from .table import NOT_ENDED, UNFINISHED, Table

_INTERVAL = 30

_due_at: dict[Hashable, float] = {}  # by model, database and tenant


def sweep_if_due(find_key: Callable[[], Hashable], make_table: Callable[[], Table | None]) -> None:
    """Called after each request, to start a sweep if one is due. It returns at once, and never raises."""
    try:
        if (now := time.monotonic()) < _due_at.get(key := find_key(), 0):
            return
        _due_at[key] = now + _INTERVAL
        if table := make_table():
            _in_background(table, partial(_sweep_twice, table))
    except Exception:
        logger.exception("The check of unfinished rows could not begin")


def sweep_and_wait(tables: Iterable[Table]) -> int:
    """Sweep now, for the command line. Returns how many rows it has recovered or saved."""
    answers = [answer for table in tables for answer in _unfinished(table)]
    done, missing = _sweep(answers)
    if missing:
        time.sleep(missing[0].engine.services.options.lease)
        done += _sweep(missing)[0]
    for answer in answers:
        while answer.producer and not answer.producer.wait_until_settled(60):
            pass
    return done


def _in_background(table: Table, work: Callable[[], object]) -> None:
    call = partial(table.surroundings().call, "The check of unfinished rows", work)
    table.engine.services.user_threads.spawn_soon(call)


def _sweep_twice(table: Table) -> None:
    """Sweep now, and again a lease later for only the rows whose streams were missing from Redis."""
    if missing := _sweep(_unfinished(table))[1]:
        services = table.engine.services
        again = partial(_in_background, table, partial(_sweep, missing))
        services.scheduler.call_at(time.monotonic() + services.options.lease, again)


def _unfinished(table: Table) -> list[Answer]:
    rows = table.unfinished(stream_ended_at=NOT_ENDED, stream_state__in=UNFINISHED)
    answers = [Answer(table, row) for row in rows]
    table.release()
    return answers


def _sweep(answers: list[Answer]) -> tuple[int, list[Answer]]:
    """Returns how many it has recovered or saved, and those that Redis does not know."""
    done, missing = 0, []
    statuses = answers[0].engine.store.statuses([each.keys for each in answers]) if answers else []
    for answer, status in zip(answers, statuses, strict=True):
        try:
            if status and _settle(answer, status):
                done += 1
            elif status and status.phase is Phase.UNKNOWN:
                missing.append(answer)
        except Exception:  # an error in one row must not stop the sweep
            logger.exception("Stream %r could not be recovered or saved", answer.keys.stream_id)
    return done, missing


def _settle(answer: Answer, status: Status) -> bool:
    step = answer.advance(status)
    if step is Step.WAIT and answer.producer:
        # This recovery only calls `on_end`. Wait for it, then end the row if no attempt is left.
        answer.producer.wait_until_settled(answer.engine.services.options.lease)
        step = answer.advance()
    return (step is Step.SAVE and answer.save_from_redis()) or answer.producer is not None
