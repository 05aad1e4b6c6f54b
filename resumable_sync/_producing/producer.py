"""The producing end of a stream, as far as memory goes. It never calls Redis."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from .._errors import LimitExceeded
from .._feed import SEGMENT_CHUNKS, WINDOW_SEGMENTS, Feed
from .._monitor import logger
from .._runtime import Signal, short_lock
from .._states import Phase, StreamState
from .._storage.batches import BATCH_CHARACTERS
from .._storage.keys import Keys
from .._storage.transport import Setting
from .._surroundings.gate import Gate

_BACKLOG_SEGMENTS = 2 * WINDOW_SEGMENTS
_VOID_STATES = {
    Phase.DELETED: StreamState.CANCELLED,
    Phase.REPLACED: StreamState.LOST,
    Phase.UNREACHABLE: StreamState.CANCELLED,
}


class Producer:
    def __init__(self, setting: Setting, keys: Keys, progress: Signal, post: Callable[[bool], None]) -> None:
        self.feed = Feed(keys, "")
        self.replaced = False
        self.stored = 0  # Redis has confirmed the text up to here
        self.cut_off = False  # Redis is down or has forgotten the stream: do not wait for it
        self.queued = False  # the outbox knows that there is text to send
        self.active = True  # the source has yielded since the outbox last looked
        self.stopping: Phase | None = None  # the ending to store; no text is taken after it is set
        self.cause: BaseException | None = None
        self.span = 0.0  # how long a release keeps the stream pending
        self.flushed = False  # send soon, followed or not
        self._outcome: StreamState | None = None
        self._future: Future[StreamState] | None = None
        self.post = post
        self.gate: Gate | None = None
        self._callbacks = setting.callbacks
        self._runtime = setting.runtime
        self._max_size = setting.options.max_stream_size
        self._room_until = min(self.feed.full_at, self._max_size)
        self._progress = progress
        self._lock = short_lock()

    def pour(self, chunks: Iterable[str]) -> bool:
        """Add the chunks as they come. Returns False at the first that is refused: the stream is stopping."""
        feed, lock, runtime, clock = self.feed, self._lock, self._runtime, time.monotonic
        for chunk in chunks:
            if type(chunk) is not str:
                chunk = _plain(chunk)
            self.active = True
            made_room = False
            with lock:  # against `stop`: what a reader here is shown must be sent too
                if self.stopping or not runtime.alive:
                    return False
                if chunk:
                    end = feed.end + len(chunk)
                    if end > self._room_until or len(feed.tail) >= SEGMENT_CHUNKS:
                        self._make_room(end)
                        made_room = True
                    # In this order, a signal handler that raises cannot come between the two.
                    feed.end = end
                    feed.tail.append(chunk)
            if feed.awaited:
                feed.wake()
            if made_room:
                self._wait_for_redis()
            if not self.queued:
                self.queued = True
                self.post(False)
            if clock() > runtime.pace_at:
                runtime.pace()
        return True

    def stop(self, ending: Phase, cause: BaseException | None = None, span: float = 0) -> bool:
        """Take no more text, and have `ending` stored after what there is. The first call wins."""
        with self._lock:
            if self.stopping:
                return False
            self.cause, self.span = cause, span
            self.stopping = ending
        self.post(True)
        return True

    def fail(self, error: BaseException) -> None:
        if self.stop(Phase.FAILED, error):
            logger.error("Stream %r failed", self.feed.keys.stream_id, exc_info=error)

    def flush(self) -> None:
        if not self.flushed and not self.cut_off:  # logging flushes after every line
            self.flushed = True
            self.post(False)

    def settle(self, outcome: Phase) -> None:
        with self._lock:
            self._outcome = state = _VOID_STATES.get(outcome) or StreamState(outcome.value)
            future = self._future
        self.post = lambda now: None  # ends a cycle, which would keep the text until a full collection
        self.feed.finish(outcome, cause=self.cause if outcome is Phase.FAILED else None)
        if future:
            self._callbacks.spawn_soon(lambda: future.set_result(state))

    @property
    def settled(self) -> bool:
        """Whether the outbox is done with this stream."""
        return self._outcome is not None

    def promise(self) -> Future[StreamState]:
        """A future that is done once the end is stored."""
        future: Future[StreamState] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            self._future, state = future, self._outcome
        if state:
            future.set_result(state)
        return future

    def wait_until_settled(self, timeout: float) -> bool:
        return self._progress.wait_for(lambda: self.settled, timeout)

    def _make_room(self, end: int) -> None:
        feed = self.feed
        if end > self._max_size:
            raise LimitExceeded(feed.keys.stream_id, f"max_stream_size is {self._max_size} characters")
        if feed.tail:
            feed.turn(needed_from=self.stored)
            self._room_until = min(feed.full_at, self._max_size)

    def _wait_for_redis(self) -> None:
        if not self.cut_off:
            self.post(True)
        while not self._has_room():
            self._progress.wait_for(self._has_room, 1)

    def _has_room(self) -> bool:
        segments = self.feed.segments
        crowded = segments[-1][0] - self.stored > _BACKLOG_SEGMENTS * BATCH_CHARACTERS or (
            len(segments) > _BACKLOG_SEGMENTS and segments[-_BACKLOG_SEGMENTS][0] > self.stored
        )
        return not crowded or self.cut_off or bool(self.stopping) or not self._runtime.alive


def _plain(chunk: object) -> str:
    """Readers here must get what Redis would give them, whatever a subclass does when it is formatted."""
    if not isinstance(chunk, str):
        raise TypeError(f"a chunk must be a str, not {type(chunk).__name__}")
    return str.__str__(chunk)
