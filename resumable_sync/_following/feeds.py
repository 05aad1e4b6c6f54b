"""Finds a reader's feed: its producer's own in this process, or one that Redis's messages fill."""

import threading
import time
from collections.abc import Callable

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
from .remote import RemoteFeed, Watchdog

_LET_GO = (Phase.PENDING, Phase.REPLACED, Phase.DELETED)  # endings after which the id is free


class Feeds:
    """Any thread may call it. A stream that is produced elsewhere has one feed, however many read it."""

    def __init__(
        self,
        services: Services,
        store: Store,
        listener: Listener | None,
        outbox: Outbox,
        watch_reader: Callable[[bytes], Callable[[], bool]],
    ) -> None:
        """`watch_reader` gives each reader a function to call before it waits, which may start the source."""
        self.watch_reader = watch_reader
        self.services = services
        self.store = store
        self.readers: set[Wakeup] = set()
        self.by_channel: dict[bytes, list[RemoteFeed]] = {}
        self._by_text_id: dict[str, RemoteFeed] = {}
        self._listener = listener
        self._outbox = outbox
        self._watchdog = Watchdog(services, store, self._prune, polling=listener is None)
        self._membership = threading.Lock()  # never taken by a reader's close, which a finalizer may call

    def local_producer(self, stream_id: str) -> Producer | None:
        producer = self._outbox.latest.get(stream_id)
        return None if producer and producer.feed.ending in _LET_GO else producer

    def look_up(self, keys: Keys, position: Position, *, poll: bool = False) -> Page:
        """Ask Redis. If it is down or has lost the stream, a producer in this process answers instead."""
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
                and page.text_id == producer.feed.text_id
            )
            if not producer or not (given_up or page.phase is Phase.UNKNOWN):
                return page
        return Page(Phase.RUNNING, producer.feed.text_id, replaced=producer.feed.replaced)

    def join(
        self, keys: Keys, page: Page, earlier: Producer | None, wakeup: Wakeup, *, subscribe: bool
    ) -> Feed:
        """The feed that goes on from this page. It sets `wakeup` when it changes.

        `earlier` was the local producer before the page was read. If it has ended since, it knows more.
        """
        producer = self.local_producer(keys.stream_id) or earlier
        if producer and producer.feed.text_id == page.text_id and page.phase is not Phase.PENDING:
            producer.feed.wakeups.add(wakeup)
            return producer.feed
        if not (page.phase.live and subscribe):
            feed = Feed(keys, page.text_id, page.length)
            if not page.phase.live:
                feed.finish(page.phase, message=page.message, unsaved=page.unsaved)
            return feed
        with self._membership:
            remote = self._by_text_id.get(page.text_id)
            if remote is None or remote.ending:
                self._watchdog.watch(keys)  # first, since it may raise
                remote = self._by_text_id[page.text_id] = RemoteFeed(
                    keys, page.text_id, page.length, time.monotonic()
                )
                self.by_channel.setdefault(keys.log, []).append(remote)
                if self._listener:
                    self._listener.add(keys.log, self)  # `on_subscribed` then looks for missed text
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
            text_id, start, end, kind, body = batches.parse(message)
            # Ignore an unknown text id. It is old, or from another database, since those share channels.
            if feed := self._by_text_id.get(text_id):
                last_heard = feed.heard
                if end > feed.end:  # only new text counts: a producer that Redis refuses repeats itself
                    feed.heard = time.monotonic()
                if feed.take_message(start, end, kind, body):
                    self.services.monitor.count("repairs")
                if feed.awaited and (not start or batches.SEPARATOR in body):
                    feed.wake()  # a first chunk never waits, and a batch of several has waited already
                elif feed.awaited:
                    feed.awaited = False
                    self.services.pacer.wake(feed.wake, last_heard, is_local=False)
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
                    if self._by_text_id.get(feed.text_id) is feed:
                        del self._by_text_id[feed.text_id]
                if not feeds:
                    del self.by_channel[channel]
                    if self._listener:
                        self._listener.remove(channel)
            return list(self._by_text_id.values())
