"""What can be learned of the web server that runs this process, with no set-up."""

import gc
import math
import os
import signal
import sys
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from . import uwsgi

_DEVELOPMENT_SERVERS = ("Werkzeug/", "WSGIServer/")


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


def is_development_server(environ: Mapping[str, Any]) -> bool:
    return bool(environ.get("SERVER_SOFTWARE", "").startswith(_DEVELOPMENT_SERVERS))


def is_test_client(environ: Mapping[str, Any]) -> bool:
    if "SERVER_SOFTWARE" in environ:
        return False
    of_django = type(environ.get("wsgi.input")).__module__ == "django.test.client"
    of_werkzeug = "RAW_URI" in environ and not environ.get("wsgi.multithread")
    return (
        of_django or of_werkzeug or "paste.testing" in environ or environ.get("SERVER_NAME") == "testserver"
    )


def room_for_responses(environ: Mapping[str, Any]) -> float:
    """How many responses this process is known to be able to hold open, and still serve other requests."""
    if "gunicorn.socket" in environ and (worker := gunicorn_worker()):
        if is_a(worker, "AsyncWorker"):
            return _nearly_all(worker.cfg.worker_connections)
        return int(worker.cfg.threads) // 2 if is_a(worker, "ThreadWorker") else 0
    if "uwsgi.version" in environ and (server := uwsgi.server()):
        if uwsgi.option("harakiri"):
            return 0
        return _nearly_all(server.cores) if "gevent" in server.opt else int(server.cores) // 2
    if "waitress.client_disconnected" in environ:
        return _waitress_threads() // 2
    is_asgi = "wsgi.version" not in environ  # Django's, where each of our responses brings its own thread
    is_gevents = environ.get("SERVER_SOFTWARE", "").startswith("gevent/")
    return (
        math.inf if is_asgi or is_gevents or is_development_server(environ) or is_test_client(environ) else 0
    )


def time_for_response(environ: Mapping[str, Any], *, reconnects: bool) -> float:
    """The seconds after which a held response must end, or the server would kill the process for it."""
    if "uwsgi.version" not in environ or not uwsgi.server():
        return math.inf
    if reconnects:  # a worker that is recycled is not told, and is killed if its responses outlast the mercy
        return uwsgi.mercy() / 2
    harakiri = uwsgi.option("harakiri")
    return harakiri - 1 if harakiri else math.inf


def limit_stalls(environ: Mapping[str, Any]) -> None:
    """Have a write fail if a client stops reading, since that blocks the whole of a gunicorn sync worker."""
    if "gunicorn.socket" in environ and (worker := gunicorn_worker()) and is_a(worker, "SyncWorker"):
        environ["gunicorn.socket"].settimeout(worker.cfg.timeout / 2 or None)


def _nearly_all(connections: int) -> int:
    return connections * 9 // 10


@cache
def _waitress_threads() -> int:
    """waitress does not say how many it has, but starts them all before it serves. It has 4 by default."""
    return sum(thread.name.startswith("waitress-") for thread in threading.enumerate()) or 4


def uncount_request(environ: Mapping[str, Any]) -> None:
    """Polls would use up gunicorn's `max_requests` in seconds, as would a recycled worker's readers."""
    if "gunicorn.socket" in environ and (worker := gunicorn_worker()) and worker.alive:
        worker.nr -= 1


def show_life() -> None:
    """gunicorn kills a worker that is silent for `--timeout`, as a sync one is during a request."""
    if (worker := gunicorn_worker()) and is_a(worker, "SyncWorker"):
        worker.notify()
