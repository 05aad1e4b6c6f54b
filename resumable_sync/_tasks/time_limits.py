"""Makes Celery's time limits act in a streaming task as they do in a plain one."""

import inspect
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from types import FrameType
from typing import Any, Self

from .._process import runtime
from .._producing.producer import Producer

_Handler = Callable[[int, FrameType | None], object]


class TimeLimits:
    """A context manager for the time in which a task's generator is drained.

    The prefork pool raises a limit's exception from a signal handler, in whatever code is running. Unless
    that is the generator, the exception is kept, to be thrown into the generator.
    A limit runs the `on_stop` callbacks too, since leaving a `with Popen(...)` block waits for the command.
    """

    def __init__(self, task: Any, producer: Producer) -> None:
        self.result: Any = None  # what the generator has returned
        self._pending: BaseException | None = None
        self._task = task
        self._producer, self._on_limit = producer, producer.call_stop_callbacks
        self._generator: Generator[Any, None, Any] | None = None
        self._handlers: dict[int, tuple[_Handler, _Handler]] = {}  # by signal: the old handler, and ours
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        request = self._task.request
        if request.is_eager:
            return self
        if not runtime.current().parallel:
            # The gevent pool has one limit, raised by a timer. Ours starts later, so it fires just after.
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
            if self._generator is None or inspect.getgeneratorstate(self._generator) == inspect.GEN_RUNNING:
                self._on_limit()
                raise
            self._pending = error

    def watch(self, source: Any) -> Any:
        """The source to drain in place of this one."""
        return self._steps(source) if inspect.isgenerator(source) else source

    def _steps(self, generator: Any) -> Iterator[Any]:
        self._generator, producer = generator, self._producer
        with closing(generator):
            try:
                while True:
                    if self._pending is None:
                        chunk = next(generator)
                    else:
                        error, self._pending = self._pending, None
                        self._on_limit()
                        chunk = generator.throw(error)
                    # A `finally` may yield after `retry` has released the stream. Drop that chunk.
                    if not producer.state.end or producer.interrupted:
                        yield chunk
            except StopIteration as end:
                self.result = end.value
