"""Responses that give way. RESUMABLE_SYNC_ANSWER_SECONDS sets how long the crowd's answers last."""

import os
import time
import uuid
from concurrent.futures import wait

import httpx
import pytest
from support.sources import Feeder, never, until_error
from support.waiting import background, wait_on_redis_clock, wait_until
from support.web import Steering, end, events, pairs, read_as_a_browser, site

from resumable_sync import ProducerLost, StreamFailed
from resumable_sync._producing import send_job
from resumable_sync.http import respond

SECONDS = int(os.environ.get("RESUMABLE_SYNC_ANSWER_SECONDS", 6))
BROWSER = {"REQUEST_METHOD": "GET", "HTTP_ACCEPT": "text/event-stream"}
CROWDED = {
    "sync": ["sync"],
    "max-requests": ["sync", "--max-requests", str(max(SECONDS * 25 // 3, 150))],
    "gthread": ["gthread"],
    "uwsgi": ["uwsgi"],
    "waitress": ["waitress"],
    "uwsgi harakiri": ["uwsgi", "--harakiri", "4"],
    **{name: [name] for name in ("uvicorn wsgi", "WsgiToAsgi", "granian", "hypercorn", "mod_wsgi")},
}


def ask(context, last_id="", query="poll=1", source=None, **arguments):
    environ = {**BROWSER, "QUERY_STRING": query, "HTTP_LAST_EVENT_ID": last_id}
    response = respond(context, environ, "s", source, **arguments)
    if response.status != 200:
        return response.status
    return list(events(httpx.Response(200, headers=response.headers, content=b"".join(response.body))))


@pytest.mark.timeout(SECONDS + 120)
@pytest.mark.parametrize("name", CROWDED)
def test_twenty_readers_of_ten_answers_leave_a_small_server_free(server, name):
    ids, delays = [uuid.uuid4().hex for _ in range(10)], []
    with site(server, "with_flask", *CROWDED[name], env={"LEASE": "15"}) as web:
        web.headers["Connection"] = "close"  # uWSGI closes it without saying so
        workers = {web.post(f"/counting/{each}?to={SECONDS * 10}").text for each in ids}
        readers = [background(read_as_a_browser, web, f"/s/{each}") for each in ids * 2]
        while wait(readers, 0.25).not_done:
            began = time.monotonic()
            workers.add(web.get("/worker").text)
            delays.append(time.monotonic() - began)
    print(f"{len(delays)} other requests, of which the slowest took {max(delays):.3f} s")
    text = "".join(f"{n}," for n in range(SECONDS * 10))
    assert [reader.result() for reader in readers] == [(text, {"state": "done"})] * 20
    assert (len(workers), len(delays) > 3) == (1, True)


def test_a_plain_event_source_polls_a_sync_worker(server, page):
    with site(server, "with_flask", "sync") as web:
        web.post(f"/counting/{(name := uuid.uuid4().hex)}?to=30")
        page.goto(f"{web.base_url}/worker")
        text, opens = page.evaluate(
            """(url) => new Promise((resolve) => {
                let text = "", opens = 0;
                const source = new EventSource(url);
                source.onopen = () => opens++;
                source.onmessage = (event) => (text += event.data);
                source.addEventListener("end", () => (source.close(), resolve([text, opens])));
            })""",
            f"/s/{name}",
        )
    assert (text, opens > 2) == ("".join(f"{n}," for n in range(30)), True)


def test_a_client_that_cannot_reconnect_is_held_past_a_sync_workers_timeout(server, connect):
    source = Steering(server.client)
    with (
        site(server, "with_flask", "sync", "--timeout", "2") as web,
        web.stream("POST", f"/s/{source.id}?start=plain&poll=1") as response,
    ):
        wait_on_redis_clock(connect(), 4.5)
        source.send("a", None)
        assert pairs(response) == [("message", "a"), end("done")]


@pytest.mark.parametrize("name", ["gevent", "gthread", "uvicorn"])
def test_a_stopping_worker_lets_its_followers_go_and_leaves(server, connect, name):
    context, stream_id = connect(key_prefix="resumable-sync"), uuid.uuid4().hex
    context.start(stream_id, source := Feeder("a"))
    with (
        site(server, "with_django", name) as web,
        web.stream("GET", f"/s/{stream_id}", headers={"Accept": "text/event-stream"}) as response,
    ):
        seen = events(response)
        first = next(seen)
        web.process.terminate()
        assert {event.data for event in seen} <= {""}
        web.process.wait(15)  # the grace period is 30 s
    source.end("b")
    assert list(context.resume_existing_stream(stream_id, after=first.id)) == ["b"]


def test_a_client_that_cannot_reconnect_is_told_before_its_worker_is_killed(server, connect):
    connect(key_prefix="resumable-sync").start(stream_id := uuid.uuid4().hex, Feeder())
    with (
        site(server, "with_flask", "gevent", "--graceful-timeout", "3") as web,
        web.stream("GET", f"/s/{stream_id}?format=ai-sdk") as response,
    ):
        web.process.terminate()
        assert "unavailable" in response.read().decode()


@pytest.mark.parametrize("where", ["here", "there"])
@pytest.mark.parametrize("format", ["events", "framed"])
def test_polls_get_each_event_once_and_subscribe_to_nothing(connect, where, format):
    here, there = connect(), connect()
    context, last_id, seen = {"here": here, "there": there}[where], "", []
    pieces = ["data: a\n\nda", "ta: ", "b\n\n"] if format == "framed" else ["a", "", "b"]
    with here.writer("s") as writer:
        for piece in ["", *pieces, ""]:
            writer.write(piece)
            wait_until(lambda: there.info("s").length == writer.offset)
            *got, last = ask(context, last_id, format=format)
            assert (200 <= last.retry <= 300, context.stats().subscriptions) == (True, 0)
            seen, last_id = seen + [event.data for event in got], last.id
    assert (seen, [event.event for event in ask(context, last_id, format=format)]) == (["a", "b"], ["end"])


def test_a_poll_of_the_last_lines_keeps_its_place_though_it_got_nothing(connect):
    context = connect()
    with context.writer("s") as writer:
        writer.write("old\n")
        [first] = ask(context, last_lines=0)
        writer.write("new\n")
        assert ask(context, first.id, last_lines=0)[0].data == "new\n"


def test_a_poll_ends_though_the_source_never_pauses(connect):
    context = connect(max_stream_size=2**40)
    context.start("s", iter(lambda: "x" * 100, None))
    assert background(ask, context).result(60)[-1].retry
    context.delete("s")


def test_a_poll_starts_a_source_when_a_held_request_would_and_counts_as_a_reader(connect):
    context, source = connect(), Feeder("a")
    last_id = ask(context, source=source, unwatched_timeout=1)[-1].id
    context.start("unread", Feeder(), unwatched_timeout=2)
    while context.has_existing_stream("unread") == "running":
        assert ask(context, last_id, source=never)[-1].retry
    assert (source.calls, context.has_existing_stream("s")) == (1, "running")


def test_past_the_limit_only_a_client_that_reconnects_gives_way(child):
    code = f"""
        from resumable_sync.http import respond
        context, browser = connect(max_held_responses=" 1 "), {BROWSER}
        def gives_way(environ=browser, **arguments):
            body = respond(context, environ, "s", heartbeat=0.01, **arguments).body
            bodies.append(body)
            return b"retry:" in next(body) + next(body)

        bodies = []
        context.reserve("s")
        others = [{{}}, {{**browser, "REQUEST_METHOD": "POST"}}]
        say([gives_way(), gives_way(), *map(gives_way, others), gives_way(format="openai")])
        for body in bodies:
            body.close()
        say(gives_way())
    """
    script = child(code)
    assert [script.hear(), script.hear()] == [[False, True, False, False, False], False]


@pytest.mark.parametrize("value", [-1, "many", 1.5, True])
def test_a_wrong_limit_is_named(connect, value):
    with pytest.raises((ValueError, TypeError), match="max_held_responses"):
        connect(max_held_responses=value)


def test_a_poll_parameter_is_read_as_people_type_it_or_refused(connect):
    context = connect()
    context.reserve("s")
    assert (bool(ask(context, query="poll=True")[-1].retry), ask(context, query="poll=often")) == (True, 400)


def test_a_poll_right_after_redis_came_back_empty_asks_again(connect, own_server):
    context = connect(own_server.url, lease=2)
    context.reserve("s")
    ask(context)
    own_server.stop()
    own_server.start()
    assert [(event.id, bool(event.retry)) for event in ask(context, "0123456789ab.5")] == [
        ("0123456789ab.5", True)
    ]
    wait_until(lambda: ask(context, "0123456789ab.5") == 404)


@pytest.mark.parametrize("state", ["failed", "lost"])
def test_a_client_that_was_told_of_a_bad_end_gets_the_new_text_once_there_is_any(connect, state):
    context = connect()
    reader = context.resumable_stream("s", source := Feeder("old"))
    next(reader)
    source.send(KeyError()) if state == "failed" else context.close(0)
    until_error(reader, StreamFailed if state == "failed" else ProducerLost)
    last_id = ask(context)[-1].id
    assert ask(context, last_id) == 204
    list(context.create_new_resumable_stream("s", ["new"]))
    *got, last = ask(context, last_id)
    assert ([(event.event, event.data) for event in got], ask(context, last.id)) == (
        [("reset", "{}"), ("message", "new")],
        204,
    )


def test_a_half_event_that_a_bad_end_dropped_comes_whole_if_the_text_goes_on(connect):
    context = connect()
    until_error(context.resumable_stream("s", Feeder("data: a\n\ndata: b", KeyError())), StreamFailed)
    last_id = ask(context, format="framed")[-1].id
    assert ask(context, last_id, format="framed") == 204
    with context.writer("s", append=True) as writer:
        writer.write("c\n\n")
    assert ask(context, last_id, format="framed")[0].data == "bc"


def test_many_pollers_do_not_starve_a_producer_in_their_worker(server):
    name = uuid.uuid4().hex

    def poll_flat_out():
        while "event: end" not in web.get(f"/s/{name}?poll=1", headers={"Accept": "text/event-stream"}).text:
            pass

    with site(server, "with_flask", "gevent", env={"LEASE": "4"}) as web:
        web.post(f"/counting/{name}?to=30")
        for poller in [background(poll_flat_out) for _ in range(30)]:
            poller.result(100)
        assert pairs(web.get(f"/s/{name}"))[-2:] == [("message", "29,"), end("done")]


def test_a_poll_before_the_first_text_sends_a_position(connect):
    context = connect()
    last_id = ask(context, source=(source := Feeder()), last_lines=1)[-1].id
    source.end("a\n", "b\n")
    list(context.resume_existing_stream("s"))
    assert [event.data for event in ask(context, last_id, last_lines=1)[:-1]] == ["a\n", "b\n"]


def test_polls_get_each_rendered_event_once(connect):
    context, arguments = connect(), {"format": "framed", "render": str}
    with context.writer("s") as writer:
        writer.write("data: a\n\ndata: ")
        [first] = [event for event in ask(context, **arguments) if event.data]
        [empty] = ask(context, first.id, **arguments)
        writer.write("b\n\ndata: c")
    rest = ask(context, empty.id, **arguments)[:-1]
    assert [event.data for event in (first, *rest)] == ["a", "b", "c"]


def test_a_poll_sends_rendered_events_that_a_comment_follows(connect):
    context, arguments = connect(), {"format": "framed", "render": str}
    with context.writer("s") as writer:
        writer.write("data: a\n\n: ping\n\n")
        [event] = [event for event in ask(context, **arguments) if event.data]
        writer.write("data: b\n\n")
    assert [event.data, *(each.data for each in ask(context, event.id, **arguments)[:-1])] == ["a", "b"]


def test_a_polled_producer_does_not_keep_its_text_as_an_unfollowed_one_does(connect, monkeypatch):
    monkeypatch.setattr(send_job, "_UNFOLLOWED_WAIT", 10**9)
    here, there = connect(lease=10**6), connect()
    here.start("s", source := Feeder())
    for text in "abc":
        source.send(text)
        wait_until(lambda text=text: text in [event.data for event in ask(there)])


def test_a_client_that_a_killed_worker_had_shown_more_than_was_stored_gets_the_stored_text_at_a_stop(connect):
    context = connect()
    with context.writer("s") as writer:
        writer.write("ab")
        context.cancel("s")
    life = context.snapshot("s").cursor.partition(".")[0]
    assert [event.event for event in ask(context, f"{life}.2")] == ["end"]
    assert [(event.event, event.data) for event in ask(context, f"{life}.3")] == [
        ("reset", "{}"),
        ("message", "ab"),
        ("end", '{"state": "cancelled"}'),
    ]


def test_that_client_is_still_told_cancelled_if_the_stored_text_is_gone(connect, server, prefix):
    context = connect()
    with context.writer("s") as writer:
        writer.write("ab")
        context.cancel("s")
    life = context.snapshot("s").cursor.partition(".")[0]
    response = respond(context, {"HTTP_LAST_EVENT_ID": f"{life}.3"}, "s")
    server.client.delete(f"{prefix}:{{s}}:log")
    assert b'"cancelled"' in b"".join(response.body)


def test_a_poller_waits_for_an_evicted_stream_to_be_put_back(connect, server, prefix):
    here, there = connect(lease=600), connect(lease=600)
    here.start("s", source := Feeder("a"))
    wait_until(lambda: there.info("s").length)
    last_id = ask(there)[-2].id
    server.client.delete(f"{prefix}:{{s}}:state", f"{prefix}:{{s}}:log")
    assert [bool(event.retry) for event in ask(there, last_id)] == [True]
    assert server.client.pttl(f"{prefix}:{{s}}:state") > 0
    source.end("b")
    wait_until(lambda: there.has_existing_stream("s") == "done")
    assert [event.data for event in ask(there, last_id)] == ["b", '{"state": "done"}']


def test_a_poller_of_a_stream_that_is_never_put_back_is_refused_in_the_end(connect):
    context = connect(lease=0.4)
    assert ask(context) == 404
    wait_until(lambda: ask(context, "0123456789ab.5") == 404)


def test_a_poller_is_told_cancelled_after_a_delete(connect):
    context = connect()
    context.start("s", Feeder())
    last_id = ask(context)[-1].id
    context.delete("s")
    [last] = ask(context, last_id)
    assert ((last.event, last.data), ask(context, last.id)) == (end("cancelled"), 204)


@pytest.mark.parametrize("then", ["done", "cancelled"])
def test_a_client_that_was_told_lost_hears_of_another_ending_of_the_same_text(connect, then):
    context = connect()
    with context.writer("s") as writer:
        writer.write("a")
        context.close(0)
    last_id = ask(context)[-1].id
    assert ask(context, last_id) == 204
    context.recover("s", ["a"]) if then == "done" else context.cancel("s")
    wait_until(lambda: context.has_existing_stream("s") == then)
    [last] = ask(context, last_id)
    assert ((last.event, last.data), ask(context, last.id)) == (end(then), 204)


def test_a_poller_is_not_told_cancelled_for_an_answer_that_was_deleted_once_it_was_done(connect):
    context = connect()
    with context.writer("s"):
        last_id = ask(context)[-1].id
    context.delete("s")
    assert ask(context, last_id) == 404
