"""Threads or greenlets, and forks: the only module that knows gevent.

Nothing that can block is made at import, since gunicorn's --preload imports before it forks and patches.
"""

import _thread
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

TIME_SLICE = 0.002
_GREENLETS_ONLY = (
    "under gevent, call resumable_sync from a greenlet, not from a native thread such as its pool's or an"
    " async source's"
)

Key = TypeVar("Key")


def short_lock() -> _thread.RLock:
    """A lock for a section that never blocks, logs or calls users' code.

    Greenlets cannot interleave in such a section, so a native lock is right before and after
    patching, and far cheaper than gevent's. It is re-entrant, so a finalizer cannot deadlock on it.
    """
    return _thread.RLock()


def live_keys(mapping: WeakKeyDictionary[Key, Any]) -> list[Key]:
    """Iterating a weak collection raises if another thread adds to it meanwhile. This does not."""
    return [key for reference in mapping.keyrefs() if (key := reference()) is not None]


class Wakeup(Protocol):
    """Wakes one waiter. A `set` is kept until the next wait; a wait may also return for no reason."""

    def set(self) -> None:
        """Never blocks and takes no lock, so a finalizer may call it."""

    def wait_until(self, deadline: float | None) -> None:
        """`deadline` is on `time.monotonic`'s clock."""

    def close(self) -> None: ...


class Runtime:
    """This process, unpatched. A fork or `monkey.patch_all()` brings a new runtime."""

    parallel = True  # two of its threads can be inside C code at once

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.paced_at = self.checked_at = -math.inf  # the last `pace`, and the last look for a fork
        self.event_loop_thread = 0  # the id of the thread that runs async sources, once there is one
        self.native_thread: Callable[[], int] = _thread.get_ident
        self._allocate = threading.Lock

    @property
    def alive(self) -> bool:
        """False in a forked child. A hook would not do: servers such as uWSGI fork in C, and run none."""
        return os.getpid() == self.pid

    def spawn(self, name: str, work: Callable[[], object], *, shared: bool = False) -> None:
        """`shared` work uses the process's connections. Raises RuntimeError if no thread can be had."""
        threading.Thread(target=_run_thread, args=[work], name=f"resumable-sync-{name}", daemon=True).start()

    def spawn_native(self, name: str, work: Callable[[], object]) -> None:
        self.spawn(name, work)

    def wakeup(self) -> Wakeup:
        return _ThreadWakeup(self._allocate())

    def pace(self, now: float) -> None:
        """Under gevent, let other greenlets run. A loop that may never block calls it each TIME_SLICE."""
        self.paced_at = now

    def check_thread(self) -> None:
        """Raise unless the calling thread may use this runtime's connections."""

    def pass_on_exit(self, error: BaseException) -> None:
        """Ctrl-C or SystemExit can be raised in one of our greenlets. Pass it to the main one."""


def _run_thread(work: Callable[[], object]) -> None:
    try:
        work()
    finally:
        # If gevent has patched meanwhile, this thread has a new id. `threading` fails to remove an id that it
        # does not know, and the traceback that it prints can abort an exiting process. This registers the id.
        threading.current_thread()


