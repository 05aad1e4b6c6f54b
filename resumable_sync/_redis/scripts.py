"""The Lua scripts, and what the rest of the library needs to know to have them run."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

from .keys import Keys


class Script:
    """A Lua script. A `shared` one takes any number of streams, and returns one value for each."""

    def __init__(self, *names: str, shared: bool = False, bulky: bool = False) -> None:
        self.shared = shared
        self.bulky = bulky  # its replies are large, so it avoids the connection for cancels and renewals
        folder = files(__package__) / "lua"
        text = "".join((folder / f"{part}.lua").read_text("utf-8") for part in ("common", *names))
        # Strip comments and indentation, since a user's own publisher sends the source with every call.
        lines = (line.partition("-- ")[0].strip() for line in text.splitlines())
        self.source = "\n".join(line for line in lines if line.strip("-"))
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


APPEND = Script("recovery", "append", shared=True)
# A full Redis checks only a script's first write, and accepts a renewal. Text after a renewal would get past
# the memory limit, so renewals have a `Script` of their own and are never sent in one call with text.
RENEW = Script("recovery", "append", shared=True)
CLAIM = Script("recovery", "claim", shared=True)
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
        """Redis's error code, such as `MOVED`."""
        return str(self).partition(" ")[0]


Runs = Sequence[tuple[bytes, ...]]  # the arguments for each run of a script


class Route(NamedTuple):
    tries: int = 0  # how often it has been refused and sent again
    asking: bool = False  # it follows a cluster's ASK redirect


class Job(Protocol):
    """Work for Redis on one stream. A sender's thread calls these methods, so they must not block."""

    script: Script
    keys: Keys
    route: Route

    def prepare(self) -> Runs:
        """Return the runs to send, which may be none. Called just before sending."""

    def receive(self, answers: list[Any]) -> None: ...

    def fail(self, error: Unavailable) -> None:
        """The runs may or may not have happened."""


class Retry:
    """Wraps a job that Redis refused, to send it again with the same runs."""

    def __init__(self, job: Job, runs: Runs, *, asking: bool) -> None:
        self.script, self.keys, self.route = job.script, job.keys, Route(job.route.tries + 1, asking)
        self.prepare, self.receive, self.fail = lambda: runs, job.receive, job.fail


class Command(NamedTuple):
    """One EVAL."""

    script: Script
    keys: list[bytes]
    args: list[bytes]
    route: Route

    @property
    def size(self) -> int:
        """How many runs it holds."""
        return len(self.keys) // 2


class Connection(Protocol):
    def execute(self, commands: Sequence[Command]) -> list[Any]:
        """A reply or an `Unavailable` for each command. Raises `Unavailable` if the connection fails."""

    def close(self) -> None: ...
