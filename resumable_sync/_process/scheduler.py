"""The one thread that keeps time: for renewals, retries, text that waits, and checks on quiet streams."""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable

from .threads import RETRY_DELAY, SharedThreads, Worker

# Returns when to be called again, if at all. All timers wait for it, so it must not call users' code or wait
# for an answer from Redis. It may write a short command to a socket, which the kernel buffers.
Task = Callable[[], float | None]

_MOST_REQUESTS = 64  # a cancelled task keeps its stream in memory until the request has been read


class Scheduler:
    """Any thread may call it, and so may a finalizer or a signal handler: a call only appends to a queue.

    The timers themselves belong to the scheduler's thread.
    """

    def __init__(self, threads: SharedThreads) -> None:
        self.due_at = math.inf  # the time of the tasks that it waits for, or is running
        self._threads = threads
        self._requests: deque[tuple[Task, float | None]] = deque()  # None cancels the task
        self._times: dict[Task, float] = {}
        self._tasks: dict[float, dict[Task, None]] = {}  # by time, oldest first
        self._heap: list[float] = []
        self._worker = Worker(threads, "scheduler", self._run_due)

    def call_at(self, when: float, task: Task) -> bool:
        """A task has one time, the earliest that was asked for. Returns False if no thread can be had."""
        self._requests.append((task, when))
        return (when >= self.due_at and self._worker.running) or self._worker.wake()

    def cancel(self, task: Task) -> None:
        if self._worker.running:
            self._requests.append((task, None))
            if len(self._requests) > _MOST_REQUESTS:
                self._worker.wake()

    def close(self) -> None:
        """Let the thread end now if it has no task."""
        self._worker.wake()

    def _run_due(self) -> float | None:
        while self._requests:
            self._set_time(*self._requests.popleft())
        while self._heap and not self._tasks[self._heap[0]]:
            del self._tasks[heapq.heappop(self._heap)]
        self.due_at = self._heap[0] if self._heap else math.inf
        if self._requests:  # its caller may have seen the old `due_at`, and so not woken this thread
            return 0
        if self.due_at > time.monotonic():
            return self.due_at if self._heap else None
        due = self._tasks[self.due_at]
        for task in list(due):  # taken out one by one, so that an interruption leaves the rest to run
            try:
                del due[task], self._times[task]
                again = task()
            except BaseException as error:
                self._threads.report("scheduler", error)
                again = time.monotonic() + RETRY_DELAY
            if again is not None:
                self._set_time(task, again)
        return 0

    def _set_time(self, task: Task, when: float | None) -> None:
        if (old := self._times.get(task)) is not None:
            if when is not None and old <= when:
                return
            del self._tasks[old][task], self._times[task]
        if when is None:
            return
        if when not in self._tasks:
            self._tasks[when] = {}
            heapq.heappush(self._heap, when)
        self._times[task], self._tasks[when][task] = when, None
