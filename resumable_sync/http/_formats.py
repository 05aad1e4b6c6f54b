"""How chunks and endings look on the wire. No I/O."""

import json
import random
import re
from json.encoder import encode_basestring_ascii
from typing import ClassVar, NamedTuple

from .._following.positions import Position
from .._states import StreamState

END_MARK = ".end"  # added to the cursor in the id of the last event
EVENTS_MARK = "-"  # between a cursor and how many rendered events after it the client has
PROVISIONAL = (StreamState.LOST, StreamState.FAILED)  # these may yet change, so the id names them too

_LINE_END = re.compile(r"\r\n?|\n")
_EVENT_END = re.compile(r"((?:\r\n|\r(?!\n)|\n)(?:\r\n?|\n))")


def sse(data: object, *, event: str | None = None) -> str:
    """One whole SSE event, for a `"framed"` source or for `render`. Data that is no `str` goes as JSON.

    Raises `ValueError` for a name with a line break, and `TypeError` for data that JSON cannot hold.
    """
    if event is not None and not isinstance(event, str):
        raise TypeError(f"event must be a str, not {type(event).__name__}")
    if event and _LINE_END.search(event):
        raise ValueError("an event's name cannot hold a line break")
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"), allow_nan=False)
    return "".join(["event: ", event, "\n"] if event else []) + "".join(
        ["data: ", Encoder._data(text), "\n\n"]
    )


class Event(NamedTuple):
    """One SSE event. `event` is `"message"` if it has no name."""

    event: str
    data: str


def parse_sse(text: str) -> list[Event]:
    """The events in `text`, as a browser reads them. One that lacks data or its blank line is left out."""
    events, name, data = [], "", list[str]()
    for line in _LINE_END.split(text.removeprefix("\ufeff"))[:-1]:
        field, _, value = line.partition(":")
        if field == "event":
            name = value.removeprefix(" ")
        elif field == "data":
            data.append(value.removeprefix(" "))
        elif not line:
            if data:
                events.append(Event(name or "message", "\n".join(data)))
            name, data = "", []
    return events


def whole_events(text: str) -> str:
    """`text` without the half event that it may end in."""
    return text[: len(text) - len(_EVENT_END.split(text)[-1])]


def come_back(milliseconds: int, event_id: str) -> str:
    """The last lines for a client that is to ask again. With some jitter, so that clients spread out."""
    retry = f"retry: {round(milliseconds * random.uniform(0.8, 1))}\n"
    return f"{retry}id: {event_id}\n\n" if event_id and event_id != Position().cursor else f"{retry}\n"


def mark(position: str) -> str:
    """`resumableFetch` passes text on only up to such a line. `position` is a cursor, or `"end"`."""
    return f": resumable-at {position}\n"


class End(NamedTuple):
    state: StreamState
    message: str | None = None  # of a PublicError
    unsaved: bool = False  # it has an `on_end` that has not returned


class Encoder:
    """A text id and an offset make a cursor. A method that returns None has the response aborted.

    An event's id comes last. Some parsers resume from an id as soon as they have read it, and would skip
    data that a cut connection had not delivered.
    """

    headers: ClassVar = {"Content-Type": "text/event-stream; charset=utf-8"}
    heartbeat = ": keep-alive\n"  # with a blank line after it, some parsers would report an empty event
    event_source = True  # the client reconnects by itself, and understands `reset`
    countable = False  # the client can count the stream's text, for ?resumeAt=
    has_lines = True  # it can start at any line
    names_its_text = False  # the body has no room for the text id and the ending, so headers carry them
    missing_is_error = True  # else an unknown or expired id is 204: nothing to resume
    can_start_over = True  # the client can be told that the text was replaced, and then begins again

    def __init__(self, start: str) -> None:
        """`start` is the event id at which the response begins."""

    @property
    def held_back(self) -> int:
        """How many characters it has been given and has not sent."""
        return 0

    @property
    def can_be_resumed(self) -> bool:
        """Whether a new encoder could go on from what this one has sent."""
        return True

    def chunks(self, chunks: list[str], text_id: str, end: int) -> str:
        """`end` is the offset after the last chunk."""
        offset, data, events = end - len("".join(chunks)), self._data, []
        for chunk in chunks:
            offset += len(chunk)
            events.append(f"data: {data(chunk)}\nid: {text_id}.{offset}\n\n")
        return "".join(events)

    def rendered(self, text: str, text_id: str, start: int, end: int) -> str:
        """`text` stands for the chunk between these offsets."""
        return self.chunks([text], text_id, end)

    def end(self, end: End, text_id: str, offset: int) -> str | None:
        data: dict[str, object] = {"state": end.state}
        if end.message is not None:
            data["message"] = end.message
        if end.unsaved:
            data["saved"] = False
        mark = f".{end.state}{END_MARK}" if end.state in PROVISIONAL else END_MARK
        return f"event: end\ndata: {json.dumps(data)}\nid: {text_id}.{offset}{mark}\n\n"

    def reset(self, text_id: str) -> str:
        return f"event: reset\ndata: {{}}\nid: {text_id}.0\n\n"

    def broken(self, reason: str) -> str | None:
        """The response cannot go on, though the stream has not ended."""
        return ""

    @staticmethod
    def _data(chunk: str) -> str:
        return _LINE_END.sub("\ndata: ", chunk) if "\n" in chunk or "\r" in chunk else chunk


