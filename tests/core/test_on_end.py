"""`on_end`, `on_stop`, `unwatched_timeout` and `PublicError`, on every back end."""

import queue
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from support.sources import Feeder, take, until_error
from support.waiting import background, wait_on_redis_clock, wait_until

from resumable_sync import (
    ProducerLost,
    PublicError,
    StreamCancelled,
    StreamExists,
    StreamFailed,
    StreamInterrupted,
    current_stream,
)
from resumable_sync._producing import on_end as saves

STOPS = {
    "cancel": ("cancelled", lambda here, there: there.cancel("s")),
    "delete": ("cancelled", lambda here, there: there.delete("s")),
    "takeover": ("lost", lambda here, there: there.writer("s", restart=True).close()),
    "shutdown": ("lost", lambda here, there: here.close(0)),
}


def drain(reader):
    try:
        return list(reader)
    except StreamInterrupted as error:
        return error


@pytest.mark.parametrize("how", ["done", "failed", "cancel", "limit", "shutdown"])
def test_on_end_gets_the_replay_once_before_any_reader_has_the_end(make_context, there, how):
    def save(ending):
        # A message that is published now reaches `there` after any that told of the end.
        there.reserve("later")
        later = there.resume_existing_stream("later")
        make_context().cancel("later")
        until_error(later, StreamCancelled)
        saved.append(ending)

    here, source, saved, boom = (
        make_context(max_stream_size=5, watchdog_interval=0.2),
        Feeder("a", "b"),
        [],
        KeyError(),
    )
    readers = [here.resumable_stream("s", source, on_end=save), there.resume_existing_stream("s")]
    take(readers[0], 2)
    saved_at_end = [background(lambda reader=reader: [drain(reader), len(saved)][1]) for reader in readers]
    if how in STOPS:
        STOPS[how][1](here, there)
    else:
        source.send({"done": None, "failed": boom, "limit": "too long"}[how])
    assert [each.result(15) for each in saved_at_end] == [1, 1]
    [ending], state = saved, {"cancel": "cancelled", "limit": "failed", "shutdown": "lost"}.get(how, how)
    assert (ending.stream_id, ending.state, ending.chunks) == ("s", state, ["a", "b"])
    assert (ending.text, ending.state) == (there.snapshot("s").text, there.has_existing_stream("s"))
    assert (ending.error is boom, ending.error is None) == (how == "failed", state != "failed")


def test_a_cancel_cannot_change_the_ending_that_on_end_was_told(here, there):
    cancelled = []
    assert list(here.resumable_stream("s", ["a"], on_end=lambda _: cancelled.append(there.cancel("s")))) == [
        "a"
    ]
    assert (cancelled, there.has_existing_stream("s")) == ([False], "done")


def test_readers_wait_for_a_slow_on_end_after_a_cancel(connect):
    saved, there = [], connect(watchdog_interval=0.1)
    # That is past the time at which a cancel ends readers of a stream without `on_end`.
    connect().start("s", Feeder(), on_end=lambda ending: saved.append(wait_on_redis_clock(there, 2)))
    there.cancel("s")
    until_error(there.resume_existing_stream("s"), StreamCancelled)
    assert saved


def test_on_end_has_all_of_a_long_text_while_redis_is_down(connect, proxy):
    chunks, source, saved = [f"{n} " for n in range(50_000)], Feeder(), []
    reader = connect(proxy.url).resumable_stream("s", source, on_end=saved.append)
    source.send(*chunks)
    take(reader, len(chunks))
    proxy.cut()
    source.end("z")
    assert list(reader) == ["z"]
    assert [(ending.state, ending.chunks) for ending in saved] == [("done", [*chunks, "z"])]
    proxy.mend()
    assert list(connect().resume_existing_stream("s")) == [*chunks, "z"]


def test_an_on_end_that_raises_or_hangs_leaves_the_ending(connect, stack, caplog):
    context, over = connect(lease=1), threading.Event()
    stack.callback(over.set)
    for name, on_end in {"raises": lambda ending: 1 / 0, "hangs": lambda ending: over.wait()}.items():
        context.start(name, ["a"], on_end=on_end)
        assert list(connect().resume_existing_stream(name)) == ["a"]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("how", STOPS)
