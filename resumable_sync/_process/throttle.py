"""Pauses sources when more of their threads want to run than the interpreter can serve.

Each thread that waits for the interpreter's lock wakes every 5 ms to ask for it. Several hundred of them use
up the CPU that way, so that nothing is sent and the queue never clears. A paused thread costs nothing.

The scheduler's thread is in that queue too. So the sources that get ahead of it show how long the queue is,
and it resumes a few at each of its turns, which come as fast as the queue clears.
"""

import time
from collections import deque

from .pacer import Pacer
from .runtime import Wakeup
from .scheduler import Scheduler
from .threads import UserThreads

_LONG_QUEUE = 200  # a shorter one, as any round of the sender's causes, clears by itself
_SHORT_QUEUE = 64  # it is kept to this while any source is paused
_TURN_INTERVAL, _RESUMED_A_TURN = 0.002, 16
# Threads that compute can make a turn later than a short queue would. More are resumed then, or they starve.
_LATE_TURN, _RESUMED_A_SECOND = 0.005, 8000
_PROBE_INTERVAL = 0.005  # the scheduler is kept due about this often, or a queue could grow unseen
_LONGEST_PAUSE = 1  # in case the scheduler is held up, as a finalizer can do
_MOST_PAUSED = 4096  # a pause that runs out leaves its entry behind


class Throttle:
    """Any thread may call it. It takes no lock, since an estimate is enough."""

    def __init__(self, threads: UserThreads, scheduler: Scheduler, pacer: Pacer) -> None:
        self._threads, self._scheduler, self._pacer = threads, scheduler, pacer
        self._ahead: set[int] = set()
        self._ahead_of = 0.0
        self._paused: deque[Wakeup] = deque(maxlen=_MOST_PAUSED)

    def after_chunk(self, source: object, now: float, *, may_pause: bool) -> None:
        """To be called for each chunk that comes a time slice or more after `runtime.paced_at`."""
        runtime, due_at = self._threads.runtime, self._scheduler.due_at
        if not (runtime.parallel and self._threads.count > _LONG_QUEUE):
            return runtime.pace(now)
        if not may_pause:
            return None  # without `pace`, which would hide the sources' next chunks from this method
        if now < due_at:
            if not self._paused and due_at > now + 2 * _PROBE_INTERVAL:
                self._scheduler.call_at(now + _PROBE_INTERVAL, self._resume_some)
            return runtime.pace(now)
        if due_at != self._ahead_of:
            self._ahead, self._ahead_of = set(), due_at
        self._ahead.add(id(source))
        if len(self._ahead) > (_SHORT_QUEUE if self._paused else _LONG_QUEUE):
            self._pause(now)

    def _pause(self, now: float) -> None:
        self._pacer.note_overload(now)
        self._paused.append(wakeup := self._threads.runtime.wakeup())
        self._scheduler.call_at(now + _TURN_INTERVAL, self._resume_some)
        wakeup.wait_until(now + _LONGEST_PAUSE)

    def _resume_some(self) -> float | None:
        """Only the scheduler's thread takes from `_paused`."""
        now = time.monotonic()
        late_by = max(now - self._scheduler.due_at - _LATE_TURN, 0)
        count = max(int(late_by * _RESUMED_A_SECOND), _RESUMED_A_TURN)
        for _ in range(min(count, _LONG_QUEUE, len(self._paused))):
            self._paused.popleft().set()
        return now + _TURN_INTERVAL if self._paused else None
