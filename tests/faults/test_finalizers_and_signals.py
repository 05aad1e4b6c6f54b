"""A finalizer or a signal handler can run in the middle of the library's code, and call it or raise."""

import itertools
import math
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from support.sources import until_error
from support.waiting import background, wait_until

import resumable_sync
from resumable_sync import BackendUnavailable, LimitExceeded, ProducerLost
from resumable_sync._context import engine_of
from resumable_sync._feed import Feed
from resumable_sync._following.state import Step
from resumable_sync._process.threads import Worker
from resumable_sync._producing.state import Event

SOURCE = str(Path(resumable_sync.__file__).parent)


def interruptions():
    """For each point at which Python could interrupt the library: a new id, and a block that does so."""
    reached = True

    @contextmanager
    def interrupted_by(handler):
        def profile(frame, event, called):
            nonlocal reached
            ours = frame.f_code.co_filename.startswith(SOURCE) and threading.get_ident() == caller
            # Python 3.14 reports this call too. No `with` can stand an exception just after it.
            entering = event == "c_return" and called.__name__ == "__enter__"
            if ours and event in ("call", "c_return") and not entering:
                reached = next(points) >= wanted
                if reached:
                    sys.setprofile(None)
                    handler()

        points, caller = itertools.count(), threading.get_ident()  # greenlets share one profile function
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(None)

    for wanted in itertools.count():
        if not reached:
            assert wanted > 3
            return
        reached = False
        yield f"s{wanted}", interrupted_by


def test_a_write_in_the_middle_of_another_is_stored_or_refused(connect):
    here, there, refused = connect(), connect(), []
    for name, interrupted_by in interruptions():
        written = ["a" * 30_000, "b" * 5000, "end"]
        with here.writer(name) as writer:

            def write(writer=writer, written=written):
                try:
                    written.append("c" * writer.write("c" * 5000))
                except RuntimeError as error:
                    refused.append(str(error))

            writer.write(written[0])
            with interrupted_by(write):
                writer.write(written[1])
            writer.write(written[2])
        assert sorted(there.resume_existing_stream(name)) == sorted(written)
    assert "in the middle of another write" in refused[0]


def test_a_writer_that_is_dropped_in_the_middle_of_a_step_ends_its_stream(connect):
    here = connect(lease=600)
    for name, interrupted_by in interruptions():
        writers = [here.writer(name)]
        its_producer = writers[0]._producer
        with interrupted_by(writers.clear):
            its_producer.handle(Event.REDIS_FAILED)
        writers.clear()
        until_error(here.resume_existing_stream(name), ProducerLost)


@pytest.mark.parametrize("call", ["close", "cancel"])
def test_a_finalizer_on_the_senders_thread_does_not_wait_for_that_thread(connect, call):
    context, errors = connect(lease=600, redis_timeout=60), []
    writer, engine = context.writer("s"), engine_of(context)

    def finalizer(answer):
        try:
            writer.close() if call == "close" else context.cancel("other")
        except BackendUnavailable as error:
            errors.append(str(error))

    engine.store.follow(engine.keys("s"), finalizer)
    state = background(context.has_existing_stream, "other")
    assert state.result(10) is None
    wait_until(lambda: writer.closed or errors)
    assert ["finalizer" in error for error in errors] == [True] * (call == "cancel")
    background(writer.close).result(10)
    wait_until(lambda: context.has_existing_stream("s") == "done")


def test_only_a_source_is_paused_and_never_a_writer(connect, monkeypatch):
    """A writer's caller may be a finalizer, a signal handler or an event loop."""
    context, asked = connect(), []
    engine = engine_of(context)
    monkeypatch.setattr(engine.services.runtime, "paced_at", -math.inf)
    monkeypatch.setattr(
        engine.services.throttle, "after_chunk", lambda *_, may_pause: asked.append(may_pause)
    )
    with context.writer("s") as writer:
        writer.write("from its own thread")
        engine.store.follow(engine.keys("s"), lambda _: writer.write("from the sender's"))
        wait_until(lambda: len(asked) == 2)
    context.run("other", ["from a source"])
    assert asked == [False, False, True]


def test_a_generator_that_is_closed_does_not_wait_for_its_writers_end(connect, proxy):
    """The collector may close it in a thread that holds a lock which the sender needs."""
    context = connect(proxy.url, lease=600)

    def job():
        with context.writer("s"):
            yield

    next(steps := job())
    proxy.cut()
    background(steps.close).result(10)
    proxy.mend()
    wait_until(lambda: connect().has_existing_stream("s") == "failed")


class Interrupt(BaseException):
    pass


def interrupt():
    raise Interrupt


