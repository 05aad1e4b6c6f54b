"""One reader's way through a stream: from the shared feed where it can, from the log where it must."""

import threading
import time
from typing import Any, Protocol

from .._errors import (
    BackendUnavailable,
    ProducerLost,
    ResumableStreamError,
    StreamCancelled,
    StreamExpired,
    StreamFailed,
    StreamInterrupted,
    StreamNotFound,
    StreamRestarted,
)
from .._feed import Feed, Tap, drop
from .._runtime import Bell
from .._states import Phase
from .._storage import batches
from .._storage.keys import Keys
from .._storage.store import Page, Store
from .._storage.transport import RETRY_DELAY, Setting
from .._surroundings.gate import Gate
from .positions import Position, drop_units

_ERRORS: dict[Phase, tuple[type[StreamInterrupted], str]] = {
    Phase.FAILED: (StreamFailed, ""),
    Phase.CANCELLED: (StreamCancelled, ""),
    Phase.DELETED: (StreamCancelled, "it was deleted"),
    Phase.LOST: (ProducerLost, ""),
    Phase.UNKNOWN: (ProducerLost, "Redis no longer knows the stream"),
    Phase.REPLACED: (StreamRestarted, ""),
}
_VOID = (Phase.DELETED, Phase.REPLACED)  # text that is still at hand is not passed on


class Origin(Protocol):
    setting: Setting
    store: Store
    readers: set[Bell]

    def local_producer(self, stream_id: str) -> Any: ...

    def look_up(self, keys: Keys, position: Position) -> Page: ...

    def join(self, keys: Keys, page: Page, bell: Bell) -> Feed: ...


