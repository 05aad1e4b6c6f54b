"""Checks that a text ends with the events that mark success in its protocol. No I/O."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from ._formats import parse_sse

Parts = Iterator[dict[str, Any]]  # each event's data, from the last event backwards

_LAST_EVENTS = 50  # enough to get past the usage, pings and ends of parts that follow the deciding event
_AFTER_AI_SDK_ERROR = ("[DONE]", "finish", "finish-step", "text-end", "reasoning-end", "message-metadata")


class BrokenAnswer(Exception):
    """A row's source has ended in an error event, or without its protocol's closing event."""


def check_closing(format: str, text: str) -> None:
    last_events = "\n\n".join(text.rsplit("\n\n", _LAST_EVENTS)[-_LAST_EVENTS:])
    parts = (_part(each.event, each.data) for each in reversed(parse_sse(f"{last_events}\n\n")))
    if not SUCCEEDED[format](parts):
        raise BrokenAnswer(f"the {format} text ends in an error event, or without its closing event")


def _part(event: str, data: str) -> dict[str, Any]:
    try:
        return {"type": event, **json.loads(data)}
    except (ValueError, TypeError):
        return {"type": "[DONE]" if data.strip() == "[DONE]" else event}


def _ai_sdk(parts: Parts) -> bool:
    is_closed = False
    for part in parts:
        if part["type"] == "error" or part.get("finishReason") == "error":
            return False
        if part["type"] not in _AFTER_AI_SDK_ERROR and not str(part["type"]).startswith("data-"):
            break
        is_closed = is_closed or part["type"] in ("[DONE]", "finish")
    return is_closed


def _openai(parts: Parts) -> bool:
    """Chat Completions or Responses. SDKs strip `[DONE]`, so a `finish_reason` also counts as the end."""
    is_closed = False
    for part in parts:
        kind, choices = str(part["type"]), _objects(part.get("choices"))
        if part.get("error") or kind in ("error", "response.failed"):
            return False
        if kind in ("response.completed", "response.incomplete") or _any_has(choices, "finish_reason"):
            return True
        deltas = _objects([each.get("delta") for each in choices])
        ignored = "role" if "usage" in part else None  # some providers repeat it in the chunk with the usage
        if kind.startswith("response.") or any(
            each[key] for each in deltas for key in each if key != ignored
        ):
            break
        is_closed = is_closed or kind == "[DONE]"
    return is_closed


def _gemini(parts: Parts) -> bool:
    for part in parts:
        candidates, feedback = _objects(part.get("candidates")), _objects([part.get("promptFeedback")])
        if _any_has(candidates, "finishReason") or _any_has(feedback, "blockReason"):
            return True
        contents = _objects([each.get("content") for each in candidates])
        pieces = [piece for each in contents for piece in _objects(each.get("parts"))]
        if part.get("error") or any(any(piece.values()) for piece in pieces):
            return False
    return False


def _objects(items: object) -> list[dict[str, Any]]:
    return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []


def _any_has(objects: list[dict[str, Any]], key: str) -> bool:
    return any(each.get(key) for each in objects)


def _ends_with(closing: str, prefixes: tuple[str, ...]) -> Callable[[Parts], bool]:
    """Only events with these prefixes decide, since an app may add its own after the closing one."""

    def succeeded(parts: Parts) -> bool:
        kinds = (str(part["type"]) for part in parts)
        return next((kind for kind in kinds if kind.startswith(prefixes)), "") == closing

    return succeeded


SUCCEEDED: dict[str, Callable[[Parts], bool]] = {
    "ai-sdk": _ai_sdk,
    "openai": _openai,
    "anthropic": _ends_with("message_stop", ("message_", "content_block_", "error")),
    "ag-ui": _ends_with("RUN_FINISHED", ("RUN_", "TEXT_MESSAGE_", "TOOL_CALL_")),
    "gemini": _gemini,
}
