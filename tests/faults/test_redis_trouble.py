"""A Redis that is slow, away, full, read-only or forgetful."""

import contextlib
import gc
import logging
import signal
import time

import pytest
from support.processes import free_port
from support.servers import Server
from support.sources import Feeder, never, take, until_error
from support.waiting import background, wait_on_redis_clock, wait_until

from resumable_sync import (
    BackendUnavailable,
    LimitExceeded,
    ProducerLost,
    StreamCancelled,
    StreamExpired,
    StreamFailed,
    StreamRestarted,
    StreamSuperseded,
)
from resumable_sync._following.feeds import Feeds
from resumable_sync._following.remote import RemoteFeed, Watchdog
from resumable_sync._process.threads import ThreadGroup
from resumable_sync._producing import outbox
from resumable_sync._producing.outbox import Outbox
from resumable_sync._redis.store import Store
from resumable_sync.http import respond


def test_every_script_is_safe_when_its_reply_is_lost(connect, proxy):
    """Each command runs, its connection is cut before the reply, and only the second try is answered."""
    seen = set()

    def cut_first_try(command):
        key = tuple(command)
        seen.symmetric_difference_update({key})
        return command[0] == b"EVALSHA" and key in seen

    warm = connect()
    warm.reserve("warm"), warm.cancel("warm"), warm.delete("warm"), list(warm.resumable_stream("warm", ["x"]))
    proxy.on_command = cut_first_try
    context, source = connect(proxy.url), Feeder("a")
    context.reserve("s")
    first = context.create_new_resumable_stream("s", source)
    other = connect().resume_existing_stream("s")
    assert next(other) == "a"
    source.end("b")
    assert list(first) == ["a", *other] == list(connect().resume_existing_stream("s")) == ["a", "b"]
    context.reserve("t")
    assert context.cancel("t") is True


@pytest.mark.parametrize("count", [0, 1, 10])
def test_latency_slows_neither_the_source_nor_its_reader(connect, proxy, count):
    commands = []
    proxy.latency, proxy.on_command = 0.02, lambda command: commands.append(command[0])
    source, tokens = Feeder(), [f"{n} " for n in range(1000)]
    first, other = connect(proxy.url).resumable_stream("s", source), connect()
    followers = [other.resume_existing_stream("s") for _ in range(count)]
    for token in tokens:  # each is asked for only once the one before has arrived
        source.send(token)
        assert next(first) == token
    assert [take(follower, 1000) for follower in followers] == [
        tokens
    ] * count  # sent though the source pauses
    assert len(commands) < 250


@pytest.mark.slow
def test_a_resume_survives_a_second_and_a_half_of_latency(connect, proxy):
    list(connect().resumable_stream("s", ["a"]))
    list(connect().resume_existing_stream("s"))
    proxy.latency = 1.5
    assert list(connect(proxy.url).resume_existing_stream("s")) == ["a"]


def test_a_resume_survives_a_request_that_is_swallowed(connect, proxy):
    list(connect().resumable_stream("s", ["a"]))
    context = connect(proxy.url, lease=2)
    context.has_existing_stream("s")
    [link] = proxy.links
    link.swallows.add("requests")
    assert list(context.resume_existing_stream("s")) == ["a"]


def test_an_outage_costs_only_delay_and_is_logged_once(connect, proxy, caplog):
    source, here = Feeder("a"), connect(proxy.url)
    first, other = here.resumable_stream("s", source), connect().resume_existing_stream("s")
    assert next(first) == next(other) == "a"
    proxy.cut()
    source.send("private")
    assert next(first) == "private"
    assert take(here.resumable_stream("s", never), 2) == ["a", "private"]
    wait_until(lambda: here.stats().redis_down and here.stats().unsent_characters >= 7)
    source.end()
    assert list(first) == []
    proxy.mend()
    assert list(other) == ["private"]
    wait_until(lambda: len(caplog.records) == 2 and not here.stats().producers)
    assert [record.getMessage()[:20] for record in caplog.records] == [
        "Redis is unavailable",
        "Redis is available a",
    ]
    assert {(record.name, record.levelno) for record in caplog.records} == {
        ("resumable_sync", logging.WARNING)
    }
    assert (here.stats().outages, here.stats().unsent_characters, here.stats().done) == (1, 0, 1)


