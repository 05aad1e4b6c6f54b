"""The contract for failures, cancels, restarts and limits, on every back end."""

import itertools
import time

import pytest
from support.sources import Feeder, never, take, until_error
from support.waiting import background, wait_until

from resumable_sync import (
    BackendUnavailable,
    LimitExceeded,
    ProducerLost,
    StreamCancelled,
    StreamExpired,
    StreamFailed,
    StreamNotFound,
    StreamRestarted,
    Utf16Offset,
)


@pytest.mark.parametrize("chunks", [[], ["a", "b", "c"]])
def test_a_failure_reaches_every_reader_after_the_text(here, there, chunks, caplog):
    source, boom = Feeder(), RuntimeError("boom")
    first, live = here.resumable_stream("s", source), there.resume_existing_stream("s")
    source.send(*chunks, boom)

    got, error = until_error(first, StreamFailed)
    assert (got, error.offset, error.stream_id, error.__cause__) == (chunks, len(chunks), "s", boom)
    assert there.has_existing_stream("s") == "failed"
    assert until_error(live, StreamFailed)[0] == chunks
    assert until_error(there.resume_existing_stream("s"), StreamFailed)[0] == chunks
    assert until_error(live, StreamFailed)[0] == []  # asking again never looks like a clean end
    wait_until(lambda: "RuntimeError: boom" in caplog.text)


def test_a_factory_that_raises_fails_its_stream(here):
    _, error = until_error(here.resumable_stream("s", lambda: 1 / 0), StreamFailed)
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_a_cancel_keeps_all_that_was_shown(here, there):
    def endless():
        try:
            for n in itertools.count():
                time.sleep(0.001)
                yield f"{n} "
        finally:
            closed.append(True)

    closed = []
    first = here.resumable_stream("s", endless)
    shown = take(first, 20)
    assert there.cancel("s") is True
    assert there.has_existing_stream("s") == "cancelled"
    replayed, _ = until_error(there.resume_existing_stream("s"), StreamCancelled)
    assert replayed == shown + until_error(first, StreamCancelled)[0]
    wait_until(lambda: closed)


def test_a_cancel_ends_readers_while_the_source_is_blocked(make_context, there):
    here, source = make_context(watchdog_interval=0.2), Feeder("a")
    readers = [here.resumable_stream("s", source), there.resume_existing_stream("s")]
    assert [next(reader) for reader in readers] == ["a", "a"]
    there.cancel("s")
    assert [until_error(reader, StreamCancelled)[0] for reader in readers] == [[], []]
    assert not source.closed.is_set()
    source.send("too late")
    assert source.closed.wait(10)
    assert until_error(there.resume_existing_stream("s"), StreamCancelled)[0] == ["a"]
    with pytest.raises(StreamCancelled):
        here.create_new_resumable_stream("s", never)


def test_a_cancel_with_nothing_to_stop_is_harmless(here):
    list(here.resumable_stream("done", ["a"]))
    here.resumable_stream("old", Feeder())
    newer = here.resumable_stream("new", source := Feeder())
    assert [here.cancel(name) for name in ("unknown", "done", "old", "old")] == [False, False, True, False]
    source.end("b")
    assert list(newer) == ["b"]
    assert [here.has_existing_stream(name) for name in ("unknown", "done")] == [None, "done"]


def test_delete_stops_and_erases_and_frees_the_id(here, there):
    source = Feeder("a")
    readers = [here.resumable_stream("s", source), there.resume_existing_stream("s")]
    assert [next(reader) for reader in readers] == ["a", "a"]
    cursor = readers[0].cursor
    there.delete("s")
    assert there.has_existing_stream("s") is None
    with pytest.raises(StreamNotFound):
        here.resume_existing_stream("s")
    source.send("b")
    for reader in readers:
        until_error(reader, StreamCancelled)
    source.send("c")
    assert source.closed.wait(10)

    assert list(there.resumable_stream("s", ["new"])) == ["new"]
    with pytest.raises(StreamRestarted):
        here.resume_existing_stream("s", after=cursor)
    here.delete("s")
    here.delete("s")
    assert there.has_existing_stream("s") is None


def test_a_restart_never_joins_two_texts(here, there):
    reader = here.resumable_stream("s", Feeder("old", RuntimeError()))
    at_start = reader.cursor
    until_error(reader, StreamFailed)
    assert list(there.create_new_resumable_stream("s", ["new ", "text"])) == ["new ", "text"]

    for position in ({"after": reader.cursor}, {"skip_characters": 3}, {"skip_characters": Utf16Offset(3)}):
        with pytest.raises(StreamRestarted):
            here.resume_existing_stream("s", **position)
    again = here.resume_existing_stream("s", after=at_start)
    assert next(again) == "new "
    assert list(here.resume_existing_stream("s", after=again.cursor)) == ["text"]


