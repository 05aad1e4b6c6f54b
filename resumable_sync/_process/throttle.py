"""Slows sources down when more of their threads want to run than the interpreter can serve.

Each thread that waits for the interpreter's lock wakes every 5 ms to ask for it. Several hundred of them use
up the CPU that way, so that nothing is sent and the queue never clears. A sleeping thread costs nothing.
"""

import random
import time

from .pacer import Pacer
from .scheduler import Scheduler
from .threads import UserThreads

_LONG_QUEUE = 200  # a shorter one, as any round of the sender's causes, clears by itself
_MOST_AHEAD = 32  # in an overload, the queue is kept to this
_PROBE_INTERVAL = 0.005  # the scheduler is kept due about this often, or a queue could grow unseen
_PAUSE = 0.15, 0.4  # random between these, so that they do not all come back at once


def _probe() -> None:
    """Gives an idle scheduler something to be late for."""


class Throttle:
    """Any thread may call it. It takes no lock, since an estimate is enough."""

    def __init__(self, threads: UserThreads, scheduler: Scheduler, pacer: Pacer) -> None:
        self._threads, self._scheduler, self._pacer = threads, scheduler, pacer
        self._ahead: set[int] = set()
        self._ahead_of = 0.0

    def after_chunk(self, source: object, now: float, *, may_wait: bool) -> None:
        """To be called for each chunk that comes a time slice or more after `runtime.paced_at`."""
        runtime, due_at = self._threads.runtime, self._scheduler.due_at
        if not (may_wait and runtime.parallel and self._threads.count > _LONG_QUEUE):
            return runtime.pace(now)
        if now < due_at:
            if due_at > now + 2 * _PROBE_INTERVAL:
                self._scheduler.call_at(now + _PROBE_INTERVAL, _probe)
            return runtime.pace(now)
        # The scheduler's thread is in the queue too, so the sources that get ahead of it show how long it is.
        if due_at != self._ahead_of:
            self._ahead, self._ahead_of = set(), due_at
        self._ahead.add(id(source))
        if len(self._ahead) > _LONG_QUEUE:
            self._pacer.note_overload(now)
        if len(self._ahead) > _MOST_AHEAD and now < self._pacer.overloaded_until:
            time.sleep(random.uniform(*_PAUSE))
