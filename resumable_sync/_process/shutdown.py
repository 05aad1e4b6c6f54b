"""Learns that the process is stopping, lets producers finish, and tells readers of those that cannot."""

import asyncio
import atexit
import math
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import FrameType
from typing import Any, Protocol

from . import runtime, servers, uwsgi
from .monitor import logger

# The seconds before the server kills the process, at which
_ON_END_MARGIN = 5  # sources with an `on_end` are given up, so that it can save them
SOURCES_MARGIN = 1.5  # the other sources are given up, so that they can clean up
SAVES_MARGIN = 0.75  # saves are given up, so that Redis and the log can be told
_EXIT_MARGIN = 0.25  # nothing more is waited for
_IMPATIENT_TIME = SAVES_MARGIN + 1
_MOD_WSGI_TIME = 3  # after which Apache kills its daemon processes
_OWN_SIGNALS = ("gunicorn.arbiter", "uwsgi", "mod_wsgi")  # these servers tell of a stop in other ways


class Finishing(Protocol):
    @property
    def shutdown_timeout(self) -> float: ...

    def has_producers(self) -> bool: ...

    def finish_at_exit(self, since: float, patient: bool, *, final: bool) -> None: ...


class _Process:
    """What is known of this process's end. A fork, or gevent's patch, brings a new one."""

    def __init__(self) -> None:
        self.runtime = runtime.current()
        self.stopping = self.got_term = False
        self.killed_at = math.inf
        self.notice = math.inf  # how many seconds ahead the kill became known


_process: _Process | None = None
_engines: weakref.WeakKeyDictionary[Finishing, None] = weakref.WeakKeyDictionary()
_impatient = False
_earlier_handler: Any = signal.SIG_DFL


def watch(engine: Finishing) -> None:
    global _process
    if not _process or _process.runtime is not runtime.current():
        _process = _Process()
        _hook_exit()
    _engines[engine] = None


def stopping() -> bool:
    return bool(_process and _process.stopping) or time_left() < math.inf


def time_left() -> float:
    """Until the server kills this process. Infinite unless it is stopping, under a server that we know."""
    worker = servers.gunicorn_worker()
    # At `max_requests` a sync worker clears `alive` before its last request, but no kill is coming.
    last_request = worker and worker.nr >= worker.max_requests and servers.is_a(worker, "SyncWorker")
    if worker and not worker.alive and not last_request:
        _expect_kill(_IMPATIENT_TIME if _impatient else worker.cfg.graceful_timeout)
    return _process.killed_at - time.monotonic() if _process else math.inf


def time_for_saves() -> float:
    """How long before the kill saves must begin. If the server gives little time, they get 60% of it."""
    return min(_ON_END_MARGIN, 0.6 * _process.notice if _process else math.inf)


def bounded(timeout: float) -> float:
    """`timeout`, or less if the process would be killed before it is over."""
    return min(timeout, time_left() - _EXIT_MARGIN)


def be_impatient() -> None:
    """Do not wait for producers at exit: Ctrl-C and reloads must be quick in development."""
    global _impatient
    _impatient = True


def warn_if_in_a_job() -> None:
    """RQ's and Celery's child processes leave by `os._exit`, which runs no exit hook."""
    rq, billiard = sys.modules.get("rq"), sys.modules.get("billiard.process")
    if (rq and "RQ_JOB_ID" in os.environ and rq.get_current_job()) or (
        billiard and billiard.current_process().name.startswith("ForkPoolWorker")
    ):
        logger.warning("This worker process can exit before a stream that start() runs has ended. Use run().")


def catch_term() -> None:
    """Put our handler in front of whichever SIGTERM has. Only the main thread can."""
    global _earlier_handler
    handler = signal.getsignal(signal.SIGTERM)
    if handler is _on_term or any(name in sys.modules for name in _OWN_SIGNALS):
        return
    if handler is signal.SIG_DFL or callable(handler):
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, _on_term)
            _earlier_handler = handler


def _on_term(number: int, frame: FrameType | None) -> None:
    process = _process if _process and _process.runtime.alive else None
    exiting, second_time = process and process.stopping, process and process.got_term
    if process:
        process.stopping = process.got_term = True
    if callable(_earlier_handler):
        _earlier_handler(number, frame)
    elif signal.getsignal(number) is not _on_term:
        pass  # a later handler has called ours, and decides itself whether the process ends
    elif process and not second_time and any(each.has_producers() for each in runtime.live_keys(_engines)):
        if not exiting:
            process.runtime.spawn("shutdown", _finish_and_die)  # the main thread may have to serve readers
    else:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _finish_and_die() -> None:
    try:
        _finish()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def _release_term() -> None:
    """A forked child may compute for long outside Python, where no handler of Python's runs."""
    if signal.getsignal(signal.SIGTERM) is _on_term:
        signal.signal(signal.SIGTERM, _earlier_handler)