def test_text_outlives_a_short_retention_while_running_then_expires_then_is_forgotten(make_context):
    context, source = make_context(retention=0.5, sentinel_ttl=2), Feeder("a")
    first, witness = context.resumable_stream("s", source), make_context().resume_existing_stream("s")
    next(witness)
    list(context.resumable_stream("clock", ["tick"]))
    wait_until(
        lambda: isinstance(background(context.resume_existing_stream, "clock").exception(), StreamExpired)
    )
    assert context.has_existing_stream("clock") == "done"
    with pytest.raises(StreamExpired):
        context.resumable_stream("clock", never)
    assert next(make_context().resume_existing_stream("s")) == "a"
    source.end()
    list(first)
    wait_until(lambda: context.has_existing_stream("clock") is None)


def test_max_stream_size(make_context):
    context, source = make_context(max_stream_size=5), Feeder("abc", "de", "f")
    chunks, error = until_error(context.resumable_stream("s", source), StreamFailed)
    assert chunks == ["abc", "de"]
    assert isinstance(error.__cause__, LimitExceeded)
    assert "max_stream_size" in str(error.__cause__)
    assert source.closed.wait(10)


def test_max_producers_refuses_only_new_streams(make_context):
    context, source, kept = make_context(max_producers=1), Feeder(), (chunk for chunk in ["b"])
    first = context.resumable_stream("s", source)
    with pytest.raises(LimitExceeded, match="max_producers"):
        context.resumable_stream("t", kept)
    assert context.has_existing_stream("t") is None
    follower = context.resumable_stream("s", never)
    source.end("a")
    assert list(first) == list(follower) == ["a"]
    assert list(context.resumable_stream("t", kept)) == ["b"]


def test_idle_timeout_fails_a_silent_source_but_not_a_writer(make_context):
    context = make_context(idle_timeout=0.2)
    with context.writer("w") as writer:
        _, error = until_error(context.resumable_stream("s", Feeder("a")), StreamFailed)
        assert "idle_timeout" in str(error.__cause__)
        writer.write("still here")
    assert list(context.resume_existing_stream("w")) == ["still here"]


def test_close_waits_then_ends_the_rest_as_lost(here, there):
    quick, endless = Feeder(), Feeder("a")
    here.resumable_stream("quick", quick).close()
    assert next(here.resumable_stream("endless", endless)) == "a"
    there.reserve("reserved")
    waiting = here.resume_existing_stream("reserved")
    closing = background(here.close, 1)
    quick.end("b")
    closing.result(15)

    assert [there.has_existing_stream(name) for name in ("quick", "endless")] == ["done", "lost"]
    assert until_error(there.resume_existing_stream("endless"), ProducerLost)[0] == ["a"]
    until_error(waiting, BackendUnavailable)
    stats = here.stats()
    assert (stats.producers, stats.readers, stats.subscriptions, stats.done, stats.lost) == (0, 0, 0, 1, 1)
    assert list(there.create_new_resumable_stream("endless", ["again"])) == ["again"]


def test_wait_until_gets_a_future_that_is_done_once_the_end_is_stored(make_context, there):
    futures, source = [], Feeder()
    make_context(wait_until=futures.append).resumable_stream("s", source).close()
    [future] = futures
    assert not future.done()
    assert not future.cancel()
    source.end("a")
    assert future.result(10) == there.has_existing_stream("s") == "done"


@pytest.mark.parametrize("ended", [True, False])
def test_a_bare_offset_into_deleted_text_never_reads_the_next_text(here, there, ended):
    reader = here.resumable_stream("s", source := Feeder("Yes, it is safe."))
    next(reader)
    if ended:
        source.end()
        list(reader)
    there.delete("s")
    list(there.create_new_resumable_stream("s", ["No, that's unwise."]))
    for offset in (11, Utf16Offset(11)):
        with pytest.raises(StreamRestarted):
            there.resume_existing_stream("s", offset)


def test_deleting_an_id_that_had_no_text_keeps_bare_offsets_good(here):
    here.reserve("s")
    here.delete("s")
    list(here.resumable_stream("s", ["ab"]))
    assert list(here.resume_existing_stream("s", 1)) == ["b"]


def test_a_delete_from_the_producers_process_is_a_cancel_everywhere(here, there):
    here.resumable_stream("s", Feeder("a"))
    reader = there.resume_existing_stream("s")
    next(reader)
    here.delete("s")
    until_error(reader, StreamCancelled)
