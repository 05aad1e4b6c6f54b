"""What only a cluster, Sentinel or a user's own client can do to a stream."""

import itertools
import signal
import socket
import threading
import time

import pytest
import redis
import upstash_redis
from redis.crc import key_slot
from support import servers
from support.clients import OwnPublisher
from support.processes import kill_tree
from support.sources import Feeder, never, take
from support.waiting import background, wait_until

from resumable_sync import BackendUnavailable


def cluster_client(nodes):
    return redis.RedisCluster.from_url(nodes[0].url)


def test_streams_spread_over_the_nodes_and_are_not_broadcast(cluster, connect, prefix):
    def broadcasts():
        return sum(
            int(n.client.cluster("info").get("cluster_stats_messages_publish_sent", 0)) for n in cluster
        )

    here, there = connect(cluster_client(cluster)), connect(cluster_client(cluster), watchdog_interval=600)
    sources = [Feeder() for _ in range(30)]
    for n, source in enumerate(sources):
        here.resumable_stream(str(n), source)
    readers = [there.resume_existing_stream(str(n)) for n in range(30)]
    wait_until(lambda: sum(len(node.client.pubsub_shardchannels(f"{prefix}*")) for node in cluster) == 30)
    assert all(node.client.keys(f"{prefix}*") for node in cluster)

    before = broadcasts()
    for round in map(str, range(20)):
        for source in sources:
            source.send(round)
        assert [next(reader) for reader in readers] == [round] * 30
    assert broadcasts() - before <= 2 * 30  # at most each follower's one greeting, to the two other nodes


