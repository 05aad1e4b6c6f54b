"""One rule for when text is passed on: at once while the process is quiet, in batches as it gets busy."""

import time
from typing import Protocol

from ._services import Services, Worker

_QUIET_RATE = 1200  # chunks a second, sent or delivered
_BUSY_RATE = 4000
_BUSY_INTERVAL = 0.045
_NEARLY = 0.92  # whoever has waited this share of the interval joins a tick
_TICK_SIZE = 60  # this many start one by themselves, since a long tick delays its last streams
_FEW_PRODUCERS = 300  # these all go in one tick: a round trip costs as much as dozens of batches
_CROWD = 1000  # with more streams than this waiting, their batches alone would fill the process
_LONGEST_INTERVAL = 0.25
_WINDOW = 0.1  # the rate is measured over this and one interval, so that it takes in a tick
_LINGER = 1


class Holder(Protocol):
    """A producer with text for Redis, or a feed with text for its readers."""

    def pass_on(self) -> None:
        """Must not block, and may be called for nothing."""


class Pacer:
    """Any thread may call it. Its counts take no lock, since an estimate is enough."""

    def __init__(self, services: Services) -> None:
        self.chunks = 0  # passed on in this window; producers and readers add to it
        self._interval = 0.0
        self._window_start = self._ran_at = 0.0
        self._producers: dict[Holder, float] = {}  # since when each has waited, oldest first
        self._feeds: dict[Holder, float] = {}
        self._ticking = False
        self._worker = Worker(services, "pacer", self._tick)

    def schedule(self, holder: Holder, last_time: float | None = None) -> None:
        """Have the holder pass its text on: now, or within an interval.

        A feed gives the `last_time` that it passed text on. If that is most of an interval ago, waiting would
        gather nothing, so it is passed on now.
        """
        now = time.monotonic()
        if now > self._window_start + _WINDOW + self._interval:
            self._measure(now)
        interval = self._interval
        if not interval or (last_time is not None and now - last_time > 0.6 * interval):
            holder.pass_on()
            return
        waiting = self._producers if last_time is None else self._feeds
        waiting.setdefault(holder, now)
        if not self._ticking and not self._worker.wake():
            _release(waiting, now)

    def close(self) -> None:
        self._ran_at = 0.0
        self._worker.wake()

    def _measure(self, now: float) -> None:
        rate = self.chunks / (now - self._window_start)
        self.chunks, self._window_start = 0, now
        waiting = len(self._producers) + len(self._feeds)
        stretch = max(min(rate / _BUSY_RATE, 1), (waiting / _CROWD) ** 2)
        self._interval = 0.0 if rate < _QUIET_RATE else min(_BUSY_INTERVAL * stretch, _LONGEST_INTERVAL)

    def _tick(self) -> float | None:
        now, interval = time.monotonic(), self._interval
        self._ticking = False  # before the last look, so that new work either is seen or wakes the thread
        if not (self._producers or self._feeds):
            return self._ran_at + _LINGER if now < self._ran_at + _LINGER else None
        self._ticking, self._ran_at = True, now
        next_tick = now + interval
        for waiting in (self._producers, self._feeds):
            if times := list(waiting.values()):
                due = times[0] + interval
                if len(times) >= _TICK_SIZE:
                    # Threads may have added their times out of order.
                    due = min(due, max(times[0], times[_TICK_SIZE - 1]) + _NEARLY * interval)
                next_tick = min(next_tick, due)
                if now >= due:
                    all_at_once = waiting is self._producers and len(times) <= _FEW_PRODUCERS
                    _release(waiting, now if all_at_once else now - _NEARLY * interval)
        return next_tick if next_tick > now else 0


def _release(waiting: dict[Holder, float], since: float) -> None:
    for holder in list(waiting):
        if waiting.get(holder, 0) > since:
            break
        waiting.pop(holder, None)  # first, so that later text is scheduled anew
        holder.pass_on()
