"""The library's threads, which under gevent are greenlets."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar

from .monitor import Monitor
from .runtime import Condition, Runtime, short_lock

RETRY_DELAY = 0.1

Work = Callable[[], object]

# It holds an id, not a flag, since on free-threaded builds a new thread inherits its starter's variables.
_shared_thread: ContextVar[int | None] = ContextVar("resumable_sync.shared_thread", default=None)


def on_shared_thread() -> bool:
    """Whether the caller is on a thread that streams depend on, as a finalizer or a log handler can be."""
    thread = _shared_thread.get()
    return thread is not None and thread == threading.get_native_id()


class ThreadGroup:
    """Threads that can be waited for. Any thread may call it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._jobs: set[object] = set()
        self._finished = Condition(runtime)

    @property
    def count(self) -> int:
        return len(self._jobs)

    def spawn(self, name: str, work: Work, *, shared: bool = False) -> None:
        def job() -> None:
            try:
                if self.runtime.alive:  # a greenlet that had not begun at a fork would also run in the child
                    work()
            finally:
                self._jobs.discard(ticket)
                self._finished.notify()

        ticket = object()
        try:
            self._jobs.add(ticket)
            self.runtime.spawn(name, job, shared=shared)
        except BaseException:  # out of threads, or interrupted
            self._jobs.discard(ticket)
            raise

    def wait(self, timeout: float) -> None:
        self._finished.wait_for(lambda: not self._jobs, timeout)


class SharedThreads(ThreadGroup):
    """The threads that many streams depend on. They never call a source or a callback."""

    def __init__(self, runtime: Runtime, monitor: Monitor) -> None:
        super().__init__(runtime)
        self._monitor = monitor

    def spawn(self, name: str, work: Work, *, shared: bool = True) -> None:
        def marked_work() -> None:
            _shared_thread.set(threading.get_native_id())
            work()

        super().spawn(name, marked_work, shared=shared)

    def report(self, name: str, error: BaseException) -> None:
        if self.runtime.alive:
            self._monitor.log(logging.ERROR, "The %s thread failed, and starts again", name, error=error)
            self.runtime.pass_on_exit(error)


class UserThreads(ThreadGroup):
    """The threads of sources, callbacks and log handlers."""

    def __init__(self, shared_threads: SharedThreads) -> None:
        super().__init__(shared_threads.runtime)
        self._unstarted: deque[Work] = deque()
        self._starter = Worker(shared_threads, "starter", self._start_next)

    def spawn_soon(self, work: Work) -> None:
        """Starting a thread can block for long in a busy process, so the starter's thread does it."""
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

    def __init__(self, threads: SharedThreads, name: str, step: Callable[[], float | None]) -> None:
        self.running = False
        self._threads = threads
        self._name = name
        self._step = step
        self._wakeup = threads.runtime.wakeup()
        self._lock = short_lock()
        self._woken = False

    def wake(self, *, or_work_here: bool = False) -> bool:
        """Have `step` called soon. Late in exit no thread can be started.

        Then it returns False, or with `or_work_here` the caller's thread calls `step`.
        """
        if self._woken and self.running:
            return True
        # The ticket holds an item if this call must start the thread. After an interruption the start is
        # tried again, so two threads may begin: only the one that takes the item goes on.
        ticket: list[bool] = []
        try:
            with self._lock:
                ticket += () if self.running else (True,)
                self.running = self._woken = True
            return self._start_or_wake(ticket, or_work_here)
        except BaseException:  # Ctrl-C or a time limit may have come before the thread was started, or after
            self._start_or_wake(ticket, or_work_here=False)
            raise

    def _start_or_wake(self, ticket: list[bool], or_work_here: bool) -> bool:
        if not ticket:
            self._wakeup.set()
            return True
        try:
            self._threads.spawn(self._name, lambda: self._run() if _take(ticket) else None)
        except RuntimeError:
            if not _take(ticket):
                return True
            if or_work_here:
                self._run(may_wait=False)
            else:
                self.running = False
            return or_work_here
        return True

    def _run(self, may_wait: bool = True) -> None:
        while self._threads.runtime.alive:
            self._woken = False
            try:
                deadline = self._step()
            except BaseException as error:
                self._threads.report(self._name, error)
                deadline = time.monotonic() + RETRY_DELAY
            if deadline is None or (deadline and not may_wait):
                # Close before checking `_woken`: closing can run a finalizer that calls `wake`.
                self._wakeup.close()
                with self._lock:
                    if not self._woken:
                        self.running = False
                        return
            elif deadline and not self._woken and self._threads.runtime.alive:
                self._wakeup.wait_until(deadline)


def _take(ticket: list[bool]) -> bool:
    """True for only one caller."""
    try:
        return ticket.pop()
    except IndexError:
        return False
