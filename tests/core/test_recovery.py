"""`recover`, `hand_over` and a response's `recover=`."""

import itertools
import json
import math
import queue
import threading

import flask
import pytest
from support.sources import Feeder, never, take, until_error
from support.waiting import background, wait_until

from resumable_sync import (
    BackendUnavailable,
    ProducerLost,
    PublicError,
    StreamCancelled,
    StreamFailed,
    StreamRestarted,
    current_stream,
)
from resumable_sync._context import engine_of
from resumable_sync._following.feeds import Feeds
from resumable_sync._process import shutdown
from resumable_sync._process.throttle import Throttle
from resumable_sync._producing.launcher import Launcher
from resumable_sync._redis.store import Store
from resumable_sync.http import respond, sse

BROWSER = {"REQUEST_METHOD": "GET", "HTTP_ACCEPT": "text/event-stream"}
POLL = {**BROWSER, "QUERY_STRING": "poll=1"}


def handing_over(*chunks):
    def source():
        yield from chunks
        current_stream().hand_over()

    return source


def leave(context, *chunks, **options):
    """Returns a reader that has been told `lost`."""
    reader = context.create_new_resumable_stream("s", handing_over(*chunks), **options)
    until_error(reader, ProducerLost)
    return reader


def wait_for_end(context):
    return wait_until(lambda: not context.stats().producers and context.info("s"))


def shown(body):
    """Each event's name, or the data of one that has none; the end with its data."""
    fields = [
        dict(line.split(": ", 1) for line in event.split("\n") if line[:1].isalpha())
        for event in b"".join(body).decode().split("\n\n")
    ]
    named = [(each.get("event"), each["data"]) for each in fields if "data" in each]
    return [json.loads(data) if name == "end" else name or data for name, data in named]


@pytest.fixture
def die(server, prefix, connect, proxy):
    """Makes a producer that is cut off from Redis, with its lease run out."""

    def die(begin):
        proxy.mend()
        context = connect(proxy.url, lease=600, retention=0.1)
        begin(context)
        wait_until(lambda: context.info("s") and context.info("s").length)
        proxy.cut()
        server.client.hset(f"{prefix}:{{s}}:state", "deadline", 1)
        wait_until(lambda: connect().has_existing_stream("s") == "lost")

    return die


@pytest.mark.parametrize("chunks", [["ab", "c", "d"], ["a", "bcd"], ["abc", None, "d"]])
def test_a_source_that_repeats_the_text_goes_on_where_readers_are(here, there, chunks):
    def source():
        seen.append((current_stream().earlier_text, current_stream().attempt, current_stream().draining))
        yield from chunks

    endings, seen = [], []
    cursor = leave(here, "a", "bc", on_end=endings.append).cursor
    assert there.recover("s", source, on_end=endings.append) is True
    assert list(here.resume_existing_stream("s", after=cursor)) == ["d"]
    assert [(each.state, each.attempt, each.chunks) for each in endings] == [
        ("lost", 1, ["a", "bc"]),
        ("done", 2, ["a", "bc", "d"]),
    ]
    assert (seen, here.info("s").saved) == ([("abc", 2, False)], True)


@pytest.mark.parametrize("chunks", [["a", "x", "y"], ["a", "b"], []])
def test_a_source_that_differs_or_is_done_sooner_replaces_the_text(here, there, chunks):
    endings, source = [], Feeder()
    cursor = leave(here, "abc").cursor
    there.recover("s", source, on_end=endings.append)
    readers = [context.resume_existing_stream("s", after=cursor) for context in (here, there)]
    source.end(*chunks)
    assert [until_error(reader, StreamRestarted)[0] for reader in readers] == [[], []]
    assert list(here.resume_existing_stream("s")) == chunks == endings[0].chunks


def test_a_source_that_is_done_sooner_is_not_asked_again(connect):
    leave(context := connect(), "a", "b")
    (chunks := queue.Queue()).put("a")
    chunks.put(None)

    class Queued:  # as gevent's queue is: after its end it waits for more
        def __iter__(self):
            return self

        def __next__(self):
            return chunks.get() or next(iter(()))

    assert context.recover("s", Queued)
    wait_until(lambda: context.has_existing_stream("s") == "done")
    assert context.snapshot("s").text == "a"


