"""How chunks and endings look on the wire. No I/O."""

import re
from json.encoder import encode_basestring_ascii
from typing import ClassVar, Literal

from .._states import StreamState

Format = Literal["events", "json", "framed", "ai-sdk", "raw"]

END_MARK = ".end"  # added to the cursor in the id of the last event

_LINE_END = re.compile(r"\r\n?|\n")
_EVENT_END = re.compile(r"(?:\r\n|\r(?!\n)|\n)(\r\n?|\n)")  # the group is the blank line


class Encoder:
    """`life` and an offset make a cursor. Methods that return None ask for the response to be aborted.

    An event's id comes last. Some parsers resume from an id as soon as they have read it, and would skip
    data that a cut connection had not delivered.
    """

    headers: ClassVar = {"Content-Type": "text/event-stream; charset=utf-8"}
    heartbeat = ": keep-alive\n"  # with a blank line after it, some parsers would report an empty event
    event_source = True  # the client reconnects by itself, and understands `reset`
    countable = False  # the client can count the stream's text, for ?resumeAt=
    names_its_text = False  # the body has no room for the life and the ending, so headers carry them
    missing_is_error = True  # else an unknown or expired id is 204: nothing to resume

    def chunks(self, chunks: list[str], life: str, end: int) -> str:
        """`end` is the offset after the last chunk."""
        if len(chunks) == 1:
            return f"data: {self._data(chunks[0])}\nid: {life}.{end}\n\n"
        offset = end - sum(map(len, chunks))
        return "".join(
            [f"data: {self._data(c)}\nid: {life}.{(offset := offset + len(c))}\n\n" for c in chunks]
        )

    def end(self, state: StreamState, life: str, offset: int) -> str | None:
        return f'event: end\ndata: {{"state": "{state}"}}\nid: {life}.{offset}{END_MARK}\n\n'

    def reset(self, life: str) -> str:
        return f"event: reset\ndata: {{}}\nid: {life}.0\n\n"

    def broken(self, reason: str) -> str | None:
        """The response cannot go on, though the stream has not ended."""
        return ""

    @staticmethod
    def _data(chunk: str) -> str:
        return _LINE_END.sub("\ndata: ", chunk) if "\n" in chunk or "\r" in chunk else chunk


class _Json(Encoder):
    countable = True
    _data = staticmethod(encode_basestring_ascii)  # type: ignore[assignment]


class _Framed(Encoder):
    """Holds back an event until it is whole: a heartbeat, an ending or a resume must never split one."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._edge = ""  # the end of what is held, where a blank line may have begun

    def chunks(self, chunks: list[str], life: str, end: int) -> str:
        new = "".join(chunks)
        if (
            not self._edge
            and new.startswith("data")
            and new.find("\n") == len(new) - 2
            and new[-1] == "\n"
            and "\r" not in new
        ):
            return f"{new[:-1]}{self._id_line(life, end)}\n"  # one whole event, as most sources yield
        if end == len(new):
            new = new.removeprefix("\ufeff")  # allowed only at the very start, where our comment now stands
        text = self._edge + new
        base, at, out = end - len(text), 0, list[str]()
        for match in _EVENT_END.finditer(text):
            out.append(
                self._event("".join([*self._held, text[at : match.start()]]), life, base + match.end())
            )
            at, self._held = match.end(), []
        if at < len(text) - 2:
            self._held.append(text[at:-2])
        self._edge = text[max(at, len(text) - 2) :]
        return "".join(out)

    def end(self, state: StreamState, life: str, offset: int) -> str | None:
        return f"{self._last_event(state, life, offset)}{super().end(state, life, offset)}"

    def _event(self, text: str, life: str, offset: int) -> str:
        if text.startswith("data") and "\n" not in text and "\r" not in text:
            return f"{text}\n{self._id_line(life, offset)}\n"
        # A client that was cut off after an id of the source's would send that one back.
        lines = [line for line in _LINE_END.split(text) if line and line.partition(":")[0] != "id"]
        kept = "".join(f"{line}\n" for line in lines)
        if any(line.partition(":")[0] in ("data", "event") for line in lines):
            return f"{kept}{self._id_line(life, offset)}\n"
        return kept  # such as a comment, which like our heartbeat goes without its blank line

    def _id_line(self, life: str, offset: int) -> str:
        return f"id: {life}.{offset}\n"

    def _last_event(self, state: StreamState, life: str, offset: int) -> str:
        """A finished source may leave out its last blank line. Half an event of any other is dropped."""
        rest = "".join([*self._held, self._edge])
        return self._event(rest, life, offset) if state is StreamState.DONE else ""


class _AiSdk(_Framed):
    headers: ClassVar = {**Encoder.headers, "X-Vercel-AI-UI-Message-Stream": "v1"}
    event_source = False
    missing_is_error = False

    def end(self, state: StreamState, life: str, offset: int) -> str:
        if state is StreamState.DONE:
            return self._last_event(state, life, offset)
        if state is StreamState.CANCELLED:
            # The client ignores `abort`, and versions 6 and 7 share no other word for a stop. A data part
            # stays in the message, where the app's `sendAutomaticallyWhen` can look for it.
            return 'data: {"type":"data-stopped","data":{}}\n\ndata: {"type":"abort"}\n\ndata: [DONE]\n\n'
        return self.broken(state)

    def broken(self, reason: str) -> str:
        # The client takes a plain close for success.
        part = f'{{"type":"error","errorText":"The stream was interrupted: {reason}."}}'
        return f"data: {part}\n\ndata: [DONE]\n\n"

    def _id_line(self, life: str, offset: int) -> str:
        return ""


class _Raw(Encoder):
    headers: ClassVar = {"Content-Type": "text/plain; charset=utf-8"}
    heartbeat = ""
    event_source = False
    countable = names_its_text = True

    def chunks(self, chunks: list[str], life: str, end: int) -> str:
        return "".join(chunks)

    def end(self, state: StreamState, life: str, offset: int) -> str | None:
        return "" if state is StreamState.DONE else None

    def broken(self, reason: str) -> None:
        return None


_ENCODERS = {"events": Encoder, "json": _Json, "framed": _Framed, "ai-sdk": _AiSdk, "raw": _Raw}


def encoder_class(format: object) -> type[Encoder]:
    name = format.strip().lower() if isinstance(format, str) else None
    if name not in _ENCODERS:
        raise ValueError(f"format must be one of {', '.join(_ENCODERS)}, not {format!r}")
    return _ENCODERS[name]
