"""The SSE parsers that people use, in Python and JavaScript, on a body that is cut at every byte."""

import json

import httpx
import openai._streaming
import pytest
import sseclient
from httpx_sse import EventSource
from support.docs import snippet
from support.node import node
from support.sources import Feeder, take
from support.web import end

from resumable_sync.http import respond, sse

TEXTS = ["one ", "twö\nlines", "😀"]
CHUNKS = {
    "events": TEXTS,
    "json": TEXTS,
    "framed": [
        "id: own\ndata: one \n\n",
        ": a comment\n\n\n",
        "data: twö\r\ndata: lines\r\n\r\nda",
        "ta: 😀\n\n",
    ],
}
CHUNKS["ag-ui"] = CHUNKS["framed"]


def summary(events):
    return [[event.event or "message", event.data] for event in events], events[-1].id if events else ""


def with_httpx_sse(body):
    response = httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=body)
    return summary(list(EventSource(response).iter_sse()))


def with_openai(body):
    body = body.decode(errors="ignore").encode()  # half a character is an error here, and ends the read
    return summary(list(openai._streaming.SSEDecoder().iter_bytes(iter([body]))))


def with_sseclient(body):
    events = list(sseclient.SSEClient(iter([body.decode(errors="ignore").encode()])).events())
    return summary(
        events if body.endswith(b"\n\n") else events[: body.count(b"\n\n")]
    )  # its bug is documented


PYTHON = {"httpx-sse": with_httpx_sse, "openai": with_openai, "sseclient": with_sseclient}


@pytest.mark.parametrize("format", CHUNKS)
@pytest.mark.parametrize("parser", [*PYTHON, "eventsource-parser", "fetch-event-source"])
def test_a_cut_at_any_byte_loses_and_repeats_nothing(connect, parser, format):
    context, source = connect(), Feeder()
    live, body = respond(context, {}, "s", source, format=format, heartbeat=0.001).body, b""
    for chunk in CHUNKS[format]:
        source.send(chunk)
        body += b"".join(take(live, 3))  # with heartbeats between the events
    source.end()
    body += b"".join(live)

    expected = [
        *(["message", json.dumps(text) if format == "json" else text] for text in TEXTS),
        *([] if format == "ag-ui" else [[*end("done")]]),
    ]
    if parser in PYTHON:
        cuts = [PYTHON[parser](body[:cut]) for cut in range(len(body) + 1)]
    else:
        cuts = node("parsers.mjs", parser, given=body.decode())
    assert cuts[-1][0] == expected
    for cut, (events, last_id) in enumerate(cuts):
        rest = respond(context, {"HTTP_LAST_EVENT_ID": last_id}, "s", format=format).body
        after_an_id_line = body[:cut].endswith(b"\n") and body[:cut].splitlines()[-1].startswith(b"id: ")
        documented_bug = parser == "fetch-event-source" and after_an_id_line and not last_id.endswith(".0")
        assert (events + with_httpx_sse(b"".join(rest))[0] != expected) == documented_bug, body[:cut]


@pytest.mark.parametrize("version", ["ai6", "ai7"])
def test_the_ai_sdk_does_not_post_a_stopped_answer_again(connect, version):
    call = {"toolCallId": "c", "toolName": "search"}
    parts = [
        {"type": "start"},
        {"type": "start-step"},
        {"type": "tool-input-available", **call, "input": {}},
        {"type": "tool-output-available", "toolCallId": "c", "output": 1},
    ]
    context = connect()
    with context.writer("s") as writer:
        writer.write("".join(f"data: {json.dumps(part)}\n\n" for part in parts))
        context.cancel("s")
    body = b"".join(respond(context, {}, "s", format="ai-sdk").body).decode()
    recipe = snippet("docs/http.md", "sendAutomaticallyWhen", "js")
    assert node("stopped.mjs", version, given={"body": body, "recipe": recipe}) == {
        "posts": 1,
        "status": "ready",
    }


@pytest.mark.parametrize("version", ["ai6", "ai7"])
@pytest.mark.parametrize("start", [[], [{"type": "start"}], ["[DONE]"]])
def test_the_ai_sdk_does_not_double_a_resumed_message(connect, version, start):
    deltas = [{"type": "text-delta", "id": "t", "delta": text} for text in "ab"]
    parts = [*start, {"type": "text-start", "id": "t"}, *deltas, {"type": "text-end", "id": "t"}]
    body = b"".join(respond(connect(), {}, "s", map(sse, parts), format="ai-sdk").body).decode()
    assert (node("resumed.mjs", version, given=body), body.count('"start"')) == (["ab"], 1)
