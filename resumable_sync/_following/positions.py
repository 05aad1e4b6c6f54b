"""Offsets and cursors. No I/O."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .._options import count
from .._redis.batches import utf16_length

_NO_TEXT_ID = "0" * 12
_CURSOR = re.compile(r"([0-9a-f]{12})\.([0-9]{1,16})(?:\.([0-9]{1,16}))?")


@dataclass(frozen=True, slots=True)
class Utf16Offset:
    """An offset counted as JavaScript's `length` counts: `Utf16Offset(4)` is the end of `a😀b`."""

    units: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "units", count("Utf16Offset", self.units, least=0))


class Position(NamedTuple):
    """`offset` characters into a text, then `units` UTF-16 units further."""

    text_id: str | None = None  # None for a bare offset
    offset: int = 0
    units: int = 0

    @property
    def past_start(self) -> bool:
        return bool(self.offset or self.units)

    @property
    def cursor(self) -> str:
        return f"{self.text_id or _NO_TEXT_ID}.{self.offset}" + (f".{self.units}" if self.units else "")


def position_of(skip_characters: object, after: object = None) -> Position:
    if isinstance(skip_characters, Utf16Offset):
        position = Position(units=skip_characters.units)
    else:
        position = Position(offset=count("skip_characters", skip_characters, least=0))
    if after is None:
        return position
    if position.past_start:
        raise ValueError("pass either skip_characters or after, not both")
    if not isinstance(after, str):
        raise TypeError(f"after must be a reader's cursor, which is a str, not {type(after).__name__}")
    if not (match := _CURSOR.fullmatch(after.strip().lower())):
        raise ValueError("after is not a cursor that a reader gave")
    return Position(None if match[1] == _NO_TEXT_ID else match[1], int(match[2]), int(match[3] or 0))


def drop_units(chunks: list[str], units: int) -> tuple[list[str], int]:
    """The chunks without their first UTF-16 `units`, and how many of those they were short of."""
    for index, chunk in enumerate(chunks):
        if units < (length := utf16_length(chunk)):
            return [_after_units(chunk, units), *chunks[index + 1 :]], 0
        units -= length
    return [], units


def _after_units(text: str, units: int) -> str:
    at = 0
    while units > 1:  # a character is one unit or two, so half of what is left never overshoots
        step = units // 2
        units -= utf16_length(text[at : at + step])
        at += step
    if units and text[at] > "\uffff":  # inside a pair: its second half, as JavaScript's slice gives
        return chr(0xDC00 + (ord(text[at]) & 0x3FF)) + text[at + 1 :]
    return text[at + units :]


def last_lines_of(value: object, *, other_position: bool = False) -> int | None:
    if value is not None and other_position:
        raise ValueError("pass either last_lines or another position, not both")
    return None if value is None else count("last_lines", value, least=0)