def test_a_replaced_text_can_be_cancelled_from_elsewhere_by_message(connect):
    here, there = (connect(lease=600, watchdog_interval=600) for _ in "12")
    leave(here, "old")
    here.recover("s", Feeder("new"))
    wait_until(lambda: there.snapshot("s").text == "new")
    there.cancel("s")
    assert wait_for_end(here).state == "cancelled"


def test_an_async_source_is_recovered_by_the_same_rule(child, mode):
    code = """
        async def source():
            stream = current_stream()
            for chunk in ["a", "b", "x"][: stream.attempt] if stream.attempt < 3 else ["new"]:
                yield chunk
            if stream.attempt < 3:
                stream.hand_over()

        context, texts = connect(), []
        context.start("s", source)
        for _ in range(3):
            while context.stats().producers: time.sleep(0.01)
            texts.append(context.snapshot("s").text)
            context.recover("s", source)
        say(texts)
    """
    assert child(code, mode).hear() == ["a", "ab", "new"]


@pytest.mark.parametrize("source", [lambda: 1 / 0, Feeder("a", KeyError())], ids=["at once", "later"])
def test_an_attempt_that_fails_before_it_differs_leaves_the_stored_text(connect, source, caplog):
    context, endings = connect(), []
    leave(context, "abc")
    context.recover("s", source, on_end=endings.append)
    assert until_error(connect().resume_existing_stream("s"), StreamFailed)[0] == ["abc"]
    assert (endings[0].state, endings[0].text) == ("failed", "abc")
    wait_until(lambda: "Stream 's' failed" in caplog.text)


def test_a_long_text_is_recovered_with_its_chunks(connect):
    chunks, endings = ["x" * 100_000, "😀\x1f", *map(str, range(40_000))], []
    leave(context := connect(), *chunks)
    context.recover("s", lambda: [current_stream().earlier_text, "z"], on_end=endings.append)
    assert list(connect().resume_existing_stream("s")) == [*chunks, "z"] == endings[0].chunks


def test_of_many_callers_one_recovers(connect):
    leave(connect(), "a")
    source, contexts = Feeder(), [connect() for _ in range(4)]
    racers = [background(context.recover, "s", source) for context in contexts * 5]
    assert sorted(racer.result(10) for racer in racers) == [False] * 19 + [True]


@pytest.mark.parametrize(
    "state",
    ["unknown", "pending", "ran out", "running", "done", "cancelled", "deleted", "expired", "had on_end"],
)
def test_what_is_left_alone(connect, server, prefix, state):
    context, options = connect(), {} if state == "had on_end" else {"on_end": lambda ending: never()}
    if state in ("pending", "ran out"):
        context.reserve("s", 600 if state == "pending" else 0.001)
        wait_until(lambda: context.has_existing_stream("s") == {"ran out": "lost"}.get(state, state))
    elif state in ("running", "done"):
        context.start("s", Feeder(*[None] * (state == "done")), on_end=bool)
        wait_until(lambda: state == "running" or context.info("s").saved)
    elif state != "unknown":
        leave(context, "a", **{"on_end": bool} if state == "had on_end" else {})
        if state == "expired":
            server.client.delete(f"{prefix}:{{s}}:log")
        elif state != "had on_end":
            {"cancelled": context.cancel, "deleted": context.delete}[state]("s")
    before = context.info("s")
    assert (connect().recover("s", never, **options), context.info("s")) == (False, before)


@pytest.mark.parametrize("state", ["done", "failed", "cancelled", "lost"])
def test_an_ending_that_was_not_saved_is_saved_as_it_is(here, there, state):
    sources = {"done": ["a"], "failed": Feeder("a", PublicError("Sorry.")), "lost": handing_over("a")}
    next(here.resumable_stream("s", sources.get(state, Feeder("a")), on_end=lambda ending: 1 / 0))
    if state == "cancelled":
        there.cancel("s")
    before, told = wait_for_end(here), queue.Queue()
    source = None if state == "lost" else never
    assert there.recover("s", source, on_end=lambda ending: told.put((ending, here.has_existing_stream("s"))))
    ending, meanwhile = told.get(timeout=10)
    assert (ending.state, meanwhile, ending.text, ending.attempt) == (state, state, "a", 1)
    assert getattr(ending.error, "message", None) == before.message
    after = wait_for_end(there)
    assert (before.saved, after.saved, there.recover("s", on_end=bool)) == (False, True, False)
    assert (after.state, after.ended_at, after.error) == (before.state, before.ended_at, before.error)


