"""What every part of one context shares in one process, and the kind of thread that the parts run on."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ._monitor import Monitor
from ._options import Options
from ._runtime import Runtime, ThreadGroup, short_lock

RETRY_DELAY = 0.1


class Services:
    def __init__(self, runtime: Runtime, options: Options) -> None:
        self.runtime = runtime
        self.options = options
        self.shared_threads = ThreadGroup(runtime, shared=True)  # many streams depend on each
        self.user_threads = UserThreads(self)
        self.monitor: Monitor = Monitor(self.user_threads.spawn_soon)


class UserThreads(ThreadGroup):
    """The threads of sources, callbacks and log handlers. Any thread may call it."""

    def __init__(self, services: Services) -> None:
        super().__init__(services.runtime, shared=False)
        self._unstarted: deque[Callable[[], object]] = deque()
        self._starter = Worker(services, "starter", self._start_next)

    def spawn_soon(self, work: Callable[[], object]) -> None:
        """Never waits. Starting a thread does, and for long when the threads before it keep the CPU busy."""
        self._unstarted.append(work)
        self.retry_unstarted()

    def retry_unstarted(self) -> None:
        if self._unstarted:
            self._starter.wake(or_work_here=True)

    def wait(self, timeout: float) -> None:
        self._finished.wait_for(lambda: not (self._unstarted or self._jobs), timeout)

    def _start_next(self) -> float | None:
        if not self._unstarted:
            self._finished.notify()
            return None
        try:
            self.spawn("callback", self._unstarted[0])
        except RuntimeError:  # out of threads
            return time.monotonic() + RETRY_DELAY
        self._unstarted.popleft()
        return 0


class Worker:
    """A shared thread that starts when it is woken, and calls `step` until that has nothing left to do.

    `step` returns the time at which to be called again, or None to let the thread end. Only one call of it
    runs at a time. Any thread may call `wake`.
    """

    def __init__(self, services: Services, name: str, step: Callable[[], float | None]) -> None:
        self._services = services
        self._name = name
        self._step = step
        self._wakeup = services.runtime.wakeup()
        self._lock = short_lock()
        self._running = self._woken = False

    def wake(self, *, or_work_here: bool = False) -> bool:
        """Have `step` called soon. Returns False if no thread could be started, as late in exit."""
        if self._woken and self._running:
            return True
        with self._lock:
            start, self._running, self._woken = not self._running, True, True
        if not start:
            self._wakeup.set()
            return True
        try:
            self._services.shared_threads.spawn(
                self._name, partial(self._services.monitor.deferring_logs, self._run)
            )
        except RuntimeError:
            if or_work_here:
                self._run(may_wait=False)
            else:
                self._running = False
            return or_work_here
        return True

    def _run(self, may_wait: bool = True) -> None:
        runtime = self._services.runtime
        while runtime.alive:
            self._woken = False
            try:
                deadline = self._step()
            except BaseException as error:
                if not runtime.alive:
                    return
                message = "The %s thread failed, and starts again"
                self._services.monitor.log(logging.ERROR, message, self._name, error=error)
                runtime.pass_on_exit(error)
                deadline = time.monotonic() + RETRY_DELAY
            if deadline is None or (deadline and not may_wait):
                with self._lock:
                    if not self._woken:
                        self._wakeup.close()
                        self._running = False
                        return
            elif deadline and not self._woken:
                self._wakeup.wait_until(deadline)
