"""What an operator sees: counters, and the log."""

import logging
from collections import Counter
from dataclasses import dataclass

from ._runtime import short_lock

logger = logging.getLogger("resumable_sync")


@dataclass(frozen=True, slots=True)
class Stats:
    """One context's gauges and counters, in this process."""

    # Gauges
    producers: int = 0
    readers: int = 0
    subscriptions: int = 0
    unsent_characters: int = 0
    redis_down: bool = False
    # Counters: how this process's producers ended
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    lost: int = 0
    superseded: int = 0
    released: int = 0
    # Counters: trouble
    repairs: int = 0
    reconnects: int = 0
    outages: int = 0


class Monitor:
    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self._failing: set[object] = set()
        self._lock = short_lock()

    @property
    def redis_down(self) -> bool:
        return bool(self._failing)

    def count(self, name: str) -> None:
        with self._lock:
            self.counters[name] += 1

    def failing(self, worker: object, reason: object) -> None:
        """An outage lasts from the first background worker's failure to the last one's recovery."""
        with self._lock:
            first = not self._failing
            self._failing.add(worker)
        if first:
            self.count("outages")
            logger.warning("Redis is unavailable; retrying: %s", reason)

    def working(self, worker: object) -> None:
        if self._leave(worker):
            logger.warning("Redis is available again")

    def idle(self, worker: object) -> None:
        if self._leave(worker):
            logger.warning("No stream is waiting for Redis any more")

    def _leave(self, worker: object) -> bool:
        if worker not in self._failing:
            return False
        with self._lock:
            self._failing.discard(worker)
            return not self._failing
