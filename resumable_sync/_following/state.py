"""A reader's decisions: where its next text comes from, and how it ends. No I/O, clock or lock.

Invariants:

1. `offset` counts the characters that have been handed out or skipped, all of them in one text.
2. Text is taken only where it continues what was taken before: from the feed, or else from the log.
3. The end comes after all text that the feed or the log is known to have, unless that text is void.
4. A reader moves to another text id only if that one has kept all that it has passed.
"""

from enum import Enum, auto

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
from .._feed import Feed, FeedCursor, drop
from .._redis import batches
from .._redis.keys import Keys
from .._redis.store import Page
from .._states import Phase
from .positions import Position, drop_units

_ERRORS: dict[Phase | None, tuple[type[StreamInterrupted], str]] = {
    Phase.CANCELLED: (StreamCancelled, ""),
    Phase.DELETED: (StreamCancelled, "it was deleted"),
    Phase.UNKNOWN: (ProducerLost, "Redis no longer knows the stream"),
    Phase.REPLACED: (StreamRestarted, ""),
}
_VOID = (Phase.DELETED, Phase.REPLACED)  # after these endings, even text that is in memory is not passed on
_NO_FEED = Feed(Keys("", b"", b"", 0), "")
_NO_CURSOR = FeedCursor(_NO_FEED)


class Step(Enum):
    WAIT = auto()  # for the feed to change
    READ_LOG = auto()  # from `fetched`, and pass the page to `log_read`
    ATTACH = auto()  # look `position` up, and pass the page to `attach`
    END = auto()  # with `error`, or cleanly if that gives None


WAIT = Step.WAIT  # looking a member up is slow, and this one is needed for each wake-up


