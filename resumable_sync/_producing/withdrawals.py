"""Undoes claims: of a source that will never run, or one that got no answer and may yet be carried out."""

import time
from functools import partial

from .._process.services import Services
from .._redis.keys import Keys
from .._redis.scripts import APPEND, Unavailable
from .._redis.store import Request, Store
from .._states import Phase
from .link import ANY_HEAD, Change

_RETRY_INTERVAL = 0.45


class Withdrawals:
    """Any thread may call it. A withdrawal names its owner, so sending it twice or late does no harm."""

    def __init__(self, services: Services, store: Store) -> None:
        self._services, self._store = services, store
        self._waiting: dict[Change, tuple[Keys, float]] = {}  # with the time at which to give up

    def add(self, keys: Keys, owner: bytes) -> None:
        options, now = self._services.options, time.monotonic()
        if len(self._waiting) < options.max_producers:
            self._waiting[owner, ANY_HEAD, b"unreachable", b"", b""] = keys, now + options.retention
            self._services.scheduler.call_at(now + _RETRY_INTERVAL, self._retry)

    def send(self, stream_id: str | None = None) -> None:
        """Send this id's withdrawals, or all, without waiting for Redis."""
        for change, (keys, _) in dict(self._waiting).items():
            if stream_id in (keys.stream_id, None):
                self._store.client.submit(Request(APPEND, keys, change, partial(self._answered, change)))

    def send_and_wait(self, stream_id: str) -> Phase:
        """Send this id's withdrawals. Returns REPLACED if an earlier stream is back, else UNREACHABLE."""
        answer = None
        for change, (keys, _) in dict(self._waiting).items():
            if keys.stream_id == stream_id:
                self._answered(change, answer := self._store.call(APPEND, keys, *change))
        return Phase.REPLACED if answer == b"replaced" else Phase.UNREACHABLE

    def close(self) -> None:
        self._services.scheduler.cancel(self._retry)
        self.send()

    def _retry(self) -> float | None:
        self.send()
        return time.monotonic() + _RETRY_INTERVAL if self._waiting else None

    def _answered(self, change: Change, answer: object) -> None:
        if not isinstance(answer, Unavailable) or time.monotonic() > self._waiting.get(change, (None, 0))[1]:
            self._waiting.pop(change, None)
