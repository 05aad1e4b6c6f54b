"""Which texts in a protocol's format count as broken."""

import pytest

from resumable_sync.http import sse
from resumable_sync.http._closing import BrokenAnswer, check_closing

WORD = {"choices": [{"delta": {"content": "error"}}]}
LAST, USAGE = {"choices": [{"finish_reason": "stop"}]}, {"choices": [], "usage": {}}
WHOLE = [
    (
        "gemini",
        [
            {"candidates": [{"finishReason": "STOP"}]},
            {"candidates": [{"content": {"parts": [{"text": ""}]}}]},
        ],
    ),
    ("openai", [WORD, LAST, {"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": {}}]),
    ("anthropic", ["message_stop", "sources"]),
    ("ag-ui", ["RUN_FINISHED", "CUSTOM"]),
    ("openai", [WORD, "[DONE]"]),
    ("openai", [*[WORD] * 200, LAST, USAGE]),
    ("openai", ["response.created", "response.incomplete"]),
    ("anthropic", ["message_start", "message_stop", "ping"]),
    ("gemini", [{"candidates": [{"finishReason": "STOP"}]}, {"usageMetadata": {}}]),
    ("gemini", [{"promptFeedback": {"blockReason": "SAFETY"}}]),
    ("ag-ui", ["RUN_STARTED", "RUN_FINISHED"]),
    ("ai-sdk", ["text-end", "finish"]),
    ("ai-sdk", ["error", "text-delta", "finish", "data-title", "[DONE]"]),
]
BROKEN = [
    *((format, []) for format, _ in WHOLE),
    ("openai", [WORD, USAGE]),
    ("openai", [LAST, "[DONE]", WORD]),
    ("openai", ["response.completed", "response.created"]),
    (
        "gemini",
        [
            {"candidates": [{"finishReason": "STOP"}]},
            {"candidates": [{"content": {"parts": [{"text": "a"}]}}]},
        ],
    ),
    ("openai", [LAST, "[DONE]", {"choices": [{"delta": {"role": "assistant"}}]}]),
    ("openai", [LAST, {"error": {"message": "no"}}, "[DONE]"]),
    ("openai", ["response.failed", "[DONE]"]),
    ("openai", [[1], {"choices": 1}]),
    ("anthropic", ["message_start", "message_delta"]),
    ("anthropic", ["message_stop", "error"]),
    ("gemini", [{"candidates": [{}]}]),
    ("gemini", [{"candidates": [{"finishReason": "STOP"}]}, {"error": {"code": 500}}]),
    ("ag-ui", ["RUN_FINISHED", "RUN_STARTED"]),
    ("ag-ui", ["RUN_ERROR"]),
    ("ai-sdk", ["text-end", "finish-step"]),
    ("ai-sdk", ["error", "text-end", "finish-step", "finish", "[DONE]"]),
    ("ai-sdk", [{"type": "finish", "finishReason": "error"}]),
]


def text_of(parts):
    return "".join(
        sse({"type": each} if isinstance(each, str) and each != "[DONE]" else each) for each in parts
    )


@pytest.mark.parametrize(("format", "parts"), WHOLE + BROKEN)
def test_only_a_text_that_closes_without_an_error_is_whole(format, parts):
    text, verdicts = text_of(parts), set()
    for variant in (text, text.rstrip(), text.replace("\n", "\r\n")):
        try:
            check_closing(format, variant)
            verdicts.add("whole")
        except BrokenAnswer:
            verdicts.add("broken")
    assert verdicts == {"whole" if (format, parts) in WHOLE else "broken"}
