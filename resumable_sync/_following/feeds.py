"""Finds a reader's feed: its producer's own in this process, or one that Redis's messages fill."""

import threading
import time

from .._errors import BackendUnavailable
from .._feed import Feed
from .._process.runtime import Wakeup
from .._process.services import Services
from .._producing.link import CLOSED
from .._producing.outbox import Outbox
from .._producing.producer import Producer
from .._redis import batches
from .._redis.keys import Keys
from .._redis.listener import Listener
from .._redis.store import Page, Store
from .._states import Phase
from .positions import Position
from .remote import RemoteFeed
from .watchdog import Watchdog

_LET_GO = (Phase.PENDING, Phase.REPLACED, Phase.DELETED)  # the id is no longer that producer's


class Feeds:
    """Any thread may call it. A stream that is produced elsewhere has one feed, however many read it."""

    def __init__(self, services: Services, store: Store, listener: Listener | None, outbox: Outbox) -> None:
        self.services = services
        self.store = store
        self.readers: set[Wakeup] = set()
        self.by_channel: dict[bytes, list[RemoteFeed]] = {}
        self._by_life: dict[str, RemoteFeed] = {}
        self._listener = listener
        self._outbox = outbox
        self._watchdog = Watchdog(services, store, self._prune, polling=listener is None)
        self._membership = threading.Lock()  # never taken by a reader's close, which a finalizer may call

    def local_producer(self, stream_id: str) -> Producer | None:
        producer = self._outbox.latest.get(stream_id)
        return None if producer and producer.feed.ending in _LET_GO else producer

    def look_up(self, keys: Keys, position: Position, *, poll: bool = False) -> Page:
        """Redis has the last word. Where it has none, a producer in this process speaks for its stream."""
        by_units = bool(position.units and not position.offset)
        offset = position.units if by_units else position.offset
        try:
            page = self.store.read(keys, offset, utf16=by_units, poll=poll)
        except BackendUnavailable:
            if not (producer := self.local_producer(keys.stream_id)):
                raise
        else:
            producer = self.local_producer(keys.stream_id)
            given_up = (
                producer
                and producer.link.state is CLOSED
                and not producer.link.outcome
                and page.life == producer.feed.life
            )
            if not producer or not (given_up or page.phase is Phase.UNKNOWN):
                return page
        return Page(Phase.RUNNING, producer.feed.life, replaced=producer.feed.replaced)

    def join(
        self, keys: Keys, page: Page, earlier: Producer | None, wakeup: Wakeup, *, subscribe: bool
    ) -> Feed:
        """The feed that goes on from this page. It sets `wakeup` when it changes.

        `earlier` was the local producer before the page was read. If it has ended since, it knows more.
        """
        producer = self.local_producer(keys.stream_id) or earlier
        if producer and producer.feed.life == page.life and page.phase is not Phase.PENDING:
            producer.feed.wakeups.add(wakeup)
            return producer.feed
        if not (page.phase.live and subscribe):
            feed = Feed(keys, page.life, page.length)
            if not page.phase.live:
                feed.finish(page.phase, message=page.message, unsaved=page.unsaved)
            return feed
        with self._membership:
            remote = self._by_life.get(page.life)
            if remote is None or remote.ending:
                self._watchdog.watch(keys)  # first, since it may raise
                remote = self._by_life[page.life] = RemoteFeed(keys, page.life, page.length, time.monotonic())
                self.by_channel.setdefault(keys.log, []).append(remote)
                if self._listener:
                    self._listener.add(keys.log, self)  # its confirmation has us look for what was missed
            remote.wakeups.add(wakeup)
        remote.extend(page.length)
        return remote

    def close(self) -> None:
        for feed in self._prune():
            feed.finish(Phase.UNREACHABLE, cause=RuntimeError("its context was closed"))
        self._prune()
        self._watchdog.close()

    def on_message(self, message: bytes) -> None:
        try:
            life, start, end, kind, body = batches.parse(message)
            # An unknown life is an old one, or another database's: channels ignore the number.
            if feed := self._by_life.get(life):
                last_heard = feed.heard
                if end > feed.end:  # a producer whose text is refused repeats what it has announced
                    feed.heard = time.monotonic()
                if feed.take_message(start, end, kind, body):
                    self.services.monitor.count("repairs")
                if feed.awaited:
                    # A first chunk never waits, and a batch of several has waited in its producer's process.
                    at_once = not start or batches.SEPARATOR in body
                    feed.wake() if at_once else feed.wake_soon(self.services.pacer, last_heard)
        except ValueError:
            pass  # not ours, or from a later release; the log has all that matters

    def on_subscribed(self, channel: bytes) -> None:
        for feed in list(self.by_channel.get(channel, ())):
            feed.subscribed_in = self.store.client.generation
            self._watchdog.check(feed)

    def _prune(self) -> list[RemoteFeed]:
        """Forget the feeds that have ended or have no readers, and return the rest."""
        with self._membership:
            for channel, feeds in list(self.by_channel.items()):
                for feed in [feed for feed in feeds if feed.ending or not feed.wakeups]:
                    feeds.remove(feed)
                    if self._by_life.get(feed.life) is feed:
                        del self._by_life[feed.life]
                if not feeds:
                    del self.by_channel[channel]
                    if self._listener:
                        self._listener.remove(channel)
            return list(self._by_life.values())