def test_a_save_is_tried_three_more_times_with_pauses(connect, server, prefix):
    context, key, pauses = connect(), f"{prefix}:{{s}}:state", []
    list(context.resumable_stream("s", ["a"], on_end=lambda ending: 1 / 0))
    while context.recover("s", on_end=lambda ending: 1 / 0):
        wait_for_end(context)
        assert context.recover("s", on_end=bool) is False
        tries = server.client.hget(key, "tries").split(",")
        pauses.append(round((int(tries[4]) / 1000 - server.client.time()[0]) / 60))
        server.client.hset(key, "tries", ",".join([*tries[:4], "0", *tries[5:]]))  # the pause is over
    assert pauses == [1, 10, 0]


def test_a_source_that_always_hands_over_is_recovered_twenty_times(connect):
    context, endings = connect(), []
    leave(context, "a", on_end=endings.append)
    body = respond(context, {}, "s", recover=handing_over("a"), on_end=endings.append).body
    assert shown(body) == ["a", {"state": "lost"}]
    assert ([ending.attempt for ending in endings], context.info("s").saved) == (list(range(1, 22)), True)


def test_a_source_that_kills_its_worker_ends_lost_and_saved_after_three_recoveries(child, connect):
    code = """
        def source():
            yield "a"
            while connect().info("s").length < 1: time.sleep(0.01)
            say(current_stream().attempt)
            os._exit(1)

        context, save = connect(lease=0.5), lambda ending: say([ending.state, ending.text, ending.attempt])
        if context.info("s") is None:
            context.start("s", source, on_end=save)
        else:
            while context.has_existing_stream("s") != "lost": time.sleep(0.01)
            context.recover("s", source, on_end=save)
    """
    heard = []
    for _ in range(5):
        heard.append((worker := child(code)).hear())
        worker.process.wait(15)
    assert heard == [1, 2, 3, 4, ["lost", "a", 4]]
    assert (connect().info("s").saved, connect().recover("s", never, on_end=bool)) == (True, False)


@pytest.mark.parametrize("source", [["a", "b"], None])
def test_a_producer_that_hears_of_its_recovery_calls_no_on_end(connect, die, proxy, source):
    endings, frozen = [], []
    die(lambda context: frozen.append(context) or context.start("s", Feeder("a"), on_end=endings.append))
    (context := connect()).recover("s", source, on_end=endings.append)
    wait_for_end(context)
    proxy.mend()
    wait_until(lambda: frozen[0].stats().superseded)
    assert [(ending.state, ending.attempt) for ending in endings] == [("done", 2) if source else ("lost", 1)]


def test_a_tasks_stream_is_only_saved(connect, die):
    die(lambda context: background(lambda: context.run("s", Feeder("a"), on_end=bool)))
    assert connect().recover("s", never, on_end=(endings := queue.Queue()).put)
    assert endings.get(timeout=10).state == "lost"


def test_a_cancel_wins_until_a_recovery_has_claimed_the_stream(connect):
    context, endings = connect(), queue.Queue()
    leave(context, "a", on_end=bool)
    assert (context.cancel("s"), context.info("s").saved) == (True, False)
    assert context.recover("s", never, on_end=endings.put)
    assert endings.get(timeout=10).state == "cancelled"


def test_a_new_start_counts_on_from_the_last_attempt(connect):
    context, endings = connect(), []
    leave(context, "a")
    context.recover("s", handing_over("a"))
    wait_for_end(context)
    list(
        context.create_new_resumable_stream(
            "s", lambda: [current_stream().earlier_text], on_end=endings.append
        )
    )
    assert (endings[0].attempt, endings[0].text) == (3, "")


