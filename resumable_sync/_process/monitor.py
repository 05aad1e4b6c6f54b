"""What an operator sees: counters, and the log."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from .._states import StreamState
from .runtime import short_lock

logger = logging.getLogger("resumable_sync")

_MOST_WAITING_RECORDS = 20_000


@dataclass(frozen=True, slots=True)
class Stats:
    """One context's gauges and counters, in this process."""

    # Gauges
    producers: int = 0
    readers: int = 0
    subscriptions: int = 0
    unsent_characters: int = 0
    redis_down: bool = False
    saving: int = 0
    # Counters: how this process's producers ended
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    lost: int = 0
    superseded: int = 0
    released: int = 0
    unsaved: int = 0
    # Counters: trouble
    repairs: int = 0
    reconnects: int = 0
    outages: int = 0


class Report(NamedTuple):
    """How a stream that this process produced has ended."""

    state: StreamState
    length: int
    first_chunk_at: float  # on `time.monotonic`'s clock; 0 if it had none
    error: str | None
    unsaved: bool


# Called with a stream's id as it starts. Gives what its source is to run in, and what takes its report.
Observer = Callable[[str], tuple[Callable[[], AbstractContextManager[object]], Callable[[Report], None]]]


class Monitor:
    """Counts and logs for one context in one process. Any thread may call it, and no call waits."""

    def __init__(self, spawn_soon: Callable[[Callable[[], object]], None]) -> None:
        self._spawn_soon = spawn_soon
        self._records: deque[logging.LogRecord] = deque(maxlen=_MOST_WAITING_RECORDS)
        self._logging = False
        self.counters: Counter[str] = Counter()
        self._failing: set[object] = set()
        self._lock = short_lock()

    @property
    def redis_down(self) -> bool:
        return bool(self._failing)

    def count(self, name: str) -> None:
        with self._lock:
            self.counters[name] += 1

    def log(self, level: int, message: str, *args: object, error: BaseException | None = None) -> None:
        """Log from a thread of its own. A handler is users' code: it may block, or write to a stream."""
        if not logger.isEnabledFor(level):
            return
        info = (type(error), error, error.__traceback__) if error else None
        self._records.append(logger.makeRecord(logger.name, level, __file__, 0, message, args, info))
        with self._lock:
            start, self._logging = not self._logging, True
        if start:
            self._spawn_soon(self._hand_to_handlers)

    def _hand_to_handlers(self) -> None:
        while True:
            with self._lock:
                if not self._records:
                    self._logging = False
                    return
                record = self._records.popleft()
            try:
                with suppress(Exception):  # a broken handler has nowhere to be reported
                    logger.handle(record)
            except BaseException:  # such as gevent's `Timeout`, which ends this thread
                self._spawn_soon(self._hand_to_handlers)
                raise

    def failing(self, worker: object, reason: object) -> None:
        """An outage lasts from the first worker's failure to the last one's recovery."""
        with self._lock:
            first = not self._failing
            self._failing.add(worker)
        if first:
            self.count("outages")
            self.log(logging.WARNING, "Redis is unavailable; retrying: %s", reason)

    def working(self, worker: object) -> None:
        if self._leave(worker):
            self.log(logging.WARNING, "Redis is available again")

    def idle(self, worker: object) -> None:
        if self._leave(worker):
            self.log(logging.WARNING, "No stream is waiting for Redis any more")

    def forget_failures(self) -> None:
        """At a close, after which no call would end the outage."""
        with self._lock:
            self._failing.clear()

    def _leave(self, worker: object) -> bool:
        if worker not in self._failing:
            return False
        with self._lock:
            self._failing.discard(worker)
            return not self._failing
