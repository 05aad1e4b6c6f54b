"""The formats that third-party clients read, and the names of all formats. No I/O."""

import json
from typing import Any, ClassVar, Literal

from .._following.positions import position_of
from .._states import StreamState
from ._formats import EVENTS_MARK, Encoder, End, FramedEncoder, JsonEncoder, RawEncoder, parse_sse, sse

Format = Literal["events", "json", "framed", "ai-sdk", "openai", "anthropic", "gemini", "ag-ui", "raw"]


class _Protocol(FramedEncoder):
    """Has no `end` event. Clients treat a close as success, so a bad ending is sent as an error event."""

    event_source = can_start_over = False

    def end(self, end: End, text_id: str, offset: int) -> str:
        if end.state is StreamState.DONE:
            return self._last_event(end.state, text_id, offset)
        return self.broken(end.state) if end.message is None else self._error(end.state, end.message)

    def broken(self, reason: str) -> str:
        return self._error(reason, f"The stream was interrupted: {reason}.")

    def _error(self, code: str, message: str) -> str:
        raise NotImplementedError


class _OpenAi(_Protocol):
    def _error(self, code: str, message: str) -> str:
        """Chat Completions' clients read `error`, and the Responses API's the fields beside it."""
        error = {"message": message, "param": None, "code": code}
        return sse(
            {"type": "error", **error, "sequence_number": 0, "error": {**error, "type": "server_error"}}
        )


class _Anthropic(_Protocol):
    def _error(self, code: str, message: str) -> str:
        return sse({"type": "error", "error": {"type": "api_error", "message": message}}, event="error")


class _Gemini(_Protocol):
    """Gemini's SDKs treat a line as an error unless it is blank or starts with `data: `."""

    heartbeat = "\n"
    has_ids = False

    def _event(self, text: str, text_id: str, offset: int) -> str:
        if text.lstrip().startswith("{"):  # Gemini's own error has no `data: `
            return sse("".join(line.strip() for line in text.split("\n")))
        return "".join(sse(each.data) for each in parse_sse(f"{text}\n\n"))

    def _error(self, code: str, message: str) -> str:
        return sse({"error": {"code": 500, "message": message, "status": "INTERNAL"}})


class _AgUi(_Protocol):
    """TanStack's client gives an id to the next event's data, and skips an event whose id it has seen.

    So it reconnects with the position before its last event, and that event is sent again. A response puts
    its start position as an id before its first event, so that the client skips the repeat. Other parsers
    use the id that follows the event.
    """

    def __init__(self, start: str) -> None:
        super().__init__(start)
        self._first_id = f"id: {start}\n"
        self._has_failed = False

    @property
    def can_be_resumed(self) -> bool:
        return not self._has_failed  # after RUN_ERROR, a resumed response would add a second error

    def _event(self, text: str, text_id: str, offset: int) -> str:
        event = super()._event(text, text_id, offset)
        if not event.endswith("\n\n"):  # this is an SSE comment, not an event
            return event
        kind = _type_of(event) if "RUN_" in event else None
        first_id, self._first_id, self._has_failed = self._first_id, "", kind == "RUN_ERROR"
        # TanStack's client throws if a response has nothing new, so it must not skip a run's last event.
        is_last = self._has_failed or (kind == "RUN_FINISHED" and '"tool_calls"' not in event)
        return event if is_last else first_id + event

    def _error(self, code: str, message: str) -> str:
        """AG-UI's client throws on a second error."""
        return "" if self._has_failed else sse({"type": "RUN_ERROR", "message": message, "code": code})


class _AiSdk(_Protocol):
    headers: ClassVar = {**Encoder.headers, "X-Vercel-AI-UI-Message-Stream": "v1"}
    missing_is_error = has_ids = False

    def __init__(self, start: str) -> None:
        super().__init__(start)
        self._has_begun = position_of(0, start.partition(EVENTS_MARK)[0]).past_start

    def _event(self, text: str, text_id: str, offset: int) -> str:
        event = super()._event(text, text_id, offset)
        if self._has_begun or (kind := _type_of(event)) is None:
            return event
        self._has_begun = True
        # A resuming client clears its partial message only at a `start` part, so add one if it is missing.
        # After a tool's approval, the stream continues that message, so it must not be cleared.
        goes_on = str(kind).startswith("tool-output-")
        return event if kind == "start" or goes_on else sse({"type": "start"}) + event

    def _error(self, code: str, message: str) -> str:
        if code == StreamState.CANCELLED:
            # The client ignores `abort`, and versions 6 and 7 share no other event for a stop. A data part
            # stays in the message, where the app's `sendAutomaticallyWhen` can look for it.
            return sse({"type": "data-stopped", "data": {}}) + sse({"type": "abort"}) + sse("[DONE]")
        return sse({"type": "error", "errorText": message}) + sse("[DONE]")


def _type_of(event: str) -> Any:
    """The `type` in an event's JSON, or None."""
    data = "".join(line[5:] for line in event.split("\n") if line.startswith("data:"))
    try:
        return json.loads(data)["type"]
    except (ValueError, KeyError, TypeError):
        return None


ENCODERS: dict[str, type[Encoder]] = {
    "events": Encoder,
    "json": JsonEncoder,
    "framed": FramedEncoder,
    "ai-sdk": _AiSdk,
    "openai": _OpenAi,
    "anthropic": _Anthropic,
    "gemini": _Gemini,
    "ag-ui": _AgUi,
    "raw": RawEncoder,
}


def format_name(format: object) -> str:
    name = format.strip().lower() if isinstance(format, str) else ""
    if name not in ENCODERS:
        raise ValueError(f"format must be one of {', '.join(ENCODERS)}, not {format!r}")
    return name