def test_during_an_outage_the_buffer_stops_at_max_stream_size(connect, proxy):
    def endless():
        proxy.cut()
        while True:
            yield "x" * 1000

    context = connect(proxy.url, max_stream_size=3_000_000)
    chunks, _ = until_error(context.resumable_stream("s", endless), StreamFailed)
    assert sum(map(len, chunks)) == context.stats().unsent_characters == 3_000_000
    proxy.mend()
    assert until_error(connect().resume_existing_stream("s"), StreamFailed)[0] == chunks


def test_a_producer_here_can_be_cancelled_during_an_outage(connect, proxy):
    context = connect(proxy.url)
    reader = context.resumable_stream("s", Feeder("a"))
    next(reader)
    proxy.cut()
    assert context.cancel("s")
    until_error(reader, StreamCancelled)
    proxy.mend()
    assert until_error(connect().resume_existing_stream("s"), StreamCancelled)[0] == ["a"]


def test_a_reader_that_is_dropped_after_an_outage_is_freed_without_the_collector(connect, proxy, stack):
    with connect().writer("s") as writer:
        for _ in range(40):
            writer.write("a" * 2**17)  # more than one page
    context = connect(proxy.url, lease=0.5)
    reader = context.resume_existing_stream("s")
    gc.disable()
    stack.callback(gc.enable)
    proxy.cut()
    with contextlib.suppress(BackendUnavailable):
        list(reader)
    assert context.stats().readers == 1
    del reader
    assert context.stats().readers == 0


def test_a_reader_gives_up_after_a_lease_and_its_cursor_stays_good(connect, proxy):
    source = Feeder("a")
    connect().resumable_stream("s", source)
    reader = connect(proxy.url, lease=0.5, watchdog_interval=0.1).resume_existing_stream("s")
    next(reader)
    proxy.cut()
    until_error(reader, BackendUnavailable)
    source.end("b")
    assert list(connect().resume_existing_stream("s", after=reader.cursor)) == ["b"]


def test_a_frozen_redis_refuses_a_crowd_in_one_go(connect, own_server):
    context = connect(own_server.url, lease=2)
    context.has_existing_stream("s")
    own_server.process.send_signal(signal.SIGSTOP)
    callers = [background(context.has_existing_stream, "s") for _ in range(300)]
    deadline = time.monotonic() + 20  # in turn, they would take 50 seconds
    assert {type(caller.exception(deadline - time.monotonic())) for caller in callers} == {BackendUnavailable}
    own_server.process.send_signal(signal.SIGCONT)
    assert context.has_existing_stream("s") is None


@pytest.fixture
def midway(connect, own_server):
    source = Feeder()
    first = connect(own_server.url, lease=4).resumable_stream("s", source)
    other = connect(own_server.url, lease=6, watchdog_interval=0.2).resume_existing_stream("s")
    source.send("a")
    assert next(other) == "a"
    return source, first, other


def test_a_restart_with_its_data_loses_nothing(midway, own_server):
    source, first, other = midway
    own_server.stop(keep_data=True)
    source.send("b")
    own_server.start()
    source.end("c")
    assert list(first) == ["a", *other] == ["a", "b", "c"]


def test_when_a_streams_keys_are_overwritten_its_own_process_still_gets_all(midway, own_server, prefix):
    source, first, other = midway
    own_server.client.set(f"{prefix}:{{s}}:state", "junk")
    source.send("b")
    assert until_error(other, ProducerLost)[0] == []
    source.end("c")
    assert list(first) == ["a", "b", "c"]


def test_an_evicted_log_is_sent_again(midway, own_server, prefix, connect):
    source, first, other = midway
    own_server.client.delete(f"{prefix}:{{s}}:log")
    late = connect(own_server.url).resume_existing_stream("s")
    source.end("b")
    assert list(first) == ["a", *other] == list(late) == ["a", "b"]


def test_an_evicted_log_that_memory_no_longer_has_is_an_error(midway, own_server, prefix, connect):
    source, first, other = midway
    source.send(*["x" * 30_000] * 40)
    assert len(take(other, 40)) == len(take(first, 41)) - 1
    source.send("y" * 30_000)
    next(other)
    own_server.client.delete(f"{prefix}:{{s}}:log")
    source.send("z")
    until_error(other, ProducerLost)
    source.end()
    assert list(first) == ["y" * 30_000, "z"]
    until_error(connect(own_server.url).resume_existing_stream("s"), ProducerLost)


