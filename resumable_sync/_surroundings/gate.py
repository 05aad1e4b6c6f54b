"""Holds a source back until its view has succeeded."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from .._runtime import Condition, current

_POLL_INTERVAL = 0.5


@dataclass(slots=True)
class View:
    """The request that is being served, which the threads that it hands work to can see as well."""

    request: Any
    thread: int | None = None  # under ASGI, it has none of its own
    over: bool = False


current_view: ContextVar[View | None] = ContextVar("resumable_sync.view", default=None)


class Gate:
    """Is opened or refused once, by whichever thread comes first. Any thread may wait for that."""

    def __init__(self, stream: bytes, on_refusal: Callable[[], object]) -> None:
        self.rolled_back: Callable[[], bool] = lambda: False
        self.overdue: Callable[[], bool] | None = (
            None  # asked now and then, where no call marks the view's end
        )
        self._on_refusal = on_refusal
        self._verdict: dict[None, tuple[bool, object]] = {}  # `setdefault` picks one winner without a lock
        self._decided = Condition(current())
        _gates[_caller(), stream] = self

    def open(self) -> None:
        """The view has returned, or is waiting for the stream itself."""
        self._decide(not self.rolled_back())

    def refuse(self) -> None:
        self._decide(False)

    def wait(self) -> bool:
        """Returns whether the source may run."""
        while not self._decided.wait_for(lambda: self._verdict, _POLL_INTERVAL):
            if self.overdue and self.overdue():
                self.open()
        return self._verdict[None][0]

    def _decide(self, opened: bool) -> None:
        verdict = opened, object()
        if self._verdict.setdefault(None, verdict) is verdict:
            on_refusal, self._on_refusal = self._on_refusal, lambda: None  # it refers back to this gate
            self._decided.notify()
            if not opened:
                on_refusal()


# By the view and the stream's key.
_gates: WeakValueDictionary[tuple[int, bytes], Gate] = WeakValueDictionary()


def own_gate(stream: bytes) -> Gate | None:
    """The gate that the calling view has put before this stream, on whichever context."""
    return _gates.get((_caller(), stream))


def _caller() -> int:
    view = current_view.get()
    return (view.thread or id(view)) if view else threading.get_ident()
