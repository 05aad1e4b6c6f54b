"""Pub/sub that loses, repeats or delays messages, or goes silent."""

import threading
import time

import pytest
from support.sources import Feeder, take, until_error
from support.waiting import background, wait_until

from resumable_sync import ProducerLost, StreamCancelled


def subscribed(server, prefix, count=1):
    wait_until(lambda: server.client.pubsub_numsub(f"{prefix}:{{s}}:log")[0][1] == count)


@pytest.fixture
def followed(connect, proxy, server, prefix):
    """A stream that has sent "a", with a follower behind the proxy."""

    def followed(**options):
        source, follower = Feeder(), connect(proxy.url, **options)
        connect().resumable_stream("s", source)
        reader = follower.resume_existing_stream("s")
        subscribed(server, prefix)
        source.send("a")
        assert next(reader) == "a"
        return source, reader, follower

    return followed


def test_the_watchdog_recovers_a_lost_last_chunk_and_a_lost_end(followed, proxy):
    source, reader, follower = followed(watchdog_interval=0.2)
    follower.has_existing_stream("s")  # which is answered after the check that follows a subscription
    dropped = []
    proxy.on_message = lambda link, message: dropped.append(message) or []
    source.end("b")
    assert list(reader) == ["b"]
    assert len(dropped) == 2
    assert follower.stats().repairs >= 1


def test_a_gap_is_filled_from_the_log_and_late_copies_are_ignored(followed, proxy):
    source, reader, _ = followed(watchdog_interval=600)
    held = []
    proxy.on_message = lambda link, message: held.append(message) or []
    source.send("b")
    wait_until(lambda: held)
    proxy.on_message = lambda link, message: [message, *held, message]
    source.send("c")
    assert take(reader, 2) == ["b", "c"]
    source.end("d")
    assert list(reader) == ["d"]


@pytest.mark.parametrize("side", ["requests", "replies"])
def test_a_half_open_subscription_is_replaced(followed, proxy, side):
    source, reader, follower = followed(watchdog_interval=0.2, lease=2)
    [link] = proxy.subscribers()
    link.swallows.add(side)
    source.send("b")
    assert next(reader) == "b"
    wait_until(lambda: proxy.subscribers() not in ([], [link]))
    assert follower.stats().reconnects >= 1
    source.end("c")
    assert list(reader) == ["c"]


def test_what_a_reconnect_missed_is_read_at_once(followed, proxy, connect):
    source, reader, _ = followed(watchdog_interval=600)
    proxy.cut()
    source.end("b")
    wait_until(lambda: connect().has_existing_stream("s") == "done")
    proxy.mend()
    assert list(reader) == ["b"]


def test_another_databases_stream_of_the_same_name_is_not_heard(followed, connect, server):
    source, reader, _ = followed()
    list(connect(server.url + "/5").resumable_stream("s", ["X", "Y"]))
    source.end("b")
    assert list(reader) == ["b"]


def test_junk_on_the_channel_is_ignored(followed, server, prefix):
    source, reader, _ = followed()
    for junk in (b"", b"\xff\xfe", b"a b c d e", b"x 0 0 ? nonsense"):
        server.client.publish(f"{prefix}:{{s}}:log", junk)
    source.end("b")
    assert list(reader) == ["b"]


@pytest.mark.parametrize("stop", ["cancel", "delete"])
def test_a_producer_that_misses_the_message_still_stops(connect, proxy, server, prefix, stop):
    proxy.on_message = lambda link, message: []
    source = Feeder("a")
    reader = connect(proxy.url, lease=1).resumable_stream("s", source)
    next(reader)
    getattr(connect(), stop)("s")
    until_error(reader, StreamCancelled)
    source.send("b")
    assert source.closed.wait(10)
    assert server.client.exists(f"{prefix}:{{s}}:log") == (stop == "cancel")


def test_a_slow_subscribe_costs_racing_callers_nothing(connect, proxy):
    proxy.on_command = lambda command: time.sleep(0.2) if command[0] == b"SUBSCRIBE" else False
    source, contexts = Feeder("a"), [connect(proxy.url) for _ in range(4)]
    callers = [background(context.resumable_stream, "s", source) for context in contexts * 5]
    readers = [caller.result(10) for caller in callers]
    source.end("b")
    assert [list(reader) for reader in readers] == [["a", "b"]] * 20
    assert source.calls == 1


def test_readers_come_and_go_through_zero_subscriptions_without_cross_talk(connect):
    producer, follower = connect(), connect(watchdog_interval=0.02)

    def visit(name):
        for round in range(5):
            source = Feeder(name)
            producer.resumable_stream(f"{name}-{round}", source)
            reader = follower.resume_existing_stream(f"{name}-{round}")
            source.end(str(round))
            if round % 2:
                assert list(reader) == [name, str(round)]

    for _ in range(2):
        for visitor in [background(visit, f"{time.monotonic()}/{n}") for n in range(100)]:
            visitor.result(60)
        wait_until(lambda: follower.stats().subscriptions == 0)


@pytest.mark.slow
def test_a_silence_longer_than_any_socket_timeout_is_no_fault(followed):
    source, reader, follower = followed()
    time.sleep(12)  # the silence is the point
    source.end("b")
    assert list(reader) == ["b"]
    assert (follower.stats().reconnects, follower.stats().outages) == (0, 0)


def test_text_stored_while_a_new_followers_greeting_is_on_its_way_is_announced(
    connect, proxy, server, prefix
):
    source, held = Feeder(), []
    producer = connect(proxy.url)
    producer.resumable_stream("s", source)
    source.send("a")
    wait_until(lambda: server.client.exists(f"{prefix}:{{s}}:log") and not producer.stats().unsent_characters)
    release = threading.Event()
    proxy.on_message = lambda link, message: held.append(message) or (release.wait(), [message])[1]
    reader = connect(watchdog_interval=600).resume_existing_stream("s")
    wait_until(lambda: held)
    source.send("b")
    wait_until(lambda: server.client.xlen(f"{prefix}:{{s}}:log") == 2)
    release.set()
    assert background(take, reader, 2).result(10) == ["a", "b"]


def test_a_delete_that_comes_before_the_subscription_is_still_a_cancel(connect, proxy):
    context, deleted = connect(), threading.Event()
    context.reserve("s")
    proxy.on_command = lambda command: command[0] == b"SUBSCRIBE" and not deleted.wait()
    reader = connect(proxy.url).resume_existing_stream("s")
    context.delete("s")
    deleted.set()
    until_error(reader, StreamCancelled)


def test_an_eviction_that_comes_before_the_subscription_is_no_cancel(connect, proxy, server, prefix):
    evicted = threading.Event()
    connect().reserve("s")
    proxy.on_command = lambda command: command[0] == b"SUBSCRIBE" and not evicted.wait()
    reader = connect(proxy.url).resume_existing_stream("s")
    server.client.delete(f"{prefix}:{{s}}:state")
    evicted.set()
    until_error(reader, ProducerLost)
