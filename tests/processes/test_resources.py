"""Memory, threads and sockets. RESUMABLE_SYNC_SOAK sets how many streams the soak makes."""

import os

import pytest
from support.proxy import Proxy
from support.sources import Feeder
from support.waiting import wait_until

MEASURE = """
    import gc, psutil, resource
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    def peak_mb():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
    def chunks(size=60):
        return (str(n).zfill(size) for n in range(60_000_000 // size))
"""


def test_sixty_million_characters_with_stalled_readers_add_under_32_mb(child, mode, own_server):
    producer = child(
        f"""{MEASURE}
    context = connect()
    context.has_existing_stream("s")
    before = peak_mb()
    stalled = context.resumable_stream("s", lambda: (say(), hear(), chunks())[2])
    while context.stats().producers: time.sleep(0.01)
    say([all(a == b for a, b in zip(stalled, chunks(), strict=True)), peak_mb() - before])
    """,
        mode,
        own_server.url,
    )
    producer.hear()
    follower = child(
        f"""{MEASURE}
    context = connect()
    stalled = context.resume_existing_stream("s")
    before = peak_mb()
    say()
    while context.has_existing_stream("s") != "done": time.sleep(0.01)
    say([all(a == b for a, b in zip(stalled, chunks(), strict=True)), peak_mb() - before])
    """,
        mode,
        own_server.url,
    )
    follower.hear()
    producer.tell()
    for exact, added in (producer.hear(100), follower.hear(100)):
        print(f"added {added:.1f} MB")
        assert exact
        assert added < 32


def test_replay_reads_each_batch_about_once(connect, own_server):
    context = connect(own_server.url)
    list(context.resumable_stream("s", ("x" * 100 for _ in range(100_000))))

    def bytes_sent_for(offset):
        own_server.client.config_resetstat()
        assert sum(map(len, context.resume_existing_stream("s", offset))) == 10_000_000 - offset
        return own_server.client.info("stats")["total_net_output_bytes"]

    assert bytes_sent_for(0) < 11_000_000
    assert bytes_sent_for(9_999_000) < 50_000


def test_no_command_or_message_passes_512_kb(connect, proxy):
    chunks = [
        "\U0010ffff\ud800" * 300_000,
        *["\U0010ffff"] * 100_000,
        "\x1f" + "😀" * 200_000,
        "x" * 3_000_000,
    ]
    source = Feeder()
    connect(proxy.url).resumable_stream("s", source)
    live = connect(proxy.url).resume_existing_stream("s")
    source.end(*chunks)
    assert list(live) == list(connect(proxy.url).resume_existing_stream("s")) == chunks
    assert 100_000 < proxy.largest <= 512_000


def test_a_source_faster_than_redis_is_slowed(connect, own_server, stack):
    proxy = stack.enter_context(Proxy(own_server.port))
    proxy.latency, backlog = 0.01, []
    context = connect(proxy.url)

    def fast():
        for _ in range(8000):
            backlog.append(context.stats().unsent_characters)
            yield "x" * 1000

    assert sum(map(len, context.resumable_stream("s", fast))) == 8_000_000
    assert 100_000 < max(backlog) < 600_000


@pytest.mark.timeout(900)
def test_a_soak_of_short_streams_leaves_nothing_behind(child, mode, own_server):
    code = f"""{MEASURE}
    import random
    from concurrent.futures import ThreadPoolExecutor
    random.seed(1)
    here, there = connect(retention=2, sentinel_ttl=2), connect()
    gc.set_threshold(50)  # collect readers at awkward moments

    def one(name):
        go = threading.Event()
        def source():
            yield "a"
            go.wait()
            yield "b"
        readers = [here.resumable_stream(name, source), there.resume_existing_stream(name)]
        go.set()
        for reader in readers:
            fate = random.choice(["read", "close", "drop", "abandon"])
            if fate == "read":
                assert list(reader) == ["a", "b"]
            elif fate == "close":
                reader.close()
            elif fate == "abandon":
                next(reader)
                cycle = [reader]
                cycle.append(cycle)

    def measure(first, last):
        for start in range(first, last, 500):
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(one, map(str, range(start, min(start + 500, last)))))
        while any(s.producers or s.readers or s.subscriptions for s in (here.stats(), there.stats())):
            gc.collect()
            time.sleep(0.05)
        time.sleep(0.6)
        gc.collect()
        me = psutil.Process()
        greenlets = sum(type(thing).__name__ in ("Greenlet", "greenlet") for thing in gc.get_objects())
        return dict(
            threads=me.num_threads(), greenlets=greenlets, files=me.num_fds(),
            objects=len(gc.get_objects()), mb=me.memory_info().rss / 2**20,
        )

    total = {int(os.environ.get("RESUMABLE_SYNC_SOAK", 4000))}
    say([measure(0, total // 4), measure(total // 4, total)])
    here.close(), there.close()
    say([here.stats().done == total, [t.name for t in threading.enumerate() if "resumable" in t.name]])
    hear()
    """
    script = child(code, mode, own_server.url)
    early, late = script.hear(850)
    print(early, late)
    allowed = {"threads": 1, "greenlets": 1, "files": 6, "objects": 500, "mb": 6}
    assert {
        name: late[name] - early[name] for name in allowed if late[name] - early[name] > allowed[name]
    } == {}
    assert script.hear() == [True, []]
    wait_until(lambda: len(own_server.client.client_list()) == 1)
    assert own_server.client.pubsub_channels() == []


def test_a_finished_streams_text_is_freed_without_the_cycle_collector(child, mode):
    code = """
        import gc, tracemalloc
        gc.disable()
        context = connect()
        list(context.resumable_stream("warm", ["a"]))
        tracemalloc.start()
        for n in range(50):
            list(context.resumable_stream(str(n), ["a" * 200_000]))
        while tracemalloc.get_traced_memory()[0] > 2_000_000:  # a fifth of the text
            time.sleep(0.05)
        say(tracemalloc.get_traced_memory()[1] > 200_000)
    """
    assert child(code, mode).hear(20)


@pytest.mark.parametrize("size", [1, 60])
@pytest.mark.parametrize("format", ["events", "raw"])
def test_a_client_that_stops_reading_a_replay_holds_a_few_hundred_kb(child, format, size):
    code = f"""
        import tracemalloc
        from resumable_sync.http import respond
        context = connect()
        list(context.resumable_stream("s", ("é" * {size} for _ in range(600_000 // {size}))))
        tracemalloc.start()
        bodies = [respond(context, {{}}, "s", format={format!r}).body for _ in range(20)]
        unsent = [[next(body), next(body)] for body in bodies]
        say(tracemalloc.get_traced_memory()[0] / 20)
    """
    assert 10_000 < child(code).hear() < 500_000


def test_following_for_long_piles_up_no_thread_stacks(child):
    code = """
        import gc, psutil
        gc.disable()
        context = connect(watchdog_interval=0.004)
        context.reserve("s", 2)
        reader = context.resume_existing_stream("s")
        before = len(psutil.Process().memory_maps(grouped=False))
        try:
            next(reader)
        except ProducerLost:
            say(len(psutil.Process().memory_maps(grouped=False)) - before)
    """
    assert child(code).hear() < 50
