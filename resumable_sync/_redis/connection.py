"""Runs scripts over one of redis-py's connections."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import hiredis

from .scripts import Command, Unavailable

_WRITE_SIZE = 128 * 1024  # the timeout holds for each write, so a slow link can still take a large round

# redis-py strips the error code from these replies and raises its own class. This maps them back.
_CODES = {
    "AskError": "ASK",
    "ClusterCrossSlotError": "CROSSSLOT",
    "ClusterDownError": "CLUSTERDOWN",
    "MasterDownError": "MASTERDOWN",
    "MovedError": "MOVED",
    "NoPermissionError": "NOPERM",
    "NoScriptError": "NOSCRIPT",
    "OutOfMemoryError": "OOM",
    "ReadOnlyError": "READONLY",
    "TryAgainError": "TRYAGAIN",
}


def unavailable(error: Exception, driver: Any) -> Unavailable:
    name = type(error).__name__
    if name in _CODES:
        return Unavailable(f"{_CODES[name]} {error}")
    if isinstance(error, OSError) or type(error).__module__.startswith(driver.__name__):
        return Unavailable(error)
    return Unavailable(f"{name} was raised while connecting")  # a credential provider's text may be secret


def send(connection: Any, commands: Iterable[tuple[Any, ...]]) -> None:
    """Send in few writes: each one releases the GIL, which is slow to get back from a busy thread."""
    data = memoryview(b"".join(map(hiredis.pack_command, commands)))
    connection.send_packed_command([data[at : at + _WRITE_SIZE] for at in range(0, len(data), _WRITE_SIZE)])


class ServerConnection:
    """Connects when it is first used. Only one thread may use it."""

    def __init__(self, driver: Any, make_pool: Callable[[], Any]) -> None:
        self._driver = driver
        self._make_pool = make_pool
        self._connection: Any = None

    def execute(self, commands: Sequence[Command]) -> list[Any]:
        try:
            if not self._connection:
                self._connection = self._make_pool().make_connection()
                self._connection.connect()
            replies = self._exchange(commands, load=False)
            unknown = [
                n
                for n, reply in enumerate(replies)
                if type(reply) is Unavailable and reply.code == "NOSCRIPT"
            ]
            if unknown:
                for n, reply in zip(
                    unknown, self._exchange([commands[n] for n in unknown], load=True), strict=True
                ):
                    replies[n] = reply
            return replies
        except BaseException as error:
            self.close()  # otherwise the next call would read this call's replies
            if isinstance(error, Exception):
                raise unavailable(error, self._driver) from None
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.disconnect()

    def _exchange(self, commands: Sequence[Command], *, load: bool) -> list[Any]:
        words: list[tuple[Any, ...]] = []
        for command in commands:
            script = ("EVAL", command.script.source) if load else ("EVALSHA", command.script.sha)
            if command.route.asking:
                words.append(("ASKING",))
            words.append((*script, len(command.keys), *command.keys, *command.args))
        send(self._connection, words)
        replies = []
        for command in commands:
            if command.route.asking:
                self._read()
            replies.append(self._read())
        return replies

    def _read(self) -> Any:
        try:
            return self._connection.read_response()
        except self._driver.exceptions.ResponseError as error:
            return unavailable(error, self._driver)
