"""Subscriptions, on one of redis-py's PubSubs for each server."""

import inspect
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from redis.crc import key_slot

from .._process.runtime import short_lock
from .._process.services import Services
from .._process.threads import RETRY_DELAY, Worker
from .client import Client
from .connection import send, unavailable
from .scripts import Unavailable
from .topology import Address, Topology

_TICK = 0.25
_TLS_TICK = 0.02  # under TLS a write must wait for the current read, so reads are short


class Receiver(Protocol):
    """Called from a listener's thread, so it must not block."""

    def on_message(self, message: bytes) -> None: ...

    def on_subscribed(self, channel: bytes) -> None:
        """Called again after each reconnect. Messages published while disconnected are lost."""


class Listener(Protocol):
    def add(self, channel: bytes, receiver: Receiver) -> None:
        """Subscribe. `on_subscribed` is called even if the channel was subscribed already."""

    def remove(self, channel: bytes) -> None: ...


class ServerListener:
    """Knows which server each channel is on. Any thread may call it."""

    def __init__(self, services: Services, client: Client, topology: Topology) -> None:
        self.services, self.client, self.topology = services, client, topology
        self.receivers: dict[bytes, Receiver] = {}
        self._places: dict[bytes, _Subscriber] = {}
        self._subscribers: dict[Address, _Subscriber] = {}
        self._lock = short_lock()

    def add(self, channel: bytes, receiver: Receiver) -> None:
        self.receivers[channel] = receiver
        self.place(channel)

    def remove(self, channel: bytes) -> None:
        self.receivers.pop(channel, None)
        self.place(channel)

    def place(self, channel: bytes) -> None:
        """Subscribe where the channel's slot now is, if it is wanted, and unsubscribe anywhere else."""
        address = self.client.locate(key_slot(channel))
        with self._lock:
            old, new = self._places.pop(channel, None), None
            if channel in self.receivers:
                if address not in self._subscribers:
                    self._subscribers[address] = _Subscriber(self, address)
                new = self._places[channel] = self._subscribers[address]
                new.queue("SUBSCRIBE", channel)
            if old and old is not new:
                old.queue("UNSUBSCRIBE", channel)
        for subscriber in (old, new):
            if subscriber:
                subscriber.flush()


