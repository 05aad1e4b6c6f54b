"""Lets producers finish when the process exits, and tells readers of those that cannot."""

import atexit
import math
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from importlib import import_module
from typing import Any, Protocol

from . import runtime

# The seconds before the server kills the process, at which
SOURCES_MARGIN = 1.5  # the last sources are given up, so that they can clean up
SAVES_MARGIN = 0.75  # saves are given up, so that Redis and the log can be told
_EXIT_MARGIN = 0.25  # nothing more is waited for
_IMPATIENT_TIME = SAVES_MARGIN + 1
_UWSGI_MERCY = 60


class Finishing(Protocol):
    def finish_at_exit(self, since: float, patient: bool, *, final: bool) -> None: ...


_engines: weakref.WeakSet[Finishing] = weakref.WeakSet()
_hooked: runtime.Runtime | None = None
_worker: Any = None
_killed_at = math.inf
_impatient = False


def watch(engine: Finishing) -> None:
    global _hooked, _worker, _killed_at
    _engines.add(engine)
    if _hooked is runtime.current():
        return
    _hooked, _worker, _killed_at = runtime.current(), None, math.inf
    _gunicorn_worker()
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    with suppress(RuntimeError):  # the interpreter is exiting already, and `atexit` is still to come
        # By the time atexit runs, thread pools refuse work, which breaks a source that uses one.
        # This private hook runs before theirs, if it is registered later.
        import_module("concurrent.futures.thread")
        threading._register_atexit(_before_pools_stop)  # type: ignore[attr-defined]
    if uwsgi := sys.modules.get("uwsgi"):
        _hook_uwsgi(uwsgi)


def _hook_uwsgi(uwsgi: Any) -> None:
    """With --gevent, uWSGI runs this hook and none of Python's."""
    users_hook = getattr(uwsgi, "atexit", None)

    def finish_first() -> None:
        _at_exit()
        if users_hook:
            users_hook()

    uwsgi.atexit = finish_first


def under_gunicorn() -> bool:
    return _worker is not None and not _impatient


def be_impatient(*_: object) -> None:
    """Do not wait for producers at exit: Ctrl-C and reloads must be quick in development."""
    global _impatient
    _impatient = True


def time_left() -> float:
    """Until the server kills this process. Infinite unless it is stopping, under a server that we know."""
    worker = _gunicorn_worker()
    # A sync worker is marked before its last request, and no grace period runs then.
    if (
        worker
        and not worker.alive
        and not (type(worker).__name__ == "SyncWorker" and worker.nr >= worker.max_requests)
    ):
        _expect_kill(_IMPATIENT_TIME if _impatient else worker.cfg.graceful_timeout)
    return _killed_at - time.monotonic()


def bounded(timeout: float) -> float:
    """`timeout`, or less if the process would be killed before it is over."""
    return min(timeout, time_left() - _EXIT_MARGIN)


def _expect_kill(seconds: float) -> None:
    global _killed_at
    _killed_at = min(_killed_at, time.monotonic() + seconds)


def _gunicorn_worker() -> Any:
    """The worker is found as the owner of its own signal handler, so that users configure nothing."""
    global _worker
    if _worker is None and (base := sys.modules.get("gunicorn.workers.base")):
        worker = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if isinstance(worker, base.Worker):
            _worker = worker
            for name in ("worker_int", "worker_abort"):
                hook = getattr(worker.cfg, name)
                worker.cfg.set(name, _impatient_then(hook))
    return _worker


def _impatient_then(hook: Any) -> Any:
    def both(worker: Any) -> None:
        be_impatient()
        hook(worker)

    return both


def _before_pools_stop() -> None:
    # Threads that are not daemons keep the program running, and it may go on using its streams.
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    _finish(final=_worker is not None or all(thread.daemon for thread in others))


def _at_exit() -> None:
    _finish(final=True)


def _finish(*, final: bool) -> None:
    since = time.monotonic()
    if _worker is not None and _worker.cfg.timeout:  # an exiting worker sends no heartbeat
        _expect_kill(_worker.cfg.timeout - 1)
    if uwsgi := sys.modules.get("uwsgi"):
        _expect_kill(float(uwsgi.opt.get("worker-reload-mercy", _UWSGI_MERCY)) - 1)
    patient = not (_impatient or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))
    if not patient:
        _expect_kill(_IMPATIENT_TIME)
    for engine in list(_engines):
        engine.finish_at_exit(since, patient, final=final or not patient)
