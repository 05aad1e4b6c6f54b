"""The rule for when text is passed on: at once while the process is quiet, in batches as it gets busy."""

import time

from .scheduler import Scheduler, Task, next_multiple

_QUIET_RATE = 1200  # chunks a second, sent or delivered
_BUSY_RATE, _BUSY_WAIT = 4000, 0.045
_CROWD = 1000  # with more streams than this waiting, batches would take all of the CPU, so the wait grows
_LONGEST_WAIT = 0.25
_ROUND_TRIP_SIZE = 250  # with more streams than this waiting, producers are spread over several round trips
_THREADS_FACTOR = 1.9  # and on threads, where a batch costs over twice as much, they wait this much longer
_OVERLOAD_LASTS = 3  # seconds after the last long queue of threads
_TICKS_A_WAIT = 8
_WINDOW = 0.1  # the rate is measured over this and one wait


class Pacer:
    """Any thread may call it. Its counts take no lock, since an estimate is enough."""

    def __init__(self, scheduler: Scheduler, *, on_threads: bool) -> None:
        self._scheduler, self._on_threads = scheduler, on_threads
        self._wait = self._tick = self._look_interval = self._window_start = self._window_end = 0.0
        self._chunks = self._waits = 0  # in this window
        self.overloaded_until = 0.0

    def count(self, chunks: int) -> None:
        self._chunks += chunks
        if not self._wait and self._chunks > _BUSY_RATE * _WINDOW:  # it is busy, whatever is still to come
            self._window_end = self._window_start

    def note_overload(self, now: float) -> None:
        """Text is late through queueing as it is, so threads are not to wait longer than greenlets."""
        if now > self.overloaded_until:  # the next measurement may be two waits away
            self._wait = min(self._wait, _BUSY_WAIT)
        self.overloaded_until = now + _OVERLOAD_LASTS

    def pass_on(self, task: Task, last_time: float | None = None) -> None:
        """Have `task` pass a stream's text on: now, or after a wait in which more text can join it.

        For readers, give the `last_time` that they got text. If that is most of a wait ago, it goes now.
        """
        if (now := time.monotonic()) > self._window_end:
            self._measure(now)
        # Due times are rounded to a tick. Producers get a longer one, so that more share a round trip.
        wait, tick = self._wait, self._tick if last_time is None else self._wait / _TICKS_A_WAIT
        if not (wait and tick) or (last_time is not None and now - last_time > 0.6 * wait):
            task()
        else:
            self._waits += 1
            self._scheduler.call_at(next_multiple(now + wait - tick, tick), task)

    def next_look(self) -> float:
        """When a reader that has just got text from a source here is to look for more, or 0 to be woken.

        To be woken costs a thread several switches, and its own timer only one.
        """
        if not self._on_threads:
            return 0
        if (now := time.monotonic()) > self._window_end:
            self._measure(now)
        return self._look_interval and now + self._look_interval

    def _measure(self, now: float) -> None:
        if (window := now - self._window_start) <= 0:  # another thread has just measured
            return
        rate = self._chunks / window
        busy = 0 if rate < _QUIET_RATE else min(rate / _BUSY_RATE, 1)
        # A stream waits about once in each wait. Rounding to a tick takes half of one off that, on average.
        streams = self._waits / window * self._wait
        waiting = self._waits / window * (self._wait - self._tick / 2)  # of those streams, at any moment
        many_threads = self._on_threads and streams >= _ROUND_TRIP_SIZE
        for_threads = _THREADS_FACTOR if many_threads and now > self.overloaded_until else 1
        for_a_crowd = (waiting / _CROWD) ** 2
        self._wait = busy and min(_BUSY_WAIT * max(busy * for_threads, for_a_crowd), _LONGEST_WAIT)
        self._tick = self._wait / (_TICKS_A_WAIT if many_threads or waiting >= _ROUND_TRIP_SIZE else 1)
        self._look_interval = _BUSY_WAIT * _THREADS_FACTOR * busy
        self._chunks, self._waits = 0, 0
        self._window_start, self._window_end = now, now + _WINDOW + self._wait
