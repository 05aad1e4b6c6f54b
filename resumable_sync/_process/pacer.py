"""The rule for when text is passed on: at once while the process is quiet, in batches as it gets busy."""

import time

from .scheduler import Scheduler, Task, next_multiple

_QUIET_RATE = 1200  # chunks a second, sent or delivered
_BUSY_RATE, _BUSY_WAIT = 4000, 0.045
_CROWD = 1000  # with more streams than this waiting, batches would take all of the CPU, so the wait grows
_LONGEST_WAIT = 0.25
_ROUND_TRIP_SIZE = 250  # with more streams than this waiting, producers are spread over several round trips
_TICKS_A_WAIT = 8
_WINDOW = 0.1  # the rate is measured over this and one wait


class Pacer:
    """Any thread may call it. Its counts take no lock, since an estimate is enough."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._wait = self._tick = self._window_start = 0.0
        self._chunks = self._waits = 0  # in this window

    def count(self, chunks: int) -> None:
        self._chunks += chunks

    def pass_on(self, task: Task, last_time: float | None = None) -> None:
        """Have `task` pass a stream's text on: now, or after a wait in which more text can join it.

        For readers, give the `last_time` that they got text. If that is most of a wait ago, it goes now.
        """
        now = time.monotonic()
        if now > self._window_start + _WINDOW + self._wait:
            self._measure(now)
        # Due times are rounded to a tick. Producers get a longer one, so that more share a round trip.
        wait, tick = self._wait, self._tick if last_time is None else self._wait / _TICKS_A_WAIT
        if not (wait and tick) or (last_time is not None and now - last_time > 0.6 * wait):
            task()
        else:
            self._waits += 1
            self._scheduler.call_at(next_multiple(now + wait - tick, tick), task)

    def _measure(self, now: float) -> None:
        window = now - self._window_start
        rate, waiting = self._chunks / window, self._waits / window * (self._wait - self._tick / 2)
        self._chunks, self._waits, self._window_start = 0, 0, now
        factor = max(min(rate / _BUSY_RATE, 1), (waiting / _CROWD) ** 2)
        self._wait = 0.0 if rate < _QUIET_RATE else min(_BUSY_WAIT * factor, _LONGEST_WAIT)
        self._tick = self._wait / (1 if waiting < _ROUND_TRIP_SIZE else _TICKS_A_WAIT)
