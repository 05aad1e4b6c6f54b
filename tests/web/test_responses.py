"""Statuses, positions and endings: the same under Flask, Django and a plain WSGI app, all on wsgiref."""

import json

import pytest
from support.proxy import Proxy
from support.waiting import background, wait_until
from support.web import Steering, end, events, pairs, site

from resumable_sync import ResumableStreamContext, StreamExpired


@pytest.fixture(scope="module")
def link(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture(scope="module", params=["plain", "with_flask", "with_django"])
def web(request, server, link):
    with site(server, request.param, url=link.url) as client:
        yield client


@pytest.fixture(scope="module")
def context(server):
    with ResumableStreamContext(server.url) as context:
        yield context


@pytest.fixture
def source(server):
    return Steering(server.client)


def test_a_reload_resumes_from_the_last_event(web, source):
    url = f"/s/{source.id}?start=plain"
    with web.stream("GET", url) as response:  # the headers come before any chunk exists
        assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
        assert response.headers["x-accel-buffering"] == "no"
        assert "no-cache" in response.headers["cache-control"]
        source.send("one")
        first = next(events(response))
    source.send(" two", None)

    rest = list(events(web.get(url, headers={"Last-Event-ID": first.id})))
    assert [(event.event, event.data) for event in rest] == [("message", " two"), end("done")]
    assert pairs(web.get(f"{url}&lastEventId=+{rest[0].id}+")) == [end("done")]
    assert pairs(web.get(f"{url}&lastEventId={first.id}", headers={"Last-Event-ID": rest[0].id})) == [
        end("done")
    ]
    assert pairs(web.get(f"{url}&lastEventId={first.id}999")) == [end("done")]
    assert len(pairs(web.get(url, headers={"Last-Event-ID": ""}))) == 3
    after_end = web.get(url, headers={"Last-Event-ID": rest[1].id})
    assert (after_end.status_code, after_end.content) == (204, b"")
    assert source.notes() == ["started", "closed"]


def test_resume_at_counts_as_javascript_does(web, context, source):
    list(context.resumable_stream(source.id, ["a😀", "漢\r\nb"]))
    texts = [web.get(f"/s/{source.id}?format=RAW&resumeAt={at}").text for at in (0, 1, 3, 4, 7, 99)]
    assert texts == ["a😀漢\r\nb", "😀漢\r\nb", "漢\r\nb", "\r\nb", "", ""]
    *chunks, _ = pairs(web.get(f"/s/{source.id}?format=json&resumeAt=2"))
    assert [json.loads(data) for _, data in chunks] == ["\ude00", "漢\r\nb"]


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("", 404),
        ("start=plain&format=raw&resumeAt=3", 404),
        ("start=plain&lastEventId=0123456789ab.3", 404),
        ("format=ai-sdk", 204),
        ("start=plain&lastEventId=-1", 400),
        ("start=plain&lastEventId=%3Cscript%3E", 400),
        ("start=plain&format=raw&resumeAt=-1", 400),
        ("start=plain&format=raw&resumeAt=abc", 400),
        ("start=plain&resumeAt=3", 400),
    ],
)
def test_requests_that_start_nothing(web, context, source, query, status):
    response = web.get(f"/s/{source.id}?{query}")
    assert response.status_code == status
    assert "script" not in response.text
    assert context.has_existing_stream(source.id) is None


def test_ids_that_cannot_exist(web):
    urls = ["/s", "/s?format=ai-sdk", f"/s/{'x' * 513}", f"/s/{'x' * 513}?start=plain"]
    assert [web.get(url).status_code for url in urls] == [404, 204, 404, 400]


def test_head_starts_no_source(web, context, source):
    assert web.head(f"/s/{source.id}?start=plain").status_code == 200
    assert web.head(f"/s/{source.id}").status_code == 404
    assert web.options(f"/s/{source.id}?start=plain").is_success
    assert context.has_existing_stream(source.id) is None
    context.reserve(source.id)
    assert web.head(f"/s/{source.id}").headers["content-type"].startswith("text/event-stream")


def test_text_that_is_gone(web, server, source):
    with ResumableStreamContext(server.url, retention=0.01) as context:
        list(context.resumable_stream(source.id, ["a"]))
        wait_until(
            lambda: isinstance(
                background(context.resume_existing_stream, source.id).exception(), StreamExpired
            )
        )
    statuses = [
        web.get(f"/s/{source.id}?start=plain&format={name}").status_code for name in ("events", "ai-sdk")
    ]
    assert (statuses, source.notes()) == ([410, 204], [])


