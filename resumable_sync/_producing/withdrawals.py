"""Claims that got no answer. A stalled Redis may yet run them, and leave an id with no producer."""

import time
from collections import deque

from .._options import Options
from .._storage.keys import Keys
from .._storage.store import Change, ClaimMode, Store, milliseconds
from .._storage.transport import Trouble


class Withdrawals:
    def __init__(self, options: Options, store: Store) -> None:
        self.waiting: deque[tuple[float, Change]] = deque(maxlen=options.max_producers)
        self._options = options
        self._store = store

    def add(self, keys: Keys, owner: str, mode: ClaimMode) -> None:
        # Other modes may have taken a reservation, or readers: those wait for the caller's next try.
        action = b"withdraw" if mode == "new" else b"pending"
        change = keys, owner.encode(), b"0-0", action, milliseconds(self._options.lease), b""
        self.waiting.append((time.monotonic() + self._options.retention, change))

    def send(self) -> None:
        if batch := [self.waiting.popleft() for _ in range(len(self.waiting))]:
            answers, now = self._store.append([change for _, change in batch]), time.monotonic()
            for (until, change), answer in zip(batch, answers, strict=True):
                if isinstance(answer, Trouble) and now < until:
                    self.waiting.append((until, change))