def test_on_stop_reaches_a_blocked_source_from_another_thread(make_context, there, how, caplog):
    calls, stopped, endings = [], threading.Event(), queue.Queue()

    def source():
        stream = current_stream()
        stream.on_stop(lambda: 1 / 0)
        stream.on_stop(lambda: (calls.append(threading.get_ident()), stopped.set()))
        yield None
        yield f"{stream.id} {stream.stopped}"
        stopped.wait()
        stream.on_stop(lambda: calls.append(stream.stopped))
        calls.append(threading.get_ident())
        raise ConnectionError

    here = make_context(watchdog_interval=0.2)
    assert next(here.resumable_stream("s", source, on_end=endings.put)) == "s False"
    STOPS[how][1](here, there)
    assert endings.get(timeout=10).state == STOPS[how][0]
    wait_until(lambda: len(calls) == 3 and "ZeroDivisionError" in caplog.text)
    assert calls[1] is True
    assert calls[0] != calls[2]
    assert "ConnectionError" not in caplog.text


def test_on_stop_is_not_called_for_a_source_or_writer_that_ends_by_itself(connect):
    context, calls = connect(), []
    list(context.resumable_stream("s", lambda: current_stream().on_stop(lambda: calls.append("s")) and []))
    for name in ("ended", "stopped"):
        with context.writer(name) as writer:
            writer.on_stop(lambda name=name: calls.append(name))
            with pytest.raises(TypeError, match="function"):
                writer.on_stop("stop")
            if name == "stopped":
                context.cancel(name)
    context.close()
    assert calls == ["stopped"]
    with pytest.raises(RuntimeError, match="inside a source"):
        current_stream()


@pytest.mark.parametrize("where", ["here", "there"])
def test_an_unwatched_stream_is_cancelled_only_once_its_last_reader_has_left(here, there, where):
    here.start("s", Feeder("a"), unwatched_timeout=1)
    with {"here": here, "there": there}[where].resume_existing_stream("s"):
        here.start("unread", Feeder("a"), unwatched_timeout=2)
        wait_until(lambda: there.has_existing_stream("unread") == "cancelled")
        assert there.has_existing_stream("s") == "running"
    left = time.monotonic()
    wait_until(lambda: there.has_existing_stream("s") == "cancelled")
    assert time.monotonic() - left > 0.6  # a reader that polls was last seen a moment before it left


def test_only_a_public_errors_message_reaches_readers(here, there, caplog):
    caplog.set_level("CRITICAL", "resumable_sync")  # pytest-xdist cannot pass on a lone surrogate
    message = "Slow\tdown 😀\n\ud800" + "x" * 2000
    for name, error, expected in (
        ("s", PublicError(message), message[:1000]),
        ("t", KeyError("secret"), None),
    ):
        readers = [here.resumable_stream(name, source := Feeder("a")), there.resume_existing_stream(name)]
        next(readers[1])
        source.send(error)
        for reader in (*readers, there.resume_existing_stream(name)):
            assert until_error(reader, StreamFailed)[1].message == expected
        assert (there.info(name).error, there.info(name).message) == (type(error).__name__, expected)


def test_a_public_errors_subclass_may_have_a_constructor_of_its_own(connect):
    class Quota(PublicError):
        def __init__(self, limit):
            self.limit = limit

        def __str__(self):
            return f"At most {self.limit}."

    class Lazy(PublicError):
        def __init__(self):
            self.message = Path("no str")

    for name, error, expected in (("s", Quota(5), "At most 5."), ("t", Lazy(), "no str")):
        reader = connect().resumable_stream(name, Feeder(error))
        assert background(until_error, reader, StreamFailed).result(10)[1].message == expected


def test_a_callback_that_is_a_generator_is_refused(connect):
    def save(ending):
        yield

    with pytest.raises(TypeError, match="on_end has a yield"):
        connect().start("s", ["a"], on_end=save)


def test_a_lost_producers_text_can_be_saved_from_a_snapshot(here, there):
    assert there.has_existing_stream("s") is None  # which keeps a memory:// server open
    next(here.resumable_stream("s", Feeder("a")))
    here.close(0)
    until_error(there.resume_existing_stream("s"), ProducerLost)
    assert (there.snapshot("s").text, there.snapshot("s").state) == ("a", "lost")


