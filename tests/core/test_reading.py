"""The contract for starting and reading, on every back end."""

import contextvars
import gc
import re
import threading
import uuid
from collections.abc import Generator

import pytest
from support.sources import Feeder, never, take
from support.waiting import background, wait_until

from resumable_sync import StreamExists, StreamNotFound, StreamState, Utf16Offset

CHUNKS = ["one ", "two ", "three"]


def test_following_at_the_start_in_the_middle_and_after_the_end(here, there):
    source = Feeder()
    first = here.resumable_stream("s", source)
    early = there.resumable_stream("s", never)
    source.send("one ", "", "two ")
    assert take(early, 2) == CHUNKS[:2]
    middle, beside = there.resume_existing_stream("s"), here.resume_existing_stream("s")
    source.end("three")

    assert list(middle) == list(beside) == list(first) == CHUNKS
    assert list(early) == CHUNKS[2:]
    assert list(there.resumable_stream("s", never)) == list(here.resumable_stream("s", never)) == CHUNKS
    assert source.calls == 1


@pytest.mark.parametrize("order", [list, reversed])
def test_followers_can_be_read_in_either_order(here, there, order):
    source = Feeder("one ")
    readers = [here.resumable_stream("s", source), *(there.resume_existing_stream("s") for _ in range(3))]
    source.end("two ", "three")
    assert [list(reader) for reader in order(readers)] == [CHUNKS] * 4


def test_ids_are_separate_whatever_they_hold(here, there):
    ids = ["a", "A", "a ", "a}:log", "{a}", "}{", "%7B", "{", "*", "é😀\ud800\0\r\n", "x" * 512]
    firsts = [here.resumable_stream(stream_id, [stream_id, "!"]) for stream_id in ids]
    assert [list(reader) for reader in firsts] == [[stream_id, "!"] for stream_id in ids]
    assert [list(there.resume_existing_stream(stream_id)) for stream_id in ids] == [[i, "!"] for i in ids]


def test_offsets_live_and_replayed(here, there):
    expected = {
        0: ["a😀b", "cd"],
        1: ["😀b", "cd"],
        3: ["cd"],
        4: ["d"],
        5: [],
        99: [],
        Utf16Offset(2): ["\ude00b", "cd"],
        Utf16Offset(3): ["b", "cd"],
        Utf16Offset(4): ["cd"],
        Utf16Offset(5): ["d"],
        Utf16Offset(6): [],
        Utf16Offset(99): [],
    }

    def attach():
        return [{at: context.resume_existing_stream("s", at) for at in expected} for context in (here, there)]

    source = Feeder()
    first, witness = here.resumable_stream("s", source), there.resume_existing_stream("s")
    groups = attach()
    source.send("a😀b")
    next(witness)
    groups += attach()
    source.end("cd")
    list(first)
    for readers in groups + attach():
        assert {at: list(reader) for at, reader in readers.items()} == expected


def test_a_cursor_resumes_anywhere(here, there):
    source = Feeder("a😀", "b")
    reader = here.resumable_stream("s", source)
    cursors = [reader.cursor]
    assert (next(reader), reader.offset) == ("a😀", 2)
    cursors += reader.cursor, there.resume_existing_stream("s", Utf16Offset(5)).cursor
    source.end("cd")
    list(reader)
    cursors.append(reader.cursor)

    assert all(re.fullmatch(r"[\w.~-]+", cursor) for cursor in cursors)
    resumed = [list(there.resume_existing_stream("s", after=cursor)) for cursor in cursors]
    assert resumed == [["a😀", "b", "cd"], ["b", "cd"], ["d"], []]


def test_the_offset_counts_every_chunk_of_a_replay(here, there):
    list(here.resumable_stream("s", CHUNKS))
    reader = there.resume_existing_stream("s", 1)
    assert [reader.offset, *(reader.offset for _ in reader), reader.offset] == [1, 4, 8, 13, 13]


def test_a_lookup_says_unknown_running_or_done(here, there):
    assert there.has_existing_stream("s") is None
    source = Feeder()
    reader = here.resumable_stream("s", source)
    assert there.has_existing_stream("s") is StreamState.RUNNING
    source.end()
    assert list(reader) == []
    assert there.has_existing_stream("s") == "done"
    assert there.stats().readers == 0
    assert list(there.resume_existing_stream("s")) == []


