"""A context's working parts in one process, wired together. Each starts its thread when it has work."""

import time
from functools import partial

from . import _shutdown
from ._errors import BackendUnavailable, LimitExceeded
from ._feed import Feed
from ._following.feeds import Feeds
from ._following.positions import Position
from ._following.watchdog import Watchdog
from ._monitor import Monitor, Stats, logger
from ._options import Options
from ._producing.outbox import Outbox
from ._producing.producer import Producer
from ._producing.source import Source, drain
from ._runtime import Bell, Crew, Runtime
from ._states import Phase
from ._storage.backends import Backend
from ._storage.keys import Keys
from ._storage.store import Page, Store
from ._storage.transport import Ears, Setting
from ._surroundings import Surroundings

_LAST_WORDS = 1.0  # for sources to run their `finally`, and for threads to leave


class Engine:
    def __init__(self, runtime: Runtime, backend: Backend, options: Options) -> None:
        self._sources = Crew(runtime)
        self.setting = setting = Setting(
            runtime, Crew(runtime), options, Monitor(self._sources), self._sources
        )
        self._commands, channels = backend.open(setting, Ears(self._hear, self._subscribed))
        self.store = Store(self._commands, setting, self._hear)
        self.outbox = Outbox(setting, self.store, channels)
        self.readers: set[Bell] = set()
        self._feeds = Feeds(setting, channels, self.outbox.notice)
        self._watchdog = Watchdog(setting, self.store, self._feeds, polling=channels is None)
        self._waited_for: set[str] = set()
        _shutdown.watch(self)

    def run(self, producer: Producer, make_stream: Source, surroundings: Surroundings) -> None:
        work = partial(drain, self.setting.runtime, producer, make_stream, surroundings)
        try:
            self._sources.spawn("producer", work)
        except RuntimeError as error:  # out of threads
            producer.stop(Phase.FAILED)
            raise LimitExceeded(producer.feed.keys.stream_id, str(error)) from None

    def announce(self, producer: Producer) -> None:
        if wait_until := self.setting.options.wait_until:
            try:
                wait_until(producer.promise())
            except Exception:
                logger.exception("wait_until failed")

    def local_producer(self, stream_id: str, *, forgotten: bool = False) -> Producer | None:
        shipment = self.outbox.latest.get(stream_id)
        if shipment is None or (forgotten and not shipment.forgotten):
            return None
        let_go = shipment.producer.feed.ending in (Phase.PENDING, Phase.REPLACED, Phase.DELETED)
        return None if let_go else shipment.producer

    def look_up(self, keys: Keys, position: Position) -> Page:
        """Redis has the last word. Where it has none, a producer in this process speaks for its stream."""
        by_units = bool(position.units and not position.offset)
        try:
            page = self.store.read(keys, position.units if by_units else position.offset, utf16=by_units)
        except BackendUnavailable:
            if not (producer := self.local_producer(keys.stream_id)):
                raise
        else:
            producer = self.local_producer(keys.stream_id, forgotten=page.phase is not Phase.UNKNOWN)
            if not producer or page.life not in ("", producer.feed.life) or page.phase is Phase.DELETED:
                return page
        return Page(Phase.RUNNING, producer.feed.life, 0, producer.replaced, True, 0, 0, [])

    def join(self, keys: Keys, page: Page, bell: Bell) -> Feed:
        producer = self.local_producer(keys.stream_id)
        if producer and producer.feed.life == page.life and page.phase is not Phase.PENDING:
            feed = producer.feed
        elif page.phase.live:
            feed = self._feeds.join(keys, page.life, page.length, bell)
            try:
                self._watchdog.watch()
            except BaseException:  # killed while the timer started
                feed.bells.discard(bell)
                raise
        else:
            feed = Feed(keys, page.life, page.length)
            feed.finish(page.phase)
        feed.bells.add(bell)
        return feed

    def stats(self) -> Stats:
        producers = [shipment.producer for shipment in list(self.outbox.shipments.values())]
        return Stats(
            producers=len(producers),
            readers=len(self.readers),
            subscriptions=len(self._feeds.by_channel),
            unsent_characters=sum(producer.feed.end - producer.stored for producer in producers),
            redis_down=self.setting.monitor.redis_down,
            **self.setting.monitor.counters,
        )

    def close(self, timeout: float) -> None:
        try:
            self.outbox.progress.wait_for(lambda: not self.outbox.shipments, timeout)
        finally:  # also on a second Ctrl-C
            self.outbox.abandon()
            self.outbox.close()
            self.outbox.progress.wait_for(lambda: not self.outbox.shipments, self.setting.options.io_timeout)
        cleanup = _LAST_WORDS if timeout or _shutdown.under_gunicorn() else _LAST_WORDS / 5
        self._sources.wait(self.outbox.settled_at + cleanup - time.monotonic())
        for feed in self._feeds.prune():
            feed.finish(Phase.UNREACHABLE, cause=RuntimeError("its context was closed"))
        self._feeds.prune()
        self._watchdog.close()
        self.setting.crew.wait(_LAST_WORDS)
        self._commands.close()

    def finish_at_exit(self, since: float, limit: float, *, final: bool) -> None:
        if not self.setting.runtime.alive:
            return
        timeout = since + min(limit, self.setting.options.shutdown_timeout) - time.monotonic()
        owners = set(self.outbox.shipments)
        if owners and owners <= self._waited_for:
            timeout = 0
        self._waited_for = owners
        if final:
            self.close(timeout)
        else:
            self.outbox.progress.wait_for(lambda: not self.outbox.shipments, timeout)

    def _hear(self, messages: list[bytes]) -> None:
        self._feeds.hear(messages)

    def _subscribed(self, channels: list[bytes]) -> None:
        if self.outbox.inbox in channels:
            self.outbox.inbox_opened()
        self._watchdog.check_now([feed for name in channels for feed in self._feeds.by_channel.get(name, ())])
