"""Claims that got no answer. A stalled Redis may yet run them, and leave an id with no producer."""

import time
from functools import partial
from typing import NamedTuple

from .._options import Options
from .._storage.keys import Keys
from .._storage.scripts import APPEND, Unavailable
from .._storage.store import Request, Store
from .state import ANY_HEAD, Change


class _Withdrawal(NamedTuple):
    keys: Keys
    change: Change
    until: float


class Withdrawals:
    """Any thread may call it. A withdrawal names its owner, so sending it twice or late does no harm."""

    def __init__(self, options: Options, store: Store) -> None:
        self.waiting: dict[bytes, _Withdrawal] = {}  # by owner; each stays until it is answered
        self._options = options
        self._store = store

    def add(self, keys: Keys, owner: str) -> None:
        change = Change(owner.encode(), ANY_HEAD, b"unreachable")
        if len(self.waiting) < self._options.max_producers:
            until = time.monotonic() + self._options.retention
            self.waiting[change.owner] = _Withdrawal(keys, change, until)

    def send_all(self) -> None:
        for each in list(self.waiting.values()):
            self._store.client.submit(Request(APPEND, each.keys, each.change, partial(self._answered, each)))

    def send_and_wait(self, stream_id: str) -> None:
        """Before a caller tries the id again, and takes its own claim for a running stream."""
        for withdrawal in [each for each in list(self.waiting.values()) if each.keys.stream_id == stream_id]:
            self._answered(withdrawal, self._store.call(APPEND, withdrawal.keys, *withdrawal.change))

    def _answered(self, withdrawal: _Withdrawal, answer: object) -> None:
        if not isinstance(answer, Unavailable) or time.monotonic() > withdrawal.until:
            self.waiting.pop(withdrawal.change.owner, None)