def test_replaced_text(web, context, source):
    url = f"/s/{source.id}"
    with context.writer(source.id) as old:
        old.write("data: old\n\n")
        with web.stream("GET", url) as live, web.stream("GET", url + "?format=ai-sdk") as ai:
            seen, ai_seen = events(live), events(ai)
            cursor = next(seen).id
            assert next(ai_seen).data == "old"
            with context.writer(source.id, restart=True) as new:
                new.write("new")
            expected = [("reset", "{}"), ("message", "new"), end("done")]
            assert [(event.event, event.data) for event in seen] == expected
            assert json.loads(next(ai_seen).data)["type"] == "error"
    assert pairs(web.get(url, headers={"Last-Event-ID": cursor})) == expected
    assert web.get(url + "?format=raw&resumeAt=2").status_code == 409
    assert web.get(url + "?format=json&resumeAt=2").status_code == 409


def test_each_bad_ending_is_named_and_no_exception_text_gets_out(web, server, context):
    failed, cancelled, lost = (Steering(server.client) for _ in range(3))
    failed.send("data: a\n\ndata: half", {"do": "fail"})
    response = web.get(f"/s/{failed.id}?start=plain&format=framed")
    assert pairs(response) == [("message", "a"), end("failed")]
    context.reserve(cancelled.id)
    context.cancel(cancelled.id)
    context.reserve(lost.id, timeout=0.1)
    assert [pairs(web.get(f"/s/{each.id}")) for each in (cancelled, lost)] == [
        [end("cancelled")],
        [end("lost")],
    ]

    for each, kind in ((failed, "error"), (cancelled, "abort"), (lost, "error")):
        ai = web.get(f"/s/{each.id}?format=ai-sdk")
        *_, (_, part), (_, done) = pairs(ai)
        assert (json.loads(part)["type"], done, ai.headers["x-vercel-ai-ui-message-stream"]) == (
            kind,
            "[DONE]",
            "v1",
        )
        assert "secret" not in ai.text + response.text


def test_heartbeats_fall_between_events(web, source):
    source.send("data: whole\n\ndata: ha")
    with web.stream("GET", f"/s/{source.id}?start=plain&format=framed&heartbeat=0.02") as response:
        pieces, text = response.iter_text(), ""
        while text.partition("whole")[2].count("keep-alive") < 2:
            text += next(pieces)
        source.send("lf\n\n", None)
        assert "ha" not in text
        assert "data: half\n" in "".join(pieces)


def test_redis_being_down(web, link, source, context):
    url, accept = f"/s/{source.id}?start=plain", {"Accept": "text/event-stream"}
    context.reserve(source.id)
    with web.stream("GET", url) as open_response:
        link.cut()
        try:
            refusals = [
                web.get(url),
                web.get(url + "&format=raw", headers=accept),
                web.post(url, headers=accept),
            ]
            for_event_source = web.get(url, headers=accept)
            assert pairs(open_response) == []  # closed with no `end`, so the browser comes back
        finally:
            link.mend()
    assert [refusal.status_code for refusal in refusals] == [503] * 3
    assert for_event_source.status_code == 200
    assert 800 <= int(for_event_source.text.removeprefix("retry: ").removesuffix("\n\n")) <= 1200
    assert source.notes() == []


def test_raw_names_its_text_so_that_a_resume_cannot_splice(web, server, context, source):
    url = f"/s/{source.id}?format=raw"
    with context.writer(source.id) as writer:
        writer.write("Yes 😀")
        with web.stream("GET", url) as live:
            assert (live.headers["stream-state"], live.headers.get("stream-length")) == ("running", None)
    resume = f"{url}&resumeAt=4&textId={live.headers['stream-text-id']}"
    rest = web.get(resume)
    assert (rest.text, rest.headers["stream-state"], rest.headers["stream-length"]) == ("😀", "done", "6")

    server.client.delete(*server.client.keys(f"*{source.id}*"))
    list(context.resumable_stream(source.id, ["No, unwise."]))
    assert [web.get(each).status_code for each in (resume, f"{url}&textId=junk")] == [409, 400]