os.register_at_fork(after_in_child=_release_term)


def _hook_exit() -> None:
    atexit.unregister(_finish)
    atexit.register(_finish)
    with suppress(RuntimeError):  # the interpreter is exiting already, and `atexit` is still to come
        # By the time atexit runs, thread pools refuse work, which breaks a source that uses one.
        # This private hook runs before theirs, if it is registered later.
        import_module("concurrent.futures.thread")
        threading._register_atexit(_before_pools_stop)  # type: ignore[attr-defined]
    if worker := servers.gunicorn_worker():
        for name in ("worker_int", "worker_abort"):
            worker.cfg.set(name, _impatient_then(getattr(worker.cfg, name)))
    if uvicorn := sys.modules.get("uvicorn.server"):
        _hook_uvicorn(uvicorn.Server)
    if uwsgi.server():
        _under_uwsgi.hook_exit()
        if _under_uwsgi.is_deaf:
            logger.warning(
                "If uWSGI stops this worker during a request, its streams are neither finished nor saved."
                " Import resumable_sync as the app loads: before anything that starts a thread, and after"
                " anything that sets uwsgi.post_fork_hook."
            )
    elif subscribe := getattr(sys.modules.get("mod_wsgi"), "subscribe_shutdown", None):
        subscribe(lambda *_, **__: _finish(killed_in=_MOD_WSGI_TIME))
        logger.warning(
            "Under mod_wsgi, streams get only 1.5 s to finish at a stop. If request-timeout is set, a long"
            " response to a client that cannot reconnect can end this process with its streams."
        )
    elif signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        catch_term()
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not (_impatient or worker):
            logger.warning(
                "SIGTERM will end this process without finishing its streams. Import resumable_sync in the"
                ' main thread; under Django, add "resumable_sync" to INSTALLED_APPS.'
            )


def _impatient_then(hook: Any) -> Any:
    def both(worker: Any) -> None:
        be_impatient()
        hook(worker)

    return both


@cache
def _hook_uvicorn(server_class: Any) -> None:
    """uvicorn waits for open responses without limit, then takes away our handler and dies by the signal."""
    shutdown = server_class.shutdown

    async def finish_too(server: Any, *args: Any, **kwargs: Any) -> Any:
        assert _process
        if threading.current_thread() is not threading.main_thread():  # the program goes on without it
            return await shutdown(server, *args, **kwargs)
        since, was_stopping, _process.stopping = time.monotonic(), _process.stopping, True
        if signal.SIGINT in getattr(server, "_captured_signals", ()):
            be_impatient()
        if worker := servers.gunicorn_worker():
            _expect_kill(worker.cfg.graceful_timeout)
        timeouts = [0 if _impatient else engine.shutdown_timeout for engine in runtime.live_keys(_engines)]
        timeout = min(max(timeouts, default=0), time_left() - SOURCES_MARGIN)
        responses = asyncio.ensure_future(shutdown(server, *args, **kwargs))
        await asyncio.gather(
            asyncio.wait([responses], timeout=timeout), asyncio.to_thread(_finish, since, final=False)
        )
        await asyncio.gather(responses, asyncio.to_thread(_finish, since))  # ends the responses that are left
        await asyncio.to_thread(_finish)  # for the streams that the last requests have started
        if not (worker or was_stopping):  # the program may go on
            _process.stopping, _process.killed_at = False, math.inf

    server_class.shutdown = finish_too


def _before_pools_stop() -> None:
    # Threads that are not daemons keep the program running, and it may go on using its streams.
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    _finish(final=bool(servers.gunicorn_worker()) or all(thread.daemon for thread in others))


def _expect_kill(seconds: float) -> None:
    if _process and time.monotonic() + seconds < _process.killed_at:
        _process.killed_at, _process.notice = time.monotonic() + seconds, seconds


def _finish(since: float | None = None, *, final: bool = True, killed_in: float = math.inf) -> None:
    if not _process:
        return
    since, worker = since or time.monotonic(), servers.gunicorn_worker()
    patient = not (_impatient or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))
    _process.stopping |= final
    _expect_kill(killed_in if patient else _IMPATIENT_TIME)
    if worker and worker.cfg.timeout:  # an exiting worker sends no heartbeat
        _expect_kill(worker.cfg.timeout - 1)
    if uwsgi.server():
        _expect_uwsgis_kill()
    for engine in runtime.live_keys(_engines):
        engine.finish_at_exit(since, patient, final=final or not patient)


def _expect_uwsgis_kill() -> None:
    _expect_kill(uwsgi.mercy() - 1)


_under_uwsgi = uwsgi.Stopper(_expect_uwsgis_kill, _finish)
if uwsgi.server():
    _under_uwsgi.hook_start()
