"""The feeds of streams that are produced elsewhere: one each, however many readers it has."""

import threading
import time
from collections.abc import Callable

from .._feed import SEGMENT_CHUNKS, Feed
from .._runtime import Bell, short_lock
from .._states import Phase
from .._storage import batches
from .._storage.keys import Keys
from .._storage.transport import Channels, Setting


class Feeds:
    def __init__(
        self, setting: Setting, channels: Channels | None, notice: Callable[[str, Phase], None]
    ) -> None:
        self.by_life: dict[str, Feed] = {}
        self.by_channel: dict[bytes, list[Feed]] = {}
        self._monitor = setting.monitor
        self._channels = channels
        self._notice = notice
        self._membership = threading.Lock()  # never taken by a reader's close, which a finalizer may call
        self._adding = short_lock()

    def join(self, keys: Keys, life: str, length: int, bell: Bell) -> Feed:
        with self._membership:
            feed = self.by_life.get(life)
            if feed is None or feed.ending:
                feed = self.by_life[life] = Feed(keys, life, length)
                feed.joined = feed.heard = time.monotonic()
                self.by_channel.setdefault(keys.log, []).append(feed)
                if self._channels:
                    self._channels.add(keys.log)  # its confirmation has the watchdog look for what was missed
            feed.bells.add(bell)
        self.extend(feed, length)
        return feed

    def extend(self, feed: Feed, length: int) -> bool:
        """Note that the log is `length` long. Returns whether that is news."""
        with self._adding:
            if length <= max(feed.end, feed.logged):
                return False
            feed.logged = length
        feed.wake()
        return True

    def prune(self) -> list[Feed]:
        """Forget the feeds that have ended or have no readers, and return the rest."""
        with self._membership:
            for channel, feeds in list(self.by_channel.items()):
                for feed in [feed for feed in feeds if feed.ending or not feed.bells]:
                    feeds.remove(feed)
                    if self.by_life.get(feed.life) is feed:
                        del self.by_life[feed.life]
                if not feeds:
                    del self.by_channel[channel]
                    if self._channels:
                        self._channels.remove(channel)
            return list(self.by_life.values())

    def hear(self, messages: list[bytes]) -> None:
        now = time.monotonic()
        with self._adding:
            for message in messages:
                try:
                    life, start, end, kind, body = batches.parse(message)
                    # An unknown life is an old one, or another database's: channels ignore the number.
                    if feed := self.by_life.get(life):
                        feed.heard = now
                        self._apply(feed, start, end, kind, body)
                    elif kind == batches.NOTICE:
                        self._notice(life, Phase(body))
                except ValueError:
                    pass  # not ours, or from a later release; the log has all that matters

    def _apply(self, feed: Feed, start: int, end: int, kind: str, body: str) -> None:
        if kind == batches.ENDING:
            feed.finish(Phase(body), end)
        elif end > feed.end and not feed.ending:
            if kind in batches.WHOLE:
                if start != feed.end:
                    if start > max(feed.end, feed.logged):
                        self._monitor.count("repairs")
                    feed.jump(start)
                elif end > feed.full_at or len(feed.tail) >= SEGMENT_CHUNKS:
                    feed.turn(needed_from=end)
                feed.end = end
                feed.tail += batches.chunks_of(kind, body)
            else:  # only a length, or part of a long chunk: readers turn to the log
                feed.jump(end)
            if feed.awaited:
                feed.wake()