@pytest.mark.parametrize("when", ["twice", "after a cancel", "in a task"])
def test_a_wrong_hand_over_is_a_clear_error_and_harms_no_stream(connect, when):
    context, errors = connect(), queue.Queue()

    def source():
        yield "a"
        if when != "in a task":
            current_stream().hand_over() if when == "twice" else context.cancel("s")
        errors.put(background(current_stream().hand_over).exception(10))

    context.run("s", source) if when == "in a task" else context.start("s", source)
    words, state = {"twice": ("already", "lost"), "in a task": ("task", "done")}.get(
        when, ("stopped", "cancelled")
    )
    assert words in str(errors.get(timeout=10))
    assert (wait_for_end(context).state, context.snapshot("s").text) == (state, "a")


def test_a_recovery_with_nothing_to_do_it_with_is_refused(connect):
    context = connect()
    with pytest.raises(ValueError, match="make_stream, an on_end"):
        context.recover("s")
    with pytest.raises(ValueError, match="needs an on_end"):
        respond(context, {}, "s", recover=True)
    with pytest.raises(TypeError, match="recover must be"):
        respond(context, {}, "s", recover=["a"])


@pytest.mark.parametrize(("chunks", "events"), [(["a", "b"], ["a", "b"]), (["x"], ["a", "reset", "x"])])
def test_responses_recover_in_mid_answer_and_none_of_their_clients_is_told_lost(connect, chunks, events):
    go, calls = threading.Event(), itertools.count()

    def first():
        yield "a"
        go.wait()
        current_stream().hand_over()

    def again():
        next(calls)
        return chunks

    contexts = [connect() for _ in range(3)]
    contexts[0].start("s", first)
    bodies = [respond(context, {}, "s", recover=again).body for context in contexts]
    readers = [background(shown, itertools.chain(take(body, 2), body)) for body in bodies]
    go.set()
    assert [reader.result(10) for reader in readers] == [[*events, {"state": "done"}]] * 3
    assert next(calls) == 1


def test_half_an_event_from_one_attempt_is_completed_only_by_the_same_event(connect):
    leave(context := connect(), "data: a\n\ndata: ha")
    body = respond(context, {}, "s", format="framed", recover=lambda: ["data: a\n\ndata: half\n\n"]).body
    assert shown(body) == ["a", "half", {"state": "done"}]


@pytest.mark.parametrize("environ", [{}, {**BROWSER, "QUERY_STRING": "poll=1"}], ids=["held", "poll"])
def test_a_response_recovers_as_it_opens_unless_it_is_head_or_options(connect, environ):
    leave(context := connect(), "a")
    for method in ("HEAD", "OPTIONS"):
        respond(context, {"REQUEST_METHOD": method}, "s", recover=never)
    respond(context, environ, "s", recover=lambda: ["ab"]).body.close()
    assert list(context.resume_existing_stream("s")) == ["a", "b"]


def test_recover_true_only_saves_and_its_client_hears_of_the_end_after_that(connect):
    context, endings = connect(), []
    leave(context, "a", on_end=lambda ending: 1 / 0)
    assert shown(respond(context, {}, "s", recover=True, on_end=endings.append).body) == [
        "a",
        {"state": "lost"},
    ]
    assert [ending.text for ending in endings] == ["a"]


def test_a_response_tries_a_failed_save_again_at_once(connect):
    context, results = connect(), iter([0, 1])
    body = respond(context, {}, "s", ["a"], recover=True, on_end=lambda ending: 1 / next(results)).body
    text, end = shown(body)
    assert (text, end["state"], wait_for_end(context).saved) == ("a", "done", True)


def test_a_worker_that_is_stopping_recovers_nothing_and_sends_its_client_on(child, connect):
    leave(connect(), "a")
    code = f"""
        import signal
        from resumable_sync.http import respond
        context = connect()
        context.info("s")
        ours = signal.signal(signal.SIGTERM, lambda *arguments: ours(*arguments))
        signal.raise_signal(signal.SIGTERM)
        body = b"".join(respond(context, {BROWSER}, "s", recover=lambda: ["b"]).body).decode()
        say([context.recover("s", ["b"]), body[:6], context.has_existing_stream("s")])
    """
    assert child(code).hear() == [False, "retry:", "lost"]


