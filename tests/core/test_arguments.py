import asyncio
import pickle
import socket
import threading
import time
import traceback
from datetime import timedelta

import fakeredis
import pytest
import redis
import redis.asyncio
from support.clients import OwnPublisher
from support.processes import free_port
from support.sources import Feeder, never, until_error
from support.waiting import background

import resumable_sync
from resumable_sync import BackendUnavailable, ResumableStreamContext, StreamFailed, Utf16Offset


@pytest.fixture
def context(connect):
    """Has a stream running, which the test must leave unharmed."""
    context, source = connect("memory://"), Feeder("un")
    bystander = context.resumable_stream("bystander", source)
    yield context
    source.end("harmed")
    assert list(bystander) == ["un", "harmed"]


def test_the_url_comes_from_the_environment_as_people_type_it(monkeypatch, server, prefix):
    monkeypatch.setenv("REDIS_URL", " ")
    monkeypatch.delenv("KV_URL", raising=False)
    with pytest.raises(ValueError, match="set REDIS_URL"):
        ResumableStreamContext()
    monkeypatch.setenv("KV_URL", f" {server.url.upper()}\n")
    options = {
        "lease": " 20 ",
        "max_producers": "5",
        "idle_timeout": "None",
        "retention": timedelta(hours=48),
    }
    with ResumableStreamContext(key_prefix=prefix, **options) as context:
        assert list(context.resumable_stream("s", ["abc"])) == ["abc"]
        assert list(context.resume_existing_stream("s", "1")) == ["bc"]
    assert server.client.ttl(f"{prefix}:{{s}}:state") > 47 * 3600  # sentinel_ttl is never below retention
    monkeypatch.setenv("REDIS_URL", "memory://")
    with ResumableStreamContext(key_prefix=prefix) as context:
        assert context.has_existing_stream("s") is None


def test_making_a_context_does_no_io_and_starts_no_thread(proxy):
    before = set(threading.enumerate())
    context = ResumableStreamContext(proxy.url)
    assert context.stats() == resumable_sync.Stats()
    context.close()
    assert set(threading.enumerate()) <= before
    assert proxy.largest == 0


def test_memory_is_shared_by_name_until_its_last_context_closes():
    with ResumableStreamContext("memory://a") as one, ResumableStreamContext("memory://a") as two:
        list(one.resumable_stream("s", ["a"]))
        assert two.has_existing_stream("s") == "done"
        with ResumableStreamContext("memory://b") as other:
            assert other.has_existing_stream("s") is None
    with ResumableStreamContext("memory://a") as later:
        assert later.has_existing_stream("s") is None


def test_memory_is_shared_by_connections_that_open_at_once(connect, monkeypatch):
    database = type(fakeredis.FakeServer().dbs[0])
    make = database.__init__
    monkeypatch.setattr(database, "__init__", lambda *args, **more: time.sleep(0.05) or make(*args, **more))
    for job in [background(connect("memory://").reserve, name) for name in "ab"]:
        job.result(30)
    assert [connect("memory://").has_existing_stream(name) for name in "ab"] == ["pending"] * 2


@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ({"redis": "localhost:6379"}, ValueError, "redis://"),
        ({"redis": "redis://127.0.0.1/abc"}, ValueError, "database"),
        ({"redis": "redis://127.0.0.1?protocol=9"}, ValueError, "parameters"),
        ({"redis": ""}, ValueError, "redis://"),
        ({"redis": 6379}, TypeError, "redis"),
        ({"redis": redis.asyncio.Redis()}, TypeError, "blocking"),
        ({"redis": redis.ConnectionPool()}, TypeError, "client"),
        ({"redis": None, "publisher": redis.Redis()}, TypeError, "redis="),
        ({"redis": None, "publisher": object()}, TypeError, "eval"),
        ({"redis": None, "subscriber": object()}, TypeError, "publisher"),
        ({"publisher": OwnPublisher("redis://127.0.0.1")}, TypeError, "not both"),
        ({"leese": 5}, TypeError, "leese"),
        ({"lease": 0}, ValueError, "lease"),
        ({"lease": float("nan")}, ValueError, "lease"),
        ({"lease": True}, TypeError, "lease"),
        ({"retention": "an hour"}, ValueError, "retention"),
        ({"max_producers": 1.5}, ValueError, "max_producers"),
        ({"key_prefix": "{app}"}, ValueError, "key_prefix"),
        ({"wait_until": 5}, TypeError, "wait_until"),
    ],
)
def test_a_wrong_argument_to_the_context_is_named(arguments, kind, named):
    with pytest.raises(kind, match=named):
        ResumableStreamContext(**{"redis": "memory://", **arguments})


