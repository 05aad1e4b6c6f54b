"""`unwatched_timeout`: cancels streams that no reader in any process is attached to."""

import time
from dataclasses import dataclass
from functools import partial

from .._states import Phase
from .._storage.scripts import STATUS
from .._storage.store import Request, Store
from .producer import Producer

_LONGEST_INTERVAL = 1


@dataclass
class _Watch:
    timeout: float
    ask_at: float = 0.0
    alone_since: float | None = None
    last_answer: object = None  # the marks that readers elsewhere, and here, leave as they come


class Unwatched:
    """The outbox's thread calls `check`, and the answers come on a sender's."""

    def __init__(self, store: Store) -> None:
        self._client = store.client
        self._watches: dict[Producer, _Watch] = {}

    def add(self, producer: Producer, timeout: float) -> None:
        self._watches[producer] = _Watch(timeout)

    def check(self, now: float) -> None:
        for producer, watch in list(self._watches.items()):
            if producer.state.ending:
                del self._watches[producer]
            elif producer.feed.wakeups:
                watch.alone_since = None
            elif now >= watch.ask_at:
                watch.ask_at = float("inf")
                done = partial(self._take_answer, producer, watch)
                self._client.submit(Request(STATUS, producer.keys, (b"watchers",), done))

    def _take_answer(self, producer: Producer, watch: _Watch, answer: object) -> None:
        now, feed = time.monotonic(), producer.feed
        # While Redis gives no answer, somebody may be watching.
        nobody = isinstance(answer, bytes) and answer.startswith(b"0 ") and not feed.wakeups
        mark = answer.partition(b" ")[2] if isinstance(answer, bytes) else None
        seen, watch.last_answer = watch.last_answer, (mark, producer.visits)
        if not nobody:
            watch.alone_since = None
        elif watch.alone_since is None or seen != watch.last_answer:  # somebody came and went
            watch.alone_since = now
        elif now - watch.alone_since >= watch.timeout:
            producer.stop(Phase.CANCELLED)
        watch.ask_at = now + min(watch.timeout / 4, _LONGEST_INTERVAL)