def test_a_context_works_after_its_first_call_was_interrupted(connect):
    for name, interrupted_by in interruptions():
        engine_of(context := connect())
        with suppress(Interrupt), interrupted_by(interrupt):
            context.has_existing_stream(name)
        assert background(context.has_existing_stream, name).result(5) is None
        context.close(0)


def test_a_worker_that_is_woken_as_it_ends_goes_on(connect):
    steps, wakes = [], iter([True])
    worker = Worker(engine_of(connect()).services.shared_threads, "test", lambda: steps.append(1))
    worker._wakeup = Mock(close=lambda: next(wakes, False) and worker.wake())
    worker.wake()
    wait_until(lambda: len(steps) == 2)


def test_a_finalizer_on_one_contexts_thread_does_not_wait_for_another(connect, proxy):
    engine, writer, closed = engine_of(connect()), connect(proxy.url, lease=600).writer("s"), []
    proxy.cut()
    engine.store.follow(engine.keys("s"), lambda _: closed.append(writer.close()))
    wait_until(lambda: closed)
    proxy.mend()


def test_a_reader_that_is_closed_in_the_middle_of_a_read_counts_no_text_that_it_kept_back(connect):
    context, text = connect(), ["one", " two"]
    context.run("s", text)
    for _, interrupted_by in interruptions():
        reader = context.resume_existing_stream("s")
        with interrupted_by(reader.close):
            got = "".join(reader)
        assert reader.offset == len(got)


def test_a_reader_gives_no_batch_that_it_has_fetched_while_it_was_being_closed(connect):
    context = connect()
    context.run("s", ["one", " two", " three"])
    for _, interrupted_by in interruptions():
        reader, got, closed_after = context.resume_existing_stream("s"), [], []

        def close(reader=reader, got=got, closed_after=closed_after):
            closed_after.append(len(got))
            reader.close()

        with interrupted_by(close):
            got.extend(reader)
        assert len(got) <= min(closed_after, default=3) + 1  # one may have been on its way


def test_a_reader_that_is_read_in_the_middle_of_its_close_counts_just_what_it_gave(connect):
    context = connect()
    context.run("s", ["one", " two", " three"])
    for _, interrupted_by in interruptions():
        reader = context.resume_existing_stream("s")
        got = [next(reader)]
        with interrupted_by(partial(got.extend, itertools.islice(reader, 1))):
            reader.close()
        assert reader.offset == len("".join(got))


def test_a_reader_that_is_closed_in_the_middle_of_a_read_gives_no_wrong_text(connect):
    context, text = connect(), ["b" * 900_000, "c"]
    with context.writer("s") as writer:
        writer.writelines(text)
        wait_until(lambda: context.info("s").length == writer.offset)
        readers = [context.resume_existing_stream("s") for _ in range(150)]  # each with a page of the log
    for _, interrupted_by in interruptions():
        reader = readers.pop()
        with interrupted_by(reader.close):
            lengths = [len(chunk) for chunk in reader]
        assert lengths in ([], [900_000], [900_000, 1])


@pytest.mark.parametrize("ended", [False, True])
def test_text_that_is_forgotten_in_the_middle_of_a_read_comes_from_the_log(connect, ended):
    context, text = connect(), [letter * 32_768 for letter in "abcdefghijkl"]
    for name, interrupted_by in interruptions():
        with context.writer(name) as writer:
            reader, feed = context.resume_existing_stream(name), writer._producer.feed
            with patch.object(Feed, "forget_before"):
                writer.writelines(text)
            writer.flush()
            wait_until(lambda name=name, feed=feed: context.info(name).length == feed.end)
            if ended:
                writer.close()
            assert next(reader) == text[0]
            with interrupted_by(partial(feed.forget_before, feed.end)):
                step = reader._follower.state.next()
        assert step in ([text[1]], Step.READ_LOG)


def test_a_chunk_that_is_refused_is_not_the_first(connect):
    writer = connect(max_stream_size=1).writer("s")
    with pytest.raises(LimitExceeded):
        writer.write("ab")
    assert not writer._producer.feed.first_chunk_at


def test_a_close_after_a_generators_exit_does_not_make_its_text_done(connect):
    def job(writer):
        with writer:
            yield

    context = connect()
    next(steps := job(writer := context.writer("s")))
    with patch.object(engine_of(context).services.scheduler, "call_at"):  # as if its thread were slow
        steps.close()
    writer.close()
    assert context.has_existing_stream("s") == "failed"


def test_a_release_in_the_middle_of_a_write_does_not_wait_for_the_sender(connect):
    writer = (context := connect(lease=600)).writer("s")

    def release():
        with writer._producer._lock:
            writer.release()

    background(release).result(10)
    wait_until(lambda: context.has_existing_stream("s") == "pending")


