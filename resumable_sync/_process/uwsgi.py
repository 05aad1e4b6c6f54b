"""Stopping under uWSGI, whose workers run no exit hook if they are told to stop during a request.

Its signal handlers are C's, and are set after the app is loaded, so none of ours can take their place.
Instead the worker's main thread blocks the master's signals, and a thread of ours waits for them.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from . import runtime

_DEFAULT_MERCY = 60
_HUP_FROM_ANY_THREAD = (2, 0, 27)  # before this release, its handler crashes outside a request's thread
_RESPONSE_TIME = 1  # for open responses to send their endings


def server() -> Any:
    """uWSGI's own module, or None under any other server."""
    return sys.modules.get("uwsgi")


def option(name: str, default: float = 0) -> float:
    value = server().opt.get(name, default)
    return float(value[-1] if isinstance(value, list) else value)  # a list if it was given twice


def mercy() -> float:
    """The seconds after which the master kills a worker that it has told to stop."""
    return option("worker-reload-mercy", _DEFAULT_MERCY)


class Stopper:
    """Calls `note_stop` when the master tells this worker to stop, and `finish` before the worker exits."""

    def __init__(self, note_stop: Callable[[], object], finish: Callable[[], object]) -> None:
        self._note_stop, self._finish = note_stop, finish
        self._listening = self._exiting = False

    @property
    def is_deaf(self) -> bool:
        """Whether this worker should have a thread that waits for signals, and has none."""
        return _needs_a_listener() and not self._listening

    def hook_start(self) -> None:
        """At import, which is in the master unless uWSGI has `lazy-apps`."""
        if not server().worker_id():
            users_hook = getattr(server(), "post_fork_hook", None)
            server().post_fork_hook = partial(_call_both, self._listen, users_hook)
        elif threading.enumerate() == [threading.current_thread()]:  # another would take the signals instead
            self._listen()

    def hook_exit(self) -> None:
        """With --gevent, uWSGI runs this hook and none of Python's."""
        server().atexit = partial(_call_both, self._at_exit, getattr(server(), "atexit", None))

    def _at_exit(self) -> None:
        self._exiting = True
        self._finish()

    def _listen(self) -> None:
        if not self.is_deaf:
            return
        # SIGTERM is left alone: subprocesses inherit what is blocked, and must still be able to end.
        signals = {signal.SIGINT}
        if server().cores > 1 and server().version_info >= _HUP_FROM_ANY_THREAD:
            signals.add(signal.SIGHUP)  # with one thread, uWSGI's handler has to run in that thread
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        runtime.current().spawn("signals", partial(self._wait_for, signals, threading.get_ident()))
        self._listening = True

    def _wait_for(self, signals: set[signal.Signals], main_thread: int) -> None:
        while True:
            number = signal.sigwait(signals)
            self._note_stop()
            if signal.SIGHUP in signals:
                _stop_accepting()
            if number == signal.SIGINT:
                break
        try:
            self._finish()
            deadline = time.monotonic() + _RESPONSE_TIME
            while _is_busy() and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            if not self._exiting:
                signal.pthread_kill(main_thread, signal.SIGTERM)  # which has the same handler as SIGINT


def _needs_a_listener() -> bool:
    """Only workers need one, and an event loop such as gevent's handles the signals itself."""
    return bool(server().worker_id() and server().has_threads and not server().loop)


def _stop_accepting() -> None:
    """Run uWSGI's handler for SIGHUP. The worker then exits once its requests are over."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
    signal.raise_signal(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def _is_busy() -> bool:
    return bool(server().workers()[server().worker_id() - 1]["status"] == b"busy")


def _call_both(ours: Callable[[], object], users_hook: Callable[[], object] | None) -> None:
    ours()
    if users_hook:
        users_hook()
