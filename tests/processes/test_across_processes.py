"""Producers, followers and cancels in separate processes, under threads and gevent."""

import signal
import time

import pytest
from support.processes import MODES
from support.sources import Feeder, take, until_error
from support.waiting import wait_until

from resumable_sync import ProducerLost, StreamCancelled, StreamFailed, StreamRestarted

PAUSING_PRODUCER = """
    def source():
        try:
            yield from ["a", "😀"]
            hear()
            {then}
        finally:
            say("closed")

    context = connect({options})
    context.resumable_stream("s", source).close()
    say()
"""


def start_producer(child, mode, then='yield "b"', options="", stay=""):
    producer = child(PAUSING_PRODUCER.format(then=then, options=options) + stay, mode)
    producer.hear()
    return producer


def test_a_script_waits_for_its_producer_and_the_text_outlives_it(child, connect, mode):
    producer = start_producer(child, mode)
    reader = connect().resume_existing_stream("s")
    assert take(reader, 2) == ["a", "😀"]
    producer.tell()
    assert list(reader) == ["b"]
    assert producer.hear() == "closed"
    assert producer.process.wait(10) == 0
    assert list(connect().resume_existing_stream("s", 1)) == ["😀", "b"]


def test_a_script_waits_no_longer_than_shutdown_timeout(child, connect, mode):
    producer = start_producer(child, mode, options="shutdown_timeout=0.3, lease=600")
    assert producer.process.wait(15) == 0
    assert until_error(connect().resume_existing_stream("s"), ProducerLost)[0] == ["a", "😀"]


def test_streams_go_on_while_a_thread_keeps_the_program_alive(child, connect):
    stay = "\n    threading.Thread(target=lambda: list(context.resume_existing_stream('s'))).start()"
    producer = start_producer(child, "threads", options="shutdown_timeout=0", stay=stay)
    reader = connect().resume_existing_stream("s")
    assert take(reader, 2) == ["a", "😀"]
    producer.tell()
    assert list(reader) == ["b"]


def test_a_source_can_use_a_thread_pool_during_exit(child, connect, mode):
    then = "import concurrent.futures as f; yield f.ThreadPoolExecutor().submit(str, 7).result()"
    producer = start_producer(child, mode, then)
    reader = connect().resume_existing_stream("s")
    take(reader, 2)
    producer.tell()
    assert list(reader) == ["7"]


def test_ctrl_c_does_not_wait(child, connect, mode):
    producer = start_producer(child, mode, options="lease=600", stay="\n    raise KeyboardInterrupt")
    producer.process.wait(15)
    assert connect().has_existing_stream("s") == "lost"


def test_twenty_racing_callers_run_one_source(child, server, prefix):
    code = """
        import redis
        def source():
            redis.Redis.from_url(os.environ["REDIS_URL"]).incr(os.environ["PREFIX"] + ":calls")
            yield from map(str, range(500))

        context, texts = connect(), []
        callers = [
            threading.Thread(target=lambda: texts.append(list(context.resumable_stream("s", source))))
            for _ in range(5)
        ]
        say(context.has_existing_stream("s"))
        hear()
        for caller in callers: caller.start()
        for caller in callers: caller.join()
        say(texts)
    """
    racers = [child(code, mode) for mode in MODES * 2]
    assert [racer.hear() for racer in racers] == [None] * 4
    for racer in racers:
        racer.tell()
    assert [racer.hear() for racer in racers] == [[list(map(str, range(500)))] * 5] * 4
    assert server.client.get(f"{prefix}:calls") == "1"


def test_a_cancel_from_a_third_process_stops_a_blocked_sources_readers(child, connect, mode):
    # With these options only the messages can end it in time: no check and no renewal comes.
    producer = start_producer(child, mode, options="lease=600")
    reader = connect(watchdog_interval=600).resume_existing_stream("s")
    take(reader, 2)
    canceller = child('say([connect().cancel("s"), time.monotonic()]); hear()', mode)
    until_error(reader, StreamCancelled)
    ended = time.monotonic()
    stopped, cancelled_at = canceller.hear()
    assert stopped
    assert ended - cancelled_at < 0.5
    assert producer.process.wait(15) == 0  # its source is still blocked, and must not hold up its exit


def test_a_sources_exception_reaches_followers(child, connect, mode):
    producer = start_producer(child, mode, then="raise RuntimeError('on purpose')")
    reader = connect().resume_existing_stream("s")
    producer.tell()
    chunks, error = until_error(reader, StreamFailed)
    assert (chunks, error.__cause__) == (["a", "😀"], None)


