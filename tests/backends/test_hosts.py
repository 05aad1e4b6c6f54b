"""Real local servers, set up to behave as rented ones do."""

import contextlib
import itertools
import ssl
import threading
import time

import pytest
import redis
from redis.crc import key_slot
from redis.credentials import StreamingCredentialProvider
from support import servers
from support.backends import documented_acl_rule
from support.clients import OwnPublisher
from support.processes import kill_tree
from support.proxy import Proxy
from support.sources import Feeder, never, take, until_error
from support.waiting import background, wait_until

from resumable_sync import BackendUnavailable, StreamCancelled

ONLY_MESSAGES = {"lease": 600, "watchdog_interval": 600}  # so that no renewal or check makes up for one


def follow_and_cancel(here, there):
    sources = [Feeder() for _ in range(10)]
    for n, source in enumerate(sources):
        here.resumable_stream(str(n), source)
    readers = [there.resume_existing_stream(str(n)) for n in range(10)]
    for token in "abc":
        for source in sources:
            source.send(token)
        assert [next(reader) for reader in readers] == [token] * 10
    assert there.cancel("0")
    until_error(readers[0], StreamCancelled)
    for source in sources[1:]:
        source.end("d")
    assert [list(reader) for reader in readers[1:]] == [["d"]] * 9
    assert (here.stats().outages, there.stats().outages) == (0, 0)


@pytest.mark.parametrize("publishes", ["anywhere", "within its slot"])
def test_a_cluster_behind_one_plain_url(stack, connect, publishes):
    names = [("PUBLISH", '""'), ("SPUBLISH", "PUBLISH"), ("SUBSCRIBE", '""'), ("SSUBSCRIBE", "SUBSCRIBE")]
    config = "".join(f"rename-command {old} {new}\n" for old, new in names)
    [node] = stack.enter_context(servers.cluster(1, config if publishes == "within its slot" else ""))
    follow_and_cancel(connect(node.url, **ONLY_MESSAGES), connect(node.url, **ONLY_MESSAGES))


def test_a_server_without_nomkstream(connect, own_server, stack):
    proxy = stack.enter_context(Proxy(own_server.port))
    # Redis 6.0 would refuse the word, so a script that holds it never gets its answer here.
    proxy.on_command = lambda command: any(b"NOMKSTREAM" in word for word in command) and proxy.cut()
    follow_and_cancel(connect(proxy.url), connect(proxy.url))


def test_a_primary_that_is_demoted_with_its_connections_open(stack, connect):
    old = stack.enter_context(servers.Server("--repl-diskless-sync-delay", 0))
    new = stack.enter_context(
        servers.Server("--replicaof", "127.0.0.1", old.port, "--repl-diskless-sync-delay", 0)
    )
    address, source = stack.enter_context(Proxy(old.port)), Feeder("a")
    connect(address.url).resumable_stream("s", source)
    reader = connect(address.url, watchdog_interval=0.3).resume_existing_stream("s")
    next(reader)
    wait_until(lambda: new.client.dbsize() == 2)
    new.client.execute_command("REPLICAOF NO ONE")
    old.client.execute_command("REPLICAOF", "127.0.0.1", new.port)
    address.target = new.port
    source.send("b")
    assert next(reader) == "b"
    wait_until(lambda: len(new.client.pubsub_channels()) == 2 and not old.client.pubsub_channels())


def test_a_credential_provider_that_raises_for_a_moment(connect, proxy):
    class Provider(redis.CredentialProvider):
        broken = False

        def get_credentials(self):
            if self.broken:
                raise KeyError("a secret")
            return "default", "any"

    provider, source = Provider(), Feeder("a")
    here, there = (connect(redis.Redis("127.0.0.1", proxy.port, credential_provider=provider)) for _ in "12")
    first, other = here.resumable_stream("s", source), there.resume_existing_stream("s")
    next(other)
    provider.broken = True
    proxy.kill()
    source.end("b")
    with pytest.raises(BackendUnavailable, match="KeyError was raised") as caught:
        here.resumable_stream("t", never)
    assert "secret" not in str(caught.value)
    provider.broken = False
    assert list(first) == ["a", *other] == ["a", "b"]


def test_a_proxy_object_is_not_touched_until_it_is_used(connect, server):
    class Lazy:  # as FlaskRedis and Django's SimpleLazyObject
        client = None

        def __getattr__(self, name):
            return getattr(self.client, name)

    context = connect(lazy := Lazy())
    with pytest.raises(TypeError, match="client"):
        context.has_existing_stream("s")
    lazy.client = server.client
    follow_and_cancel(context, connect(server.url.replace("redis", "Valkey")))


