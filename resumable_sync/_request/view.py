"""Holds a source back until the view that started it has succeeded."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from .._process.runtime import Condition, Runtime, short_lock

_PATIENCE = 2  # for a caller that may be the view, waiting in a way that cannot be seen

current_view: ContextVar["View | None"] = ContextVar("resumable_sync.view", default=None)
closed_gates: WeakValueDictionary[bytes, "Gate"] = WeakValueDictionary()  # by the stream's key


class View:
    """One request. The wrappers around the framework's methods make it, and tell it how each call ends."""

    def __init__(self, request: Any = None, *, over: bool = False) -> None:
        self.request = request  # Django's; Flask has a context variable of its own
        self.over = over
        self.on_success: list[Callable[[], object]] = []  # called before the sources begin
        self._gates: list[Gate] = []
        self._calls = 0
        self._failed = self._answered = False
        self._lock = short_lock()

    def enter(self) -> None:
        with self._lock:
            self._calls += 1

    def note(self, *, failed: bool, answered: bool = False) -> None:
        """`answered` means that the response is made, so no middleware is left to commit anything."""
        self._failed, self._answered = self._failed or failed, self._answered or answered

    def leave(self) -> list["Gate"]:
        """The last call to leave decides the gates. Returns those that were refused."""
        with self._lock:
            self._calls -= 1
            if self._calls:
                return []
            self.over, self.request = True, None  # a thread or a task may keep this object for long
            gates, callbacks, self._gates, self.on_success = self._gates, self.on_success, [], []
        try:
            for callback in () if self._failed else callbacks:
                callback()
        finally:
            for gate in gates:
                self._decide(gate)
        return [gate for gate in gates if gate.opened is False]

    def hold(self, gate: "Gate") -> None:
        with self._lock:
            if not self.over:
                return self._gates.append(gate)
        self._decide(gate)  # the view ended while one of its threads made the claim

    def _decide(self, gate: "Gate") -> None:
        if self._failed or self._answered:
            gate.decide(not self._failed)
        else:
            gate.note_success()


class Gate:
    """Opens when its view and its transactions have all succeeded. Any thread may call it."""

    def __init__(self, runtime: Runtime, stream: bytes, view: View | None, transactions: int) -> None:
        self.opened: bool | None = None  # False once it is refused
        self._stream, self._view = stream, view
        self._awaited = transactions + bool(view)
        self._first_look = 0.0
        self._withdrawn = False
        self._changed = Condition(runtime)
        self._lock = short_lock()
        closed_gates[stream] = self

    def note_success(self) -> None:
        with self._lock:
            self._awaited -= 1
        if not self._awaited:
            self.decide(True)

    def decide(self, opened: bool) -> None:
        """The first call wins. Never waits, so a finalizer may call it."""
        with self._lock:
            if self.opened is None:
                self.opened = opened
                closed_gates.pop(self._stream, None)
        self._changed.notify()

    def note_reader(self, view: View | None, *, waits: bool) -> bool:
        """A view that waits for its own stream would wait for ever, so that opens the gate.

        So does, after a while, a view that polls, or a thread outside any request, which may be its helper.
        Returns whether the gate is still closed.
        """
        if view is self._view or view is None:
            self._first_look = self._first_look or time.monotonic()
            if (waits and view is self._view) or time.monotonic() > self._first_look + _PATIENCE:
                self.decide(True)
        return self.opened is None

    def wait(self) -> bool:
        """Returns whether the source may run."""
        while not self._changed.wait_for(lambda: self.opened is not None, 60):
            pass
        return bool(self.opened)

    def note_withdrawn(self) -> None:
        self._withdrawn = True
        self._changed.notify()

    def wait_until_withdrawn(self) -> None:
        """A client that is told of the failure may try the id again at once."""
        self._changed.wait_for(lambda: self._withdrawn, 5)
