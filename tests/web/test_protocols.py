"""`render`, `sse`, `last_lines`, and the formats that other people's clients read."""

import gc
import html
import threading
from wsgiref.simple_server import make_server

import httpx
import openai
import pytest
from httpx_sse import EventSource
from support.model import openai_part
from support.node import node
from support.sources import Feeder, never
from support.web import end

from resumable_sync import PublicError
from resumable_sync.http import respond, sse

RUN, MESSAGE = {"threadId": "t", "runId": "r"}, {"messageId": "m"}
RUNS = {
    "openai": ([openai_part("Hello")], [sse("[DONE]")]),
    "ag-ui": (
        [
            sse({"type": "RUN_STARTED", **RUN}),
            sse({"type": "TEXT_MESSAGE_START", "role": "assistant", **MESSAGE}),
            sse({"type": "TEXT_MESSAGE_CONTENT", "delta": "Hello", **MESSAGE}),
        ],
        [sse({"type": "TEXT_MESSAGE_END", **MESSAGE}), sse({"type": "RUN_FINISHED", **RUN})],
    ),
}


def parse(response):
    body = b"".join(response.body)
    return list(EventSource(httpx.Response(200, headers=response.headers, content=body)).iter_sse())


def pairs(response):
    return [(event.event, event.data) for event in parse(response)]


@pytest.mark.parametrize("format", RUNS)
@pytest.mark.parametrize("failure", [None, "Slow down."])
def test_real_clients_read_a_whole_run_and_raise_on_a_failed_one(connect, stack, format, failure):
    def app(environ, start_response):
        environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        return respond(context, environ, "s", source, format=format)(environ, start_response)

    context, (beginning, rest) = connect(), RUNS[format]
    source = Feeder(*beginning, *([PublicError(failure)] if failure else [*rest, None]))
    server = stack.enter_context(make_server("127.0.0.1", 0, app))
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    stack.callback(server.shutdown)
    url = f"http://127.0.0.1:{server.server_port}"
    assert node("protocols.mjs", format, url) == ["Hello", failure]
    if format == "openai":
        reply = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
            model="m", messages=[], stream=True
        )
        assert next(reply).choices[0].delta.content == "Hello"
        if failure:
            with pytest.raises(openai.APIError, match=failure):
                next(reply)
        assert list(reply) == []


def test_a_public_message_is_in_the_end_event(connect):
    response = respond(connect(), {}, "s", Feeder(PublicError("Slow\ndown")))
    assert pairs(response) == [("end", '{"state": "failed", "message": "Slow\\ndown"}')]


def test_render_changes_only_this_response_and_ids_count_the_stored_text(connect):
    context, options = connect(), {"render": lambda chunk: html.escape(chunk.strip())}
    first, second, _ = parse(respond(context, {}, "s", ["<a>", " ", "&"], **options))
    assert (first.data, second.data, context.snapshot("s").text) == ("&lt;a&gt;", "&amp;", "<a> &")
    assert pairs(respond(context, {"HTTP_LAST_EVENT_ID": first.id}, "s", **options)) == [
        ("message", "&amp;"),
        end("done"),
    ]
    assert respond(context, {"QUERY_STRING": "resumeAt=1"}, "s", format="json", **options).status == 400

    options = {
        "format": "framed",
        "render": lambda chunk: sse("x", event="before") + sse(chunk, event="line"),
    }
    _, line, *_ = parse(respond(context, {}, "s", **options))
    assert pairs(respond(context, {"HTTP_LAST_EVENT_ID": line.id}, "s", **options))[:2] == [
        ("before", "x"),
        ("line", " "),
    ]


@pytest.mark.parametrize(
    ("render", "named"), [(lambda chunk: 1 / 0, "ZeroDivisionError"), (len, "must return a str")]
)
def test_a_render_that_goes_wrong_ends_only_its_response(connect, caplog, render, named):
    context = connect()
    assert pairs(respond(context, {}, "s", ["a"], render=render)) == [end("failed")]
    assert named in caplog.text
    assert list(context.resume_existing_stream("s")) == ["a"]


def test_the_chunks_before_a_failed_render_are_sent(connect):
    context = connect()
    list(context.resumable_stream("s", ["1", "2", "bad", "4"]))
    response = respond(context, {}, "s", render=lambda chunk: str(int(chunk)))
    assert pairs(response) == [("message", "1"), ("message", "2"), end("failed")]


def test_a_dropped_response_lets_go_of_its_reader_without_the_collector(connect, stack):
    context = connect()
    stack.callback(gc.enable)
    gc.disable()
    respond(context, {}, "s", Feeder(), render=str)
    assert context.stats().readers == 0


def test_nothing_breaks_out_of_an_sse_event(connect):
    data = "a\r\n\nevent: end\rdata: x"
    events = pairs(respond(connect(), {}, "s", [sse(data), sse({"a": "\n"}, event="tool")], format="framed"))
    assert events == [("message", "a\n\nevent: end\ndata: x"), ("tool", '{"a":"\\n"}'), end("done")]
    with pytest.raises(ValueError, match="line break"):
        sse("a", event="b\rdata: c")


def test_last_lines_is_for_a_request_with_no_position(connect):
    context = connect()
    list(context.resumable_stream("s", ["one\ntw", "o\n"]))
    queries = {"": b"two\n", "resumeAt=0": b"one\ntwo\n", "resumeAt=2": b"e\ntwo\n"}
    for query, text in queries.items():
        assert (
            b"".join(respond(context, {"QUERY_STRING": query}, "s", never, format="raw", last_lines=1).body)
            == text
        )
    with pytest.raises(ValueError, match="inside an event"):
        respond(context, {}, "s", format="framed", last_lines=1)