@pytest.mark.parametrize("keys", [["log"], ["log", "state"]])
def test_a_log_that_goes_during_a_replay_is_an_error(connect, server, prefix, keys):
    list(connect().resumable_stream("s", ["x" * 30_000] * 40))
    reader = connect().resume_existing_stream("s")
    server.client.delete(*(f"{prefix}:{{s}}:{key}" for key in keys))
    assert 0 < len(until_error(reader, StreamExpired)[0]) < 40


@pytest.mark.parametrize(
    ("fault", "cure", "named"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "OOM"),
        ("REPLICAOF 127.0.0.1 {closed}", "REPLICAOF NO ONE", "READONLY"),
        ("ACL SETUSER default -@scripting", "ACL SETUSER default +@all", "NOPERM.*evalsha"),
        ("ACL SETUSER default resetchannels", "ACL SETUSER default allchannels", "publish"),
    ],
)
def test_a_refusal_is_named_and_text_waits_for_its_end(midway, own_server, connect, fault, cure, named):
    source, first, other = midway
    own_server.client.execute_command(*fault.format(closed=free_port()).split())
    with pytest.raises(BackendUnavailable, match=named):
        connect(own_server.url).resumable_stream("t", never)
    source.end("b")
    assert list(first) == ["a", "b"]
    own_server.client.execute_command(*cure.split())
    assert list(other) == ["b"]
    assert connect(own_server.url).has_existing_stream("t") is None


def test_a_server_without_scripts_is_named(connect, stack):
    server = stack.enter_context(Server(config='rename-command EVALSHA ""\nrename-command EVAL ""'))
    with pytest.raises(BackendUnavailable, match=r"unknown command .EVALSHA.$"):
        connect(server.url).resumable_stream("s", never)


def test_script_flush_goes_unnoticed(midway, own_server):
    source, first, other = midway
    own_server.client.script_flush()
    source.end("b")
    assert list(first) == ["a", *other] == ["a", "b"]


def test_one_bad_stream_does_not_hold_up_its_batch(connect, server, prefix):
    context, sources = connect(), [Feeder() for _ in range(3)]
    for n, source in enumerate(sources):
        context.resumable_stream(str(n), source)
    server.client.set(f"{prefix}:{{1}}:log", "junk", ex=60)
    for source in sources:
        source.end("a")
    assert [list(connect().resume_existing_stream(name)) for name in "02"] == [["a"], ["a"]]
    assert context.stats().outages == 0


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Outbox, "_tick"), (Watchdog, "_sweep"), (RemoteFeed, "take_status"), (Feeds, "on_subscribed")],
)
def test_a_background_thread_survives_any_exception(connect, monkeypatch, caplog, owner, method):
    real, failures = getattr(owner, method), [BaseException(), MemoryError()]

    def failing(*args):
        if failures:
            raise failures.pop()
        return real(*args)

    monkeypatch.setattr(owner, method, failing)
    source = Feeder("a")
    connect().resumable_stream("s", source)
    reader = connect(watchdog_interval=0.1).resume_existing_stream("s")
    wait_until(lambda: not failures)
    source.end("b")
    assert list(reader) == ["a", "b"]
    wait_until(lambda: "starts again" in caplog.text)


@pytest.mark.parametrize("method", ["resumable_stream", "create_new_resumable_stream"])
def test_a_claim_that_timed_out_does_not_spoil_its_id(connect, own_server, method):
    context = connect(own_server.url, lease=2)
    list(context.resumable_stream("warm", ["a"]))
    own_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(BackendUnavailable):
        getattr(context, method)("s", never)
    own_server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: context.has_existing_stream("s") is None)
    assert list(getattr(context, method)("s", ["a"])) == ["a"]


def test_a_start_that_is_interrupted_frees_its_id_without_waiting_for_a_retry(connect, monkeypatch):
    context, other, real = connect(lease=60), connect(), Store.claim

    def claim(*args):
        real(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(outbox, "_RETRY_INTERVAL", 60)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "claim", claim)
        context.start("s", never)
    wait_until(lambda: other.has_existing_stream("s") is None, 10)
    assert list(other.create_new_resumable_stream("s", ["a"])) == ["a"]


