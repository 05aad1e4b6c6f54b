"""Makes Celery's time limits act in a streaming task as they do in a plain one."""

import signal
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Self

from .._process import runtime

_Handler = Callable[[int, FrameType | None], object]


class TimeLimits:
    """A context manager for the time in which a task's generator is drained.

    The prefork pool raises a limit's exception from a signal handler, in whatever code is running. Unless
    that is the generator, the exception is kept in `pending`, to be thrown into the generator.
    `on_limit` must end what the task waits for: leaving a `with Popen(...)` block waits for the command.
    """

    def __init__(self, task: Any, generator: object, on_limit: Callable[[], object]) -> None:
        self.pending: BaseException | None = None
        self._task = task
        self._generator = generator
        self._on_limit = on_limit
        self._handlers: dict[int, tuple[_Handler, _Handler]] = {}  # theirs and ours
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        request = self._task.request
        if request.is_eager:
            return self
        if not runtime.current().parallel:
            # The gevent pool raises its one limit from a timer. This one started later, so it comes after.
            if limit := (request.timelimit or [None])[0] or self._task.time_limit:
                self._timer = threading.Timer(limit, self._on_limit)
                self._timer.daemon = True
                self._timer.start()
        elif threading.current_thread() is threading.main_thread():
            for number in (signal.SIGUSR1, signal.SIGTERM):  # the soft limit, and the hard one
                if callable(theirs := signal.getsignal(number)):
                    self._handlers[number] = theirs, (ours := partial(self._handle, theirs))
                    signal.signal(number, ours)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._timer:
            self._timer.cancel()
        for number, (theirs, ours) in self._handlers.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, theirs)

    def _handle(self, theirs: _Handler, number: int, frame: FrameType | None) -> None:
        try:
            theirs(number, frame)
        except BaseException as error:
            if getattr(self._generator, "gi_running", True):
                self._on_limit()
                raise
            self.pending = error

    def next_chunk(self) -> Any:
        generator: Any = self._generator
        if self.pending is None:
            return next(generator)
        error, self.pending = self.pending, None
        self._on_limit()
        return generator.throw(error)
