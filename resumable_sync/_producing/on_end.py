"""`on_end`: what it is told, and when each call begins."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from .._feed import Chunks, unpacked
from .._process import shutdown
from .._process.runtime import short_lock
from .._process.services import Services
from .._request.surroundings import Surroundings
from .._states import StreamState
from .current import call_as
from .producer import Producer
from .state import Event, Saving
from .surrogates import storable

_CLOSE_TIME = 1  # for a source that was stopped to run its `finally`

Call = Callable[[], object]


@dataclass(frozen=True)
class Ending:
    """How a stream ended, for `on_end`. `error` is the exception of a failed one, and else None.

    `attempt` counts from 1. Of two endings of a stream, keep the one with the higher attempt, and at the
    same attempt the one that is not `LOST`. `text_id` names the text, as cursors do.
    """

    stream_id: str
    state: StreamState
    error: BaseException | None
    attempt: int
    _segments: list[Chunks] = field(repr=False)  # logs hold no stream text
    text_id: str = ""
    _replaced: bool = field(default=False, repr=False)  # the stream has had another text

    @cached_property
    def chunks(self) -> list[str]:
        """The chunks, exactly as readers got them."""
        return [chunk for segment in self._segments for chunk in unpacked(segment)]

    @cached_property
    def text(self) -> str:
        """The chunks, joined. A lone surrogate or a NUL, which databases refuse, is replaced with U+FFFD."""
        return storable("".join("".join(unpacked(segment)) for segment in self._segments))


def call_on_end(on_end: Callable[[Ending], object], producer: Producer, surroundings: Surroundings) -> None:
    """Runs in a thread of its own, since the source may still be blocked."""
    state, saved = producer.state, None
    if not isinstance(state, Saving):  # it was given up at shutdown, while it waited for its turn
        return
    try:
        segments = [chunks for _, chunks in producer.feed.segments]
        ending = Ending(
            producer.keys.stream_id,
            state.end.phase.as_ending,
            state.end.cause,
            producer.claim.attempt,
            segments,
            producer.feed.text_id,
            producer.feed.replaced,
        )
        name = f"on_end of stream {ending.stream_id!r}"
        saved = ending.state if surroundings.call(name, partial(call_as, None, on_end, ending)) else None
    finally:
        producer.handle(Event.SAVE_ENDED, saved)


class Saves:
    """Runs a few calls at a time, since each may take a database connection.

    Any thread may call it, and no call waits.
    """

    def __init__(self, services: Services) -> None:
        self.finished = 0
        self._services = services
        self._waiting: deque[Call] = deque()
        self._running: dict[Call, float] = {}  # since when
        self._lock = short_lock()

    def submit(self, call: Call) -> None:
        self._waiting.append(call)
        # Skip the lock when every slot is busy: waiting would make the sender give up the GIL.
        if len(self._running) < self._services.options.max_on_end_calls:
            self.start_more()

    def start_more(self) -> None:
        """A call that has run for a lease no longer counts, so that calls which hang do not stop the rest."""
        options, now, starting = self._services.options, time.monotonic(), []
        with self._lock:
            if self._waiting:
                self._running = {call: at for call, at in self._running.items() if now < at + options.lease}
            while self._waiting and len(self._running) < options.max_on_end_calls:
                self._running[call := self._waiting.popleft()] = now
                starting.append(call)
        for call in starting:
            self._services.user_threads.spawn_soon(partial(self._run, call))

    def _run(self, call: Call) -> None:
        try:
            call()
        finally:
            with self._lock:
                self._running.pop(call, None)
                self.finished += 1
            self.start_more()


class PendingSave:
    """Submits one call when its stream has ended, its source is closed and its caller's transaction is over.

    Once the stream has ended, each of the other two is awaited for a limited time. Any thread may call it.
    """

    def __init__(self, services: Services, submit: Callable[[], object], *, in_transaction: bool) -> None:
        self._services, self._submit = services, submit
        self._awaited = {"ending", "source", "transaction"} if in_transaction else {"ending", "source"}
        self._lock = short_lock()

    def note_ending(self) -> None:
        lease = self._services.options.lease
        # Readers wait only a lease for the save, and a server that is about to kill the process waits less.
        close_time = min(_CLOSE_TIME, lease / 4, shutdown.time_left() / 8)
        self._at_the_latest("source", self.note_source_closed, close_time)
        self._at_the_latest("transaction", self.note_transaction_over, lease)
        self._cross_off("ending")

    def note_source_closed(self) -> None:
        self._cross_off("source", timer=self.note_source_closed)

    def note_transaction_over(self) -> None:
        self._cross_off("transaction", timer=self.note_transaction_over)

    def _at_the_latest(self, name: str, note: Callable[[], None], seconds: float) -> None:
        if name in self._awaited and not self._services.scheduler.call_at(time.monotonic() + seconds, note):
            note()  # late in exit there is no thread for a timer

    def _cross_off(self, name: str, timer: Callable[[], None] | None = None) -> None:
        with self._lock:
            was_last = self._awaited == {name}
            self._awaited.discard(name)
        if timer:
            self._services.scheduler.cancel(timer)
        if was_last:
            self._submit()
