"""Every ending reaches `on_end`, or says that it did not."""

import asyncio
import json
import queue
import threading
import tracemalloc

import pytest
from support.sources import Feeder, never, take, until_error
from support.waiting import background, wait_until

from resumable_sync import ProducerLost, StreamCancelled, StreamExists, StreamFailed, current_stream
from resumable_sync._producing.producer import Producer
from resumable_sync.http import respond


class SlowSave:
    """An `on_end` that blocks until the test lets it return."""

    def __init__(self, stack):
        self.told, self.may_return = queue.Queue(), threading.Event()
        stack.callback(self.may_return.set)

    def __call__(self, ending):
        self.told.put(ending)
        self.may_return.wait()


@pytest.fixture
def save(stack):
    return SlowSave(stack)


def end_event(body):
    return json.loads(b"".join(body).partition(b"event: end\ndata: ")[2].splitlines()[0])


@pytest.mark.parametrize(("options", "most"), [({}, 10), ({"max_on_end_calls": " 3 "}, 3)])
def test_a_burst_of_endings_is_saved_a_few_at_a_time_while_other_streams_run(connect, save, options, most):
    context, other = connect(**options), connect()
    for n in range(50):
        context.start(str(n), ["a"], on_end=save)
    wait_until(lambda: context.stats().saving == 50 and save.told.qsize() >= most)
    context.start("bystander", ["b"])
    assert list(other.resume_existing_stream("bystander")) == ["b"]
    assert (save.told.qsize(), other.info("49").saved) == (most, None)
    save.may_return.set()
    context.close()
    assert [other.info(str(n)).saved for n in range(50)] == [True] * 50


@pytest.mark.parametrize("value", [0, -1, "many", 1.5])
def test_a_wrong_limit_is_named(connect, value):
    with pytest.raises(ValueError, match="max_on_end_calls"):
        connect(max_on_end_calls=value)


def test_a_call_that_hangs_stops_counting_after_a_lease(connect, save):
    context, saved = connect(lease=1, max_on_end_calls=1), queue.Queue()
    context.start("hangs", ["a"], on_end=save)
    save.told.get(timeout=10)
    context.start("next", ["b"], on_end=saved.put)
    assert saved.get(timeout=10).text == "b"


def test_a_slow_start_of_callbacks_threads_holds_up_no_stream(connect, monkeypatch, stack):
    context, starting, over = connect(), threading.Event(), threading.Event()
    stack.callback(over.set)
    real = threading.Thread.start

    def start(thread):
        if thread.name.endswith("callback"):
            starting.set()
            over.wait()
        real(thread)

    def source():
        current_stream().on_stop(starting.set)
        yield from Feeder("a")()

    monkeypatch.setattr(threading.Thread, "start", start)
    next(context.resumable_stream("s", source, on_end=bool))
    connect().cancel("s")
    assert starting.wait(10)
    assert background(lambda: list(context.resumable_stream("t", ["b"]))).result(4) == ["b"]


def cancelled(ending):
    raise asyncio.CancelledError  # which is no `Exception`


passed_on = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


@passed_on
@pytest.mark.parametrize(
    ("on_end", "saved"), [(None, None), (bool, True), (lambda _: 1 / 0, False), (cancelled, False)]
)
def test_every_reader_and_the_operator_learn_how_the_save_went(here, there, on_end, saved):
    here.start("s", source := Feeder("a"), on_end=on_end)
    bodies = [respond(context, {}, "s").body for context in (here, there)]
    assert there.info("s").saved is None
    source.end()
    expected = {"state": "done", "saved": False} if saved is False else {"state": "done"}
    assert [end_event(body) for body in bodies] == [expected] * 2
    assert end_event(respond(there, {}, "s").body) == expected
    assert (there.info("s").saved, here.stats().unsaved) == (saved, saved is False)


@passed_on
def test_a_save_that_is_cut_by_more_than_an_exception_is_logged_by_id(connect, caplog):
    assert list(connect().resumable_stream("s", ["a"], on_end=cancelled)) == ["a"]
    assert "on_end of stream 's' failed" in caplog.text


