"""The Lua scripts, and what the rest of the library needs to know to have them run."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Protocol

from .keys import Keys


class Script:
    """One that is `shared` takes any number of streams, and gives one value for each."""

    def __init__(self, name: str, *, shared: bool = False, bulky: bool = False) -> None:
        self.shared = shared
        self.bulky = bulky  # its replies are large, so it keeps off the connection that cancels and renews
        folder = files(__package__) / "lua"
        text = "".join((folder / f"{part}.lua").read_text("utf-8") for part in ("common", name))
        # A user's own publisher sends the source with every call.
        lines = (line.partition("-- ")[0].strip() for line in text.splitlines())
        self.source = "\n".join(line for line in lines if line.strip("-"))
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


APPEND = Script("append", shared=True)
CLAIM = Script("claim", shared=True)
STATUS = Script("status", shared=True)
CANCEL = Script("cancel")
DELETE = Script("delete")
NOTIFY = Script("notify")
SERVER = Script("server", bulky=True)
READ = Script("read", bulky=True)


class Unavailable(Exception):
    """Redis could not be reached, or refused. Holds no stream text and no password."""

    def __init__(self, reason: object) -> None:
        # Redis echoes the arguments of a command that it does not know.
        super().__init__(str(reason).partition(", with args")[0][:300] or type(reason).__name__)

    @property
    def code(self) -> str:
        """Redis's word for a refusal, such as `MOVED`."""
        return str(self).partition(" ")[0]


class Job(Protocol):
    """Work for Redis on one stream. A sender's thread calls these methods, so they must not block."""

    script: Script
    keys: Keys

    def prepare(self) -> Sequence[tuple[bytes, ...]]:
        """The arguments for each run of the script, asked for just before they are sent. None is no work."""

    def receive(self, answers: list[Any]) -> None: ...

    def fail(self, error: Unavailable) -> None:
        """The runs may or may not have happened."""


class Command:
    """One EVAL."""

    __slots__ = ("args", "asking", "keys", "script")

    def __init__(self, script: Script, args: list[bytes], asking: bool) -> None:
        self.script = script
        self.keys: list[bytes] = []
        self.args = args
        self.asking = asking  # it follows a cluster's ASK redirect


class Connection(Protocol):
    def execute(self, commands: Sequence[Command]) -> list[Any]:
        """A reply or an `Unavailable` for each command. Raises `Unavailable` if the connection fails."""

    def close(self) -> None: ...
