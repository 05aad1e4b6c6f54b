"""The one thread that keeps time: for renewals, retries, text that waits, and checks on quiet streams."""

import heapq
import math
import time
from collections.abc import Callable

from .runtime import short_lock
from .threads import RETRY_DELAY, SharedThreads, Worker

Task = Callable[[], float | None]  # it must not block, and returns when to be called again, if at all


def next_multiple(now: float, interval: float) -> float:
    """A time within `interval`. Tasks that are given the same one run together, and share a round trip."""
    return (now // interval + 1) * interval


class Scheduler:
    """Any thread may call it."""

    def __init__(self, threads: SharedThreads) -> None:
        self.due_at = math.inf  # the time of the tasks that it waits for, or is running
        self._threads = threads
        self._times: dict[Task, float] = {}
        self._tasks: dict[float, dict[Task, None]] = {}  # by time, in the order of their coming
        self._heap: list[float] = []
        self._lock = short_lock()
        self._worker = Worker(threads, "scheduler", self._run_due)

    def call_at(self, when: float, task: Task) -> bool:
        """A task has one time, the earliest that was asked for. Returns False if no thread can be had."""
        with self._lock:
            if self._times.get(task, math.inf) <= when:
                return self._worker.running or self._worker.wake()
            no_tasks: dict[Task, None] = {}  # made before the check: allocating can run a finalizer
            if new_time := when not in self._tasks:
                self._tasks[when] = no_tasks
                heapq.heappush(self._heap, when)
            if task in self._times:  # moved without a call, since a signal handler can run at any
                del self._tasks[self._times[task]][task]
            self._times[task], self._tasks[when][task] = when, None
            earliest = new_time and when == self._heap[0]
        return (self._worker.running and not earliest) or self._worker.wake()

    def cancel(self, task: Task) -> None:
        with self._lock:
            if task in self._times:  # without a call, at which a signal handler could raise
                del self._tasks[self._times[task]][task], self._times[task]

    def close(self) -> None:
        """Let the thread end now if it has no task."""
        self._worker.wake()

    def _run_due(self) -> float | None:
        with self._lock:
            # Made before the check: allocating can run a finalizer, which may add a task.
            heap: list[float] = []
            tasks: dict[float, dict[Task, None]] = {}
            if not self._times:
                self._heap, self._tasks, self.due_at = heap, tasks, math.inf
                return None
            self.due_at = self._heap[0]
            if self._heap[0] > time.monotonic():
                return self._heap[0]
            due = self._tasks.pop(heapq.heappop(self._heap))
            for task in due:
                del self._times[task]
        for task in due:
            try:
                again = task()
            except BaseException as error:
                self._threads.report("scheduler", error)
                again = time.monotonic() + RETRY_DELAY
            if again is not None:
                self.call_at(again, task)
        return 0
