"""The pub/sub thread. It alone touches its connections: nothing races a reconnect or shares a TLS socket."""

import selectors
import socket
import time
from contextlib import suppress
from typing import Any

from redis.crc import key_slot

from .._runtime import short_lock
from .outages import Outages
from .routing import Router
from .transport import RETRY_DELAY, Ears, Setting, Trouble
from .wire import Address, Command, Dialer, Wire


class Subscriptions:
    """The channels that are wanted, and a thread that runs while there are any."""

    def __init__(self, setting: Setting, ears: Ears) -> None:
        self._setting = setting
        self._ears = ears
        self._wanted: set[bytes] = set()
        self._changed: set[bytes] = set()
        self._lock = short_lock()
        self._running = False

    def add(self, channel: bytes) -> None:
        with self._lock:
            self._wanted.add(channel)
            self._changed.add(channel)
            start, self._running = not self._running, True
        if not start:
            self._nudge()
            return
        try:
            self._setting.crew.spawn("listener", self._run)
        except BaseException:
            self._running = False
            raise

    def remove(self, channel: bytes) -> None:
        with self._lock:
            self._changed.add(channel)
            self._wanted.discard(channel)
        self._nudge()

    def close(self) -> None:
        for channel in tuple(self._wanted):
            self.remove(channel)

    def _run(self) -> None:
        while self._setting.runtime.alive:
            try:
                self._serve()
            except BaseException as error:
                self._setting.survive("listener", error)
                time.sleep(RETRY_DELAY)
                self._redo(set(self._wanted))
            with self._lock:
                if not self._wanted:
                    self._running = False
                    return

    def _take_changes(self) -> set[bytes]:
        with self._lock:
            changed, self._changed = self._changed, set()
        return changed

    def _redo(self, channels: set[bytes]) -> None:
        with self._lock:
            self._changed |= channels

    def _serve(self) -> None:
        """Keep the subscriptions as they are wanted, until none is."""
        raise NotImplementedError

    def _nudge(self) -> None:
        raise NotImplementedError


class _Link:
    """A subscribed connection."""

    def __init__(self, address: Address, wire: Wire) -> None:
        self.address = address
        self.wire = wire
        self.channels: set[bytes] = set()
        self.heard = time.monotonic()
        self.pinged = 0.0


