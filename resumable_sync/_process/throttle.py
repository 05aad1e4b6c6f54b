"""Pauses sources when more of their threads want to run than the interpreter can serve.

Each thread that waits for the GIL wakes every 5 ms to ask for it. Several hundred of them use up the CPU that
way, so that nothing is sent and the queue never clears. A paused thread costs nothing.

The scheduler's thread waits for the GIL too. So the sources that yield while it is overdue show how long the
queue is. It resumes a few paused sources at each of its turns, which come as fast as the queue clears.
"""

import time
from collections import deque

from .runtime import TIME_SLICE, Wakeup
from .scheduler import Scheduler
from .threads import UserThreads

_LONG_QUEUE = 200  # a shorter one, as after any round trip of the sender's, clears by itself
_SHORT_QUEUE = 64  # it is kept to this while any source is paused
_RESUMED_A_TURN = 16
_SWITCH_INTERVAL = 0.005  # Python's default, and so the usual wait for the GIL
_LONGEST_PAUSE = 1  # in case the scheduler is held up, as by a slow finalizer


class Throttle:
    """Any thread may call it. It takes no lock, since an estimate is enough."""

    def __init__(self, threads: UserThreads, scheduler: Scheduler) -> None:
        self._threads, self._scheduler = threads, scheduler
        self._ahead: set[int] = set()  # the sources that have yielded since the scheduler became due
        self._ahead_of = 0.0  # the `due_at` that they are ahead of
        self._paused: deque[Wakeup] = deque()

    @property
    def is_pausing(self) -> bool:
        return bool(self._paused)

    def after_chunk(self, source: object, now: float, *, may_pause: bool) -> None:
        """To be called for each chunk that comes a time slice or more after `runtime.paced_at`."""
        runtime, due_at = self._threads.runtime, self._scheduler.due_at
        if not (runtime.parallel and self._threads.count > _LONG_QUEUE):
            return runtime.pace(now)
        if not may_pause:
            return None  # `pace` would keep the sources' next chunks from coming here
        if now < due_at:
            if not self._paused and due_at > now + 2 * _SWITCH_INTERVAL:  # or a queue could grow unseen
                self._scheduler.call_at(now + _SWITCH_INTERVAL, self._resume_some)
            return runtime.pace(now)
        if due_at != self._ahead_of:
            self._ahead, self._ahead_of = set(), due_at
        self._ahead.add(id(source))
        if len(self._ahead) > (_SHORT_QUEUE if self._paused else _LONG_QUEUE):
            self._paused.append(wakeup := runtime.wakeup())
            self._scheduler.call_at(now + TIME_SLICE, self._resume_some)
            wakeup.wait_until(now + _LONGEST_PAUSE)

    def _resume_some(self) -> float | None:
        """Only the scheduler's thread takes from `_paused`."""
        now = time.monotonic()
        # Views that compute make it miss turns. It makes up for those, or the sources would starve.
        turns = max((now - self._scheduler.due_at - _SWITCH_INTERVAL) / TIME_SLICE, 1)
        for _ in range(min(int(turns * _RESUMED_A_TURN), _LONG_QUEUE, len(self._paused))):
            self._paused.popleft().set()
        return now + TIME_SLICE if self._paused else None