class _Subscriber:
    """One server's PubSub, and the thread that reads it.

    Any thread may `queue` and `flush`: redis-py cannot interrupt a read, so they write their commands
    while this one reads. After any error the PubSub is replaced.
    """

    def __init__(self, listener: ServerListener, address: Address) -> None:
        self._listener = listener
        self._address = address
        self._channels: set[bytes] = set()
        self._unconfirmed: set[bytes] = set()
        self._unsent: deque[tuple[str, bytes] | tuple[str]] = deque()
        self._writing = threading.Lock()
        self._pubsub: Any = None
        self._write_error: Unavailable | None = None
        self._worker = Worker(listener.services.shared_threads, "listener", self._step)

    def queue(self, command: str, channel: bytes) -> None:
        if command == "SUBSCRIBE":
            self._channels.add(channel)
            self._unconfirmed.add(channel)
        else:
            self._channels.discard(channel)
            self._unconfirmed.discard(channel)
        # Scripts on any node publish to an inbox channel, so only log channels are sharded.
        sharded = self._listener.client.is_cluster and channel.endswith(b":log")
        self._unsent.append(("S" + command if sharded else command, channel))

    def flush(self) -> None:
        """Send the queued commands. If another thread holds the write lock, that thread sends them."""
        while self._unsent and self._writing.acquire(blocking=False):
            try:
                commands = [self._unsent.popleft() for _ in range(len(self._unsent))]
                if self._pubsub and not self._write_error:  # otherwise the reconnect resubscribes
                    self._write_error = Unavailable("a write was interrupted")
                    send(self._pubsub.connection, commands)
                    self._write_error = None
            except Exception as error:
                self._write_error = unavailable(error, self._listener.topology.driver)
            finally:
                self._writing.release()
        if not self._pubsub and self._channels:
            self._worker.wake()

    def _step(self) -> float | None:
        listener, monitor = self._listener, self._listener.services.monitor
        if not self._channels:
            monitor.idle(self)
            return None
        driver, generation = listener.topology.driver, listener.client.generation
        pubsub = None
        try:
            pubsub = driver.Redis(connection_pool=listener.topology.make_pool(self._address)).pubsub()
            pubsub.ping()  # this opens the connection
            with self._writing:
                self._pubsub, self._write_error = pubsub, None
            self._place(self._channels)
            self._listen(pubsub, generation)
            return 0
        except Exception as error:
            if self._pubsub:
                monitor.count("reconnects")
            monitor.failing(self, error if isinstance(error, Unavailable) else unavailable(error, driver))
            listener.client.note_broken_connection()
        finally:
            with self._writing:
                self._pubsub = None
            if pubsub:
                with suppress(Exception):
                    pubsub.close()
        time.sleep(RETRY_DELAY)
        self._place(self._channels)  # on a cluster, they may belong to another node by now
        return 0

    def _place(self, channels: set[bytes]) -> None:
        with self._writing:  # holding the lock delays `flush`, so all the commands go in one write
            for channel in list(channels):
                self._listener.place(channel)
        self.flush()

    def _listen(self, pubsub: Any, generation: int) -> None:
        """Pass messages on until no channel is left, or until the client asks for a reconnect."""
        client, receivers = self._listener.client, self._listener.receivers
        options, driver = self._listener.services.options, self._listener.topology.driver
        read = self._reader(pubsub)
        heard = tick_at = time.monotonic()
        pinged = moved = False
        while self._channels and generation == client.generation:
            try:
                reply = read()
            except driver.TimeoutError:
                reply = None
            except driver.ResponseError as error:
                if unavailable(error, driver).code != "MOVED":
                    raise
                reply, moved = None, True
            now = time.monotonic()
            if reply:
                heard, pinged = now, False
                if reply[0] in (b"message", b"smessage"):
                    if receiver := receivers.get(reply[1]):
                        receiver.on_message(reply[2])
                elif reply[0] in (b"subscribe", b"ssubscribe"):
                    self._confirm(reply[1])
                elif reply[0] == b"sunsubscribe" and reply[1] in self._channels:  # its slot has moved
                    self._unconfirmed.add(reply[1])
                    moved = True
            if now < tick_at:
                continue
            tick_at = now + _TICK * 0.9
            client.poll_topology(now)
            if self._write_error and not self._writing.locked():
                raise self._write_error
            if moved:
                moved = False
                client.request_topology_refresh()
                self._place(self._unconfirmed)
            # Detect a half-open connection with our own PING: redis-py's check never waits for the PONG.
            if pinged and now > heard + options.io_timeout:
                raise Unavailable("the subscriber's connection went silent")
            if not pinged and now > heard + options.watchdog_interval:
                heard, pinged = now, True
                self._unsent.append(("PING",))
                self.flush()

    def _reader(self, pubsub: Any) -> Callable[[], Any]:
        """A function that waits a short time for the next reply."""
        listener, connection = self._listener, pubsub.connection
        # OpenSSL breaks if one thread writes to a connection while another reads it, so they take turns.
        in_turns = isinstance(connection, listener.topology.driver.SSLConnection)
        in_turns &= listener.services.runtime.parallel
        timeout = _TLS_TICK if in_turns else _TICK
        if "timeout" in inspect.signature(connection.read_response).parameters:
            # The PubSub would poll twice before each read, which costs more than we spend on a message.
            read = partial(connection.read_response, timeout=timeout, disconnect_on_error=False)
        else:  # older releases of redis-py
            read = partial(pubsub.parse_response, block=False, timeout=timeout)

        def write_and_read() -> Any:
            self.flush()
            with self._writing:
                return read()

        return write_and_read if in_turns else read

    def _confirm(self, channel: bytes) -> None:
        self._unconfirmed.discard(channel)
        self._listener.services.monitor.working(self)
        if receiver := self._listener.receivers.get(channel):
            receiver.on_subscribed(channel)