class Track:
    def __init__(self, origin: Origin, keys: Keys, position: Position, feed: Feed | None = None) -> None:
        self._feed: Feed | None = None
        self._origin = origin
        self._runtime = origin.setting.runtime
        self._bell = self._runtime.bell()
        self.gate: Gate | None = None
        self.page: Page | None = None  # what Redis said when this reader attached
        self.keys = keys
        self.life = ""
        self.start = position
        self.offset = self._fetched = position.offset  # characters handed out, and taken in
        self.begun = False
        self._units = position.units  # still to skip
        self._ready: list[str] = []
        self._parts: list[str] = []  # of a long chunk
        self._unread: list[bytes] = []  # batches of a page, last first; as chunks they take far more room
        self._stalled_since = 0.0
        self._ending: Phase | None = None
        self._cause: BaseException | None = None
        if feed:
            feed.bells.add(self._bell)
            self._use(feed)
        else:
            self._attach(position)
        origin.readers.add(self._bell)
        if (
            (producer := origin.local_producer(keys.stream_id))
            and producer.gate
            and producer.gate.thread == threading.get_ident()
        ):
            self.gate = producer.gate

    def pull(self, timeout: float | None = None) -> list[str] | None:
        """The next chunks: an empty list if `timeout` passes first, None after a clean end or `close`."""
        deadline = None
        while feed := self._feed:
            feed.awaited = True
            ending, logged = feed.ending, feed.logged
            if ending and ending in _VOID:
                pause = self._end(ending, feed.cause)
            elif chunks := self._ready:
                self._ready, self.begun = [], True
                self.offset += len("".join(chunks))
                return chunks
            elif self._unread:
                self._take_batch()
                continue
            elif chunks := self._tap.take(self._fetched):
                if self._parts or self._units:
                    self._take_in(chunks)
                    continue
                self.offset = self._fetched = self._fetched + len("".join(chunks))  # quicker than a sum
                self.begun, self._stalled_since = True, 0.0
                return chunks
            elif self._fetched < logged:
                pause = self._read_log(feed)
            elif ending:
                pause = self._end(ending, feed.cause)
            elif not self._runtime.alive:
                raise BackendUnavailable(self.keys.stream_id, "this reader belongs to the parent process")
            else:
                pause = None
            if pause == 0:
                continue
            if gate := self.gate:
                self.gate = None
                gate.open()
            if timeout is not None:
                now = time.monotonic()
                if deadline is None:
                    deadline = now + timeout
                elif now >= deadline:
                    return []
            self._bell.wait_until(deadline if pause is None else time.monotonic() + pause)
        if self._ending:
            raise self._error(self._ending) from self._cause
        return None

    def close(self) -> None:
        """Takes no lock: a finalizer may call it, and so may another thread while `pull` waits."""
        feed, self._feed = self._feed, None
        if feed:
            feed.bells.discard(self._bell)
            self._origin.readers.discard(self._bell)
            self._ready, self._parts, self._unread, self._tap = [], [], [], _NOWHERE
            self._bell.close()
            self._bell.ring()

    __del__ = close

    def _attach(self, position: Position) -> None:
        stream_id = self.keys.stream_id
        page = self._origin.look_up(self.keys, position)
        if page.phase.state is None:
            raise StreamNotFound(stream_id)
        if position.past_start and (page.life != position.life if position.life else page.replaced):
            raise StreamRestarted(stream_id, offset=position.offset)
        if page.length and not page.has_text and not page.phase.live:
            raise StreamExpired(stream_id, f"it is {page.phase.state}")
        if position.units and not position.offset and page.batches:
            # The log was entered by UTF-16 units: count on from where its first batch starts.
            _, start, _, kind, body = batches.parse(page.batches[0])
            units_before = page.first_end_units - batches.utf16_length("".join(batches.chunks_of(kind, body)))
            position = Position(None, start, position.units - units_before)
        # Where there is no text yet, a bare offset stays bare: it is meant for whichever text comes.
        self.start = position if not page.length and not position.life else position._replace(life=page.life)
        self.offset = self._fetched = position.offset
        self._units, self._ready, self._parts = position.units, [], []
        self._unread, self.page = page.batches[::-1], page._replace(batches=[])
        self._use(self._origin.join(self.keys, page, self._bell))

    def _use(self, feed: Feed) -> None:
        if self._feed and self._feed is not feed:
            self._feed.bells.discard(self._bell)
        self._tap = Tap(feed)
        self._feed, self.life = feed, feed.life

    def _take_batch(self) -> None:
        _, start, end, kind, body = batches.parse(self._unread.pop())
        if start <= self._fetched < end:
            chunks, _ = drop(batches.chunks_of(kind, body), self._fetched - start)
            self._take_in(chunks, end, continued=kind not in batches.WHOLE)
        else:
            self._unread = []

    def _take_in(self, chunks: list[str], end: int = 0, *, continued: bool = False) -> None:
        self._fetched = end or self._fetched + sum(map(len, chunks))
        if self._units:
            chunks, self._units = drop_units(chunks, self._units)
            self.offset = self._fetched - sum(map(len, chunks))
        if continued:
            self._parts += chunks
            return
        if self._parts:
            chunks[0], self._parts = "".join([*self._parts, chunks[0]]), []
        self._ready += chunks

    def _read_log(self, feed: Feed) -> float:
        """Returns how long to pause before going on, as `_end` and `_stall` do."""
        fetched = self._fetched
        self._runtime.check_thread()
        try:
            page = self._origin.store.read(self.keys, fetched)
        except BackendUnavailable as error:
            return self._stall(error)
        if page.phase is Phase.UNKNOWN:
            if feed.ending not in (None, Phase.UNKNOWN):
                raise StreamExpired(self.keys.stream_id, "Redis no longer knows it")
            return self._end(Phase.UNKNOWN)
        if page.life != feed.life:
            return self._end(Phase.REPLACED if page.phase.state else Phase.DELETED)
        if page.batches:
            self._unread = page.batches[::-1]
            self._take_batch()
        if self._fetched > fetched:
            self._tap, self._stalled_since = Tap(feed), 0.0
            return 0
        if page.phase.live:  # Redis lost text, which the producer may yet send again
            return self._stall(StreamExpired(self.keys.stream_id, "Redis lost part of it"))
        if page.length > fetched or page.phase is Phase.DONE:
            raise StreamExpired(self.keys.stream_id, f"it is {page.phase.state}")
        return self._end(page.phase)

    def _end(self, ending: Phase, cause: BaseException | None = None) -> float:
        passed_nothing = not self.begun and not (self.start.life and self.start.past_start)
        if ending is Phase.PENDING or (ending is Phase.REPLACED and passed_nothing):
            # Its producer here has let go, or its text was replaced unseen: follow whoever comes next.
            try:
                self._attach(Position(self.life, self.offset) if self.begun else self.start)
            except BackendUnavailable as error:
                return self._stall(error)
            except StreamNotFound:
                return self._end(Phase.DELETED)
            self._stalled_since = 0.0
            return 0
        self.close()
        if ending is not Phase.DONE:
            self._ending, self._cause = ending, cause
        return 0

    def _stall(self, error: ResumableStreamError) -> float:
        now = time.monotonic()
        self._stalled_since = self._stalled_since or now
        if now - self._stalled_since >= self._origin.setting.options.lease:
            raise error
        return RETRY_DELAY

    def _error(self, ending: Phase) -> ResumableStreamError:
        if ending is Phase.UNREACHABLE:
            return BackendUnavailable(self.keys.stream_id, str(self._cause or "its start got no answer"))
        kind, detail = _ERRORS[ending]
        return kind(self.keys.stream_id, detail, self.offset)


_NOWHERE = Tap(Feed(Keys("", b"", b"", 0), ""))