def test_the_time_in_which_a_response_is_not_read_counts_as_no_outage(connect, proxy):
    connect().run("s", ["x" * 1000] * 400)
    body, beat = respond(connect(proxy.url, lease=3), {}, "s", heartbeat=0.05).body, b": keep-alive\n"
    text = next(body)
    proxy.cut()
    text += b"".join(iter(body.__next__, beat))
    wait_on_redis_clock(connect(), 3)
    assert next(body) == beat
    proxy.mend()
    assert (text + b"".join(body)).count(b"x" * 1000) == 400


def test_a_reader_of_replaced_text_waits_out_an_outage_without_spinning(connect, proxy, server, prefix):
    context = connect(proxy.url)
    with context.writer("s") as old:
        body = respond(context, {}, "s", heartbeat=0.1).body
        wait_until(lambda: server.client.pubsub_channels(f"{prefix}:inbox:*"))
        for link in proxy.links - {*proxy.subscribers()}:
            link.kill()
        proxy.refusing = True
        with connect().writer("s", restart=True) as new:
            new.write("new")
        with pytest.raises(StreamSuperseded):
            wait_until(lambda: old.write(""))
        assert background(take, body, 3).result(10) == [b": keep-alive\n"] * 3
        proxy.mend()
        assert b"data: new" in b"".join(body)


def test_a_reservation_that_a_failover_brings_back_does_not_join_two_claims(connect, server, prefix):
    context, key = connect(), f"{prefix}:{{s}}:state"
    context.reserve("s")
    reservation = server.client.hgetall(key)
    first = context.create_new_resumable_stream("s", ["first"])
    list(first)
    server.client.hset(key, mapping=reservation)
    list(context.create_new_resumable_stream("s", ["the second"]))
    with pytest.raises(StreamRestarted):
        context.resume_existing_stream("s", after=first.cursor)


def test_a_caller_never_follows_its_own_unanswered_claim(connect, proxy):
    list(connect().resumable_stream("warm", ["a"]))
    context = connect(proxy.url)
    proxy.on_command = lambda command: b"new" in command
    with pytest.raises(BackendUnavailable):
        context.resumable_stream("s", never)
    proxy.on_command = lambda command: False
    assert list(context.resumable_stream("s", ["a"])) == ["a"]


def test_a_process_that_only_follows_counts_and_logs_an_outage(connect, proxy, caplog):
    context = connect(proxy.url)
    proxy.cut()
    assert [respond(context, {}, "s").status for _ in range(3)] == [503] * 3
    assert (context.stats().outages, context.stats().redis_down) == (1, True)
    proxy.mend()
    assert respond(context, {}, "s").status == 404
    assert (context.stats().outages, context.stats().redis_down) == (1, False)
    wait_until(lambda: [record.levelno for record in caplog.records] == [logging.WARNING] * 2)


def test_a_dead_producer_is_noticed_though_the_subscription_keeps_failing(connect, own_server):
    own_server.client.execute_command("ACL SETUSER default -subscribe")
    context = connect(own_server.url, lease=1, watchdog_interval=0.1)
    context.reserve("s", timeout=0.5)
    assert type(background(list, context.resume_existing_stream("s")).exception(10)) is ProducerLost


def test_of_several_unanswered_claims_the_one_that_ran_is_withdrawn(connect, proxy):
    list(connect().resumable_stream("warm", ["a"]))
    context, ids = connect(proxy.url), [str(n) for n in range(20)]
    proxy.latency, proxy.on_command = 0.05, lambda command: b"new" in command
    for caller in [background(context.resumable_stream, name, never) for name in ids * 5]:
        with contextlib.suppress(BackendUnavailable):
            caller.result(30).close()
    proxy.latency, proxy.on_command = 0, lambda command: False
    wait_until(lambda: not any(map(context.has_existing_stream, ids)), 10)


def test_a_follower_that_got_no_thread_leaves_no_feed_behind(connect, monkeypatch):
    context = connect(watchdog_interval=0.1)
    context.reserve("s", timeout=1)
    real = ThreadGroup.spawn

    def spawn(self, name, work, **options):
        if name == "scheduler":
            raise RuntimeError("can't start new thread")
        real(self, name, work, **options)

    with monkeypatch.context() as patch, pytest.raises(LimitExceeded):
        patch.setattr(ThreadGroup, "spawn", spawn)
        context.resume_existing_stream("s")
    assert type(background(list, context.resume_existing_stream("s")).exception(10)) is ProducerLost
