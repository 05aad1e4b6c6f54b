"""The stored streams: one method for each script."""

import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from .._errors import BackendUnavailable
from .._states import Phase
from .keys import Keys
from .transport import Call, Commands, Reply, Script, Setting, Trouble

ClaimMode = Literal["reserve", "new", "create", "write", "takeover", "deliver", "fail", "time out"]
# Keys, owner, the expected head, an action, its value and a batch: see append.lua.
Change = tuple[Keys, bytes, bytes, bytes, bytes, bytes]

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
    units: int  # the length in UTF-16 units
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
    def __init__(self, commands: Commands, setting: Setting, hear: Callable[[list[bytes]], None]) -> None:
        self._commands = commands
        self._hear = hear
        self._monitor, options = setting.monitor, setting.options
        self.tracks_followers = commands.tracks_followers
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
        return Page(
            *_status(phase, life, head),
            replaced == b"1",
            bool(has_text),
            offsets(head)[1],
            offsets(first)[1],
            batches,
        )

    def status(self, keys: Keys) -> Status:
        [answer] = self._run(_STATUS, keys, b"look")
        return _status(*answer.split(b" "))

    def cancel(self, keys: Keys) -> bool:
        stopped, *messages = self._run(_CANCEL, keys, new_token().encode())
        self._hear(messages)
        return bool(stopped)

    def delete(self, keys: Keys) -> None:
        self._hear(self._run(_DELETE, keys))

    def append(self, changes: Sequence[Change], *, reserved: bool = True) -> list[int | bytes | Trouble]:
        """An answer for each change, as append.lua describes."""
        return self._run_many(_APPEND, changes, [], reserved=reserved)

    def follow(self, streams: Sequence[Keys]) -> list[Status | Trouble]:
        """Each stream's status. Its producer learns that it is followed."""
        answers = self._run_many(_STATUS, [(keys,) for keys in streams], [b"follow"])
        return [answer if isinstance(answer, Trouble) else _status(*answer.split(b" ")) for answer in answers]

    def _run(self, script: Script, keys: Keys, *args: bytes) -> Reply:
        call = Call(script, keys.slot, [keys.sentinel, keys.log], [*self._common, *args])
        [reply] = self._commands.run([call])
        if isinstance(reply, Trouble):
            self._monitor.failing(self, reply)
            raise BackendUnavailable(keys.stream_id, str(reply))
        self._monitor.working(self)
        return reply

    def _run_many(
        self, script: Script, items: Sequence[_Item], first_args: list[bytes], *, reserved: bool = False
    ) -> list[Any]:
        """Run a script that answers once for each item, in as few calls as size and slots allow."""
        if not items:
            return []
        order = None
        if self._commands.sharded:
            # The sort is stable, so one stream's items stay in order.
            order = sorted(range(len(items)), key=lambda n: items[n][0].slot)
            items = [items[n] for n in order]
        calls = _pack(script, items, self._common + first_args, by_slot=order is not None)
        answers: list[Any] = []
        for call, reply in zip(calls, self._commands.run(calls, reserved=reserved), strict=True):
            if not isinstance(reply, Trouble):
                self._monitor.working(self)
            answers += [reply] * (len(call.keys) // 2) if isinstance(reply, Trouble) else reply
        return (
            answers if order is None else [answer for _, answer in sorted(zip(order, answers, strict=True))]
        )


def _pack(script: Script, items: Sequence[_Item], first_args: list[bytes], *, by_slot: bool) -> list[Call]:
    calls: list[Call] = []
    room = 0
    for item in items:
        keys = item[0]
        size = 2 * len(keys.log) + len(item[-1]) + _COMMAND_BYTES // _COMMAND_STREAMS
        if size > room or (by_slot and keys.slot != calls[-1].slot):
            calls.append(call := Call(script, keys.slot, [], first_args[:]))
            room = _COMMAND_BYTES
        room -= size
        call.keys.extend(keys[1:3])
        call.args.extend(item[1:])
    return calls


def _status(phase: bytes, life: bytes, head: bytes) -> Status:
    return Status(Phase(phase.decode()), life.decode(), offsets(head)[0])