def test_a_stream_survives_its_slot_moving(stack, connect, prefix):
    nodes = stack.enter_context(servers.cluster())
    here, there = connect(cluster_client(nodes)), connect(cluster_client(nodes), watchdog_interval=0.3)
    source, numbers, slot = Feeder(), map(str, itertools.count()), key_slot(b"s")
    first, other = here.resumable_stream("s", source), there.resume_existing_stream("s")
    old = nodes[slot * 3 // 16384]
    new = next(node for node in nodes if node is not old)
    old_id, new_id = (node.client.execute_command("CLUSTER MYID") for node in (old, new))

    def send():
        source.send(number := next(numbers))
        return number

    def migrate(key):
        old.client.execute_command("MIGRATE", "127.0.0.1", new.port, f"{prefix}:{{s}}:{key}", 0, 5000)

    assert send() == next(other)
    new.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", old_id)
    old.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", new_id)
    assert send() == next(other)
    migrate("log")
    waiting = send()  # its keys are on two nodes, so this one has to wait
    wait_until(
        lambda: {"errorstat_TRYAGAIN"} & {*old.client.info("errorstats"), *new.client.info("errorstats")}
    )
    migrate("state")
    assert waiting == next(other)
    assert send() == next(other)
    for node in (new, *(node for node in nodes if node is not new)):
        node.client.execute_command("CLUSTER SETSLOT", slot, "NODE", new_id)
    wait_until(lambda: new.client.pubsub_shardchannels())
    assert send() == next(other)
    source.end()
    assert list(other) == []
    assert list(first) == list(there.resume_existing_stream("s")) == list("01234")


def test_a_cluster_node_behind_a_plain_url_is_named(cluster, connect):
    context = connect(cluster[0].url)
    with pytest.raises(BackendUnavailable, match="RedisCluster"):
        for n in range(20):
            context.has_existing_stream(str(n))


def test_a_sentinel_failover_that_loses_the_tail_leaves_no_hole(stack, connect):
    watcher, master, replica = stack.enter_context(servers.sentinel())
    here, there = connect(watcher.master_for("main")), connect(watcher.master_for("main"))
    source = Feeder("a")
    first, other = here.resumable_stream("s", source), there.resume_existing_stream("s")
    assert next(other) == "a"
    wait_until(lambda: replica.client.dbsize() == 2)

    master.client.execute_command("ACL SETUSER default -psync -sync")  # so the replica never gets "b"
    master.client.execute_command("CLIENT KILL TYPE replica")
    source.send("b")
    assert next(other) == "b"
    kill_tree(master.process)
    source.send("c")
    assert next(other) == "c"
    source.end("d")
    assert list(other) == ["d"]
    assert list(first) == list(there.resume_existing_stream("s")) == list("abcd")
    assert here.stats().repairs >= 1


def test_a_publisher_that_hangs_is_given_up_on(connect, stack):
    class Hanging:
        def eval(self, script, keys, args):
            released.wait()

    stack.callback((released := threading.Event()).set)
    context = connect(publisher=Hanging(), lease=1)
    callers = [background(context.resumable_stream, "s", never) for _ in range(20)]
    assert {type(caller.exception(20)) for caller in callers} == {BackendUnavailable}


def test_a_publisher_in_front_of_a_cluster_works(cluster, connect):
    publisher = OwnPublisher(cluster[0].url)
    publisher._client = cluster_client(cluster)
    context, sources = connect(publisher=publisher), [Feeder("a") for _ in range(10)]
    for n, source in enumerate(sources):
        context.resumable_stream(str(n), source)
    readers = [connect(publisher=publisher).resume_existing_stream(str(n)) for n in range(10)]
    assert [take(reader, 1) for reader in readers] == [["a"]] * 10
    assert sorted(info.stream_id for info in context.list_streams()) == list("0123456789")


def test_requests_to_upstash_grow_with_time_and_not_with_chunks(connect, upstash):
    def tokens():
        for _ in range(200):
            time.sleep(0.005)
            yield "token "

    context = connect(publisher=upstash_redis.Redis(upstash.url, "token"))
    before, began = upstash.requests, time.monotonic()
    assert len(list(context.resumable_stream("s", tokens))) == 200
    assert upstash.requests - before <= 4 + 3 * (time.monotonic() - began)


def test_a_frozen_node_does_not_hold_up_streams_on_the_others(stack, connect):
    nodes = stack.enter_context(servers.cluster())
    here, there = connect(cluster_client(nodes), lease=4), connect(cluster_client(nodes))
    names = {key_slot(name.encode()) * 3 // 16384: name for name in "abcdefgh"}
    stuck, healthy = Feeder(), Feeder()
    here.resumable_stream(names[0], stuck), here.resumable_stream(names[1], healthy)
    reader = there.resume_existing_stream(names[1])
    nodes[0].process.send_signal(signal.SIGSTOP)
    stuck.end("a")
    wait_until(lambda: here.stats().redis_down)

    def relay():
        for token in map(str, range(20)):
            healthy.send(token)
            assert next(reader) == token
            time.sleep(0.1)  # so that many retries for the frozen node fall in between

    background(relay).result(9)  # each retry that waited for it would add two seconds
    nodes[0].process.send_signal(signal.SIGCONT)
    wait_until(lambda: there.has_existing_stream(names[0]) == "done")


def test_a_silent_sentinel_is_passed_over(sentinel, stack, connect):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    working = sentinel.sentinels[0].connection_pool.connection_kwargs["port"]
    client = redis.Sentinel([silent.getsockname(), ("127.0.0.1", working)], socket_timeout=None)
    context = connect(client.master_for("main"), lease=2)
    assert background(context.has_existing_stream, "s").result(10) is None


@pytest.mark.slow
def test_a_clusters_streams_keep_their_leases_beside_threads_that_compute(cluster, child, connect):
    # Each write costs a turn at the interpreter's lock, so one write for each renewal would take too long.
    code = f"""
    import redis
    client = redis.RedisCluster.from_url({cluster[0].url!r})
    context = ResumableStreamContext(client, key_prefix=os.environ["PREFIX"], lease=4)
    writers = [context.writer(str(n)) for n in range(1000)]
    def compute():
        while True:
            sum(range(1000))
    for _ in range(3):
        threading.Thread(target=compute, daemon=True).start()
    say()
    hear()
    """
    child(code).hear(60)
    there, until = connect(cluster_client(cluster)), time.monotonic() + 6  # a lease and a half
    while time.monotonic() < until:
        states = [info.state for info in there.list_streams()]
        assert (set(states), len(states) >= 1000) == ({"running"}, True)
        time.sleep(0.25)
