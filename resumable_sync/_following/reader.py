"""One reader: the `Follower` that waits and reads the log, and the generator that users get around it."""

import math
import time
from collections.abc import Generator
from operator import length_hint
from os import getpid
from types import TracebackType
from typing import Any, Self

from .._errors import BackendUnavailable, StreamExpired
from .._feed import Feed
from .._process.threads import RETRY_DELAY
from .._producing.local import LocalFeed
from .._producing.producer import Producer
from .._redis.keys import Keys
from .._redis.store import Page
from .feeds import Feeds
from .positions import Position
from .state import WAIT, ReaderState, Step

_MOST_COUNTED = 16  # chunks of one pull: catching up from memory must not count as a busy process
_ON_THE_LOOP = (
    "an async source cannot wait for a stream, since that would stop every async source in the process;"
    " read the stream in a source that is a plain generator"
)


class Follower:
    """For one thread at a time, though any may `close` it. Making one raises the lookup errors."""

    def __init__(
        self,
        feeds: Feeds,
        keys: Keys,
        position: Position,
        feed: Feed | None = None,
        *,
        page: Page | None = None,
        poll: bool = False,
    ) -> None:
        self.is_open = False
        self._subscribes = not poll
        self._last_offset = math.inf  # at which to stop, if it is not to wait for more
        self.keys = keys
        self.state = ReaderState(keys.stream_id, position)
        self.page = page  # what Redis said at the start; None for a producer's first reader
        self._feeds = feeds
        self._pacer = feeds.services.pacer
        self._runtime = feeds.services.runtime
        self._wakeup = self._runtime.wakeup()
        self._stalled_since = self._failed_at = 0.0
        self.has_ended = False
        if feed:
            if page:
                self.state.attach(page)
            feed.wakeups.add(self._wakeup)
            self.state.use(feed)
        else:
            producer, page = feeds.local_producer(keys.stream_id), feeds.look_up(keys, position, poll=poll)
            self.state.attach(page)
            self._join(page, producer)
            self.page = page._replace(batches=())
        self._note_wait = feeds.watch_reader(keys.sentinel)
        feeds.readers.add(self._wakeup)
        self.is_open = True

    @property
    def waits(self) -> bool:
        return self._last_offset == math.inf

    @property
    def is_local(self) -> bool:
        """Whether this process produces the stream."""
        return isinstance(self.state.feed, LocalFeed)

    def stop_waiting(self) -> None:
        """Have `pull` give the text that there is now, and then an empty list. Any thread may call it."""
        feed = self.state.feed
        self._last_offset = min(self._last_offset, max(feed.end, feed.logged))
        self._wakeup.set()

    def pull(self, timeout: float | None = None) -> list[str] | None:
        """The next chunks: an empty list if `timeout` passes first, None after a clean end or `close`."""
        state, deadline = self.state, None
        while self.is_open:
            if (
                state.offset > self._last_offset and not state.feed.ending
            ):  # a poll must end though text keeps coming
                return []
            state.feed.awaited = True  # before the look, so that new text either is seen or wakes us
            step = state.next()
            if type(step) is list:
                self._pacer.count(len(step) if len(step) < _MOST_COUNTED else _MOST_COUNTED)
                self._stalled_since = 0.0
                return step
            if not self.is_open:  # another thread has closed it, so `step` may be about an empty feed
                break
            if step is not WAIT and step is Step.END:
                self.has_ended = True
                self.close()
                break
            if getpid() != self._runtime.pid:
                raise BackendUnavailable(self.keys.stream_id, "this reader belongs to the parent process")
            if step is not WAIT and self._ask_redis(step):
                continue
            held_back = self._before_waiting()
            if self._last_offset < math.inf:
                return []
            if timeout is not None:
                now = time.monotonic()
                if deadline is None:
                    deadline = now + timeout
                elif now >= deadline:
                    return []
            until = deadline if step is WAIT and not held_back else time.monotonic() + RETRY_DELAY
            self._wakeup.wait_until(until)
        if self.has_ended and (error := state.error()):
            raise error
        return None

    def close(self) -> None:
        """Takes no lock: a finalizer may call it, and so may another thread while `pull` waits."""
        if self.is_open:
            self.is_open = False
            self.state.feed.wakeups.discard(self._wakeup)
            self._feeds.readers.discard(self._wakeup)
            self.state.let_go()
            self._wakeup.close()
            self._wakeup.set()

    __del__ = close

    def _before_waiting(self) -> bool:
        """Returns whether the source has yet to begin, because its view is still running."""
        loop_thread = self._runtime.event_loop_thread
        if loop_thread and loop_thread == self._runtime.native_thread():
            raise RuntimeError(_ON_THE_LOOP)
        return self._note_wait()

    def _ask_redis(self, step: object) -> bool:
        """Returns False if it has to be tried again in a moment, and raises after a `lease` of that."""
        state = self.state
        self._runtime.check_thread()
        if self._stalled_since:  # leave out the time in which the caller was not reading
            now = time.monotonic()
            self._stalled_since += max(now - self._failed_at - RETRY_DELAY, 0)
            self._failed_at = now
        try:
            if step is Step.ATTACH:
                producer = self._feeds.local_producer(self.keys.stream_id)
                if state.attach_again(page := self._feeds.look_up(self.keys, state.position)):
                    self._join(page, producer)
            elif not state.log_read(self._feeds.store.read(self.keys, state.fetched)):
                if self._stalled_for_a_lease():
                    raise StreamExpired(self.keys.stream_id, "Redis lost part of it")
                return False
        except BackendUnavailable:
            if self._stalled_for_a_lease():
                raise
            return False
        self._stalled_since = 0.0
        if not self.is_open:  # closed meanwhile, so that `close` may have missed the new feed
            state.feed.wakeups.discard(self._wakeup)
        return True

    def _stalled_for_a_lease(self) -> bool:
        self._failed_at = now = time.monotonic()
        self._stalled_since = self._stalled_since or now
        return now - self._stalled_since >= self._feeds.services.options.lease

    def _join(self, page: Page, producer: Producer | None) -> None:
        self.state.feed.wakeups.discard(self._wakeup)
        self.state.use(self._feeds.join(self.keys, page, producer, self._wakeup, subscribe=self._subscribes))


