"""`snapshot`, `last_lines`, `append`, and the writer as a text file."""

import contextlib
import io
import itertools
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.sources import take, until_error
from support.waiting import background, wait_until

from resumable_sync import StreamExpired, StreamNotFound, StreamRestarted, Utf16Offset

ids = map(str, itertools.count())
chunk = st.lists(st.sampled_from(["\n", "\r", "a", "😀", "b" * 3000, "c\n" * 20_000]), max_size=4).map(
    "".join
)


@pytest.mark.parametrize("make_context", ["redis"], indirect=True)
@settings(
    derandomize=True, database=None, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck)
)
@given(chunks=st.lists(chunk, max_size=8), count=st.integers(0, 5) | st.just(30_000))
def test_last_lines_is_tail_n(here, there, chunks, count):
    name = next(ids)
    tail = subprocess.run(["tail", "-n", str(count)], input="".join(chunks).encode(), capture_output=True)
    with here.writer(name) as writer:
        writer.writelines(chunks)
        live = here.resume_existing_stream(name, last_lines=count)
    replayed = there.resume_existing_stream(name, last_lines=str(count))
    assert (
        "".join(live)
        == "".join(replayed)
        == there.snapshot(name, last_lines=count).text
        == tail.stdout.decode()
    )


def test_last_lines_reads_no_more_of_a_long_log(connect, own_server):
    context = connect(own_server.url)
    list(context.resumable_stream("s", ("x" * 99 + "\n" for _ in range(100_000))))
    own_server.client.config_resetstat()
    assert len(context.snapshot("s", last_lines=10).text) == 1000
    assert own_server.client.info("stats")["total_net_output_bytes"] < 150_000


def test_a_page_can_follow_from_a_snapshots_cursor(here, there):
    with pytest.raises(StreamNotFound):
        there.snapshot("s")
    here.reserve("s")
    empty = there.snapshot("s")
    with here.writer("s") as writer:
        writer.write("one\n")
        wait_until(lambda: there.snapshot("s").text)
        snapshot = there.snapshot("s", after=empty.cursor)
        writer.write("two\n")
    assert (empty.text, empty.state, snapshot.text, snapshot.state) == ("", "pending", "one\n", "running")
    assert list(there.resume_existing_stream("s", after=snapshot.cursor)) == ["two\n"]
    assert there.snapshot("s", after=snapshot.cursor).text == "two\n"


@pytest.mark.parametrize("released", [True, False])
def test_append_lets_readers_and_cursors_carry_on(here, there, released):
    old = here.writer("s")
    old.write("one😀")
    readers = [context.resume_existing_stream("s") for context in (here, there)]
    assert [next(reader) for reader in readers] == ["one😀"] * 2
    cursor = readers[0].cursor
    if released:
        old.release()
    second = there.writer("s", append=True)
    second.write("two")
    second.release()
    with here.writer("s", append=True) as third:
        third.write("three")
    readers += [there.resume_existing_stream("s", at) for at in (4, Utf16Offset(5))]
    readers.append(there.resume_existing_stream("s", after=cursor))
    assert [list(reader) for reader in readers] == [["two", "three"]] * 5
    assert third.offset == there.info("s").length == 12


def test_a_reader_that_saw_more_than_was_stored_is_never_spliced(connect, proxy):
    here, there = connect(proxy.url), connect()
    old = here.writer("s")
    reader = here.resume_existing_stream("s")
    old.write("stored ")
    wait_until(lambda: there.info("s").length)
    proxy.cut()
    old.write("unsent")
    take(reader, 2)
    with there.writer("s", append=True) as new:
        new.write("something else")
    proxy.mend()
    assert until_error(reader, StreamRestarted)[0] == []
    for position in ({"after": reader.cursor}, {"skip_characters": reader.offset}):
        with pytest.raises(StreamRestarted):
            there.resume_existing_stream("s", **position)
    assert there.snapshot("s").text == "stored something else"


def test_a_writer_is_a_text_file(connect):
    context = connect()
    with context.writer("s") as log, contextlib.redirect_stdout(log):
        assert isinstance(log, io.TextIOBase)
        print(sys.stdout.isatty(), sys.stdout.encoding, log.closed, log.writable(), log.seekable())
        log.writelines(["a\n", "b\n"])
        with pytest.raises(io.UnsupportedOperation):
            log.fileno()
    assert log.closed
    assert context.snapshot("s").text == "False utf-8 False True False\na\nb\n"


@pytest.mark.parametrize("producer_knows", [False, True])
def test_a_snapshot_of_a_running_stream_that_redis_has_forgotten_is_an_error(
    connect, server, prefix, producer_knows
):
    context = connect(lease=1 if producer_knows else 10**6)
    with context.writer("s") as writer:
        writer.write("kept")
        writer.release()
    with context.writer("s", append=True):
        server.client.delete(*server.client.keys(f"{prefix}*"))
        if producer_knows:
            wait_until(lambda: server.client.hget(f"{prefix}:{{s}}:state", "state") == "lost")
        assert type(background(context.snapshot, "s").exception(10)) is StreamExpired


def test_last_lines_reads_a_long_chunk_only_once_on_its_way_back(connect, own_server):
    context = connect(own_server.url)
    with context.writer("s") as log:
        log.writelines(["first\n", "x" * 4_000_000 + "\n", "last\n"])
    before = own_server.client.info("stats")["total_net_output_bytes"]
    assert len(context.snapshot("s", last_lines=2).text) == 4_000_006
    assert own_server.client.info("stats")["total_net_output_bytes"] - before < 14_000_000