def test_a_sealed_stream_cannot_be_taken_over_and_its_log_is_stored_again(connect, server, prefix):
    def on_end(ending):
        refusals.append(background(partial(connect().writer, restart=True), "s").exception())
        server.client.delete(f"{prefix}:{{s}}:log")

    refusals, context = [], connect()
    context.start("s", ["x" * 30_000] * 40, on_end=on_end)
    wait_until(lambda: not context.stats().producers)
    assert (type(refusals[0]), context.snapshot("s").text) == (StreamExists, "x" * 30_000 * 40)


def test_the_on_end_of_a_stream_that_a_source_started_is_not_inside_that_source(connect):
    def on_end(ending):
        with pytest.raises(RuntimeError):
            current_stream()
        checked.append(True)

    context, checked = connect(), []
    list(context.resumable_stream("outer", lambda: context.resumable_stream("inner", ["a"], on_end=on_end)))
    assert checked


def test_an_unwatched_stream_is_saved(connect):
    endings = queue.Queue()
    connect().start("s", Feeder("a"), on_end=endings.put, unwatched_timeout="0.2")
    ending = endings.get(timeout=10)
    assert (ending.state, ending.text) == ("cancelled", connect().snapshot("s").text)


def test_a_silent_redis_does_not_use_up_the_time_of_on_end(connect, proxy):
    saved, source = [], Feeder("a")
    context = connect(proxy.url, lease=1, redis_timeout=1.5)
    reader = context.resumable_stream(
        "s", source, on_end=lambda ending: saved.append(wait_on_redis_clock(connect(), 0.2))
    )
    proxy.refusing = True
    for link in list(proxy.links):
        link.swallows.add("requests")
    source.end()
    assert (list(reader), len(saved)) == (["a"], 1)


def test_a_stream_that_starts_again_gets_its_whole_time_to_find_a_reader(connect, server, prefix):
    context = connect()
    until_error(context.resumable_stream("s", Feeder(KeyError()), unwatched_timeout=600), StreamFailed)
    server.client.hset(f"{prefix}:{{s}}:state", "watched", 1)  # its last reader came long ago
    context.start("s", Feeder(), unwatched_timeout=600)
    context.start("unread", Feeder(), unwatched_timeout=0.1)
    wait_until(lambda: context.has_existing_stream("unread") == "cancelled")
    assert context.has_existing_stream("s") == "running"


@pytest.mark.parametrize("how", ["cancel", "delete", "close", "limit", "hand over", "run"])
def test_on_end_runs_after_the_finally_of_a_source_that_was_stopped(connect, monkeypatch, how):
    monkeypatch.setattr(saves, "_CLOSE_TIME", 600)
    context, order, go = connect(lease=2400, max_stream_size=5), [], threading.Event()

    def source():
        try:
            yield "a"
            if how in ("limit", "hand over"):
                yield "too long" if how == "limit" else current_stream().hand_over()
            current_stream().on_stop(go.set)
            go.wait()
            yield "b"
        finally:
            wait_until(lambda: context.stats().saving)
            wait_on_redis_clock(connect(), 0.05)  # round trips, in which a save that did not wait would run
            order.append("finally")

    def save(ending):
        order.append("on_end")

    background(lambda: (context.run if how == "run" else context.start)("s", source, on_end=save))
    wait_until(lambda: context.has_existing_stream("s") and context.info("s").length)
    if how not in ("limit", "hand over"):
        context.close(0) if how == "close" else (context.delete if how == "delete" else context.cancel)("s")
    wait_until(lambda: len(order) == 2)
    assert order == ["finally", "on_end"]


def test_on_end_does_not_wait_for_ever_for_a_source_that_is_stuck(connect):
    context, endings = connect(lease=600), []
    next(context.resumable_stream("s", source := Feeder("a"), on_end=endings.append))
    context.cancel("s", wait=True)
    assert (endings[0].text, source.closed.is_set()) == ("a", False)


def test_a_nul_reaches_readers_and_is_replaced_in_the_text_to_save(connect):
    endings = []
    assert list(connect().resumable_stream("s", ["a\0", "é\0"], on_end=endings.append)) == ["a\0", "é\0"]
    assert (endings[0].text, endings[0].chunks) == ("a\ufffdé\ufffd", ["a\0", "é\0"])