class ServerChannels(Subscriptions):
    def __init__(
        self, setting: Setting, ears: Ears, dialer: Dialer, router: Router, outages: Outages
    ) -> None:
        super().__init__(setting, ears)
        self._dialer = dialer
        self._router = router
        self._outages = outages
        self._links: dict[Address, _Link] = {}
        self._placed: dict[bytes, _Link] = {}
        self._failed: set[bytes] = set()
        self._retry_at = 0.0
        self._doorbell: socket.socket | None = None
        self._nudged = False
        self._selector: selectors.BaseSelector

    def _nudge(self) -> None:
        if not self._nudged and (doorbell := self._doorbell):
            self._nudged = True
            with suppress(OSError):  # the thread is on its way out
                doorbell.send(b".")

    def _serve(self) -> None:
        door, doorbell = socket.socketpair()
        with door, doorbell, selectors.DefaultSelector() as self._selector:
            self._selector.register(door, selectors.EVENT_READ)
            self._doorbell, self._nudged = doorbell, False
            try:
                self._listen(door)
            finally:
                self._doorbell = None
                for link in list(self._links.values()):
                    self._drop(link)
                self._redo(self._failed)
                self._failed = set()
                self._setting.monitor.idle(self)

    def _listen(self, door: socket.socket) -> None:
        runtime = self._setting.runtime
        tend_at = 0.0
        while self._wanted:
            now = time.monotonic()
            if self._changed or now >= tend_at:
                tend_at = self._tend(now)
            ready = self._selector.select(max(tend_at - now, 0.001))
            if not runtime.alive:
                runtime.park()
            for key, _ in ready:
                if key.data is None:
                    door.recv(4096)
                    self._nudged = False
                    continue
                try:
                    self._hear(key.data)
                except Trouble as trouble:
                    self._drop(key.data, trouble)
                if self._failed:
                    tend_at = min(tend_at, self._retry_at)

    def _hear(self, link: _Link) -> None:
        replies = link.wire.listen()
        link.heard, link.pinged = time.monotonic(), 0.0
        messages, subscribed = [], []
        reply: Any
        for reply in replies:
            if not isinstance(reply, list):  # an error, or PONG while nothing is subscribed
                if isinstance(reply, Exception):
                    raise Trouble(reply)
            elif reply[0] in (b"message", b"smessage"):
                messages.append(reply[2])
            elif reply[0] in (b"subscribe", b"ssubscribe"):
                subscribed.append(reply[1])
            elif reply[0] == b"sunsubscribe" and reply[1] in link.channels:  # its slot has moved
                self._router.doubt()
                self._unplace(link, {reply[1]})
        if messages:
            self._ears.messages(messages)
        if subscribed:
            if not self._failed:
                self._setting.monitor.working(self)
            self._ears.subscribed(subscribed)

    def _tend(self, now: float) -> float:
        """Subscribe, unsubscribe and ping. Returns when to do so next."""
        changed = self._take_changes()
        if self._failed and now >= self._retry_at:
            changed, self._failed = changed | self._failed, set()
        orders = self._plan(changed)

        # redis-py's health check never asks for its PONG, and a half-open connection stays silent for ever.
        options = self._setting.options
        for link in list(self._links.values()):
            if link.pinged and now > link.pinged + options.io_timeout:
                self._drop(link, Trouble("the subscriber's connection went silent"))
            elif not link.pinged and now > link.heard + options.watchdog_interval:
                link.pinged = now
                orders.setdefault(link, []).append(("PING",))

        for link, commands in orders.items():
            try:
                if self._links.get(link.address) is link:
                    link.wire.send(commands)
            except Trouble as trouble:
                self._drop(link, trouble)
        return now + (RETRY_DELAY if self._failed else min(options.watchdog_interval, options.io_timeout) / 2)

    def _plan(self, changed: set[bytes]) -> dict[_Link, list[Command]]:
        orders: dict[_Link, list[Command]] = {}
        unreachable: set[Address] = set()
        for channel in changed:
            # An inbox is told from scripts on any node, so it cannot be sharded.
            shard = "S" if self._router.sharded and channel.endswith(b":log") else ""
            if channel in self._wanted:
                # Subscribing twice is harmless, and whoever asked is waiting for the confirmation.
                if link := self._placed.get(channel) or self._place(channel, unreachable):
                    orders.setdefault(link, []).append((shard + "SUBSCRIBE", channel))
            elif link := self._placed.pop(channel, None):
                link.channels.discard(channel)
                orders.setdefault(link, []).append((shard + "UNSUBSCRIBE", channel))
        return orders

    def _place(self, channel: bytes, unreachable: set[Address]) -> _Link | None:
        address = None
        try:
            if None not in unreachable:
                address = self._router.address(key_slot(channel))
            if address not in unreachable:
                link = self._placed[channel] = self._links.get(address) or self._connect(address)
                link.channels.add(channel)
                return link
        except Trouble as trouble:
            unreachable.add(address)
            self._router.doubt(address)
            self._report(trouble)
        self._failed.add(channel)
        return None

    def _connect(self, address: Address) -> _Link:
        if outage := self._outages.avoid(address):
            raise Trouble(outage)
        try:
            link = self._links[address] = _Link(address, self._dialer.dial(address))
        except Trouble as trouble:
            if self._router.sharded:
                self._outages.record(address, trouble)
            raise
        self._selector.register(link.wire.socket, selectors.EVENT_READ, link)
        return link

    def _drop(self, link: _Link, trouble: Trouble | None = None) -> None:
        del self._links[link.address]
        self._selector.unregister(link.wire.socket)
        link.wire.close()
        if trouble and link.channels:
            self._setting.monitor.count("reconnects")
            if not str(trouble).startswith("MOVED"):
                self._report(trouble)
            self._router.doubt(link.address)
        self._unplace(link, set(link.channels))

    def _unplace(self, link: _Link, channels: set[bytes]) -> None:
        link.channels -= channels
        for channel in channels:
            del self._placed[channel]
        self._failed |= channels

    def _report(self, trouble: Trouble) -> None:
        self._retry_at = time.monotonic() + RETRY_DELAY
        self._setting.monitor.failing(self, trouble)