def test_a_finalizer_may_write_while_the_sender_holds_the_lock(connect):
    with (context := connect()).writer("s") as writer, writer._producer._lock:
        writer.write("a")
    assert context.snapshot("s").text == "a"


def test_text_is_still_sent_after_a_write_that_was_interrupted_while_arranging_that(connect):
    def interrupted(awaited):
        job.is_arranged = True
        raise KeyboardInterrupt

    with (context := connect(lease=600)).writer("another"):  # a new subscription would also send the text
        connect().cancel("another", wait=True)
    with context.writer("s") as writer:
        job = writer._producer.job
        with patch.object(job, "send_soon", interrupted), pytest.raises(KeyboardInterrupt):
            writer.write("a")
        writer.write("b")
        wait_until(lambda: context.info("s").length == 2)


@pytest.mark.parametrize("how", ["release", "close"])
def test_a_writer_waits_out_an_outage_only_once(connect, own_server, how):
    writer = connect(own_server.url, lease=0.5).writer("s")
    own_server.stop()
    with patch("resumable_sync._producing.writer.logger") as logger, writer:
        getattr(writer, how)()
    assert logger.warning.call_count == 1


def test_a_reader_here_is_still_woken_after_an_interrupted_write(connect):
    context = connect(lease=600)
    for name, interrupted_by in interruptions():
        with context.writer(name) as writer:
            reader, feed = context.resume_existing_stream(name), writer._producer.feed
            first = background(next, reader)
            wait_until(lambda feed=feed: feed.awaited)
            with suppress(Interrupt), interrupted_by(interrupt):
                writer.write("a")
            writer.write("b")
            assert first.result(5) in ("a", "b")


@pytest.mark.parametrize("chunk", ["\ude00", "\ude00 more", "\ude00 and \ud83d", "other"])
def test_an_interrupted_write_keeps_a_chunk_that_waited_for_its_second_half(connect, chunk):
    context = connect()
    for name, interrupted_by in interruptions():
        with context.writer(name) as writer:
            writer.write("accepted \ud83d")
            with suppress(Interrupt), interrupted_by(interrupt):
                writer.write(chunk)
        assert context.snapshot(name).text.count("accepted") == 1


def test_an_interrupted_close_keeps_a_chunk_that_waited_for_its_second_half(connect):
    context = connect()
    for name, interrupted_by in interruptions():
        feed = (writer := context.writer(name))._producer.feed
        writer.write("accepted \ud83d")
        with suppress(Interrupt), interrupted_by(interrupt):
            feed.add_held()
        writer.close()
        assert context.snapshot(name).text.count("accepted") == 1


def test_a_second_close_also_waits_for_the_end_to_be_stored(connect, proxy):
    writer = connect(proxy.url, lease=600).writer("s")
    proxy.cut()
    with patch.object(writer._producer, "wait_until_settled") as wait:
        writer.close()
        writer.close()
    proxy.mend()
    assert wait.call_count == 2


def test_a_finalizer_on_the_sender_may_write_while_another_thread_is_in_a_write(connect):
    with (context := connect()).writer("s") as writer:
        with (producer := writer._producer)._lock:
            producer.yielded_at = 0
            other = background(writer.write, "b")
            wait_until(lambda: producer.yielded_at)
            writer.write("a")
        other.result(5)
    assert sorted(context.snapshot("s").text) == ["a", "b"]


@pytest.mark.parametrize("outer", ["write", "close"])
def test_a_close_in_the_middle_of_a_writers_call_does_not_wait_for_that_call(connect, outer):
    context = connect(lease=600)

    def interrupt_a_call(writer, interrupted_by):
        with interrupted_by(writer.close), suppress(ValueError):
            writer.write("a") if outer == "write" else writer.close()

    for name, interrupted_by in interruptions():
        background(interrupt_a_call, writer := context.writer(name), interrupted_by).result(10)
        writer.close()
        assert context.has_existing_stream(name) == "done"


@pytest.mark.parametrize("refused", ["x", "x\ud83d"])
def test_a_close_that_races_a_write_past_the_limit_keeps_every_earlier_write(connect, refused):
    writer = (context := connect(max_stream_size=10)).writer("s")
    writer.writelines(["12345", "held\ud83d"])
    assert not writer._producer.feed.add(refused)  # its thread has yet to fail the stream
    writer.close()
    assert list(context.resume_existing_stream("s")) == ["12345", "held\ud83d"]


def test_a_close_that_interrupts_a_write_outside_its_lock_has_stored_the_end_when_it_returns(connect):
    writer, states = (context := connect()).writer("s"), []

    def close(**_):
        writer.close()
        states.append(context.has_existing_stream("s"))

    with patch.object(writer._producer.job, "send_soon", close):
        writer.write("a")
    assert states == ["done"]
