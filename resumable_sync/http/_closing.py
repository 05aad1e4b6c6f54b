"""Whether a text ends as its protocol's answers do when they have succeeded. No I/O."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from ._formats import parse_sse

Parts = Iterator[dict[str, Any]]  # the last event's data first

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
    """Chat Completions or Responses. An SDK takes `[DONE]` off, so a `finish_reason` closes too."""
    is_closed = False
    for part in parts:
        if part.get("error") or part["type"] in ("error", "response.failed"):
            return False
        if part["type"] in ("response.completed", "response.incomplete"):
            return True
        if part.get("choices"):
            return is_closed or _any_has(part["choices"], "finish_reason")
        is_closed = is_closed or part["type"] == "[DONE]"
    return is_closed


def _gemini(parts: Parts) -> bool:
    for part in parts:
        if part.get("error"):
            return False
        if _any_has(part.get("candidates"), "finishReason"):
            return True
        if _any_has([part.get("promptFeedback")], "blockReason"):
            return True
    return False


def _any_has(items: object, key: str) -> bool:
    return isinstance(items, list) and any(isinstance(each, dict) and each.get(key) for each in items)


def _ends_with(closing: str) -> Callable[[Parts], bool]:
    def succeeded(parts: Parts) -> bool:
        return next((each["type"] for each in parts if each["type"] not in ("ping", "[DONE]")), "") == closing

    return succeeded


SUCCEEDED: dict[str, Callable[[Parts], bool]] = {
    "ai-sdk": _ai_sdk,
    "openai": _openai,
    "anthropic": _ends_with("message_stop"),
    "ag-ui": _ends_with("RUN_FINISHED"),
    "gemini": _gemini,
}
