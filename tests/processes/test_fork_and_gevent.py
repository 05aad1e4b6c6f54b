import pytest
from support.sources import Feeder, take

ROUND_TRIP = """
    def round_trip(name):
        go = threading.Event()
        def source():
            yield "a"
            go.wait()
            yield "b"
        own = context.resumable_stream(name, source)
        other = follower.resume_existing_stream(name)
        first = next(other)
        go.set()
        return [first, *other, *own]

    context, follower = connect(), connect(watchdog_interval=600)
"""


@pytest.mark.parametrize("used", [False, True])
def test_a_context_works_after_gevent_patches(child, used):
    code = f"""{ROUND_TRIP}
    if {used}:
        round_trip("before")
    import warnings; warnings.simplefilter("ignore")
    from gevent import monkey; monkey.patch_all()
    import gevent
    say([job.get() for job in [gevent.spawn(round_trip, str(n)) for n in range(20)]])

    import psutil
    context.close(), follower.close()
    while psutil.Process().num_threads() > 1 + gevent.get_hub().threadpool.size:
        time.sleep(0.01)
    say(errors)
    """
    script = child(
        "    errors = []; sys.unraisablehook = lambda error: errors.append(repr(error.exc_value))" + code
    )
    assert script.hear() == [["a", "b", "a", "b"]] * 20
    assert script.hear() == []  # the threads from before the patch have ended quietly
    assert script.process.wait(10) == 0


def test_a_forked_child_works_and_leaves_the_parents_streams_alone(child, connect, mode):
    code = f"""{ROUND_TRIP}
    def counting():
        for n in range(100):
            yield f"{{n}} "
            time.sleep(0.01)

    context.resumable_stream("parent", counting)
    across = follower.resume_existing_stream("parent")
    text = next(across)
    if os.fork() == 0:
        say(["child", round_trip("child"), context.stats().done])
        time.sleep(0.2)
        sys.exit()
    os.wait()
    say(["parent", text + "".join(across), round_trip("after")])
    """
    script = child(code, mode)
    assert sorted(script.hear() for _ in range(2)) == [
        ["child", ["a", "b", "a", "b"], 1],
        ["parent", "".join(f"{n} " for n in range(100)), ["a", "b", "a", "b"]],
    ]
    assert connect().has_existing_stream("parent") == "done"


@pytest.mark.parametrize(
    ("size", "steps"), [(1, 0), (1, 1), (2_000_000, 1)], ids=["not begun", "giving way", "waiting for Redis"]
)
def test_a_child_that_is_forked_in_mid_stream_neither_ends_nor_saves_it(child, size, steps):
    code = f"""
        import gevent
        def source():
            while not enough:
                taken.append(1)
                yield "x" * {size}

        taken, saved, enough = [], [], False
        reader = connect().resumable_stream("s", source, on_end=lambda ending: saved.append(ending.state))
        while len(taken) < {steps}:
            gevent.sleep(0)
        if os.fork() == 0:
            gevent.sleep(1.2)
            say(saved)
            os._exit(0)
        enough = True
        say([len("".join(reader)) == {size} * len(taken), saved])
        os.wait()
    """
    script = child(code, "gevent")
    assert sorted([script.hear(), script.hear()], key=len) == [[], [True, ["done"]]]


def test_a_child_that_a_source_forks_can_exit(child):
    code = """
        from resumable_sync._redis import sender
        sender._LINGER = 0
        def source():
            while any(thread.name == "resumable-sync-sender" for thread in threading.enumerate()):
                time.sleep(0.01)
            if (pid := os.fork()) == 0:
                sys.exit()
            yield str(os.waitpid(pid, 0)[1])

        say(list(connect().resumable_stream("s", source)))
    """
    assert child(code).hear() == ["0"]


