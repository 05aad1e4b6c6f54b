"""The responses that this process holds open, each of which takes a thread or a greenlet."""

import time
from typing import Protocol
from weakref import WeakKeyDictionary

from .._process import servers, shutdown
from .._process.runtime import short_lock
from .._process.services import Services

_TICK = 0.25


class Held(Protocol):
    def on_stopping(self, *, out_of_time: bool) -> None: ...


# Of all contexts, since they share the server's threads. Each has the time at which it must end.
_responses: WeakKeyDictionary[Held, float] = WeakKeyDictionary()
_lock = short_lock()


def has_room(limit: float) -> bool:
    return len(_responses) < limit


def hold(response: Held, limit: float, seconds: float, services: Services) -> bool:
    """Returns False, without counting the response, if `limit` are held already."""
    with _lock:
        if not has_room(limit):
            return False
        _responses[response] = time.monotonic() + seconds
    services.scheduler.call_at(time.monotonic() + _TICK, _look_after_them)
    return True


def release(response: Held) -> None:
    with _lock:
        _responses.pop(response, None)


def _look_after_them() -> float | None:
    if not _responses:
        return None
    servers.show_life()
    now, stopping = time.monotonic(), shutdown.stopping()
    out_of_time = stopping and shutdown.time_left() < shutdown.SAVES_MARGIN - _TICK
    with _lock:
        due = [(response, now > end) for response, end in _responses.items() if stopping or now > end]
    for response, too_long in due:
        response.on_stopping(out_of_time=out_of_time or too_long)
    return now + _TICK