def test_a_save_that_outlasts_the_readers_wait_is_reported_when_it_returns(connect, save):
    here, there = connect(lease=1), connect(watchdog_interval=0.1)
    here.start("s", ["a"], on_end=save)
    for context in (here, there):
        assert end_event(respond(context, {}, "s").body) == {"state": "done", "saved": False}
    there.reserve("clock", timeout=1.5)
    until_error(there.resume_existing_stream("clock"), ProducerLost)
    assert (there.info("s").state, there.info("s").saved) == ("done", None)
    save.may_return.set()
    wait_until(lambda: there.info("s").saved)
    assert end_event(respond(there, {}, "s").body) == {"state": "done"}


@pytest.mark.parametrize("where", ["here", "there"])
@pytest.mark.parametrize("ended", [False, True])
def test_a_cancel_can_wait_for_the_save(here, there, save, where, ended):
    next(here.resumable_stream("s", source := Feeder("a"), on_end=save))
    if ended:
        source.end()
        wait_until(save.told.qsize)
    context = {"here": here, "there": there}[where]
    stopping = background(lambda: (context.cancel("s", wait=True), there.info("s").saved))
    wait_until(lambda: save.told.qsize() and context.stats().readers)
    save.may_return.set()
    assert stopping.result(10) == (not ended, True)
    assert [context.cancel(name, wait=True) for name in ("s", "unknown")] == [False, False]


def test_a_cancel_wins_while_a_lost_stream_is_being_saved(connect, save):
    here, there = connect(), connect()
    next(here.resumable_stream("s", Feeder("a"), on_end=save))
    reader, closing = there.resume_existing_stream("s"), background(here.close, 0)
    assert save.told.get(timeout=10).state == "lost"
    assert there.cancel("s") is True
    save.may_return.set()
    closing.result(10)
    assert until_error(reader, StreamCancelled)[0] == ["a"]
    assert (there.info("s").state, there.info("s").saved, here.stats().unsaved) == ("cancelled", False, 1)


def test_a_stream_that_cancelled_itself_cannot_be_taken_over_during_its_save(connect, save):
    connect().start("s", Feeder("a"), on_end=save, unwatched_timeout=0.1)
    save.told.get(timeout=10)
    with pytest.raises(StreamCancelled):
        connect().writer("s", restart=True)
    save.may_return.set()


def test_close_waits_while_saves_finish_and_logs_each_one_that_it_cuts(connect, save, caplog):
    context = connect(lease=1, max_on_end_calls=1)
    context.start("hangs", Feeder("a"), on_end=save)
    context.close(0)
    wait_until(lambda: "Stream 'hangs' was not saved" in caplog.text)
    assert (connect().info("hangs").state, connect().info("hangs").saved) == ("lost", False)


@pytest.mark.parametrize("state", ["done", "failed", "cancelled", "lost"])
def test_the_ending_that_on_end_was_told_outlasts_its_process(child, connect, mode, state):
    producer = child(
        f"""
        def source():
            yield "a"
            if {state == "failed"}:
                raise PublicError("Sorry.")
            if {state != "done"}:
                time.sleep(600)

        context = connect(lease=1)
        next(context.resumable_stream("s", source, on_end=lambda end: (say(end.state), time.sleep(600))))
        if {state == "cancelled"}:
            context.cancel("s")
        context.close({0 if state == "lost" else 600})
        """,
        mode,
    )
    assert producer.hear() == state
    producer.process.kill()
    context, message = connect(watchdog_interval=0.1), {"message": "Sorry."} if state == "failed" else {}
    assert end_event(respond(context, {}, "s").body) == {"state": state, "saved": False, **message}
    wait_until(lambda: context.info("s").saved is False)
    assert context.cancel("s") is (state == "lost")
    if state == "done":
        with pytest.raises(StreamExists):
            context.start("s", never)