def test_kill_9_reaches_followers_and_leaves_only_keys_that_expire(child, connect, mode, server, prefix):
    producer = start_producer(child, mode, options="lease=1")
    context = connect(watchdog_interval=0.1)
    reader = context.resume_existing_stream("s")
    take(reader, 2)
    producer.process.kill()
    until_error(reader, ProducerLost)
    assert context.has_existing_stream("s") == "lost"
    assert [server.client.pttl(key) > 0 for key in server.client.keys(f"{prefix}*")] == [True, True]
    assert context.cancel("s")
    assert until_error(context.resume_existing_stream("s"), StreamCancelled)[0] == ["a", "😀"]


def test_a_source_that_is_silent_for_three_leases_is_not_lost(connect):
    source, other = Feeder(), connect(watchdog_interval=0.05)
    connect(lease=1).resumable_stream("s", source)
    reader = other.resume_existing_stream("s")
    other.reserve("clock", timeout=3)
    until_error(other.resume_existing_stream("clock"), ProducerLost)
    source.end("a")
    assert list(reader) == ["a"]


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_paused_producer_carries_on_unless_it_was_replaced(child, connect, mode, taken_over):
    producer = start_producer(child, mode, options="lease=1")
    context = connect()
    before = context.resume_existing_stream("s")
    take(before, 2)
    producer.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: context.has_existing_stream("s") == "lost")
    if taken_over:
        context.create_new_resumable_stream("s", new := Feeder("new"))
    producer.tell()
    producer.process.send_signal(signal.SIGCONT)
    assert producer.process.wait(15) == 0
    if taken_over:
        assert context.has_existing_stream("s") == "running"
        new.end()
        with pytest.raises(StreamRestarted):
            context.resume_existing_stream("s", after=before.cursor)
    assert list(context.resume_existing_stream("s")) == (["new"] if taken_over else ["a", "😀", "b"])


def test_a_thousand_readers_share_ten_connections(child, connect, mode, own_server):
    sources = [Feeder("a") for _ in range(100)]
    context = connect(own_server.url)
    for n, source in enumerate(sources):
        context.resumable_stream(str(n), source)
    code = """
        context, texts = ResumableStreamContext(
            os.environ["REDIS_URL"] + "?client_name=readers", key_prefix=os.environ["PREFIX"]
        ), []
        def read(n):
            texts.append("".join(context.resume_existing_stream(str(n % 100))))
        readers = [threading.Thread(target=read, args=[n]) for n in range(1000)]
        for reader in readers: reader.start()
        while context.stats().readers < 1000: time.sleep(0.01)
        say()
        for reader in readers: reader.join()
        say(texts)
    """
    follower = child(code, mode, own_server.url)
    follower.hear(60)
    assert 0 < sum(client["name"] == "readers" for client in own_server.client.client_list()) <= 10
    for source in sources:
        source.end("b")
    assert follower.hear(60) == ["ab"] * 1000


def test_a_pool_job_can_read_on_after_the_main_thread_ends(child, connect):
    connect().resumable_stream("s", source := Feeder())
    code = """
        from concurrent.futures import ThreadPoolExecutor
        reader = connect().resume_existing_stream("s")
        def job():
            while not threading._SHUTTING_DOWN: time.sleep(0.01)
            say()
            say(list(reader))
        ThreadPoolExecutor().submit(job)
    """
    script = child(code)
    script.hear()
    source.end("a")
    assert script.hear() == ["a"]


@pytest.mark.parametrize("where", ["pool", "forked child"])
def test_a_first_use_while_the_interpreter_exits_works(child, where):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        def job():
            while not threading._SHUTTING_DOWN: time.sleep(0.01)
            if {where == "forked child"} and os.fork():
                return os.wait()
            try:
                say(list(connect().resumable_stream("s", ["a"])))
            finally:
                os._exit(0)
        ThreadPoolExecutor().submit(job)
    """
    assert child(code).hear() == ["a"]


def test_a_signal_handler_that_raises_while_a_write_waits_for_another_thread_loses_nothing(child, connect):
    code = """
        import signal
        class Interrupted(Exception):
            pass

        def interrupt(number, frame):
            if frame.f_code.co_name == "add" and not raised.is_set():
                raised.set()
                raise Interrupted

        def hold_and_signal():
            with writer._producer._lock:
                held.set()
                while not raised.wait(0.01):
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

        held, raised = threading.Event(), threading.Event()
        signal.signal(signal.SIGUSR1, interrupt)
        with connect().writer("s") as writer:
            writer.write("a")
            threading.Thread(target=hold_and_signal).start()
            held.wait()
            try:
                writer.write("b")
            except Exception as error:
                outcome = type(error).__name__
            writer.write("c")
        say(outcome)
    """
    assert child(code).hear() == "Interrupted"
    assert "".join(connect().resume_existing_stream("s")) == "ac"