@pytest.mark.parametrize("query", ["", "poll=1"])
@pytest.mark.parametrize("state", ["done", "lost"])
def test_a_browser_hears_of_the_end_only_after_a_save_that_another_request_began(
    connect, stack, state, query
):
    here, there, environ = connect(), connect(), {**BROWSER, "QUERY_STRING": query}
    stack.callback((may_return := threading.Event()).set)
    options = {"recover": True, "on_end": lambda ending: may_return.wait()}
    here.start("s", ["a"] if state == "done" else handing_over("a"), on_end=lambda ending: 1 / 0)
    wait_for_end(here)
    respond(here, environ, "s", **options).body.close()
    assert shown(respond(there, environ, "s", **options).body) == ["a"]
    may_return.set()
    wait_for_end(here)
    assert shown(respond(there, environ, "s", **options).body) == ["a", {"state": state}]


@pytest.mark.parametrize("query", ["", "poll=1"])
def test_a_browser_hears_of_an_unsaved_end_while_redis_is_away(connect, proxy, query):
    context, options = connect(proxy.url), {"recover": True, "on_end": lambda ending: 1 / 0}
    reader = context.resumable_stream("s", source := Feeder("a"), on_end=options["on_end"])
    proxy.cut()
    source.end()
    assert list(reader) == ["a"]
    body = respond(context, {**BROWSER, "QUERY_STRING": query}, "s", **options).body
    assert shown(body) == ["a", {"state": "done", "saved": False}]


def test_a_browser_waits_for_another_requests_save_no_longer_than_a_lease(connect, stack):
    here, there = connect(lease=2), connect(lease=2)
    stack.callback((over := threading.Event()).set)
    leave(here, "a", on_end=lambda ending: 1 / 0)
    assert here.recover("s", on_end=lambda ending: over.wait())
    unsaved = ["a", {"state": "lost", "saved": False}]
    wait_until(lambda: shown(respond(there, BROWSER, "s", recover=True, on_end=bool).body) == unsaved)


@pytest.mark.parametrize(("environ", "last"), [(BROWSER, []), ({}, [{"state": "cancelled", "saved": False}])])
def test_a_worker_that_is_stopping_sends_a_browser_on_to_have_a_stop_saved(
    connect, monkeypatch, environ, last
):
    here, endings, may_return = connect(), queue.Queue(), threading.Event()

    def save(ending):
        endings.put(ending.state)
        may_return.wait(30)

    body = respond(here, environ, "s", handing_over("a"), recover=True, on_end=save).body
    assert endings.get(timeout=10) == "lost"
    monkeypatch.setattr(shutdown, "stopping", lambda: True)
    assert connect().cancel("s")
    may_return.set()
    assert shown(body) == ["a", *last]
    monkeypatch.undo()
    assert shown(respond(connect(), {}, "s", recover=True, on_end=save).body)[1]["state"] == "cancelled"
    assert endings.get(timeout=10) == "cancelled"


@pytest.mark.parametrize("recovers", [False, True])
def test_a_poll_whose_own_source_hands_over_at_once_is_not_told_lost(connect, recovers):
    context = connect(wait_until=lambda ended: ended.result(10))
    if recovers:
        leave(context, "a")
    body = respond(context, POLL, "s", handing_over("a"), recover=handing_over("a")).body
    wait_for_end(context)
    assert shown(body) == ["a"]


@pytest.mark.parametrize("starts", [False, True])
def test_a_save_that_fails_during_a_poll_is_tried_again_by_the_next(connect, starts):
    context, source, divisors = connect(), Feeder("a"), iter([0, 1])
    options = {"recover": True, "on_end": lambda ending: 1 / next(divisors)}
    if not starts:
        context.start("s", source, on_end=options["on_end"])
    body = respond(context, POLL, "s", source if starts else None, **options).body
    source.end()
    wait_for_end(context)
    assert shown(body) == ["a"]
    respond(context, POLL, "s", **options).body.close()
    assert wait_for_end(context).saved


