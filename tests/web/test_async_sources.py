"""Async sources, under threads and gevent."""

import threading

import pytest


def test_an_agent_frameworks_streams_run_beside_djangos_orm(child, mode):
    code = """
        import asyncio, contextvars, django, django.conf
        from asgiref.sync import sync_to_async
        from pydantic_ai import Agent
        from pydantic_ai.models.function import FunctionModel
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        django.conf.settings.configure(DATABASES={"default": database})
        django.setup()
        from django.db import connection

        def query():
            return connection.cursor().execute("select 'row'").fetchone()[0]

        async def model(messages, info):
            for word in "abc":
                await asyncio.sleep(0.05)
                yield word

        async def answer():
            async with Agent(FunctionModel(stream_function=model)).run_stream("hi") as run:
                async for text in run.stream_text(delta=True, debounce_by=None):
                    yield text
            yield f" {user.get()} {await sync_to_async(query)()} {current_stream().id}"

        context, user, readers = connect(), contextvars.ContextVar("user"), []
        for n in range(20):
            user.set(n)
            readers.append(context.resumable_stream(str(n), answer))
        say([next(readers[0]) + query(), *map("".join, readers)])
    """
    first, rest, *others = child(code, mode).hear(60)
    assert (first, rest, others) == ("arow", "bc 0 row 0", [f"abc {n} row {n}" for n in range(1, 20)])


def test_a_stop_cancels_the_task_and_its_clean_up_can_wait(child, mode):
    code = """
        import asyncio
        async def silent():
            try:
                yield "a"
                await asyncio.sleep(600)
            finally:
                await asyncio.sleep(0.01)
                closed.append(True)

        async def opened():
            return silent()

        context, closed = connect(), []
        for name, source in {"function": silent, "iterable": silent(), "coroutine": opened}.items():
            next(context.resumable_stream(name, source))
            connect().cancel(name)
        while len(closed) < 3: time.sleep(0.01)
        say([context.stats().failed, *closed])
    """
    assert child(code, mode).hear() == [0, True, True, True]


@pytest.mark.parametrize(
    "error",
    [
        "KeyError",
        "SystemExit",
        "asyncio.CancelledError",
        "type('Empty', (Exception,), dict(__len__=lambda _: 0))",
    ],
)
def test_an_async_source_that_raises_fails_only_its_own_stream(child, error):
    code = f"""
        import asyncio
        async def source(error):
            yield "a"
            if error:
                raise error

        context = connect()
        try:
            list(context.resumable_stream("s", source({error})))
        except StreamFailed:
            say(list(context.resumable_stream("t", source(None))))
    """
    assert child(code).hear() == ["a"]


def test_an_async_source_faster_than_redis_is_slowed_and_holds_up_no_other(child, mode, proxy):
    proxy.latency = 0.02
    code = """
        async def fast():
            while True:
                backlog.append(context.stats().unsent_characters)
                yield "x" * 1000

        async def other():
            yield "a"

        context, backlog = connect(retention=2), []
        context.start("fast", fast)
        while len(backlog) < 2000: time.sleep(0.01)
        say([*context.resumable_stream("other", other), context.cancel("fast"), max(backlog)])
    """
    text, was_running, backlog = child(code, mode, proxy.url).hear()
    assert (text, was_running) == ("a", True)
    assert 100_000 < backlog < 600_000


def test_an_async_iterable_that_is_not_needed_is_closed(connect):
    class Reply:
        def __aiter__(self):
            return self

        async def aclose(self):
            closed.set()

    context, closed = connect(), threading.Event()
    context.reserve("s")
    context.resumable_stream("s", Reply())
    assert closed.wait(10)


def test_an_async_source_that_would_wait_for_a_stream_is_refused_and_stops_no_other(child, mode):
    code = """
        async def inner():
            yield "b"

        async def outer():
            yield "a"
            yield next(reader)

        context = connect()
        context.reserve("inner")
        reader = context.resume_existing_stream("inner")
        try:
            list(context.resumable_stream("outer", outer))
        except StreamFailed as error:
            say([str(error.__cause__), *context.create_new_resumable_stream("inner", inner)])
    """
    error, chunk = child(code, mode).hear()
    assert ("a plain generator" in error, chunk) == (True, "b")


def test_the_event_loop_is_made_again_after_it_could_not_be(child, mode):
    code = """
        import asyncio

        async def source():
            yield "a"

        def no_files():
            asyncio.new_event_loop = real
            raise OSError("Too many open files")

        context, real, asyncio.new_event_loop = connect(), asyncio.new_event_loop, no_files
        context.start("first", source)
        while context.stats().producers: time.sleep(0.01)
        say([context.info("first").error, *context.resumable_stream("second", source)])
    """
    assert child(code, mode).hear() == ["OSError", "a"]


def test_under_gevent_a_process_exits_after_a_source_has_used_a_thread(child):
    code = """
        from gevent import monkey
        monkey.patch_all()
        import asyncio

        async def source():
            yield await asyncio.to_thread(str, 1)

        say(list(connect().resumable_stream("s", source)))
    """
    process = child(code)
    assert (process.hear(), process.process.wait(20)) == (["1"], 0)
