"""Claims that got no answer. A stalled Redis may yet run them, and leave an id with no producer."""

import time

from .._errors import BackendUnavailable
from .._options import Options
from .._storage.keys import Keys
from .._storage.store import Change, ClaimMode, Store, milliseconds
from .._storage.transport import Trouble


class Withdrawals:
    def __init__(self, options: Options, store: Store) -> None:
        self.waiting: dict[str, tuple[float, Change]] = {}  # by stream id; each stays until it is answered
        self._options = options
        self._store = store

    def add(self, keys: Keys, owner: str, mode: ClaimMode) -> None:
        # Other modes may have taken a reservation, or readers: those wait for the caller's next try.
        action = b"unreachable" if mode == "new" else b"pending"
        change = keys, owner.encode(), b"0-0", action, milliseconds(self._options.lease), b""
        if len(self.waiting) < self._options.max_producers:  # only the first few had a connection anyway
            self.waiting.setdefault(keys.stream_id, (time.monotonic() + self._options.retention, change))

    def send_all(self) -> None:
        self._send(list(self.waiting.values()), reserved=True)

    def send_one(self, stream_id: str) -> None:
        """Before a caller tries the id again, and takes its own claim for a running stream."""
        if (entry := self.waiting.get(stream_id)) and (trouble := self._send([entry], reserved=False)):
            raise BackendUnavailable(stream_id, str(trouble))

    def _send(self, entries: list[tuple[float, Change]], *, reserved: bool) -> Trouble | None:
        trouble = None
        answers = self._store.append([change for _, change in entries], reserved=reserved)
        for entry, answer in zip(entries, answers, strict=True):
            until, (keys, *_) = entry
            if isinstance(answer, Trouble) and time.monotonic() < until:
                trouble = answer
            elif self.waiting.get(keys.stream_id) is entry:
                self.waiting.pop(keys.stream_id, None)
        return trouble
