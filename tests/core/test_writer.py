"""The contract for reservations and writers, on every back end."""

import gc
import logging
import subprocess
import sys

import pytest
from support.sources import never, until_error
from support.waiting import background, wait_until

from resumable_sync import (
    LimitExceeded,
    ProducerLost,
    StreamCancelled,
    StreamExists,
    StreamFailed,
    StreamRestarted,
    StreamSuperseded,
)


def test_readers_of_a_reservation_wait_for_its_writer(here, there):
    there.reserve("s")
    assert here.has_existing_stream("s") == "pending"
    with pytest.raises(StreamExists):
        here.reserve("s")
    readers = [there.resumable_stream("s", never), here.resume_existing_stream("s", 1)]
    with here.writer("s") as writer:
        assert (writer.write("ab"), writer.write(""), writer.offset) == (2, 0, 2)
    assert there.has_existing_stream("s") == "done"
    assert [list(reader) for reader in readers] == [["ab"], ["b"]]
    with pytest.raises(ValueError, match="closed"):
        writer.write("more")
    with pytest.raises(StreamExists):
        here.writer("s", restart=True)


def test_an_unclaimed_reservation_is_lost_but_can_be_claimed(make_context):
    context = make_context(watchdog_interval=0.1)
    context.reserve("s", timeout=0.2)
    until_error(context.resume_existing_stream("s"), ProducerLost)
    assert context.has_existing_stream("s") == "lost"
    with context.writer("s") as writer:
        writer.write("late")
    assert list(context.resume_existing_stream("s")) == ["late"]


def test_a_cancelled_reservation_never_starts(here, there):
    here.reserve("s")
    reader = here.resume_existing_stream("s")
    assert there.cancel("s")
    until_error(reader, StreamCancelled)
    for attempt in (
        lambda: here.writer("s", restart=True),
        lambda: here.create_new_resumable_stream("s", never),
    ):
        with pytest.raises(StreamCancelled):
            attempt()


def test_an_exception_in_the_block_fails_the_stream(here, there):
    with pytest.raises(KeyError), here.writer("s") as writer:
        writer.write("a")
        raise KeyError
    assert until_error(there.resume_existing_stream("s"), StreamFailed)[0] == ["a"]
    with pytest.raises(StreamExists, match="failed"):
        here.writer("s")


def test_a_writer_learns_of_a_cancel(here, there):
    with here.writer("s") as writer:
        writer.write("a")
        assert not writer.cancelled
        there.cancel("s")
        wait_until(lambda: writer.cancelled)
        with pytest.raises(StreamCancelled):
            writer.write("b")
    assert until_error(there.resume_existing_stream("s"), StreamCancelled)[0] == ["a"]


def test_a_takeover_fences_the_old_writer(here, there):
    with here.writer("s") as old:
        old.write("old")
        begun = [context.resume_existing_stream("s") for context in (here, there)]
        assert [next(reader) for reader in begun] == ["old", "old"]
        unbegun = there.resume_existing_stream("s")
        with pytest.raises(StreamExists, match="running"):
            there.writer("s")
        new = there.writer("s", restart=True)
        with pytest.raises(StreamSuperseded):
            wait_until(lambda: not old.write("stale"))
    assert there.has_existing_stream("s") == "running"
    with new:
        new.write("new")
    for reader in begun:
        assert set(until_error(reader, StreamRestarted)[0]) <= {"stale"}
    assert list(unbegun) == list(here.resume_existing_stream("s")) == ["new"]


def test_a_release_before_any_text_is_invisible(here, there):
    with here.writer("s") as writer:
        readers = [context.resume_existing_stream("s", at) for context in (here, there) for at in (0, 1)]
        writer.release()
    assert there.has_existing_stream("s") == "pending"
    with there.writer("s") as writer:
        writer.write("ab")
    assert [list(reader) for reader in readers] == [["ab"], ["b"]] * 2


def test_a_release_after_text_keeps_readers_waiting_until_the_restart(here, there):
    with here.writer("s") as writer:
        readers = [context.resume_existing_stream("s") for context in (here, there)]
        writer.write("first")
        writer.release()
    assert [next(reader) for reader in readers] == ["first", "first"]
    endings = [background(until_error, reader, StreamRestarted) for reader in readers]
    with pytest.raises(StreamExists):
        here.writer("s")
    with here.writer("s", restart=True) as writer:
        writer.write("second")
    assert [ending.result(10)[0] for ending in endings] == [[], []]


def test_many_threads_share_a_writer(here, there):
    def write(name):
        for n in range(3000):
            writer.write(f"{name}{n}")

    with here.writer("s") as writer:
        for thread in [background(write, name) for name in "abcd"]:
            thread.result(30)
    chunks = list(there.resume_existing_stream("s"))
    for name in "abcd":
        assert [chunk for chunk in chunks if chunk[0] == name] == [f"{name}{n}" for n in range(3000)]
    assert writer.offset == len("".join(chunks))


def test_a_writer_works_as_a_file(here):
    logger = logging.Logger("job")
    with here.writer("s") as writer:
        print("printed", 1, file=writer, flush=True)
        logger.addHandler(logging.StreamHandler(writer))
        logger.warning("logged")
        command = [sys.executable, "-c", "print('from a child')"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                writer.write(line)
        with pytest.raises(TypeError, match="bytes"):
            writer.write(b"bytes")
    assert "".join(here.resume_existing_stream("s")) == "printed 1\nlogged\nfrom a child\n"


def test_a_writer_past_max_stream_size_fails_its_stream(make_context):
    context = make_context(max_stream_size=2)
    with context.writer("s") as writer:
        writer.write("ab")
        with pytest.raises(LimitExceeded):
            writer.write("c")
    assert until_error(context.resume_existing_stream("s"), StreamFailed)[0] == ["ab"]


def test_a_dropped_writer_is_lost(here, there):
    here.writer("s").write("a")
    gc.collect()
    assert until_error(there.resume_existing_stream("s"), ProducerLost)[0] == ["a"]