class StreamReader(Generator[str, None, None]):
    """Yields a stream's chunks: first what exists, then the rest as it comes.

    It ends cleanly only after the whole text of a done stream. Closing it never stops the producer.
    Any other ending raises, after the last chunk: `StreamFailed`, `StreamCancelled`, `ProducerLost`,
    `StreamRestarted`, `StreamExpired`, or `BackendUnavailable` after a `lease` without Redis.
    """

    __slots__ = ("__weakref__", "_ahead", "_batch", "_counted", "_follower", "_ready", "_uncounted")

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        # The offset is worked out only when asked for: most readers never ask.
        self._batch: list[str] = []
        self._ahead = self._ready = iter(self._batch)  # `close` empties only the second, to keep the offset
        self._counted = self._uncounted = 0  # chunks of the batch that are passed; characters after them

    @property
    def offset(self) -> int:
        """How many characters have been passed, skipped ones included."""
        if batch := self._batch:
            passed = len(batch) - length_hint(self._ahead)
            if self._counted:
                self._uncounted -= sum(map(len, batch[self._counted : passed]))
            else:
                self._uncounted = sum(map(len, batch[passed:]))
            self._counted = passed
        return self._follower.state.offset - self._uncounted

    @property
    def cursor(self) -> str:
        """Where this reader stands, for `resume_existing_stream(after=...)`. Opaque and URL-safe."""
        return self._follower.state.position_at(self.offset).cursor

    def __next__(self) -> str:
        for chunk in self._ready:
            return chunk
        if chunks := self._follower.pull():
            self._batch, self._ahead, self._counted = chunks, iter(chunks), 0
            self._ready = self._ahead
            if self._follower.is_open:  # asked last, since another thread may close it at any time
                return next(self._ahead)
            self.close()
        raise StopIteration

    def send(self, value: None) -> str:
        """The same as `next`."""
        return next(self)

    def throw(self, typ: Any, val: Any = None, tb: TracebackType | None = None) -> str:
        """Close the reader, and raise the exception, as a generator would."""
        self.close()
        return super().throw(typ, val, tb)

    def close(self) -> None:
        """Stop reading. The stream goes on."""
        self._follower.close()
        self._ready = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
