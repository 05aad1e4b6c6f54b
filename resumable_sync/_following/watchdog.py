"""One timer that checks quiet feeds against their sentinels: it finds lost messages and lost producers."""

import threading
import time
from collections.abc import Iterable

from .._feed import Feed
from .._runtime import short_lock
from .._states import Phase
from .._storage.store import Status, Store
from .._storage.transport import Setting, Trouble
from .feeds import Feeds

_POLL_INTERVAL = 0.25
_LONGEST_TICK = 0.5  # also how long a subscription outlasts its last reader


class Watchdog:
    def __init__(self, setting: Setting, store: Store, feeds: Feeds, *, polling: bool) -> None:
        self._setting = setting
        self._store = store
        self._feeds = feeds
        self._polling = polling
        interval = setting.options.watchdog_interval
        self._tick = min(interval, _POLL_INTERVAL) if polling else min(interval / 2, _LONGEST_TICK)
        self._patience = 0.0 if polling else interval - self._tick
        self._lock = short_lock()
        self._timer: threading.Timer | None = None
        self._fires_at = self._sweep_at = 0.0
        self._busy = False
        self._urgent: set[Feed] = set()
        self._failing_since: dict[Feed, float] = {}

    def watch(self) -> None:
        self._arm(self._tick)

    def check_now(self, feeds: Iterable[Feed]) -> None:
        with self._lock:
            self._urgent.update(feeds)
        if self._urgent:
            self._arm(0)

    def close(self) -> None:
        with self._lock:
            timer, self._timer = self._timer, None
        if timer:
            timer.cancel()

    def _arm(self, delay: float) -> None:
        fires_at = time.monotonic() + delay
        if self._timer and self._fires_at <= fires_at:
            return
        timer = threading.Timer(delay, self._fire)  # in a cycle, it would keep its stack on Python 3.13
        timer.name, timer.daemon = "resumable-sync-watchdog", True
        with self._lock:
            if self._busy or (self._timer and self._fires_at <= fires_at):
                return  # a running check looks for more work before it ends
            old, self._timer, self._fires_at = self._timer, timer, fires_at
        try:
            timer.start()
        except RuntimeError:  # out of threads
            self._timer = old
            raise
        if old:
            old.cancel()

    def _fire(self) -> None:
        with self._lock:
            if threading.current_thread() is not self._timer:
                return
            self._timer, self._busy = None, True
        while self._setting.runtime.alive:
            try:
                self._check()
            except BaseException as error:
                self._setting.survive("watchdog", error)
            with self._lock:
                if self._urgent:
                    continue
                self._busy = False
            try:
                if self._feeds.by_channel:
                    self._arm(max(self._sweep_at - time.monotonic(), self._tick / 10))
                else:
                    self._setting.monitor.idle(self)
                return
            except RuntimeError:  # out of threads: this one has to stay
                time.sleep(self._tick)

    def _check(self) -> None:
        now = time.monotonic()
        with self._lock:
            feeds, self._urgent = self._urgent, set()
        if sweeping := now >= self._sweep_at:
            self._sweep_at = now + self._tick
            feeds.update(feed for feed in self._feeds.prune() if now - feed.heard >= self._patience)
        if not feeds:
            return
        failing, trouble = {}, None
        for feed, status in zip(feeds, self._store.follow([feed.keys for feed in feeds]), strict=True):
            if isinstance(status, Trouble):
                since = failing[feed] = max(self._failing_since.get(feed, now), feed.heard)
                trouble = status
                if time.monotonic() - since >= self._setting.options.lease:
                    feed.finish(Phase.UNREACHABLE, cause=trouble)
            else:
                self._apply(feed, status, counts=now - feed.heard >= self._patience and not self._polling)
                feed.heard = now
        if sweeping:
            self._failing_since = failing
        if trouble:
            self._setting.monitor.failing(self, trouble)
        elif not self._failing_since:
            self._setting.monitor.working(self)

    def _apply(self, feed: Feed, status: Status, *, counts: bool) -> None:
        phase = status.phase
        if status.life != feed.life:
            feed.finish(phase if phase.state is None else Phase.REPLACED)
            return
        missed = self._feeds.extend(feed, status.length)
        if counts and (missed or (phase in (Phase.DONE, Phase.FAILED) and not feed.ending)):
            self._setting.monitor.count("repairs")
        if not phase.live:
            feed.finish(phase, status.length)
