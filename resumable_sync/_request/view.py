"""Holds a source back until the view that started it has succeeded."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from .._process.runtime import Condition, Runtime, short_lock

KEPT_BYTES = 2**20  # a body up to this size is read ahead, since a source may outlive the connection
PATIENCE = 2  # seconds of polling, or of reading outside any request, after which a gate opens
_UNCOMMITTED = (
    "this row's source begins only once the row is committed, so waiting for it here would never end;"
    " commit first, or under Django's TestCase use TransactionTestCase"
)

current_view: ContextVar["View | None"] = ContextVar("resumable_sync.view", default=None)
# Keyed by the stream's Redis key. A gate stays here until it opens or its stream's claim is undone.
unopened_gates: dict[bytes, "Gate"] = {}


class View:
    """One request. The wrappers around the framework's methods make it, and tell it how each call ends."""

    def __init__(self, request: Any = None, *, over: bool = False) -> None:
        self.request = request  # only under Django; Flask keeps its request in a context variable
        self.over = over
        self.began = time.monotonic()
        self._on_success: list[Callable[[], object]] = []  # called before the sources begin
        self._gates: list[Gate] = []
        self._calls = 0
        self._failed = self._answered = False
        self._lock = short_lock()

    def enter(self) -> None:
        with self._lock:
            self._calls += 1

    def note(self, *, failed: bool, answered: bool = False) -> None:
        """Record a call's outcome. A failure refuses only the existing gates: an error handler may add more.

        With `answered`, all middleware has run, so the gates need not wait for a middleware's transaction.
        """
        self._failed = failed or (self._failed and not answered)
        self._answered |= answered
        for gate in list(self._gates) if failed else ():
            gate.decide(False)

    def leave(self) -> list["Gate"]:
        """End one wrapped call. The last one opens or refuses the gates, and returns the refused ones."""
        with self._lock:
            self._calls -= 1
            if self._calls:
                return []
            self.over, self.request = True, None  # a copied context may keep this object alive
            gates, callbacks, self._gates, self._on_success = self._gates, self._on_success, [], []
        try:
            for callback in () if self._failed else callbacks:
                callback()
        finally:
            for gate in gates:
                self._decide(gate)
        return [gate for gate in gates if gate.opened is False]

    def hold(self, gate: "Gate", on_success: Callable[[], object] | None) -> None:
        with self._lock:
            if not self.over:
                self._on_success += [on_success] if on_success else []
                return self._gates.append(gate)
        self._decide(gate)  # the view ended while one of its threads made the claim

    def _decide(self, gate: "Gate") -> None:
        if self._failed or self._answered:
            gate.decide(not self._failed)
        else:
            gate.note_success()


class Gate:
    """Holds one source back until its view and transactions have all succeeded. Any thread may call it."""

    def __init__(
        self,
        runtime: Runtime,
        stream: bytes,
        view: View | None,
        transactions: int,
        *,
        needs_commit: bool = False,
    ) -> None:
        """With `needs_commit`, the source also waits for `note_commit`, and nothing lets it begin sooner."""
        self.opened: bool | None = None  # False once it is refused
        self.committed: bool | None = None if needs_commit else True
        self._thread = threading.get_ident()
        self._stream, self._view = stream, view
        self._successes_needed = transactions + bool(view)
        self._first_look = 0.0
        self._withdrawn = False
        self._changed = Condition(runtime)
        self._lock = short_lock()
        unopened_gates[stream] = self
        if not self._successes_needed:
            self.decide(True)

    def note_success(self) -> None:
        with self._lock:
            self._successes_needed -= 1
        if not self._successes_needed:
            self.decide(True)

    def decide(self, opened: bool) -> None:
        """The first call wins. Never waits, so a finalizer may call it."""
        with self._lock:
            if self.opened is None:
                self.opened = opened
        if self.opened and self.committed:
            self._forget()
        self._changed.notify()

    def note_commit(self, committed: bool) -> None:
        """Never waits, so a finalizer may call it."""
        with self._lock:
            self.opened, self.committed = committed and self.opened, committed
        if self.opened:
            self._forget()
        self._changed.notify()

    def note_reader(self, view: View | None, *, waits: bool) -> bool:
        """Open early for a view that needs its own stream, which would otherwise wait for ever.

        If the view blocks for text, the gate opens now. If the view polls, or the reader is outside any
        request (the view may be waiting for that thread), the gate opens after `PATIENCE`. A reader in
        another request changes nothing. Returns whether the gate is still closed.
        """
        if waits and self.committed is None and threading.get_ident() == self._thread:
            raise RuntimeError(_UNCOMMITTED)
        if view is self._view or view is None:
            self._first_look = self._first_look or time.monotonic()
            if (waits and view) or time.monotonic() > self._first_look + PATIENCE:
                self.decide(True)
        return self.opened is None

    def wait(self) -> bool:
        """Returns whether the source may run."""
        while not self._changed.wait_for(
            lambda: self.opened is False or (self.opened and self.committed), 60
        ):
            pass
        return bool(self.opened)

    def wait_for_commit(self, timeout: float) -> bool:
        self._changed.wait_for(lambda: self.committed is not None, timeout)
        return bool(self.committed)

    def note_withdrawn(self) -> None:
        self._withdrawn = True
        self._forget()
        self._changed.notify()

    def wait_until_withdrawn(self) -> None:
        """Wait until the claim is undone, since a client that sees the failure may reuse the id at once."""
        self._changed.wait_for(lambda: self._withdrawn, 5)

    def _forget(self) -> None:
        if unopened_gates.get(self._stream) is self:  # the id may have been deleted and started again
            unopened_gates.pop(self._stream, None)
