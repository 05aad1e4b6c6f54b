"""`render`, `sse`, `last_lines`, and the formats that other people's clients read."""

import gc
import html
import threading
from contextlib import nullcontext
from wsgiref.simple_server import make_server

import anthropic
import httpx
import openai
import pytest
from httpx_sse import EventSource
from support.model import ANTHROPIC, openai_part
from support.node import node
from support.sources import Feeder, never
from support.web import end

from resumable_sync import PublicError
from resumable_sync.http import respond, sse


def named(*events):
    return [sse(event, event=event["type"]) for event in events]


RUN, MESSAGE = {"threadId": "t", "runId": "r"}, {"messageId": "m"}
ITEM, USAGE = {"type": "message", "id": "i"}, {"usage": {"input_tokens": 1, "output_tokens": 1}}
STOP = {"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}
RUNS = {  # the format, the beginning of a run, and its rest
    "chat": ("openai", [openai_part("Hello")], [sse({"id": "c", "choices": [STOP]}), sse("[DONE]")]),
    "responses": (
        "openai",
        named(
            {"type": "response.output_item.added", "output_index": 0, "item": ITEM},
            {"type": "response.output_text.delta", "item_id": "i", "delta": "Hello"},
        ),
        named(
            {"type": "response.output_item.done", "output_index": 0, "item": ITEM},
            {"type": "response.completed", "response": USAGE},
        ),
    ),
    "anthropic": (
        "anthropic",
        named(*ANTHROPIC),
        named({"type": "content_block_stop", "index": 0}, {"type": "message_stop"}),
    ),
    "ag-ui": (
        "ag-ui",
        [
            sse({"type": "RUN_STARTED", **RUN}),
            sse({"type": "TEXT_MESSAGE_START", "role": "assistant", **MESSAGE}),
            *(sse({"type": "TEXT_MESSAGE_CONTENT", "delta": text, **MESSAGE}) for text in ["Hel", "l", "o"]),
        ],
        [sse({"type": "TEXT_MESSAGE_END", **MESSAGE}), sse({"type": "RUN_FINISHED", **RUN})],
    ),
}


def parse(response):
    body = b"".join(response.body)
    return list(EventSource(httpx.Response(200, headers=response.headers, content=body)).iter_sse())


def pairs(response):
    return [(event.event, event.data) for event in parse(response)]


@pytest.fixture
def serve(connect, stack):
    """Serves a run of that protocol, and returns the URL."""

    def serve(protocol, failure, before_it=()):
        def app(environ, start_response):
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            return respond(context, environ, "s", source, format=format)(environ, start_response)

        context, (format, beginning, rest) = connect(), RUNS[protocol]
        source = Feeder(*beginning, *([*before_it, PublicError(failure)] if failure else [*rest, None]))
        server = stack.enter_context(make_server("127.0.0.1", 0, app))
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    return serve


@pytest.mark.parametrize(
    "client", ["openai chat", "openai responses", "ai-sdk chat", "ai-sdk responses", "anthropic", "ag-ui"]
)
@pytest.mark.parametrize("failure", [None, "Slow down."])
def test_javascript_clients_read_a_whole_run_and_the_message_of_a_failed_one(serve, client, failure):
    assert node("protocols.mjs", client, serve(client.split()[-1], failure)) == ["Hello", failure]


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize("failure", [None, "Slow down."])
def test_python_clients_read_a_whole_run_and_raise_on_a_failed_one(serve, protocol, failure):
    settings, asked = (
        {"base_url": serve(protocol, failure), "api_key": "none"},
        {"model": "m", "stream": True},
    )
    if protocol == "anthropic":
        reply = anthropic.Anthropic(**settings).messages.create(max_tokens=9, messages=[], **asked)
    elif protocol == "chat":
        reply = openai.OpenAI(**settings).chat.completions.create(messages=[], **asked)
    else:
        reply = openai.OpenAI(**settings).responses.create(**asked)
    events = []
    with pytest.raises((openai.APIError, anthropic.APIError), match=failure) if failure else nullcontext():
        events.extend(map(repr, reply))
    assert "Hello" in "".join(events)


def test_a_source_that_has_sent_its_own_run_error_gets_no_second(serve):
    url = serve("ag-ui", "Ours.", [sse({"type": "RUN_ERROR", "message": "Its own."})])
    assert node("protocols.mjs", "ag-ui", url) == ["Hello", "Its own."]
    assert httpx.post(url, json={}, trust_env=False).text.count("RUN_ERROR") == 1


@pytest.mark.parametrize("how", ["closed", "broken"])
@pytest.mark.parametrize("failure", [None, "Slow down."])
def test_tanstacks_client_gets_the_exact_text_after_a_cut_at_any_byte(serve, how, failure):
    results = node("tanstack.mjs", serve("ag-ui", failure), how)
    assert len(results) > 300
    assert [(n, result) for n, result in enumerate(results) if result != ["Hello", failure]] == []


def test_a_response_names_the_clients_own_last_id_though_the_text_has_gone_on_under_another_life(connect):
    context = connect()
    with context.writer("s") as writer:
        writer.write(sse("a") + sse("b"))
        writer.release()
    cursor = context.snapshot("s").cursor.partition(".")[0] + ".9"
    context.writer("s", append=True).close()
    body = b"".join(respond(context, {"HTTP_LAST_EVENT_ID": cursor}, "s", format="ag-ui").body)
    assert f"id: {cursor}\ndata: b\n" in body.decode()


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
