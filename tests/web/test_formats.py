"""What an SSE parser that is not ours gets back, whatever the chunks hold."""

import itertools
import json
import re

import httpx
import pytest
from httpx_sse import EventSource
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sources import Feeder, never
from support.web import end

from resumable_sync import ResumableStreamContext, StreamFailed
from resumable_sync.http import respond

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
ids = map(str, itertools.count())
TRICKY = [
    " ",
    "\n",
    "\r",
    "\r\n",
    "\n\n",
    "data: x",
    "id: 7",
    "event: end",
    ":",
    "\0",
    "😀",
    "\u2028",
    "\x0b",
]
chunks = st.lists(
    st.lists(st.sampled_from(TRICKY) | st.text(min_size=1, max_size=3), min_size=1).map("".join)
)


@pytest.fixture(scope="module")
def context(server):
    with ResumableStreamContext(server.url, key_prefix="formats") as context:
        yield context


def parse(body):
    response = httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=b"".join(body))
    return list(EventSource(response).iter_sse())


@seeded
@given(chunks=chunks, surrogate=st.sampled_from(["\ud800", "x"]))
def test_json_is_exact(context, chunks, surrogate):
    *got, last = parse(respond(context, {}, next(ids), [*chunks, surrogate], format="json").body)
    assert [json.loads(event.data) for event in got] == [*chunks, surrogate]
    assert (last.event, last.data) == end("done")


@seeded
@given(chunks=chunks)
def test_events_are_exact_but_for_line_ends(context, chunks):
    *got, _ = parse(respond(context, {}, next(ids), chunks).body)
    assert [(event.event, event.data) for event in got] == [
        ("message", re.sub("\r\n?", "\n", c)) for c in chunks
    ]


@seeded
@given(
    texts=st.lists(st.text("ab😀:", min_size=1), min_size=1, max_size=5),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    last_blank_lines=st.integers(0, 3),
    data=st.data(),
)
def test_framed_events_pass_through_and_resume_wherever_they_are_split(
    context, texts, line_end, last_blank_lines, data
):
    own = [f"id: own{n}\nevent: e{n}\ndata: {text}\ndata: more" for n, text in enumerate(texts)]
    text = ("\n\n".join(own) + "\n" * last_blank_lines).replace("\n", line_end)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(text) - 1), max_size=30)))
    stream_id, source = next(ids), Feeder()
    body, sent = respond(context, {}, stream_id, source, format="framed", heartbeat=0.001).body, []
    witness = context.resume_existing_stream(stream_id)
    for start, stop in itertools.pairwise([0, *cuts, len(text)]):
        source.send(text[start:stop])
        next(witness)
        sent.append(next(body))  # so the encoder sees each piece alone, with heartbeats between
    source.end()

    expected = [*((f"e{n}", f"{text}\nmore") for n, text in enumerate(texts)), end("done")]
    got = parse([*sent, *body])
    assert [(event.event, event.data) for event in got] == expected
    for n, event in enumerate(got[:-1], 1):
        rest = parse(respond(context, {"HTTP_LAST_EVENT_ID": event.id}, stream_id, format="framed").body)
        assert [(event.event, event.data) for event in rest] == expected[n:]


def test_whatever_is_ready_goes_out_in_one_write(context):
    list(context.resumable_stream("many", map(str, range(1000))))
    assert len(list(respond(context, {}, "many").body)) == 3  # the opening, the text, the end


def test_raw_aborts_on_a_bad_ending(context):
    body = respond(context, {}, "raw", Feeder("a\r\n", RuntimeError()), format="raw").body
    assert [next(body), next(body)] == [b"", b"a\r\n"]
    with pytest.raises(StreamFailed):
        next(body)


def test_closing_an_unstarted_body_frees_its_reader(context):
    context.reserve("unstarted")
    before, body = context.stats().readers, respond(context, {}, "unstarted").body
    assert context.stats().readers == before + 1
    body.close()
    assert context.stats().readers == before


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"format": "xml"}, "format"),
        ({"heartbeat": 0}, "heartbeat"),
        ({"headers": {"X-Title": "a\r\nSet-Cookie: b"}}, "X-Title"),
        ({"headers": {"X-Count": 3}}, "X-Count"),
        ({"headers": [("X-Count", "3")]}, "headers"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_starts(context, arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        respond(context, {}, "wrong", never, **arguments)
    assert context.has_existing_stream("wrong") is None