class _ThreadWakeup:
    __slots__ = ("_lock",)

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        lock.acquire()

    def set(self) -> None:
        if self._lock.locked():
            try:  # noqa: SIM105 (contextlib.suppress costs more than the rest of this method)
                self._lock.release()
            except RuntimeError:  # another thread set it first
                pass

    def wait_until(self, deadline: float | None) -> None:
        self._lock.acquire(True, -1 if deadline is None else max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        pass


class _GeventRuntime(Runtime):
    parallel = False

    def __init__(self) -> None:
        import gevent
        import gevent.hub
        import gevent.monkey

        super().__init__()
        self.gevent = gevent
        self.hub: Any = gevent.get_hub()
        if not self.hub.main_hub:
            raise RuntimeError(_GREENLETS_ONLY)
        self.new_waiter: Any = gevent.hub.Waiter
        self.native_thread = gevent.monkey.get_original("_thread", "get_ident")
        self.home = self.native_thread()
        self._caller, self._hub_overdue = 0, False
        pid = self.pid

        class Greenlet(gevent.Greenlet):  # type: ignore[type-arg]
            spawning_stack_limit = 0  # recording the caller's stack is slow

        class SharedGreenlet(Greenlet):
            """Greenlets outlive a fork. Woken in the child, this one would read the parent's socket."""

            def switch(self, *args: Any) -> Any:
                return super().switch(*args) if os.getpid() == pid else self.throw()

        self._greenlet: Any = Greenlet
        self._shared_greenlet: Any = SharedGreenlet

    def spawn(self, name: str, work: Callable[[], object], *, shared: bool = False) -> None:
        spawn = (self._shared_greenlet if shared else self._greenlet).spawn
        if self.native_thread() == self.home:
            spawn(work)
        else:
            self.hub.loop.run_callback_threadsafe(spawn, work)

    def spawn_native(self, name: str, work: Callable[[], object]) -> None:
        self.gevent.monkey.get_original("_thread", "start_new_thread")(work, ())

    def wakeup(self) -> Wakeup:
        return _GreenWakeup(self)

    def pace(self, now: float) -> None:
        if self.native_thread() != self.home:
            return
        caller = id(self.gevent.getcurrent())
        if self._hub_overdue and caller == self._caller:  # it has run for a slice without yielding
            self.gevent.sleep(1e-6)  # sleep(0) would run neither timers nor sockets
        if not self._hub_overdue:
            self._hub_overdue = True
            self.hub.loop.run_callback(self._hub_ran)
        self._caller, self.paced_at = caller, time.monotonic()

    def _hub_ran(self) -> None:
        self._hub_overdue = False

    def check_thread(self) -> None:
        if self.native_thread() != self.home:
            raise RuntimeError(_GREENLETS_ONLY)

    def pass_on_exit(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self.hub.handle_system_error(type(error), error, error.__traceback__)


class _GreenWakeup:
    __slots__ = ("_is_set", "_loop", "_runtime", "_switch", "_timer", "_timer_at", "_waiter", "_waiting")

    def __init__(self, runtime: _GeventRuntime) -> None:
        self._runtime = runtime
        self._loop = runtime.hub.loop
        self._waiter = runtime.new_waiter(runtime.hub)
        self._switch = self._waiter.switch
        self._is_set = self._waiting = False
        self._timer: Any = None
        self._timer_at = math.inf

    def set(self) -> None:
        runtime = self._runtime
        if runtime.native_thread() != runtime.home:
            self._loop.run_callback_threadsafe(self.set)
        elif self._waiting:
            self._waiting = False
            self._loop.run_callback(self._switch, None)
        else:
            self._is_set = True

    def wait_until(self, deadline: float | None) -> None:
        runtime = self._runtime
        if self._is_set:
            self._is_set = False
        elif runtime.native_thread() != runtime.home:  # a native thread cannot wait on the hub, so it polls
            time.sleep(TIME_SLICE)
        else:
            # An earlier timer is left running: waking once for nothing beats a new timer for each chunk.
            if deadline is not None and deadline < self._timer_at:
                self.close()
                self._timer, self._timer_at = self._loop.timer(max(deadline - time.monotonic(), 0)), deadline
                self._timer.start(self._time_out, update=True)
            self._waiting = True
            try:
                self._waiter.get()
            finally:  # after a timeout, a late switch leaves a value that would end every later wait
                self._waiting = False
                self._waiter.clear()

    def _time_out(self) -> None:
        self.close()
        self.set()

    def close(self) -> None:
        if self._timer is not None and self._runtime.native_thread() == self._runtime.home:
            timer, self._timer, self._timer_at = self._timer, None, math.inf
            timer.close()


class Condition:
    """Lets any number of callers wait for a condition, with no lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._wakeups: set[Wakeup] = set()

    def notify(self) -> None:
        if self._wakeups:
            for wakeup in list(self._wakeups):
                wakeup.set()

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        wakeup = self._runtime.wakeup()
        try:
            self._wakeups.add(wakeup)
            while not condition():
                if time.monotonic() >= deadline:
                    return False
                wakeup.wait_until(deadline)
            return True
        finally:
            self._wakeups.discard(wakeup)
            wakeup.close()


_runtimes: dict[tuple[int, bool], Runtime] = {}


def current() -> Runtime:
    monkey = sys.modules.get("gevent.monkey")
    green = monkey is not None and monkey.is_module_patched("threading")
    key = os.getpid(), green
    return _runtimes.get(key) or _runtimes.setdefault(key, _GeventRuntime() if green else Runtime())
