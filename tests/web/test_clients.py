"""The SSE parsers that people use, in Python and JavaScript, on a body that is cut at every byte."""

import json
from contextlib import nullcontext

import httpx
import openai._streaming
import pytest
import sseclient
from google import genai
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


def test_the_ai_sdk_keeps_a_message_that_goes_on_after_an_approval(connect):
    parts = [{"type": "tool-output-available", "toolCallId": "c", "output": 1}, {"type": "finish"}]
    body = b"".join(respond(connect(), {}, "s", map(sse, parts), format="ai-sdk").body).decode()
    assert node("approved.mjs", given=body) == [["Shall I?", "output-available"]]


@pytest.mark.parametrize(
    "fails", [None, KeyError(), '{\n  "error": {\n    "code": 500, "message": "failed"\n  }\n}\n']
)
def test_geminis_sdk_reads_through_heartbeats_and_raises_for_a_bad_ending(connect, fails):
    part = sse({"candidates": [{"content": {"parts": [{"text": "a"}]}}]})
    source, texts = Feeder(f": a comment\n\nid: 1\n{part}"), []
    live = respond(connect(), {}, "s", source, format="gemini", heartbeat=0.001).body
    body = b"".join(take(live, 5))
    source.end(*filter(None, [fails]))
    reply = httpx.Response(200, content=body + b"".join(live))
    http = httpx.Client(transport=httpx.MockTransport(lambda request: reply))
    client = genai.Client(api_key="x", http_options={"httpx_client": http, "base_url": "http://127.0.0.1"})
    with pytest.raises(genai.errors.APIError, match="failed") if fails else nullcontext():
        for each in client.models.generate_content_stream(model="m", contents="?"):
            texts.append(each.text)
    assert texts == ["a"]


def test_without_a_heartbeat_a_response_has_no_comment(connect):
    body = b"".join(respond(connect(), {}, "s", [sse("a")], format="framed", heartbeat=None).body)
    assert [line for line in body.splitlines() if line.startswith(b":")] == []


@pytest.mark.parametrize("format", ["framed", "openai"])
@pytest.mark.parametrize("render", [str, lambda chunk: sse(f"<{len(chunk)}") + sse(f"{len(chunk)}>")])
def test_cuts_at_any_byte_repeat_no_rendered_event(connect, format, render):
    def read(last_id):
        environ = {"HTTP_LAST_EVENT_ID": last_id}
        return b"".join(respond(context, environ, "s", format=format, render=render).body)

    (context := connect()).run(
        "s", ["data: a\n\ndata: b\n\nda", "ta: c\n\n: x", "\n\n", "data: d\n\ndata: e"]
    )
    expected = with_httpx_sse(body := read(""))[0]
    assert len(expected) >= 5
    for cut in range(len(body)):
        events, last_id = with_httpx_sse(body[:cut])
        one_more, next_id = with_httpx_sse(b"".join(read(last_id).partition(b"\n\n")[:2]))
        assert events + one_more + with_httpx_sse(read(next_id or last_id))[0] == expected, body[:cut]


@pytest.mark.parametrize(("format", "told"), [("framed", b"event: reset"), ("openai", b"was replaced")])
def test_a_count_of_rendered_events_holds_for_one_text_only(connect, format, told):
    context, arguments = connect(), {"format": format, "render": lambda chunk: sse(chunk) * 2}
    context.run("s", ["old"])
    _, last_id = with_httpx_sse(
        b"".join(b"".join(respond(context, {}, "s", **arguments).body).partition(b"\n\n")[:2])
    )
    context.delete("s")
    context.run("s", ["new"])
    body = b"".join(respond(context, {"HTTP_LAST_EVENT_ID": last_id}, "s", **arguments).body)
    assert (told in body, body.count(b"data: new")) == (True, 2 if format == "framed" else 0)