@pytest.mark.parametrize(
    ("call", "kind", "named"),
    [
        (lambda c: c.resumable_stream("", never), ValueError, "stream_id"),
        (lambda c: c.cancel("x" * 513), ValueError, "512"),
        (lambda c: c.has_existing_stream(42), TypeError, "stream_id"),
        (lambda c: c.resumable_stream("s", never, -1), ValueError, "skip_characters"),
        (lambda c: c.resumable_stream("s", never, 10**400), ValueError, "skip_characters"),
        (lambda c: Utf16Offset(-1), ValueError, "Utf16Offset"),
        (lambda c: c.resume_existing_stream("bystander", after="forged"), ValueError, "cursor"),
        (lambda c: c.resume_existing_stream("bystander", after=3), TypeError, "after"),
        (lambda c: c.resume_existing_stream("bystander", 1, after="a" * 12 + ".1"), ValueError, "not both"),
        (lambda c: c.resumable_stream("s", "a bare str"), TypeError, "bare str"),
        (lambda c: c.start("s", never, on_end="save"), TypeError, "on_end must be a function"),
        (lambda c: c.start("s", never, on_end=asyncio.sleep), TypeError, "on_end is async"),
        (lambda c: c.start("s", never, on_ended=print), TypeError, "on_ended"),
        (lambda c: c.start("s", never, unwatched_timeout=0), ValueError, "unwatched_timeout"),
        (lambda c: c.snapshot("bystander", last_lines=-1), ValueError, "last_lines"),
        (lambda c: c.resume_existing_stream("bystander", 1, last_lines=1), ValueError, "not both"),
        (lambda c: c.writer("s", restart=True, append=True), ValueError, "not both"),
        (lambda c: c.list_streams(7), TypeError, "prefix"),
        (lambda c: c.resumable_stream("s", None), TypeError, "make_stream"),
        (lambda c: c.reserve("s", timeout=-1), ValueError, "timeout"),
    ],
)
def test_a_wrong_argument_to_a_method_is_named(context, call, kind, named):
    with pytest.raises(kind, match=named):
        call(context)
    assert context.has_existing_stream("s") is None


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (lambda: "private", "bare str"),
        (lambda: asyncio.sleep(0, "private"), "async iterable"),
        (lambda: None, "NoneType"),
        (lambda: iter([b"private"]), "bytes"),
        (lambda: iter([{"private": 1}]), "json.dumps or resumable_sync.http.sse"),
    ],
)
def test_a_source_that_turns_out_wrong_fails_its_stream(context, source, named):
    _, error = until_error(context.resumable_stream("s", source), StreamFailed)
    assert isinstance(error.__cause__, TypeError)
    assert named in str(error.__cause__)
    assert "private" not in str(error.__cause__)


@pytest.mark.parametrize("silent", [False, True])
def test_an_unreachable_redis_is_reported_within_five_seconds(connect, stack, silent):
    port, source = free_port(), (chunk for chunk in ["kept"])
    if silent:
        stack.enter_context(socket.create_server(("127.0.0.1", port)))
    context = connect(redis.Redis(host="127.0.0.1", port=port, socket_timeout=None))
    began = time.monotonic()
    with pytest.raises(BackendUnavailable):
        context.resumable_stream("s", source)
    assert time.monotonic() - began < 5
    assert list(source) == ["kept"]  # neither run nor closed: the caller can still use it
    assert context.stats().producers == 0


@pytest.mark.parametrize(
    "url", ["redis://user:hunter2/x@127.0.0.1", "redis://:hunter2@127.0.0.1?nope=1", None]
)
def test_errors_hold_no_password(connect, server, url):
    url = url or f"redis://user:hunter2@127.0.0.1:{server.port}"
    with pytest.raises((ValueError, BackendUnavailable)) as caught:
        connect(url).has_existing_stream("s")
    assert "hunter" + "2" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(StreamFailed("s", offset=7)))
    assert (type(error), error.stream_id, error.offset, str(error)) == (
        StreamFailed,
        "s",
        7,
        "stream 's' failed",
    )
