"""Reads the text that a stream has now, without following it."""

from contextlib import suppress
from dataclasses import dataclass, field

from .._errors import StreamExpired
from .._feed import Feed
from .._redis.keys import Keys
from .._states import Phase, StreamState
from .feeds import Feeds
from .positions import Position
from .state import ReaderState, Step

_PAST_ANY_END = Position(offset=2**52)
_FIRST_WINDOW, _LARGEST_WINDOW = 4096, 2**17


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A stream's `text` and `state` at one moment. Follow from `cursor` to get what comes after the text."""

    text: str = field(repr=False)
    cursor: str
    state: StreamState


class _Replaced(Exception):
    """The text was replaced while it was being read."""


class _Text:
    """One text, up to the length that it had when this was made. For one thread."""

    def __init__(self, feeds: Feeds, keys: Keys, start: Position = _PAST_ANY_END) -> None:
        """The first page of text from `start` on comes with the look-up."""
        self.page = page = feeds.look_up(keys, start)
        ReaderState(keys.stream_id, Position()).attach(page)  # for its lookup errors
        self._keys, self._store = keys, feeds.store
        producer = feeds.local_producer(keys.stream_id)
        self.state = page.phase.state
        if producer and producer.feed.text_id != page.text_id:
            producer = None
        if page.phase is Phase.STOPPING and not (producer and producer.state.end):
            self.state = StreamState.RUNNING  # its producer has yet to store the last of its text
        if producer:
            self._feed: Feed = producer.feed
        else:
            self._feed = Feed(keys, page.text_id, page.length)
            self._feed.finish(Phase.DONE)
        self.length = self._feed.end

    def read(self, start: Position, end: int, *, whole_chunks: bool = True) -> tuple[str, Position]:
        """The text from `start` to at least `end`, and where it stops."""
        state, chunks = ReaderState(self._keys.stream_id, start, whole_chunks=whole_chunks), list[str]()
        state.attach(self.page)
        state.use(self._feed)
        while state.offset < end:
            step = state.next()
            if isinstance(step, list):
                chunks += step
            elif step is Step.READ_LOG:
                page = self._store.read(self._keys, state.fetched)
                if page.phase is Phase.UNKNOWN or not state.log_read(page):
                    raise StreamExpired(self._keys.stream_id, "Redis lost part of it")
            elif step is Step.ATTACH or (step is Step.END and state.text_is_gone):
                raise _Replaced
            elif step is Step.END and state.fetched < end:
                raise StreamExpired(self._keys.stream_id, "Redis lost part of it")
            else:
                break
        return "".join(chunks), state.position

    def start_of_last_lines(self, count: int) -> Position:
        """Reads backwards in growing windows, so the cost depends on those lines alone."""
        end, window, text_id = self.length, _FIRST_WINDOW, self.page.text_id
        if not count:
            return Position(text_id, end)
        end -= 1  # a line end at the very end begins no line
        while end > 0:
            start = max(end - window, 0)
            text, at = self.read(Position(text_id, start), end, whole_chunks=False)[0], end - start
            while (at := text.rfind("\n", 0, at)) >= 0:
                if not (count := count - 1):
                    return Position(text_id, start + at + 1)
            # From memory a chunk comes whole. Inside a long one the window doubles, or the copies add up.
            end, window = start, max(min(2 * window, _LARGEST_WINDOW), len(text) - window)
        return Position(text_id)


def start_of_last_lines(feeds: Feeds, keys: Keys, count: int) -> Position:
    while True:
        with suppress(_Replaced):
            return _Text(feeds, keys).start_of_last_lines(count)


def snapshot(feeds: Feeds, keys: Keys, position: Position, last_lines: int | None) -> Snapshot:
    while True:
        with suppress(_Replaced):
            text = _Text(feeds, keys, position if last_lines is None else _PAST_ANY_END)
            start = position if last_lines is None else text.start_of_last_lines(last_lines)
            found, end = text.read(start, text.length)
            assert text.state
            return Snapshot(found, end.cursor, text.state)