def test_a_poll_is_not_told_lost_when_the_recovery_in_its_way_is_withdrawn(connect, monkeypatch):
    here, there, app = connect(), connect(), flask.Flask(__name__)
    launcher, answers = engine_of(here).launcher, []
    leave(there, "a")
    wait_for_end(there)

    def start_during_a_view_that_fails(*args, **options):
        @app.get("/")
        def view():
            assert there.recover("s", never)
            answers.append(Launcher.start(launcher, *args, **options))
            flask.abort(500)

        background(lambda: app.test_client().get("/").close()).result(10)
        wait_until(lambda: here.has_existing_stream("s") == "lost")
        return answers[0]

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "start", start_during_a_view_that_fails)
        assert shown(respond(here, POLL, "s", recover=never).body) == ["a"]
    assert shown(respond(here, BROWSER, "s", recover=lambda: ["a", "b"]).body) == [
        "a",
        "b",
        {"state": "done"},
    ]


def test_a_browser_is_not_sent_back_for_its_own_save_that_was_withdrawn(connect):
    context, app, bodies = connect(), flask.Flask(__name__), []
    context.run("s", ["a"], on_end=lambda ending: 1 / 0)

    @app.get("/")
    def view():
        bodies.append(respond(context, POLL, "s", recover=True, on_end=bool).body)
        flask.abort(500)

    app.test_client().get("/").close()
    assert shown(*bodies) == ["a", {"state": "done", "saved": False}]


def test_a_poll_hears_that_its_own_save_has_worked_however_soon_that_ends(connect, monkeypatch):
    context, may_return, real = connect(), threading.Event(), Feeds.look_up
    context.run("s", ["a"], on_end=lambda ending: 1 / 0)

    def look_up(*args, **options):
        page = real(*args, **options)
        if context.stats().producers:
            may_return.set()
            wait_until(lambda: not context.stats().producers)
        return page

    monkeypatch.setattr(Feeds, "look_up", look_up)
    body = respond(context, POLL, "s", recover=True, on_end=lambda ending: may_return.wait(10)).body
    assert {"state": "done", "saved": False} not in shown(body)
    assert context.info("s").saved


def test_a_route_with_no_on_end_sends_no_browser_back_for_a_save(connect, monkeypatch):
    context = connect()
    context.run("s", ["a"], on_end=lambda ending: 1 / 0)
    monkeypatch.setattr(shutdown, "stopping", lambda: True)
    assert shown(respond(context, BROWSER, "s", recover=never).body) == [
        "a",
        {"state": "done", "saved": False},
    ]


def test_a_slow_read_of_one_earlier_text_holds_up_no_other(connect, monkeypatch, stack):
    context, reading = connect(), threading.Event()
    stack.callback((over := threading.Event()).set)

    def read_chunks(store, keys, life, length):
        if keys.stream_id == "slow":
            reading.set()
            over.wait()
        return []

    monkeypatch.setattr(Store, "read_chunks", read_chunks)
    background(context.run, "slow", lambda: [current_stream().earlier_text])
    assert reading.wait(10)
    reader = context.resumable_stream("s", lambda: [current_stream().earlier_text, "a"])
    assert background(list, reader).result(10) == ["a"]


def test_a_cancel_during_a_replay_keeps_the_stored_text(connect):
    leave(context := connect(), "abc")
    context.recover("s", source := Feeder("a"))
    assert source.started.wait(10)
    context.cancel("s")
    source.send("differs")
    assert source.closed.wait(10)
    assert until_error(context.resume_existing_stream("s"), StreamCancelled)[0] == ["abc"]


def test_nothing_is_recovered_just_after_an_outage(connect, proxy):
    """Live producers have yet to renew their leases then."""
    leave(connect(), "a")
    context = connect(proxy.url)
    assert context.has_existing_stream("s") == "lost"
    proxy.cut()
    with pytest.raises(BackendUnavailable):
        context.info("s")
    proxy.mend()
    engine_of(context).store.client.failed_at = math.inf  # so that the moment lasts, however slow the machine
    assert shown(respond(context, BROWSER, "s", recover=never).body) == []
    assert (context.recover("s", never), connect().has_existing_stream("s")) == (False, "lost")


def test_a_full_worker_still_serves_an_answer_that_is_not_saved(connect):
    context = connect(max_producers=1)
    context.run("s", ["a"], on_end=lambda ending: 1 / 0)
    with context.writer("other"):
        body = respond(context, {}, "s", recover=True, on_end=bool).body
        assert shown(body) == ["a", {"state": "done", "saved": False}]