class JsonEncoder(Encoder):
    countable = True
    _data = staticmethod(encode_basestring_ascii)  # type: ignore[assignment]


class FramedEncoder(Encoder):
    """Holds back an event until it is whole: a heartbeat, an ending or a resume must never split one."""

    has_lines = False
    has_ids = True

    def __init__(self, start: str) -> None:
        self._held: list[str] = []
        self._edge = ""  # the end of what is held, where a blank line may have begun
        # A rendered event's id names the last place between chunks where no event was open, and counts on.
        self._base, self._counted, self._client_has = "", 0, int(start.partition(EVENTS_MARK)[2] or 0)

    @property
    def held_back(self) -> int:
        return sum(map(len, self._held)) + len(self._edge)

    def chunks(self, chunks: list[str], text_id: str, end: int) -> str:
        new = "".join(chunks)
        if end == len(new):
            new = new.removeprefix("\ufeff")  # allowed only at the very start, where our comment now stands
        text = self._edge + new
        offset, held, out = end - len(text), self._held, []
        # Most sources end their lines with "\n" alone, and the pattern is slow.
        parts = _EVENT_END.split(text) if "\r" in text else None
        events = parts[::2] if parts else text.split("\n\n")
        rest = events.pop()
        for n, event in enumerate(events):
            offset += len(event) + (len(parts[2 * n + 1]) if parts else 2)
            if held:
                event = "".join([*held, event])
                held.clear()
            out.append(self._event(event, text_id, offset))
        if len(rest) > 2:
            held.append(rest[:-2])
        self._edge = rest[-2:]
        return "".join(out)

    def rendered(self, text: str, text_id: str, start: int, end: int) -> str:
        self._base = self._base or f"{text_id}.{start}"
        events = self.chunks([text], "", -1)
        if self._held or self._edge.strip():
            return events
        before, last_id, after = events.rpartition(f"\nid: {self._base}{EVENTS_MARK}{self._counted}\n\n")
        self._base, self._counted, self._client_has = "", 0, 0
        return f"{before}\nid: {text_id}.{end}\n\n{after}" if last_id else events

    def end(self, end: End, text_id: str, offset: int) -> str | None:
        return f"{self._last_event(end.state, text_id, offset)}{super().end(end, text_id, offset)}"

    def _event(self, text: str, text_id: str, offset: int) -> str:
        if text.startswith(("data:", "event:")) and "\nid" not in text and "\r" not in text:
            return self._with_id(text, text_id, offset)
        # A client that was cut off after an id of the source's would send that one back.
        lines = [line for line in _LINE_END.split(text) if line and line.partition(":")[0] != "id"]
        if any(line.partition(":")[0] in ("data", "event") for line in lines):
            return self._with_id("\n".join(lines), text_id, offset)
        # Such as a comment, which like our heartbeat goes without its blank line.
        return "".join(f"{line}\n" for line in lines)

    def _with_id(self, event: str, text_id: str, offset: int) -> str:
        """A rendered event comes with an empty `text_id`."""
        if not self.has_ids:
            return f"{event}\n\n"
        if text_id:
            return f"{event}\nid: {text_id}.{offset}\n\n"
        self._counted += 1
        is_new = self._counted > self._client_has
        return f"{event}\nid: {self._base}{EVENTS_MARK}{self._counted}\n\n" if is_new else ""

    def _last_event(self, state: StreamState, text_id: str, offset: int) -> str:
        """A finished source may leave out its last blank line. Half an event of any other is dropped."""
        rest = "".join([*self._held, self._edge]).removesuffix("\n")
        return self._event(rest, text_id, offset) if state is StreamState.DONE else ""


class RawEncoder(Encoder):
    headers: ClassVar = {"Content-Type": "text/plain; charset=utf-8"}
    heartbeat = ""
    event_source = False
    countable = names_its_text = True

    def chunks(self, chunks: list[str], text_id: str, end: int) -> str:
        return "".join(chunks)

    def end(self, end: End, text_id: str, offset: int) -> str | None:
        return "" if end.state is StreamState.DONE else None

    def broken(self, reason: str) -> None:
        return None
