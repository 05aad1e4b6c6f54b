"""During a deploy, workers of an earlier release share one Redis with this one."""

import queue

import pytest
from support.releases import RELEASES, unpack
from support.sources import Feeder, until_error

from resumable_sync import (
    PublicError,
    StreamCancelled,
    StreamFailed,
    StreamInfo,
    StreamRestarted,
    Utf16Offset,
)
from resumable_sync.http import respond

CHUNKS = ["a😀", "\x1f", "\ud800", "long" * 20_000, "z"]


@pytest.fixture(params=RELEASES)
def old(request, child, tmp_path):
    folder = unpack(request.param, tmp_path)
    check = f"import resumable_sync; assert resumable_sync.__file__.startswith({str(folder)!r})"
    return lambda code: child(f"\n        {check}{code}", cwd=folder)


def test_what_an_old_worker_stored_replays(old, connect):
    old(f"""
        context = connect()
        list(context.resumable_stream("done", {CHUNKS!a}))
        with context.writer("failed") as writer:
            writer.write("a")
            writer.__exit__(None, KeyError(), None)
        say()
    """).hear()
    context = connect()
    assert list(context.resume_existing_stream("done")) == CHUNKS
    assert list(context.resume_existing_stream("done", Utf16Offset(3))) == CHUNKS[1:]
    assert until_error(context.resume_existing_stream("failed"), StreamFailed)[0] == ["a"]


def test_each_follows_and_cancels_the_others_streams(old, connect):
    context, source = connect(lease=600, watchdog_interval=600), Feeder()  # so that only messages can tell
    own = context.resumable_stream("new", source)
    worker = old("""
        context = connect(lease=600, watchdog_interval=600)
        reader = context.resume_existing_stream("new")
        with context.writer("old") as writer:
            say()
            for _ in range(3):
                writer.write(next(reader).upper())
            while not writer.cancelled: time.sleep(0.01)
        say(context.cancel("new"))
        try:
            next(reader)
        except StreamCancelled:
            say("cancelled")
    """)
    worker.hear()
    echo = context.resume_existing_stream("old")
    for chunk in "abc":
        source.send(chunk)
        assert next(echo) == chunk.upper()
    assert context.cancel("old")
    until_error(echo, StreamCancelled)
    assert [worker.hear(), worker.hear()] == [True, "cancelled"]
    assert until_error(own, StreamCancelled)[0] == ["a", "b", "c"]


def test_an_old_worker_can_use_an_id_that_was_deleted_here(old, connect):
    context = connect()
    list(context.resumable_stream("s", ["first"]))
    context.delete("s")
    assert old("""
        say([connect().has_existing_stream("s"), *connect().resumable_stream("s", ["second"])])
    """).hear() == [None, "second"]
    with pytest.raises(StreamRestarted):
        context.resume_existing_stream("s", 1)


@pytest.mark.parametrize("old", ["0.1.0"], indirect=True)
def test_details_are_those_of_the_current_life_only(old, connect):
    context = connect()
    until_error(context.resumable_stream("s", Feeder(PublicError("old news"))), StreamFailed)
    old("""
        say(list(connect().create_new_resumable_stream("s", ["ab"])))
    """).hear()
    assert list(context.list_streams()) == [StreamInfo("s", "done", 2, None, None, None, None, None)]


@pytest.mark.parametrize("old", ["0.2.0"], indirect=True)
def test_nothing_is_said_of_an_old_workers_save(old, connect):
    context = connect()
    until_error(context.resumable_stream("s", Feeder(KeyError()), on_end=bool), StreamFailed)
    old("""
        say(list(connect().create_new_resumable_stream("s", ["a"], on_end=lambda ending: 1 / 0)))
    """).hear()
    assert context.info("s").saved is None
    assert b"saved" not in b"".join(respond(context, {}, "s").body)


def test_an_old_worker_hears_of_an_ending_that_was_not_saved(old, connect):
    connect().start("s", source := Feeder("a"), on_end=lambda ending: 1 / 0)
    worker = old("""
        reader = connect(watchdog_interval=600).resume_existing_stream("s")
        say(next(reader))
        say(list(reader))
    """)
    assert worker.hear() == "a"
    source.end("b")
    assert worker.hear() == ["b"]


def test_an_old_worker_follows_and_cancels_a_stream_that_was_recovered_from_it(old, connect):
    context, endings = connect(lease=600), queue.Queue()
    worker = old("""
        context = connect()
        with context.writer("s") as writer:
            writer.write("a")
            context.close(0)
        say()
        hear()
        reader = context.resume_existing_stream("s")
        say([next(reader), next(reader), context.cancel("s")])
    """)
    worker.hear()
    assert context.recover("s", Feeder("a", "b"), on_end=endings.put)
    worker.tell()
    assert worker.hear() == ["a", "b", True]
    ending = endings.get(timeout=10)
    assert (ending.state, ending.text, ending.attempt) == ("cancelled", "ab", 2)
