"""The responses that this process holds open, each of which takes a thread or a greenlet."""

import time
from typing import Protocol
from weakref import WeakSet

from .._process import servers, shutdown
from .._process.runtime import short_lock
from .._process.services import Services

_TICK = 0.25


class Held(Protocol):
    def on_stopping(self, *, out_of_time: bool) -> None: ...


_responses: WeakSet[Held] = WeakSet()  # of all contexts, since they share the server's threads
_lock = short_lock()


def has_room(limit: float) -> bool:
    return len(_responses) < limit


def hold(response: Held, limit: float, services: Services) -> bool:
    """Returns False, without counting the response, if `limit` are held already."""
    with _lock:
        if not has_room(limit):
            return False
        _responses.add(response)
    services.scheduler.call_at(time.monotonic() + _TICK, _look_after_them)
    return True


def release(response: Held) -> None:
    with _lock:
        _responses.discard(response)


def _look_after_them() -> float | None:
    if not _responses:
        return None
    servers.show_life()
    if shutdown.stopping():
        with _lock:
            responses = list(_responses)
        for response in responses:
            response.on_stopping(out_of_time=shutdown.time_left() < shutdown.SAVES_MARGIN - _TICK)
    return time.monotonic() + _TICK