def test_a_callback_that_is_due_at_a_fork_runs_only_in_the_parent(child):
    code = """
        import gevent
        ran_in = []
        with connect().writer("s") as writer:
            writer.on_stop(lambda: ran_in.append(os.getpid()))
            writer._producer.fail_at_limit("a stop that gives the hub no turn")
            pid = os.fork()
            gevent.sleep(0.1)
            if pid == 0:
                say(ran_in)
                os._exit(0)
        os.waitpid(pid, 0)
        say(ran_in == [os.getpid()])
    """
    script = child(code, "gevent")
    assert [script.hear(), script.hear()] == [[], True]


def test_a_source_whose_own_writes_are_refused_still_gives_way(child):
    code = """
        import gevent
        def source():
            other = gevent.spawn(int)
            for _ in range(5000):
                sum(range(10_000))
                try:
                    log.write("x")
                except ValueError:
                    yield ""
            yield str(other.ready())

        context = connect()
        (log := context.writer("log")).close()
        say(list(context.resumable_stream("s", source)))
    """
    assert child(code, "gevent").hear() == ["True"]


def test_a_clock_that_a_test_had_frozen_leaves_sources_giving_way(child):
    code = """
        import gevent
        from unittest import mock
        with connect().writer("s") as writer:
            with mock.patch("time.monotonic", return_value=time.monotonic() + 1e9):
                writer.write("x")
            gevent.sleep(0.001)
            other = gevent.spawn(int)
            while not other.ready():
                writer.write("")
        say("it ran")
    """
    assert child(code, "gevent").hear() == "it ran"


@pytest.mark.parametrize("chunk", ["x", ""])
def test_a_source_that_never_blocks_starves_neither_greenlets_nor_leases(child, chunk):
    code = f"""
        import gevent
        def busy():
            while True:
                with gevent.Timeout(60):  # which moves the loop's clock, and blocks nothing
                    sum(range(20_000))
                yield {chunk!r}

        context, states = connect(lease=1), set()
        context.resumable_stream("s", busy).close()
        until = time.monotonic() + 2.5
        while time.monotonic() < until:
            states.add(context.has_existing_stream("s"))
        say([sorted(states), context.cancel("s")])
    """
    assert child(code, "gevent").hear() == [["running"], True]


def test_an_async_source_that_never_waits_leaves_the_hub_its_turns(child):
    code = """
        async def source():
            while turns < 200:
                yield ""
            yield "a"

        turns = 0
        reader = connect().resumable_stream("s", source)
        for turns in range(201):
            time.sleep(0.001)
        say(list(reader))
    """
    assert child(code, "gevent").hear() == ["a"]


def test_a_native_thread_can_write_under_gevent(child):
    code = """
        import gevent
        context = connect()
        with context.writer("s") as writer:
            reading = gevent.spawn(list, context.resume_existing_stream("s"))
            gevent.get_hub().threadpool.apply(lambda: [writer.write(str(n)) for n in range(5000)])
        say(reading.get() == list(map(str, range(5000))))
    """
    assert child(code, "gevent").hear() is True


def test_readers_that_time_out_or_are_killed_disturb_nobody(child, connect):
    code = """
        import gc, gevent
        context = connect()
        reader = context.resume_existing_stream("s")
        first = next(reader)
        with gevent.Timeout(0.01, False):
            next(reader)
        for round in range(20):
            jobs = [gevent.spawn(lambda: list(context.resume_existing_stream("s"))) for _ in range(20)]
            gevent.sleep(round / 5000)
            gevent.killall(jobs)
            del jobs
            gc.collect()
        gevent.idle()  # the hub holds the last greenlets that it ran
        gc.collect()
        say(context.stats().readers)
        say([first, *reader, *context.resume_existing_stream("s")])
    """
    source = Feeder("a")
    take(connect().resumable_stream("s", source), 1)
    script = child(code, "gevent")
    assert script.hear() == 1
    source.end("b")
    assert script.hear() == ["a", "b", "a", "b"]


def test_gevents_native_threads_can_finish_a_writer_but_get_a_clear_error_from_the_context(child):
    code = """
        import gevent
        context, pool = connect(), gevent.get_hub().threadpool
        def finish(writer):
            with writer:
                writer.write("a")
            try:
                context.resumable_stream("t", ["b"])
            except RuntimeError as error:
                return str(error)
        say([pool.apply(finish, [context.writer("s")]), *context.resume_existing_stream("s")])
    """
    error, chunk = child(code, "gevent").hear()
    assert ("from a greenlet" in error, chunk) == (True, "a")