@pytest.mark.parametrize("given", [{"redis_timeout": "4"}, "?socket_timeout=4"])
def test_the_timeout_can_be_raised(connect, proxy, given):
    context = (
        connect(proxy.url + given, lease=1)
        if isinstance(given, str)
        else connect(proxy.url, lease=1, **given)
    )
    context.has_existing_stream("s")
    proxy.latency = 0.8
    assert context.has_existing_stream("s") is None


def test_calls_that_wait_together_share_round_trips_and_four_connections(connect, proxy):
    list(connect().resumable_stream("old", ["a"]))
    context, proxy.latency = connect(proxy.url), 0.05
    work = [
        lambda n: list(context.resume_existing_stream("old")),
        lambda n: list(context.resumable_stream(n, ["a"])),
    ]
    callers = [background(job, str(n)) for n in range(300) for job in work]
    assert [caller.result(30) for caller in callers] == [["a"]] * 600
    assert len(proxy.links) <= 4
    assert proxy.round_trips < 150


def test_a_cancel_does_not_wait_for_reads(connect, proxy, stack):
    context = connect(proxy.url, redis_timeout=30)
    context.reserve("s")
    [writing] = proxy.links
    reader = context.resume_existing_stream("s")
    for link in proxy.links - {writing}:
        link.swallows.add("replies")
    background(context.resume_existing_stream, "s")
    assert background(context.cancel, "s").result(10)
    until_error(reader, StreamCancelled)


def test_a_planned_sentinel_failover_is_followed_while_the_old_master_still_takes_writes(stack, connect):
    watcher, master, replica = stack.enter_context(servers.sentinel())
    context, names = connect(watcher.master_for("main")), map(str, itertools.count())
    list(context.resumable_stream("warm", ["a"]))
    # Sentinel refuses until it has heard enough from the replica.
    wait_until(
        lambda: (
            not background(watcher.sentinels[0].execute_command, "SENTINEL", "FAILOVER", "main").exception()
        )
    )

    def lands_on_the_new_master():
        name = next(names)
        context.reserve(name)
        with contextlib.suppress(redis.ConnectionError):  # Sentinel drops the clients of one it promotes
            return replica.client.keys(f"*{{{name}}}*") and not master.client.keys(f"*{{{name}}}*")

    wait_until(lands_on_the_new_master)
    assert master.client.info("replication")["role"] == "master"


def test_a_restart_from_an_old_snapshot_loses_no_producer(connect, own_server, stack):
    link, source = stack.enter_context(Proxy(own_server.port)), Feeder("a")
    connect(link.url).resumable_stream("s", source)
    wait_until(lambda: own_server.client.keys("*:log"))
    link.cut()  # so that a reader asks before the producer can renew
    own_server.client.hset(own_server.client.keys("*:state")[0], "deadline", 1)
    own_server.client.save()
    kill_tree(own_server.process)
    own_server.start()
    reader = connect(own_server.url).resume_existing_stream("s")
    link.mend()
    source.end("b")
    assert list(reader) == ["a", "b"]


def test_a_slot_that_is_stuck_in_migration_holds_up_no_other_stream(stack, connect):
    nodes = stack.enter_context(servers.cluster())
    here, there = (connect(redis.RedisCluster.from_url(nodes[0].url)) for _ in "12")
    stuck, healthy = [name for name in map(str, range(99)) if key_slot(name.encode()) < 5000][:2]
    writer, source = here.writer(stuck), Feeder()
    here.resumable_stream(healthy, source)
    reader, ids = (
        there.resume_existing_stream(healthy),
        [n.client.execute_command("CLUSTER MYID") for n in nodes],
    )
    nodes[1].client.execute_command("CLUSTER SETSLOT", key_slot(stuck.encode()), "IMPORTING", ids[0])
    nodes[0].client.execute_command("CLUSTER SETSLOT", key_slot(stuck.encode()), "MIGRATING", ids[1])
    writer.write("a")
    wait_until(lambda: "errorstat_TRYAGAIN" in nodes[0].client.info("errorstats"))

    def relay():
        for token in map(str, range(40)):
            source.send(token)
            assert next(reader) == token
            time.sleep(0.03)  # so that retries for the stuck slot fall in between

    background(relay).result(15)  # each retry that held the others up would add a second
    nodes[0].client.execute_command("CLUSTER SETSLOT", key_slot(stuck.encode()), "STABLE")
    assert next(there.resume_existing_stream(stuck)) == "a"


