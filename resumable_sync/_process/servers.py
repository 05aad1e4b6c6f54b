"""What can be learned of the web server that runs this process, with no set-up."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any


def gunicorn_worker() -> Any:
    """This process's worker object, or None."""
    return _find_worker(os.getpid()) if "gunicorn.workers.base" in sys.modules else None


@cache
def _find_worker(pid: int) -> Any:
    base = sys.modules["gunicorn.workers.base"].Worker

    def among(objects: list[Any]) -> Any:
        return next((each for each in objects if issubclass(type(each), base) and each.pid == pid), None)

    # A WSGI worker owns this signal's handler. An ASGI worker leaves that to its event loop.
    return among([getattr(signal.getsignal(signal.SIGABRT), "__self__", None)]) or among(gc.get_objects())


def is_a(worker: Any, class_name: str) -> bool:
    return any(each.__name__ == class_name for each in type(worker).__mro__)


def room_for_responses(environ: Mapping[str, Any]) -> float:
    """How many responses this process can hold open and still serve other requests."""
    if "gunicorn.socket" in environ and (worker := gunicorn_worker()):
        if is_a(worker, "AsyncWorker"):
            return _nearly_all(worker.cfg.worker_connections)
        return int(worker.cfg.threads) // 2 if is_a(worker, "ThreadWorker") else 0
    if "uwsgi.version" in environ and (uwsgi := sys.modules.get("uwsgi")):
        return _nearly_all(uwsgi.cores) if "gevent" in uwsgi.opt else int(uwsgi.cores) // 2
    if "waitress.client_disconnected" in environ:
        return _waitress_threads() // 2
    if "mod_wsgi.version" in environ and (mod_wsgi := sys.modules.get("mod_wsgi")):
        return int(mod_wsgi.threads_per_process) // 2
    return float("inf")


def _nearly_all(connections: int) -> int:
    return connections * 9 // 10


@cache
def _waitress_threads() -> int:
    """waitress does not say how many it has, but starts them all before it serves. It has 4 by default."""
    return sum(thread.name.startswith("waitress-") for thread in threading.enumerate()) or 4


def uncount_request(environ: Mapping[str, Any]) -> None:
    """A few pollers would use up gunicorn's `max_requests` in seconds."""
    if "gunicorn.socket" in environ and (worker := gunicorn_worker()) and worker.alive:
        worker.nr -= 1


def show_life() -> None:
    """gunicorn kills a worker that is silent for `--timeout`, as a sync one is during a request."""
    if (worker := gunicorn_worker()) and is_a(worker, "SyncWorker"):
        worker.notify()
