"""fakeredis, which has no socket, as a publisher and a subscriber. It also serves `memory://`."""

import os
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from .._monitor import logger
from .transport import Setting

_POLL = 0.002

# For each process and URL, a server and the contexts that have it open.
_servers: dict[tuple[int, str], tuple[Any, set[object]]] = {}


def require_fakeredis() -> None:
    if not (find_spec("fakeredis") and find_spec("lupa")):
        raise ImportError("memory:// needs this package's 'memory' extra: pip install 'fakeredis[lua]'")


def open_memory(url: str, user: object) -> Any:
    import fakeredis

    server, users = _servers.setdefault((os.getpid(), url), (fakeredis.FakeServer(), set()))
    users.add(user)
    return fakeredis.FakeRedis(server=server)


def close_memory(url: str, user: object) -> None:
    if entry := _servers.get(key := (os.getpid(), url)):
        entry[1].discard(user)
        if not entry[1]:
            _servers.pop(key, None)


class FakeClient:
    def __init__(self, setting: Setting, client: Any) -> None:
        self._setting = setting
        self._client = client
        self._callbacks: dict[str, Callable[[Any], None]] = {}
        self._pubsub: Any = None
        self._lock = threading.Lock()

    def eval(self, script: str, keys: list[str], args: list[str]) -> Any:
        return self._client.eval(script, len(keys), *keys, *args)

    def subscribe(self, channel: str, callback: Callable[[str], None]) -> None:
        with self._lock:
            pubsub = self._pubsub or self._client.pubsub()
            pubsub.subscribe(channel)
            self._callbacks[channel] = callback
            if self._pubsub is None:
                self._pubsub = pubsub
                self._setting.crew.spawn("fakeredis", self._poll)

    def unsubscribe(self, channel: str) -> None:
        with self._lock:
            del self._callbacks[channel]
            self._pubsub.unsubscribe(channel)

    def _poll(self) -> None:
        while self._setting.runtime.alive:
            with self._lock:
                if not self._callbacks:
                    self._pubsub.close()
                    self._pubsub = None
                    return
                try:
                    message = self._pubsub.get_message()
                except Exception as error:  # told to play dead; the watchdog repairs what is missed
                    logger.debug("fakeredis gave no message: %s", type(error).__name__)
                    message = None
            if message is None:
                time.sleep(_POLL)
            elif message["type"] == "message":
                channel = self._pubsub.encoder.decode(message["channel"], force=True)
                if callback := self._callbacks.get(channel):
                    callback(message["data"])