def test_a_lost_stream_that_is_being_saved_can_still_be_run_again(connect, stack):
    saver, release = connect(), threading.Event()
    stack.callback(release.set)
    leave(saver, "a", on_end=lambda ending: 1 / 0)
    wait_for_end(saver)
    assert saver.recover("s", on_end=lambda ending: release.wait())
    body = respond(connect(), BROWSER, "s", recover=lambda: ["a", "b"], on_end=bool).body
    assert shown(body) == ["a", "b", {"state": "done"}]


def test_a_save_that_waits_for_its_view_is_not_stopped_for_want_of_readers(connect, server, prefix):
    context, app, endings = connect(lease=1), flask.Flask(__name__), []
    leave(context, "a", on_end=lambda ending: 1 / 0, unwatched_timeout=600)
    wait_for_end(context)
    server.client.hset(sentinel := f"{prefix}:{{s}}:state", "watched", 1)

    @app.get("/")
    def view():
        assert context.recover("s", on_end=endings.append, unwatched_timeout=600)
        claimed_until = server.client.hget(sentinel, "deadline")
        wait_until(lambda: server.client.hget(sentinel, "deadline") != claimed_until)
        return ""

    app.test_client().get("/").close()
    assert (wait_for_end(context).state, [ending.state for ending in endings]) == ("lost", ["lost"])


def test_a_producer_without_an_on_end_that_hears_of_a_recovery_does_not_end_its_readers_cleanly(
    connect, server, prefix
):
    here, there = connect(lease=600), connect()
    reader = here.resumable_stream("s", Feeder("a"))
    wait_until(lambda: there.info("s").length)
    server.client.hset(f"{prefix}:{{s}}:state", "deadline", 1)  # as if it had been paused past its lease
    wait_until(lambda: there.recover("s", on_end=bool))
    until_error(reader, ProducerLost)
    assert here.stats().superseded == 1


def test_an_async_source_that_repeats_its_text_is_never_paused_on_the_event_loop(connect, monkeypatch):
    async def source():
        for chunk in "abc":
            yield chunk

    context, waits = connect(), []
    until_error(context.resumable_stream("s", handing_over("a", "b")), ProducerLost)
    monkeypatch.setattr(Throttle, "after_chunk", lambda *_, may_pause: waits.append(may_pause))
    assert context.recover("s", source)
    assert "".join(context.resume_existing_stream("s")) == "abc"
    assert set(waits) == {False}


@pytest.mark.parametrize("how", ["fails", "hands over", "shutdown"])
def test_an_attempt_that_ends_badly_with_less_text_leaves_the_text_that_it_found(here, there, how):
    def source():
        yield "x"
        go.wait()
        if how == "fails":
            raise KeyError
        current_stream().hand_over()

    endings, go = [], threading.Event()
    leave(here, "ab", "c")
    here.recover("s", source, on_end=endings.append)
    wait_until(lambda: there.snapshot("s").text == "x")
    here.close(0) if how == "shutdown" else go.set()
    state = wait_for_end(here).state
    assert (state, endings[0].chunks) == ("failed" if how == "fails" else "lost", ["ab", "c"])
    assert (there.snapshot("s").text, there.info("s").saved) == ("abc", True)


def test_the_text_is_put_back_whole_under_a_lower_size_limit(connect):
    leave(connect(), "abc", "defghijk", "l")
    endings = []
    (context := connect(max_stream_size=5)).recover("s", Feeder("x", KeyError()), on_end=endings.append)
    assert wait_for_end(context).state == "failed"
    assert (endings[0].text, connect().snapshot("s").text) == ("abcdefghijkl", "abcdefghijkl")


def test_the_text_is_put_back_though_redis_has_not_heard_of_its_replacement(connect, proxy):
    leave(connect(), "abc")
    (context := connect(proxy.url)).recover("s", source := Feeder(), on_end=(endings := queue.Queue()).put)
    proxy.cut()
    source.send("x", KeyError())
    assert endings.get(timeout=20).text == "abc"
    proxy.mend()
    assert (wait_for_end(context).state, connect().snapshot("s").text) == ("failed", "abc")


