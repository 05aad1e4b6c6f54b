"""Decides when each call of `on_end` begins."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import median

from .._process import shutdown
from .._process.runtime import short_lock
from .._process.services import Services

_GUESSED_BUDGET = 1  # the seconds assumed for a call, until one has been timed
_GUESSED_TOTAL = 20  # with more seconds left than this, that guess stops no source
_LEAST_BUDGET = 0.02
_CLOSE_TIME = 1  # for a source that was stopped to run its `finally`

Call = Callable[[], object]


class Saves:
    """Runs a few calls at a time, since each may take a database connection.

    Any thread may call it, and no call waits.
    """

    def __init__(self, services: Services) -> None:
        self.finished = 0
        self._services = services
        self._waiting: deque[Call] = deque()
        self._running: dict[Call, float] = {}  # since when
        self._durations: deque[float] = deque(maxlen=32)
        self._lock = short_lock()

    def submit(self, call: Call) -> None:
        self._waiting.append(call)
        # Beside calls that compute, each wait for the lock would cost the sender a turn at the interpreter.
        if len(self._running) < self._services.options.max_on_end_calls:
            self.start_more()

    def start_more(self) -> None:
        """A call that has run for a lease no longer counts, so that calls which hang do not stop the rest."""
        options, now, starting = self._services.options, time.monotonic(), []
        with self._lock:
            if self._waiting:
                self._running = {call: at for call, at in self._running.items() if now < at + options.lease}
            while self._waiting and len(self._running) < options.max_on_end_calls:
                self._running[call := self._waiting.popleft()] = now
                starting.append(call)
        for call in starting:
            self._services.user_threads.spawn_soon(partial(self._run, call, now))

    def capacity(self, seconds: float, wanted: int) -> int:
        """How many of the `wanted` sources may run on, if their calls must all finish within `seconds`."""
        durations, began, now = list(self._durations), list(self._running.values()), time.monotonic()
        budget = max(2 * median(durations), _LEAST_BUDGET) if durations else _GUESSED_BUDGET
        fits = int(seconds / budget) * self._services.options.max_on_end_calls
        if durations or any(now > at + budget for at in began):
            return fits
        # No call has been timed, so the guess may stop sources needlessly. Stop just one, to time its call.
        return max(fits, wanted if began or seconds > _GUESSED_TOTAL else wanted - 1)

    def _run(self, call: Call, began: float) -> None:
        try:
            call()
        finally:
            with self._lock:
                self._running.pop(call, None)
                self._durations.append(time.monotonic() - began)
                self.finished += 1
            self.start_more()


class PendingSave:
    """Submits one call when its stream has ended, its source is closed and its caller's transaction is over.

    Once the stream has ended, each of the other two is awaited for a limited time. Any thread may call it.
    """

    def __init__(self, services: Services, submit: Callable[[], object], *, in_transaction: bool) -> None:
        self._services, self._submit = services, submit
        self._awaited = {"ending", "source", "transaction"} if in_transaction else {"ending", "source"}
        self._lock = short_lock()

    def note_ending(self) -> None:
        lease = self._services.options.lease
        # Readers wait only a lease for the save, and a server that is about to kill the process waits less.
        close_time = min(_CLOSE_TIME, lease / 4, shutdown.time_left() / 8)
        self._at_the_latest("source", self.note_source_closed, close_time)
        self._at_the_latest("transaction", self.note_transaction_over, lease)
        self._cross_off("ending")

    def note_source_closed(self) -> None:
        self._cross_off("source", timer=self.note_source_closed)

    def note_transaction_over(self) -> None:
        self._cross_off("transaction", timer=self.note_transaction_over)

    def _at_the_latest(self, name: str, note: Callable[[], None], seconds: float) -> None:
        if name in self._awaited and not self._services.scheduler.call_at(time.monotonic() + seconds, note):
            note()  # late in exit there is no thread for a timer

    def _cross_off(self, name: str, timer: Callable[[], None] | None = None) -> None:
        with self._lock:
            was_last = self._awaited == {name}
            self._awaited.discard(name)
        if timer:
            self._services.scheduler.cancel(timer)
        if was_last:
            self._submit()
