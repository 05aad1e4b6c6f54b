"""Log handlers and callbacks that block must hold up no stream."""

import asyncio
import logging
import threading
from itertools import accumulate

import pytest
import redis
from support.sources import Feeder, until_error
from support.waiting import background, wait_until

from resumable_sync import StreamCancelled, current_stream


@pytest.fixture
def add_handler(stack):
    def add_handler(handler):
        logging.getLogger().addHandler(handler)
        stack.callback(logging.getLogger().removeHandler, handler)

    return add_handler


@pytest.fixture
def hang(stack):
    """Blocks until the test is over."""
    stack.callback((over := threading.Event()).set)
    return lambda *_: over.wait()


def test_a_handler_that_writes_to_a_stream_survives_an_outage(connect, proxy, add_handler):
    context, line, count = connect(proxy.url), "x" * 5000, 2000
    proxy.latency = 0.005
    with context.writer("log") as writer:
        add_handler(logging.StreamHandler(writer))
        # It mostly waits for Redis, and holds the handler's lock as it does.
        job = background(lambda: [logging.getLogger("job").warning(line) for _ in range(count)])
        wait_until(lambda: context.stats().unsent_characters > 400_000)
        proxy.cut()
        wait_until(lambda: context.stats().redis_down)
        proxy.mend()
        job.result(30)
    assert "".join(connect().resume_existing_stream("log")).count(line) == count


def test_a_handler_that_hangs_holds_up_no_stream(connect, proxy, add_handler, hang):
    context, source, handler = connect(proxy.url), Feeder(), logging.Handler()
    handler.handle = hang
    add_handler(handler)
    context.resumable_stream("s", source)
    proxy.cut()
    source.end("a")
    wait_until(lambda: context.stats().redis_down)
    proxy.mend()
    assert background(list, connect().resume_existing_stream("s")).result(10) == ["a"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_handler_that_is_interrupted_costs_only_its_own_record(connect, add_handler):
    context, seen, handler = connect(), [], logging.Handler()

    def interrupted(record):
        seen.append(record.args)
        raise asyncio.CancelledError  # like gevent's `Timeout`, it is no `Exception`

    handler.emit = interrupted
    handler.addFilter(lambda record: "given up" in record.msg)
    for name in "ab":
        context.start(name, Feeder())
    add_handler(handler)
    context.close(0)
    wait_until(lambda: ("a",) in seen and ("b",) in seen)


def test_a_futures_callback_that_hangs_holds_up_no_stream(connect, hang):
    context = connect(wait_until=lambda future: future.add_done_callback(hang))
    for name in "st":
        reader = context.resumable_stream(name, source := Feeder())
        source.end("a")
        assert background(list, reader).result(10) == ["a"]


def test_an_on_stop_that_hangs_holds_up_no_stream_and_no_other_callback(connect, hang):
    context, stopped, endings = connect(), threading.Event(), []

    def source():
        current_stream().on_stop(hang)
        current_stream().on_stop(stopped.set)
        yield "a"
        stopped.wait()

    reader = context.resumable_stream("s", source, on_end=endings.append)
    assert next(reader) == "a"
    connect().cancel("s")
    assert background(until_error, reader, StreamCancelled).result(10)[0] == []
    assert (stopped.wait(10), [ending.state for ending in endings]) == (True, ["cancelled"])
    assert background(list, context.resumable_stream("t", ["b"])).result(10) == ["b"]


def test_a_writer_as_a_handler_cannot_deadlock_with_a_client_that_logs(connect, proxy, add_handler):
    class Provider(redis.CredentialProvider):
        def get_credentials(self):
            logging.getLogger("a.cloud.sdk").warning("signing in")  # on the sender's thread
            return "default", "any"

    context = connect(redis.Redis("127.0.0.1", proxy.port, credential_provider=Provider()), lease=4)
    with context.writer("log") as writer:
        add_handler(handler := logging.StreamHandler(writer))

        def job():
            with handler.lock:  # as `emit` holds it
                proxy.cut()
                proxy.mend()
                writer.writelines(["x" * 40_000] * 500)  # a wait for each would take two minutes
                writer.write("y")

        background(job).result(30)
        # Our own warning about the cut may come first.
        with connect().resume_existing_stream("log", 20_000_000) as rest:
            assert background(any, ("signing in" in text for text in accumulate(rest))).result(30)
        logging.getLogger().removeHandler(handler)
    assert "x" * 20_000_000 + "y" in "".join(connect().resume_existing_stream("log"))


def test_the_standard_librarys_logger_is_left_alone(connect):
    list(connect().resumable_stream("s", ["a"]))
    assert not hasattr(logging.Logger.handle, "__wrapped__")
