"""What the store needs from a back end: to run scripts, and to hear channels."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

from .._monitor import Monitor
from .._options import Options
from .._runtime import Crew, Runtime

RETRY_DELAY = 0.1


class Trouble(Exception):
    """Redis could not be reached, or refused. Holds no stream text and no password."""

    def __init__(self, reason: object) -> None:
        # Redis echoes the arguments of a command that it does not know.
        super().__init__(str(reason).partition(", with args")[0][:300] or type(reason).__name__)


class Script:
    def __init__(self, name: str) -> None:
        folder = files(__package__) / "lua"
        text = "".join((folder / f"{part}.lua").read_text("utf-8") for part in ("common", name))
        # A user's own publisher sends the source with every call.
        lines = (line.partition("-- ")[0].strip() for line in text.splitlines())
        self.source = "\n".join(line for line in lines if line.strip("-"))
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class Call(NamedTuple):
    script: Script
    slot: int
    keys: list[bytes]
    args: list[bytes]


Reply = list[Any]  # flat, of bytes and ints


@dataclass(frozen=True)
class Setting:
    """What every part of one context shares, in one process."""

    runtime: Runtime
    crew: Crew
    options: Options
    monitor: Monitor
    callbacks: Crew  # the threads that run users' code

    def survive(self, part: str, error: BaseException) -> None:
        self.monitor.log(logging.ERROR, "The %s failed, and starts again", part, error=error)
        self.runtime.pass_on_exit(error)


class Commands(Protocol):
    sharded: bool  # whether a script may touch only one slot
    tracks_followers: bool  # whether a producer can tell that nobody listens, and skip publishing

    def run(self, calls: Sequence[Call], *, reserved: bool = False) -> list[Reply | Trouble]:
        """Run the calls in order, in bounded time. `reserved` is the outbox's: it queues behind nobody."""

    def close(self) -> None: ...


class Channels(Protocol):
    """Subscriptions. No method blocks; the callbacks come from a background thread."""

    def add(self, channel: bytes) -> None: ...

    def remove(self, channel: bytes) -> None: ...

    def close(self) -> None: ...


class Ears(NamedTuple):
    messages: Callable[[list[bytes]], None]
    subscribed: Callable[[list[bytes]], None]  # also after a reconnect: what came before is lost
