"""One reader's I/O: it reads the log and waits, as its state decides."""

import math
import time
from os import getpid

from .._errors import BackendUnavailable, StreamExpired
from .._feed import Feed
from .._process.threads import RETRY_DELAY
from .._producing.local import LocalFeed
from .._producing.producer import Producer
from .._redis.keys import Keys
from .._redis.store import Page
from .._request.surroundings import running_view
from .._request.view import unopened_gates
from .feeds import Feeds
from .positions import Position
from .state import WAIT, ReaderState, Step

_MOST_COUNTED = 16  # a reader that catches up from memory does not make the process busy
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
        self._look_at = 0.0  # if not 0, new text does not wake it before then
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
        self._view = running_view()  # a response is read after its view has returned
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
            if state.offset > self._last_offset and not state.feed.ending:  # a fast source may never pause
                return []
            if not self._look_at:
                state.feed.awaited = True  # before the look, so that new text either is seen or wakes us
            step = state.next()
            if type(step) is list:
                self._pacer.count(len(step) if len(step) < _MOST_COUNTED else _MOST_COUNTED)
                self._stalled_since = 0.0
                self._look_at = self._pacer.next_look() if type(state.feed) is LocalFeed else 0
                return step
            if not self.is_open:  # closed meanwhile, so the step may have lost sight of the feed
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
            if not self._look_at:
                self._wakeup.wait_until(until)
            elif self._look_at > time.monotonic():
                self._wakeup.wait_until(min(self._look_at, until or math.inf))
            else:  # the source has paused, so have it wake this reader
                self._look_at = 0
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
        """Returns whether a gate holds the source back until its view has succeeded."""
        loop_thread = self._runtime.event_loop_thread
        if loop_thread and loop_thread == self._runtime.native_thread():
            raise RuntimeError(_ON_THE_LOOP)
        gate = unopened_gates.get(self.keys.sentinel)
        return gate.note_reader(running_view() or self._view, waits=True) if gate else False

    def _ask_redis(self, step: object) -> bool:
        """Returns False if it has to be tried again in a moment, and raises after a `lease` of that."""
        state = self.state
        self._runtime.check_thread()
        if self._stalled_since:  # the time for which nobody has pulled does not count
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
