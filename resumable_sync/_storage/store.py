"""The stored streams: one method for each script."""

import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from .._errors import BackendUnavailable
from .._options import Options
from .._states import Phase
from .keys import Keys
from .transport import Call, Commands, Reply, Script, Trouble

ClaimMode = Literal["reserve", "new", "create", "write", "takeover"]
# Keys, owner, the expected head, and either a new head and a batch or a state and its span.
Change = tuple[Keys, bytes, bytes, bytes, bytes]

_CLAIM, _APPEND, _READ, _STATUS, _CANCEL, _DELETE = map(
    Script, ["claim", "append", "read", "status", "cancel", "delete"]
)
_COMMAND_BYTES = 480_000
_COMMAND_STREAMS = 256  # a script blocks Redis while it runs

_Item = tuple[Keys, *tuple[bytes, ...]]


class Claim(NamedTuple):
    life: str
    replaced: bool
    followed: bool


class Status(NamedTuple):
    phase: Phase
    life: str
    length: int


class Page(NamedTuple):
    phase: Phase
    life: str
    length: int
    replaced: bool
    has_text: bool
    first_end_units: int  # where the first batch ends, in UTF-16 units
    batches: list[bytes]


def new_token() -> str:
    return secrets.token_hex(6)


def milliseconds(seconds: float) -> bytes:
    return b"%d" % math.ceil(seconds * 1000)


def offsets(head: bytes) -> tuple[int, int]:
    """A log id as characters and UTF-16 units."""
    characters, units = head.split(b"-")
    return int(characters), int(units)


class Store:
    def __init__(self, commands: Commands, options: Options, hear: Callable[[list[bytes]], None]) -> None:
        self._commands = commands
        self._hear = hear
        times = (options.lease, options.retention, options.sentinel_ttl)
        self._common = [b"SPUBLISH" if commands.sharded else b"PUBLISH", *map(milliseconds, times)]

    def claim(self, keys: Keys, mode: ClaimMode, owner: str, inbox: bytes, span: float) -> Claim | Phase:
        """Returns the phase that stands in the way, if one does."""
        args = (mode.encode(), owner.encode(), new_token().encode(), inbox, milliseconds(span))
        verdict, *rest = self._run(_CLAIM, keys, *args)
        if verdict != b"claimed":
            return Phase(verdict.decode())
        life, replaced, listeners, *messages = rest
        self._hear(messages)
        return Claim(life.decode(), replaced == b"1", bool(listeners))

    def read(self, keys: Keys, offset: int, *, utf16: bool = False) -> Page:
        phase, life, replaced, head, has_text, first, *batches = self._run(
            _READ, keys, b"%d" % offset, b"utf16" if utf16 else b"characters"
        )
        return Page(*_status(phase, life, head), replaced == b"1", bool(has_text), offsets(first)[1], batches)

    def status(self, keys: Keys) -> Status:
        return _status(*self._run(_STATUS, keys, b"look"))

    def cancel(self, keys: Keys) -> bool:
        stopped, *messages = self._run(_CANCEL, keys, new_token().encode())
        self._hear(messages)
        return bool(stopped)

    def delete(self, keys: Keys) -> None:
        self._hear(self._run(_DELETE, keys))

    def append(self, changes: Sequence[Change]) -> list[int | bytes | Trouble]:
        """An answer for each change, as append.lua describes."""
        answers: list[int | bytes | Trouble] = [0] * len(changes)
        for places, reply in self._run_many(_APPEND, changes, [], reserved=True):
            if len(places) == len(changes) and not isinstance(reply, Trouble):
                return reply
            for n, place in enumerate(places):
                answers[place] = reply if isinstance(reply, Trouble) else reply[n]
        return answers

    def follow(self, streams: Sequence[Keys]) -> list[Status | Trouble]:
        """Each stream's status. Its producer learns that it is followed."""
        found: dict[int, Status | Trouble] = {}
        for places, reply in self._run_many(_STATUS, [(keys,) for keys in streams], [b"follow"]):
            for n, place in enumerate(places):
                found[place] = reply if isinstance(reply, Trouble) else _status(*reply[3 * n : 3 * n + 3])
        return [found[place] for place in range(len(streams))]

    def _run(self, script: Script, keys: Keys, *args: bytes) -> Reply:
        call = Call(script, keys.slot, [keys.sentinel, keys.log], [*self._common, *args])
        [reply] = self._commands.run([call])
        if isinstance(reply, Trouble):
            raise BackendUnavailable(keys.stream_id, str(reply))
        return reply

    def _run_many(
        self, script: Script, items: Sequence[_Item], first_args: list[bytes], *, reserved: bool = False
    ) -> Iterable[tuple[list[int], Reply | Trouble]]:
        """Pack items into as few calls as size and slots allow. Yields each call's item numbers and reply."""
        calls: list[Call] = []
        places: list[list[int]] = []
        for group in self._by_slot(items):
            room = 0
            for place in group:
                keys, *args = items[place]
                size = 2 * len(keys.sentinel) + 160 + (len(args[-1]) if args else 0)
                if size > room or len(places[-1]) == _COMMAND_STREAMS:
                    calls.append(call := Call(script, keys.slot, [], self._common + first_args))
                    places.append([])
                    room = _COMMAND_BYTES
                room -= size
                call.keys.extend(keys[1:3])
                call.args.extend(args)
                places[-1].append(place)
        return zip(places, self._commands.run(calls, reserved=reserved), strict=True)

    def _by_slot(self, items: Sequence[_Item]) -> Iterable[Sequence[int]]:
        if not self._commands.sharded:
            return [range(len(items))]
        groups: dict[int, list[int]] = {}
        for place, item in enumerate(items):
            groups.setdefault(item[0].slot, []).append(place)
        return groups.values()


def _status(phase: bytes, life: bytes, head: bytes) -> Status:
    return Status(Phase(phase.decode()), life.decode(), offsets(head)[0])
