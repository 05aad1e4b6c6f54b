"""A user's own publisher and subscriber."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._runtime import Signal
from .commands import CONNECTIONS
from .listener import Subscriptions
from .transport import RETRY_DELAY, Call, Ears, Reply, Setting, Trouble


class Publisher(Protocol):
    """Runs a Lua script, and returns its reply: a flat list of text and integers."""

    def eval(self, script: str, keys: list[str], args: list[str]) -> Any: ...


class Subscriber(Protocol):
    """Calls `callback` with the text of each message on a channel, from any thread."""

    def subscribe(self, channel: str, callback: Callable[[str], None]) -> object: ...

    def unsubscribe(self, channel: str) -> object: ...


def _as_bytes(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value


def _trouble(error: Exception) -> Trouble:
    return Trouble(f"{type(error).__name__}: {error}")


class CustomCommands:
    """Calls the publisher in a thread of its own, since it may have no timeout."""

    sharded = False
    tracks_followers = False

    def __init__(self, setting: Setting, publisher: Publisher) -> None:
        self._setting = setting
        self._publisher = publisher
        # A call that hangs keeps its turn, so that threads cannot pile up.
        self._turns = {False: threading.Semaphore(CONNECTIONS), True: threading.Semaphore(CONNECTIONS)}
        self._answered_at = 0.0

    def run(self, calls: Sequence[Call], *, reserved: bool = False) -> list[Reply | Trouble]:
        results: list[Reply | Trouble] = []
        for call in calls:
            results.append(result := self._ask(call, self._turns[reserved]))
            if isinstance(result, Trouble):
                return results + [result] * (len(calls) - len(results))
        return results

    def close(self) -> None:
        pass

    def _ask(self, call: Call, turns: threading.Semaphore) -> Reply | Trouble:
        answer: list[Reply | Trouble] = []
        answered = Signal(self._setting.runtime)

        def work() -> None:
            try:
                answer.append(self._evaluate(call))
                self._answered_at = time.monotonic()
            finally:
                turns.release()
                answered.notify()

        patience = 2 * self._setting.options.io_timeout
        silent = Trouble(f"the publisher gave no answer in {patience:g} seconds")
        while not turns.acquire(timeout=patience):
            if time.monotonic() > self._answered_at + patience:
                return silent
        try:
            self._setting.runtime.spawn("publisher", work)
        except RuntimeError as error:  # out of threads
            turns.release()
            return _trouble(error)
        return answer[0] if answered.wait_for(lambda: answer, patience) else silent

    def _evaluate(self, call: Call) -> Reply | Trouble:
        keys, args = ([value.decode() for value in values] for values in (call.keys, call.args))
        try:
            return [_as_bytes(value) for value in self._publisher.eval(call.script.source, keys, args)]
        except Exception as error:
            self.sharded |= "slot" in str(error).lower()  # a cluster: the retry sends one slot a call
            return _trouble(error)


class CustomChannels(Subscriptions):
    def __init__(self, setting: Setting, ears: Ears, subscriber: Subscriber) -> None:
        super().__init__(setting, ears)
        self._subscriber = subscriber
        self._subscribed: set[bytes] = set()
        self._bell = setting.runtime.bell()

    def _nudge(self) -> None:
        self._bell.ring()

    def _serve(self) -> None:
        monitor = self._setting.monitor
        while self._setting.runtime.alive:
            changed = self._take_changes()
            try:
                for channel in tuple(changed):
                    self._apply(channel)
                    changed.remove(channel)
            except Exception as error:
                monitor.failing(self, _trouble(error))
                self._redo(changed)
                time.sleep(RETRY_DELAY)
            else:
                monitor.working(self)
            if not self._wanted and not self._changed:  # in this order, or a last removal could be missed
                return monitor.idle(self)
            if not self._changed:
                self._bell.wait_until(None)

    def _apply(self, channel: bytes) -> None:
        if channel in self._wanted:
            if channel not in self._subscribed:
                self._subscriber.subscribe(channel.decode(), self._deliver)
                self._subscribed.add(channel)
            self._ears.subscribed([channel])
        elif channel in self._subscribed:
            self._subscribed.remove(channel)
            self._subscriber.unsubscribe(channel.decode())

    def _deliver(self, message: str) -> None:
        self._ears.messages([_as_bytes(message)])