class ReaderState:
    def __init__(self, stream_id: str, position: Position, *, whole_chunks: bool = True) -> None:
        self.text_id = ""
        self.offset = self.fetched = position.offset  # characters handed out, and taken in
        self.feed = _NO_FEED
        self.unsaved = False  # at the end: the stream has an `on_end` that has not returned
        self.past_the_text = False  # at a cancel: its position is beyond all that was stored
        self._whole_chunks = whole_chunks
        self._stream_id = stream_id
        self._start = position
        self._begun = self._restarted = False
        self._units = position.units  # still to skip
        self._cursor = _NO_CURSOR
        self._unread: list[bytes] = []  # a page's batches, last first; as chunks they take far more room
        self._ready: list[str] = []
        self._parts: list[str] = []  # of a long chunk
        self._ending: Phase | None = None  # if set, it overrides the feed's ending
        self._cause: BaseException | None = None
        self._message: str | None = None

    @property
    def position(self) -> Position:
        return self.position_at(self.offset)

    @property
    def text_is_gone(self) -> bool:
        return self._ending in (Phase.DELETED, Phase.UNKNOWN)

    def position_at(self, offset: int) -> Position:
        """The position of a caller who has not yet used all that was handed out."""
        return Position(self.text_id, offset) if self._begun else self._start

    def attach(self, page: Page) -> None:
        """Begin, or go on, with what Redis says of `position`. Raises a lookup error. `use` must follow."""
        position = self.position
        if page.phase.state is None:
            raise StreamNotFound(self._stream_id)
        if position.past_start and not page.continues(*position):
            raise StreamRestarted(self._stream_id, offset=position.offset)
        if page.length and not page.has_text and not page.phase.live:
            raise StreamExpired(self._stream_id, f"it is {page.phase.state}")
        if position.units and not position.offset and page.batches:
            # The log was entered by UTF-16 units: count on from where its first batch starts.
            _, start, _, kind, body = batches.parse(page.batches[0])
            units_before = page.first_end_units - batches.utf16_length("".join(batches.chunks_of(kind, body)))
            position = Position(None, start, position.units - units_before)
        # Where there is no text yet, a bare offset stays bare: it is meant for whichever text comes.
        self._start = position._replace(text_id=page.text_id) if page.length or position.text_id else position
        self.offset = self.fetched = position.offset
        self._units, self._ready, self._parts, self._ending = position.units, [], [], None
        self._unread = [*reversed(page.batches)]

    def use(self, feed: Feed) -> None:
        self.feed, self.text_id, self._cursor = feed, feed.text_id, FeedCursor(feed)

    def next(self) -> list[str] | Step:
        """The next chunks, or what must happen before there can be any."""
        feed, cursor = self.feed, self._cursor
        ending, logged = self._ending or feed.ending, feed.logged  # before the text, as `Feed` asks
        if not ending and feed.end == self.fetched >= logged and not (self._ready or self._unread):
            return WAIT
        while not ending or ending not in _VOID:
            if chunks := self._ready:
                self._ready, self._begun = [], True
                self.offset = self.fetched - sum(map(len, self._parts))
                return chunks
            if self._unread:
                self._take_batch()
            elif chunks := cursor.take(self.fetched):
                if self._parts or self._units:
                    self._take_in(chunks, cursor.offset)
                    continue
                self.offset = self.fetched = cursor.offset
                self._begun = True
                return chunks
            elif self.fetched < max(logged, feed.oldest) and not self._ending:
                return Step.READ_LOG
            elif not ending:
                return Step.WAIT
            elif self._parts and ending is Phase.DONE and self.feed is not _NO_FEED:
                # A producer died in mid-chunk, and the next added nothing. If this reader was closed
                # meanwhile, the rest of the chunk may exist, so the parts are not given out.
                self._ready, self._parts = ["".join(self._parts)], []
            else:
                break
        if ending is Phase.PENDING or (ending is Phase.REPLACED and not self._restarted):
            return Step.ATTACH  # its producer here has let go, or the next text may continue this one
        if ending is feed.ending:
            self._cause, self._message, self.unsaved = feed.cause, feed.message, feed.unsaved
        self._ending = ending
        self.past_the_text = ending is Phase.CANCELLED and self.offset > max(feed.end, logged)
        return Step.END

    def log_read(self, page: Page) -> bool:
        """Returns False if Redis has lost text that the producer may yet send again."""
        fetched, feed = self.fetched, self.feed
        if page.phase is Phase.UNKNOWN and feed.ending not in (None, Phase.UNKNOWN):
            raise StreamExpired(self._stream_id, "Redis no longer knows it")
        if page.phase is Phase.UNKNOWN and feed.ending is None:
            return False  # a live producer puts its stream back
        if page.text_id != self.text_id:
            self._ending = Phase.REPLACED if page.phase.state else page.phase
            return True
        if page.batches:
            self._unread = [*reversed(page.batches)]
            self._take_batch()
        if self.fetched == fetched:
            if page.phase.live:
                return False
            if page.length > fetched or page.phase is Phase.DONE:
                raise StreamExpired(self._stream_id, f"it is {page.phase.state}")
            self._ending, self._message, self.unsaved = page.phase, page.message, page.unsaved
        return True

    def attach_again(self, page: Page) -> bool:
        """As `attach`, but a text that has gone is an ending. Returns whether `use` must follow."""
        if page.phase.state is None:
            self._ending = page.phase
            return False
        try:
            self.attach(page)
        except StreamRestarted:
            self._ending, self._restarted = Phase.REPLACED, True
            return False
        return True

    def error(self) -> ResumableStreamError | None:
        """What the reader raises at its end; a new one each time."""
        error: ResumableStreamError
        if self._ending is Phase.DONE:
            return None
        if self._ending is Phase.UNREACHABLE:
            error = BackendUnavailable(self._stream_id, str(self._cause or "its start was withdrawn"))
        elif self._ending is Phase.FAILED:
            error = StreamFailed(self._stream_id, self._message or "", self.offset, self._message)
        else:
            kind, detail = _ERRORS.get(self._ending, (ProducerLost, ""))
            error = kind(self._stream_id, detail, self.offset)
        error.__cause__ = self._cause
        return error

    def let_go(self) -> None:
        """Free the feed. Another thread may be in `next`, so the page that it has taken in stays."""
        self.feed, self._cursor = _NO_FEED, _NO_CURSOR

    def _take_batch(self) -> None:
        _, start, end, kind, body = batches.parse(self._unread.pop())
        if start <= self.fetched < end:
            chunks, _ = drop(batches.chunks_of(kind, body), self.fetched - start)
            self._take_in(chunks, end, continued=self._whole_chunks and kind not in batches.WHOLE)
        else:
            self._unread = []

    def _take_in(self, chunks: list[str], end: int, *, continued: bool = False) -> None:
        self.fetched = end
        if self._units:
            chunks, self._units = drop_units(chunks, self._units)
            self.offset = end - sum(map(len, chunks))
        if continued:
            self._parts += chunks
            return
        if self._parts:
            chunks[0], self._parts = "".join([*self._parts, chunks[0]]), []
        self._ready += chunks