def test_the_text_that_waits_for_on_end_takes_little_more_memory_than_its_size(connect, stack):
    context, endings, source = connect(), queue.Queue(), Feeder()

    def chunks():
        yield from (f"{n % 10_000:04}" for n in range(200_000))
        yield from source()

    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    context.start("s", chunks, on_end=endings.put)
    wait_until(lambda: source.started.is_set() and not context.stats().unsent_characters, 60)
    assert tracemalloc.get_traced_memory()[0] < 4_000_000  # as strings, these chunks take 12 MB
    source.end()
    ending = endings.get(timeout=10)
    assert ending.chunks == [f"{n % 10_000:04}" for n in range(200_000)]
    assert ending.text == "".join(ending.chunks)


@pytest.mark.parametrize(
    ("given", "chunks"),
    [
        (["Hi \ud83d", "\ude00!"], ["Hi 😀", "!"]),
        (["\ud83d", None, "", "\ude00\ud83d", "\ude01"], ["😀", "😁"]),
        (["a\ud83d\ude00b"], ["a😀b"]),
        (["a\ud83d", "b", "\ude00"], ["a\ud83d", "b", "\ude00"]),
        (["a", "b\ud83d"], ["a", "b\ud83d"]),
    ],
    ids=ascii,
)
def test_a_character_that_was_cut_in_two_is_joined_and_the_text_can_always_be_stored(connect, given, chunks):
    context, endings = connect(), []
    assert list(context.resumable_stream("s", given, on_end=endings.append)) == chunks
    with context.writer("w") as writer:
        writer.writelines(filter(None, given))
    assert [list(connect().resume_existing_stream(name)) for name in "sw"] == [chunks] * 2
    assert endings[0].chunks == chunks
    assert endings[0].text.encode().decode() == "".join(chunks).translate({0xD83D: 0xFFFD, 0xDE00: 0xFFFD})


def test_a_stop_between_two_halves_leaves_no_half(connect):
    context, source = connect(), Feeder("a", "\ud83d")
    reader = context.resumable_stream("s", source)
    take(reader, 1)
    context.cancel("s")
    assert until_error(reader, StreamCancelled)[0] == []


def test_a_held_half_is_added_once_when_two_threads_close_a_writer(connect, monkeypatch):
    writer, handle = (context := connect()).writer("s"), Producer.handle

    def close_first(producer, *args):
        monkeypatch.undo()
        writer.close()
        return handle(producer, *args)

    writer.write("a\ud83d")
    monkeypatch.setattr(Producer, "handle", close_first)
    writer.close()
    assert list(context.resume_existing_stream("s")) == ["a\ud83d"]


def test_a_half_that_is_written_as_a_writer_closes_is_not_dropped_from_a_done_text(connect, monkeypatch):
    writer, handle = (context := connect()).writer("s"), Producer.handle

    def write_first(producer, *args):
        monkeypatch.undo()
        assert producer.add(["b\ud83d"], "writer")  # as a write does that began before the close
        return handle(producer, *args)

    writer.write("a")
    monkeypatch.setattr(Producer, "handle", write_first)
    writer.close()
    snapshot = context.snapshot("s")
    assert (snapshot.state, snapshot.text) == ("done", "ab\ud83d")


def test_a_character_that_comes_in_halves_counts_once_against_the_size_limit(connect):
    assert list(connect(max_stream_size=2).resumable_stream("s", ["a\ud83d", "\ude00"])) == ["a\U0001f600"]


def test_a_half_past_the_size_limit_fails_the_stream(connect):
    assert until_error(connect(max_stream_size=1).resumable_stream("s", ["a", "\ud83d"]), StreamFailed)[
        0
    ] == ["a"]


def test_a_save_that_waits_for_its_turn_is_told_of_a_delete(connect, save):
    context, endings = connect(max_on_end_calls=1), queue.Queue()
    context.start("first", ["a"], on_end=save)
    save.told.get(timeout=10)
    context.start("s", ["b"], on_end=endings.put)
    wait_until(lambda: connect().info("s").length)
    context.has_existing_stream("s")  # which is answered after the seal
    context.delete("s")
    save.may_return.set()
    assert endings.get(timeout=10).state == "cancelled"