def test_an_unknown_id_is_never_started_past_its_beginning(here):
    for attempt in (lambda: here.resumable_stream("s", never, 3), lambda: here.resume_existing_stream("s")):
        with pytest.raises(StreamNotFound) as caught:
            attempt()
        assert caught.value.stream_id == "s"
    assert here.has_existing_stream("s") is None


def test_racing_callers_run_one_source(here, there):
    source, line = Feeder(), threading.Barrier(20)

    def call(context):
        line.wait()
        return list(context.resumable_stream("s", source))

    callers = [background(call, context) for context in [here, there] * 10]
    source.end(*CHUNKS)
    assert [caller.result(30) for caller in callers] == [CHUNKS] * 20
    assert source.calls == 1


def test_an_iterable_that_is_not_needed_is_closed(here):
    source = Feeder()
    reader = here.create_new_resumable_stream("s", source)
    unused = [Feeder()() for _ in range(3)]
    here.resumable_stream("s", unused[0])
    with pytest.raises(StreamExists, match="running"):
        here.create_new_resumable_stream("s", unused[1])
    source.end()
    list(reader)
    with pytest.raises(StreamExists, match="done"):
        here.create_new_resumable_stream("s", unused[2])
    assert [generator.gi_frame for generator in unused] == [None] * 3


def test_the_producer_outlasts_readers_that_are_closed_or_dropped(here, there):
    source = Feeder("one ")
    with here.resumable_stream("s", source) as reader:
        assert isinstance(reader, Generator)
        assert reader.send(None) == "one "
    assert list(reader) == []
    unstarted, begun = there.resume_existing_stream("s"), there.resume_existing_stream("s")
    next(begun)
    assert there.stats().readers == 2
    del unstarted, begun
    gc.collect()
    assert here.stats().readers == there.stats().readers == 0
    wait_until(lambda: there.stats().subscriptions == 0)

    source.end("two ", "three")
    assert list(there.resume_existing_stream("s")) == CHUNKS


def test_the_source_runs_in_one_other_thread_under_the_callers_variables(here):
    variable, seen = contextvars.ContextVar("variable"), []

    class Source:
        def __iter__(self):
            note()
            yield "text"

        def close(self):
            note()

    def note():
        seen.append((threading.get_ident(), variable.get()))

    variable.set("the caller's")
    assert list(here.resumable_stream("s", lambda: note() or Source())) == ["text"]
    assert seen == [seen[0]] * 3
    assert seen[0][0] != threading.get_ident()
    assert seen[0][1] == "the caller's"


def test_long_chunks_and_long_streams_keep_their_boundaries(here, there):
    chunks = ["a", "😀\x1f" * 40_000, "b" * 32_768, "c" * 65_536, *map(str, range(40_000)), "\ud800" * 70_001]
    source = Feeder()
    stalled, live = here.resumable_stream("s", source), there.resume_existing_stream("s")
    source.end(*chunks)
    assert list(live) == chunks
    assert list(stalled) == chunks
    assert list(there.resume_existing_stream("s", 50_001)) == [chunks[1][50_000:], *chunks[2:]]
    assert list(there.resume_existing_stream("s", Utf16Offset(75_001))) == [chunks[1][50_000:], *chunks[2:]]


def test_a_uuid_is_its_text_and_a_str_subclass_is_plain_text(here, there):
    class Word(str):
        def __str__(self):
            return "something else"

    stream_id = uuid.uuid4()
    [chunk] = here.resumable_stream(stream_id, [Word("hello")])
    assert [f"{chunk}"] == list(there.resume_existing_stream(str(stream_id))) == ["hello"]


def test_a_snapshot_says_cancelled_only_once_its_text_is_final(connect, proxy):
    here, there = connect(proxy.url, lease=600), connect()
    reader = here.resumable_stream("s", source := Feeder(), on_end=bool)
    proxy.cut()
    source.send("a")
    next(reader)
    there.cancel("s")
    assert (there.snapshot("s").state, there.snapshot("s").text) == ("running", "")
    proxy.mend()
    final = wait_until(lambda: (snapshot := there.snapshot("s")).state == "cancelled" and snapshot)
    assert final.text == "a"
