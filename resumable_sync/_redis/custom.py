"""Adapters for a publisher and a subscriber that the user supplies."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from .._process.runtime import Condition
from .._process.services import Services
from .._process.threads import RETRY_DELAY, Worker
from .listener import Receiver
from .scripts import Command, Unavailable

_MOST_CALLS = 6


class Publisher(Protocol):
    """Runs a Lua script, and returns its reply: a flat list of text and integers."""

    def eval(self, script: str, keys: list[str], args: list[str]) -> Any:
        """Run `EVAL`, and raise any exception if that fails."""


class Subscriber(Protocol):
    """Calls `callback` with the text of each message on a channel, from any thread."""

    def subscribe(self, channel: str, callback: Callable[[str], None]) -> object:
        """Start passing the channel's messages to `callback`."""

    def unsubscribe(self, channel: str) -> object:
        """Stop passing them on."""


def _as_bytes(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value


def _unavailable(error: Exception) -> Unavailable:
    return Unavailable(f"{type(error).__name__}: {error}")


class PublisherConnection:
    """Calls the publisher in other threads, since it may have no timeout. Each sender has its own."""

    def __init__(self, services: Services, publisher: Publisher) -> None:
        self._services = services
        self._publisher = publisher
        self._slots = threading.Semaphore(_MOST_CALLS)  # a hung call keeps its slot, so threads stay few
        self._answered = Condition(services.runtime)

    def execute(self, commands: Sequence[Command]) -> list[Any]:
        replies: dict[int, Any] = {}
        patience = self._services.options.io_timeout * 1.5
        silent = Unavailable(f"the publisher gave no answer in {patience:g} seconds")
        for n, command in enumerate(commands):
            if not self._slots.acquire(timeout=patience):
                raise silent
            call = partial(self._call, command, replies, n)
            try:
                self._services.shared_threads.spawn("publisher", call, shared=False)
            except RuntimeError:  # no thread could be started
                call()
            # Reads may overlap. Other commands wait, since a stream's batches must arrive in order.
            must_wait = not command.script.bulky or n == len(commands) - 1
            if must_wait and not self._answered.wait_for(lambda n=n: len(replies) > n, patience):  # type: ignore[misc]
                raise silent
        return [replies[n] for n in range(len(commands))]

    def close(self) -> None:
        pass

    def _call(self, command: Command, replies: dict[int, Any], n: int) -> None:
        keys, args = ([value.decode() for value in values] for values in (command.keys, command.args))
        try:
            replies[n] = list(map(_as_bytes, self._publisher.eval(command.script.source, keys, args)))
        except Exception as error:
            replies[n] = _unavailable(error)
        finally:
            self._slots.release()
            self._answered.notify()


class SubscriberListener:
    """Calls the subscriber from one thread of its own. Any thread may add and remove."""

    def __init__(self, services: Services, subscriber: Subscriber) -> None:
        self._monitor = services.monitor
        self._subscriber = subscriber
        self._receivers: dict[bytes, Receiver] = {}
        self._subscribed: set[bytes] = set()
        self._changed: set[bytes] = set()
        self._worker = Worker(services.shared_threads, "listener", self._step)

    def add(self, channel: bytes, receiver: Receiver) -> None:
        self._receivers[channel] = receiver
        self._note_change(channel)

    def remove(self, channel: bytes) -> None:
        self._receivers.pop(channel, None)
        self._note_change(channel)

    def _note_change(self, channel: bytes) -> None:
        self._changed.add(channel)
        self._worker.wake()

    def _step(self) -> float | None:
        while self._changed:
            channel = self._changed.pop()
            try:
                self._apply(channel)
            except Exception as error:
                self._monitor.failing(self, _unavailable(error))
                self._changed.add(channel)
                return time.monotonic() + RETRY_DELAY
        self._monitor.working(self)
        # Keep this thread while there are subscriptions, so that `close` waits for it to remove them.
        return time.monotonic() + 3600 if self._subscribed else None

    def _apply(self, channel: bytes) -> None:
        if receiver := self._receivers.get(channel):
            if channel not in self._subscribed:
                self._subscriber.subscribe(
                    channel.decode(), lambda text: receiver.on_message(_as_bytes(text))
                )
                self._subscribed.add(channel)
            receiver.on_subscribed(channel)
        elif channel in self._subscribed:
            self._subscribed.remove(channel)
            self._subscriber.unsubscribe(channel.decode())