def test_in_an_outage_large_backlogs_wait_and_a_chat_runs_on(connect, proxy):
    context, chat, go, made = connect(proxy.url, retention=5), Feeder(), threading.Event(), []

    def export():
        go.wait()
        for _ in range(2000):
            made.append(None)
            yield "x" * 30_000

    for n in range(3):
        context.resumable_stream(str(n), export).close()
    reader = context.resumable_stream("chat", chat)
    proxy.cut()
    go.set()
    wait_until(lambda: context.stats().unsent_characters > 60_000_000)
    chat.send(*["token"] * 5000)
    assert len(take(reader, 5000)) == 5000
    retries = []
    proxy.refusing, proxy.on_command = False, lambda command: retries.append(proxy.kill())
    wait_until(lambda: len(retries) > 4)  # several retries later, sources that did not wait have finished
    proxy.on_command = lambda command: False
    assert len(made) * 30_000 < 70_000_000
    proxy.mend()
    wait_until(lambda: len(made) == 6000, 60)


def test_a_user_with_the_permissions_of_release_0_1_lacks_only_the_listing(connect, own_server):
    own_server.client.execute_command(*documented_acl_rule(), "-scan", "-info", "-pubsub")
    here, there = (connect(f"redis://streams:secret@127.0.0.1:{own_server.port}") for _ in "12")
    here.check()
    follow_and_cancel(here, there)
    assert there.snapshot("1", last_lines=1).text == "abcd"
    with pytest.raises(BackendUnavailable):
        next(there.list_streams())


def test_two_threads_never_use_one_tls_connection_at_once(connect, guarded, monkeypatch):
    users, overlaps = {}, []

    def watched(method):
        def call(socket, *args):
            if users.setdefault(socket, threading.get_ident()) != threading.get_ident():
                overlaps.append(method.__name__)
            try:
                return method(socket, *args)
            finally:
                users.pop(socket, None)

        return call

    for name in ("recv_into", "sendall"):
        monkeypatch.setattr(ssl.SSLSocket, name, watched(getattr(ssl.SSLSocket, name)))
    here, there = (connect(guarded.tls_url, **ONLY_MESSAGES) for _ in range(2))
    with here.writer("first") as writer, there.resume_existing_stream("first") as reader:
        for token in "ab":  # after which a thread is waiting for messages
            writer.write(token)
            assert next(reader) == token
        follow_and_cancel(here, there)
    assert overlaps == []


def test_a_provider_of_tokens_goes_on_telling_the_users_own_cluster_client(stack, connect):
    class Provider(StreamingCredentialProvider):
        def get_credentials(self):
            return "default", "any"

        def on_next(self, callback):
            callbacks.append(callback)

        def on_error(self, callback):
            pass

        def is_streaming(self):
            return True

    [node], callbacks = stack.enter_context(servers.cluster(1)), []
    context = connect(redis.RedisCluster("127.0.0.1", node.port, credential_provider=Provider()))
    list(context.resumable_stream("s", ["a"]))
    users = callbacks[:]

    def maps_asked_for():
        return node.client.info("commandstats")["cmdstat_cluster|slots"]["calls"]

    for _ in range(2):  # the first refresh is over once the second has begun
        before = maps_asked_for()
        node.client.client_kill_filter(_type="normal")
        context.has_existing_stream("s")
        wait_until(lambda before=before: maps_asked_for() > before)
    assert callbacks == users


class StrictPublisher(OwnPublisher):
    """Stands for servers that refuse a key which a script has not declared, or crash on CLUSTER SLOTS."""

    GUARD = """
        local real, declared = redis, {}
        for _, key in ipairs(KEYS) do declared[key] = true end
        local keyless = {TIME = 1, INFO = 1, SCAN = 1, PUBLISH = 1, PUBSUB = 1, CLUSTER = 1}
        local function checked(run)
          return function(...)
            local name, first = ...
            assert(first ~= 'SLOTS' and (keyless[name] or declared[first]), 'refused')
            return run(...)
          end
        end
        local redis = {call = checked(real.call), pcall = checked(real.pcall), error_reply = real.error_reply}
    """

    def eval(self, script, keys, args):
        return super().eval(self.GUARD + script, keys, args)


def test_scripts_touch_only_their_own_keys_and_never_ask_for_cluster_slots(connect, server, prefix):
    context, sentinel = connect(publisher=StrictPublisher(server.url), lease=600), f"{prefix}:{{s}}:state"
    context.check()
    context.start("s", Feeder())
    # When a lease has run out, a reader tests whether writes are refused.
    wait_until(lambda: server.client.hset(sentinel, "deadline", 1) or context.snapshot("s").state == "lost")
    assert [info.stream_id for info in context.list_streams()] == ["s"]