def test_ctrl_c_that_lands_in_a_source_still_ends_the_program(child):
    code = """
        def interrupted():
            raise KeyboardInterrupt
        connect().resumable_stream("s", interrupted)
        try:
            time.sleep(600)
        except KeyboardInterrupt:
            say("interrupted")
    """
    assert child(code, "gevent").hear() == "interrupted"


def test_a_chunk_that_comes_after_a_timeout_leaves_the_reader_able_to_wait(child):
    code = """
        import gevent
        context = connect()
        with context.writer("s") as writer:
            reader = context.resume_existing_stream("s")
            with gevent.Timeout(0.01, False):
                next(reader)
            writer.write("a")
            gevent.idle()
            gevent.spawn_later(0.05, writer.write, "b")
            say([next(reader), next(reader)])
    """
    assert child(code, "gevent").hear() == ["a", "b"]


def test_a_child_that_was_forked_without_hooks_uses_nothing_of_its_parents(child, connect, mode):
    # A fork in C beside running threads can hang the interpreter itself, so this only takes the hooks away.
    code = f"""
    os.register_at_fork = lambda **hooks: None
    for name in [name for name in sys.modules if name.startswith("resumable_sync")]:
        del sys.modules[name]
    from resumable_sync import *
    {ROUND_TRIP}
    writer = context.writer("parent")
    round_trip("before")
    if os.fork() == 0:
        try:
            writer.write("from the child")
        except ValueError as error:
            say([str(error), context.stats().producers, round_trip("child")])
        os._exit(0)
    os.wait()
    with writer:
        writer.write("from the parent")
    say(round_trip("after"))
    """
    script = child(code, mode)
    refusal, *rest = script.hear()
    assert ("parent process" in refusal, rest) == (True, [0, ["a", "b", "a", "b"]])
    assert script.hear() == ["a", "b", "a", "b"]
    assert list(connect().resume_existing_stream("parent")) == ["from the parent"]


def test_a_child_is_refused_every_write_to_its_parents_writer(child, mode):
    code = """
        writer, accepted = connect().writer("s"), []
        if os.fork() == 0:
            for n in range(1000):
                try:
                    accepted.append(writer.write("a"))
                except ValueError:
                    pass
            say(accepted)
            os._exit(0)
        os.wait()
    """
    assert child(code, mode).hear() == []


def test_a_source_that_computes_has_its_chunk_delivered_before_it_goes_on(child):
    code = """
        block, read, lags = monkey.get_original("time", "sleep"), [], []
        def source():
            for n in range(1, 8):
                block(0.02)
                yield "a"
                lags.append(n - len(read))

        for chunk in connect().resumable_stream("s", source):
            read.append(chunk)
        say(lags)
    """
    assert 0 in child(code, "gevent").hear()


def test_a_source_runs_in_one_of_gevents_own_greenlets(child):
    code = """
        import gevent
        def source():
            try:
                current_stream().on_stop(gevent.getcurrent().kill)
                yield "a"
                time.sleep(600)
            finally:
                say("ended")

        context = connect()
        say(next(context.resumable_stream("s", source)))
        context.cancel("s")
        hear()
    """
    script = child(code, "gevent")
    assert [script.hear(), script.hear()] == ["a", "ended"]


def test_run_does_not_report_success_in_a_child_that_was_forked_in_mid_stream(child):
    code = """
        from resumable_sync import ProducerLost
        def source():
            yield "a"
            if pid := os.fork():
                os.waitpid(pid, 0)
            yield "b"

        try:
            say(connect(lease=600).run("s", source))
        except ProducerLost:
            say("lost in the child")
            os._exit(0)
    """
    script = child(code)
    assert [script.hear(), script.hear()] == ["lost in the child", "done"]
