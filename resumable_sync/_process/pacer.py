"""Decides when text is passed on, to Redis or to this process's readers.

Text goes at once until the process passes 1,200 chunks a second. Above that it waits 45 ms for more text to
join it, since a batch takes far less CPU than its chunks would. Where a batch is dear, it waits longer.
"""

import time

from .scheduler import Scheduler, Task
from .threads import UserThreads
from .throttle import Throttle

_BUSY_RATE = 1200  # chunks a second, sent or delivered
_WAIT, _LONGEST_WAIT = 0.045, 0.25
_MANY_SOURCES = 250  # more than one round trip to Redis should carry
_CROWD_OF_GREENLETS = 1000
_TICKS_A_WAIT = 8


class Pacer:
    """Any thread may call it. Its count takes no lock, since an estimate is enough."""

    def __init__(self, scheduler: Scheduler, sources: UserThreads, throttle: Throttle) -> None:
        self._scheduler, self._sources, self._throttle = scheduler, sources, throttle
        self._wait = self._local_wait = 0.0  # both are 0 while the process is quiet
        self._chunks, self._counted_since, self._count_until = 0, 0.0, 0.0

    def count(self, chunks: int) -> None:
        self._chunks += chunks

    def send(self, task: Task) -> None:
        """Have `task` send a stream's text to Redis: now, or after the wait."""
        if (now := time.monotonic()) > self._count_until:
            self._measure(now)
        self._call_after(now, self._wait, _TICKS_A_WAIT if self._sources.count > _MANY_SOURCES else 1, task)

    def wake(self, task: Task, last_time: float, *, is_local: bool) -> None:
        """Have `task` wake a stream's readers. Text that comes seldom gains nothing by a wait."""
        if (now := time.monotonic()) > self._count_until:
            self._measure(now)
        wait = self._local_wait if is_local else self._wait
        self._call_after(now, wait if now - last_time < 0.6 * wait else 0, _TICKS_A_WAIT, task)

    def next_turn(self, now: float, interval: float, slot: int) -> float:
        """A time within `interval`, for work that is not urgent. Streams with one time share a round trip.

        Many streams are spread by their hash `slot`, since sources queue for the GIL while a round is sent.
        """
        turns = 1 + 2 * self._sources.count // _MANY_SOURCES
        shift = interval * (slot % turns) / turns
        return ((now - shift) // interval + 1) * interval + shift

    def _call_after(self, now: float, wait: float, ticks: int, task: Task) -> None:
        """The time is rounded down to a tick, so that the tasks of one tick run together."""
        if wait:
            tick = wait / ticks
            self._scheduler.call_at((now + wait) // tick * tick, task)
        else:
            task()

    def _measure(self, now: float) -> None:
        sources = self._sources.count
        if self._chunks <= _BUSY_RATE * (now - self._counted_since):
            self._wait = self._local_wait = 0
        elif self._sources.runtime.parallel:
            # Waking a thread is dear, so wait twice as long, unless paused sources make text late anyway.
            self._local_wait = _WAIT if self._throttle.is_pausing else 2 * _WAIT
            self._wait = self._local_wait if sources > _MANY_SOURCES else _WAIT
        else:
            crowding = max(sources / _CROWD_OF_GREENLETS, 1)
            self._wait = self._local_wait = min(_WAIT * crowding**2, _LONGEST_WAIT)
        # Chunks that wait are counted only as they are passed on, so the count must cover several waits.
        self._chunks, self._counted_since, self._count_until = 0, now, now + _WAIT + 2 * self._local_wait