@pytest.mark.parametrize(("chunks", "state"), [(["xyz", KeyError()], "failed"), (["x"], "cancelled")])
def test_an_attempt_keeps_its_own_text_if_that_is_as_long_or_it_is_cancelled(connect, chunks, state):
    leave(context := connect(), "abc")
    context.recover("s", Feeder(*chunks))
    wait_until(lambda: context.snapshot("s").text == chunks[0])
    if state == "cancelled":
        context.cancel("s")
    assert (wait_for_end(context).state, context.snapshot("s").text) == (state, chunks[0])


@pytest.mark.parametrize("runs_again", [False, True])
@pytest.mark.parametrize(("new", "left"), [("x", ["a😀", "c"]), ("wxyz", ["wxyz"])])
def test_after_a_kill_the_next_recovery_has_the_longer_text(connect, die, proxy, runs_again, new, left):
    def replace(dying):
        dying.recover("s", source, on_end=bool)
        wait_until(lambda: context.snapshot("s").text == new)
        frozen.append(dying)

    context, endings, source, frozen = connect(), [], Feeder(new), []
    leave(context, "a😀", "c")
    die(replace)
    again = (lambda: [current_stream().earlier_text]) if runs_again else None
    assert context.recover("s", again, on_end=endings.append)
    wait_for_end(context)
    source.send("late")
    proxy.mend()
    wait_until(lambda: frozen[0].stats().superseded)
    assert (endings[0].chunks, context.snapshot("s").text) == (left, "".join(left))


@pytest.mark.parametrize("rival", ["delete", "takeover"])
def test_a_recovery_that_a_rival_overtakes_returns_false(connect, monkeypatch, rival):
    def read_after_the_rival(store, *args, **kwargs):
        monkeypatch.undo()
        there.delete("s") if rival == "delete" else there.run("s", ["other"])
        return store.read(*args, **kwargs)

    leave(there := connect(), "abc")
    monkeypatch.setattr(Store, "read", read_after_the_rival)
    assert connect().recover("s", never, on_end=lambda ending: never()) is False


@pytest.mark.parametrize("format", ["ai-sdk", "openai", "anthropic", "ag-ui"])
@pytest.mark.parametrize(("new", "words"), [(["new"], ["new"]), (["old", "more"], ["old", "more"])])
def test_a_client_that_cannot_start_over_is_sent_only_the_text_that_stays(connect, format, new, words):
    context, source = connect(), Feeder()
    leave(context, sse("old"))
    bodies = [
        respond(each, {}, "s", format=format, recover=source, heartbeat=0.01).body
        for each in (context, connect())
    ]
    assert [b"old" in next(body) + next(body) + next(body) for body in bodies] == [False, False]
    source.end(*map(sse, new))
    assert [shown(body) for body in bodies] == [words, words]


def test_a_new_answer_under_an_old_id_never_gets_the_old_ones_text_back(connect, proxy, server, prefix):
    context, endings = connect(), queue.Queue()
    leave(context, "old")
    context.recover("s", Feeder("longer", KeyError()))
    wait_for_end(context)
    connect(proxy.url, lease=600, retention=0.1).start("s", Feeder())
    proxy.cut()
    server.client.hset(f"{prefix}:{{s}}:state", "deadline", 1)
    wait_until(lambda: context.recover("s", on_end=endings.put))
    assert endings.get(timeout=10).text == ""


def test_the_text_stays_held_back_while_one_lost_attempt_follows_another(connect):
    def source():
        return [sse("new")] if current_stream().attempt == 3 else current_stream().hand_over() or []

    leave(context := connect(), sse("old"))
    assert shown(respond(context, {}, "s", format="openai", recover=source).body) == ["new"]


def test_a_count_of_rendered_events_holds_in_the_text_that_a_recovery_keeps(connect):
    context, arguments = connect(), {"format": "openai", "render": lambda chunk: f"data: {chunk}\n\n" * 2}
    life = leave(context, "a").cursor.partition(".")[0]
    environ = {"HTTP_LAST_EVENT_ID": f"{life}.0-1"}
    response = respond(context, environ, "s", recover=lambda: ["a", "b"], **arguments)
    assert (response.status, shown(response.body)) == (200, ["a", "b", "b"])
