"""A Redis that is full, or has lost a stream whose producer is alive."""

import queue

import pytest
from support.processes import free_port
from support.proxy import Proxy
from support.sources import Feeder, never, take, until_error
from support.waiting import background, wait_until

from resumable_sync import BackendUnavailable, ProducerLost, StreamCancelled, StreamRestarted

REFUSALS = {
    "full": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
    "read-only": ("REPLICAOF 127.0.0.1 {closed}", "REPLICAOF NO ONE"),
    "no replicas": ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
    "only text": ("ACL SETUSER default -xadd", "ACL SETUSER default +xadd"),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_redis_that_refuses_writes_for_long_is_an_outage_that_heals(connect, own_server, refusal):
    here, there = (connect(own_server.url, lease=1, watchdog_interval=0.1) for _ in "12")
    source, endings, (fault, cure) = Feeder("a"), queue.Queue(), REFUSALS[refusal]
    here.start("s", source, on_end=endings.put)
    next(reader := there.resume_existing_stream("s"))
    own_server.client.execute_command(*fault.format(closed=free_port()).split())
    source.send("b")
    for _ in range(2):  # each gives up after a lease
        until_error(reader, BackendUnavailable)
        reader = there.resume_existing_stream("s", after=reader.cursor)
    assert (there.has_existing_stream("s"), there.info("s").length) == ("running", 1)
    source.end("c")
    assert endings.get(timeout=10).text == "abc"
    own_server.client.execute_command(*cure.split())
    wait_until(lambda: there.info("s").saved)
    assert list(there.resume_existing_stream("s", after=reader.cursor)) == ["b", "c"]


def test_a_full_redis_still_tells_of_a_dead_producer(child, connect, own_server):
    producer = child("writer = connect(lease=1).writer('s'); say(); hear()", url=own_server.url)
    producer.hear()
    own_server.client.config_set("maxmemory", 1)
    producer.process.kill()
    until_error(connect(own_server.url, watchdog_interval=0.1).resume_existing_stream("s"), ProducerLost)


@pytest.mark.parametrize("loss", ["restart", "flush", "sentinel"])
@pytest.mark.parametrize("chunks", [["a"], [f"{n} " for n in range(30_000)]], ids=["short", "long"])
def test_a_live_producer_puts_its_stream_back(connect, own_server, prefix, loss, chunks):
    here, there = (connect(own_server.url, lease=4, watchdog_interval=0.2) for _ in "12")
    endings, source = [], Feeder(*chunks)
    here.start("s", source, on_end=endings.append)
    take(reader := there.resume_existing_stream("s"), len(chunks))
    if loss == "restart":
        own_server.stop()
        own_server.start()
    elif loss == "flush":
        own_server.client.flushall()
    else:
        own_server.client.delete(f"{prefix}:{{s}}:state")
    wait_until(lambda: there.has_existing_stream("s") == "running")
    source.send("z")
    assert next(reader) == "z"
    assert take(there.resumable_stream("s", never), len(chunks) + 1) == [*chunks, "z"]
    assert there.cancel("s", wait=True)
    assert ([ending.state for ending in endings], there.info("s").saved) == (["cancelled"], True)


@pytest.fixture
def cut_off(connect, own_server, stack):
    """A producer that cannot reach a Redis which has forgotten its stream."""
    proxy, endings = stack.enter_context(Proxy(own_server.port)), queue.Queue()
    connect(proxy.url, lease=4).start("s", Feeder("a"), on_end=endings.put)
    there = connect(own_server.url)
    next(there.resume_existing_stream("s"))
    proxy.cut()
    own_server.client.flushall()
    return there, lambda: proxy.mend() or endings.get(timeout=10).state


def test_a_stream_that_was_deleted_meanwhile_does_not_come_back(cut_off, own_server):
    there, mend = cut_off
    there.delete("s")
    assert mend() == "cancelled"
    [marker] = own_server.client.keys()
    assert (there.has_existing_stream("s"), 0 < own_server.client.ttl(marker) <= 60) == (None, True)


def test_a_stream_that_was_cancelled_meanwhile_is_stopped(cut_off):
    there, mend = cut_off
    assert there.cancel("s") is False
    assert mend() == "cancelled"
    assert until_error(there.resumable_stream("s", never), StreamCancelled)[0] == ["a"]


def test_a_stream_whose_id_was_taken_meanwhile_gives_way(cut_off):
    there, mend = cut_off
    there.start("s", source := Feeder("new"))
    assert mend() == "lost"
    source.end()
    assert list(there.resume_existing_stream("s")) == ["new"]


@pytest.mark.parametrize("call", ["cancel", "delete"])
def test_the_marker_on_an_unknown_id_binds_no_new_stream(here, server, call):
    getattr(here, call)("s")
    assert (here.info("s"), list(here.list_streams())) == (None, [])
    assert list(here.resumable_stream("s", ["ab"])) == ["ab"]
    assert list(here.resume_existing_stream("s", 1)) == ["b"]


def test_a_stream_that_is_put_back_still_refuses_offsets_into_an_earlier_text(connect, own_server):
    here, there = connect(own_server.url, lease=2), connect(own_server.url)
    there.writer("s").write("old")
    with here.writer("s", restart=True) as writer:
        writer.write("new")
        own_server.client.flushall()
    assert isinstance(background(there.resume_existing_stream, "s", 1).exception(10), StreamRestarted)


def test_a_redis_that_evicts_a_stream_as_it_grows_is_given_up_and_the_answer_is_saved(connect, own_server):
    context, endings = connect(own_server.url), queue.Queue()
    context.check()
    own_server.client.config_set("maxmemory-policy", "volatile-lru")
    own_server.client.config_set("maxmemory", own_server.client.info("memory")["used_memory"] + 2_000_000)
    context.start("s", ["x" * 1000] * 3000, on_end=endings.put)
    assert len(endings.get(timeout=20).text) == 3_000_000
