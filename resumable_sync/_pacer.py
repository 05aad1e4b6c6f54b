"""One rule for when text is passed on: at once while the process is quiet, in batches as it gets busy."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ._feed import Feed
from ._services import Services, Worker

_QUIET_RATE = 1200  # chunks a second, sent or delivered
_BUSY_RATE = 4000
_BUSY_INTERVAL = 0.048
_TICK_SIZE = 200  # streams. Waking costs as much as dozens of batches, but a long tick delays its last ones.
_CROWD = 1000  # with more streams than this waiting, their batches alone would fill the process
_LONGEST_INTERVAL = 0.25
_WINDOW = 0.1  # the rate is measured over this and one interval, so that it takes in a tick
_LINGER = 1


class Pacer:
    """Any thread may call it. Its counts take no lock, since an estimate is enough."""

    def __init__(self, services: Services) -> None:
        self.chunks = 0  # passed on in this window; producers and readers add to it
        self._interval = 0.0
        self._window_start = self._ran_at = 0.0
        self._waiting: deque[tuple[float, Callable[[], object]]] = deque()  # each with the time it came
        self._ticking = False
        self._worker = Worker(services, "pacer", self._tick)

    def run(self, work: Callable[[], object], last_run: float | None = None) -> None:
        """Call `work`, which must not block, now or an interval from now.

        If `last_run` is most of an interval ago, waiting would gather nothing, so it is called now.
        """
        now = time.monotonic()
        if now > self._window_start + _WINDOW + self._interval:
            self._measure(now)
        interval = self._interval
        if not interval or (last_run is not None and now - last_run > 0.6 * interval):
            work()
            return
        self._waiting.append((now, work))
        if not self._ticking and not self._worker.wake():
            self._run_waiting(now)

    def wake_readers(self, feed: Feed, last_delivery: float) -> None:
        feed.awaited = False
        self.run(feed.wake, last_delivery)

    def close(self) -> None:
        self._ran_at = 0.0
        self._worker.wake()

    def _measure(self, now: float) -> None:
        rate = self.chunks / (now - self._window_start)
        self.chunks, self._window_start = 0, now
        stretch = max(min(rate / _BUSY_RATE, 1), (len(self._waiting) / _CROWD) ** 2)
        self._interval = 0.0 if rate < _QUIET_RATE else min(_BUSY_INTERVAL * stretch, _LONGEST_INTERVAL)

    def _tick(self) -> float | None:
        now = time.monotonic()
        self._ticking = False  # before the last look, so that new work either is seen or wakes the thread
        if not self._waiting:
            return self._ran_at + _LINGER if now < self._ran_at + _LINGER else None
        self._ticking, self._ran_at, interval = True, now, self._interval
        if now < (due := self._waiting[0][0] + interval):
            return due
        self._run_waiting(now - interval * (1 - _TICK_SIZE / len(self._waiting)))
        return 0

    def _run_waiting(self, came_by: float) -> None:
        waiting = self._waiting
        with suppress(IndexError):  # there is no more
            while waiting[0][0] <= came_by:
                waiting.popleft()[1]()
