"""SIGTERM is seen under every server, and the process still ends as that meant it to."""

import signal
import uuid

import pytest
from support.sources import Feeder, until_error
from support.web import Steering, end, events, pairs, site

from resumable_sync import ProducerLost

LONG_LEASE = {"LEASE": "600"}  # so that only the worker's own word can make a stream lost
GRACE = ["--graceful-timeout", "5"]
SERVERS = {
    "chained": (["with_flask", "gthread", *GRACE], {"CHAIN_SIGTERM": "1"}, 0),
    "gunicorn asgi": (["with_django", "gunicorn asgi", *GRACE], {}, 0),
    "gunicorn uvicorn": (
        ["with_django", "gunicorn asgi", *GRACE, "-k", "uvicorn.workers.UvicornWorker"],
        {},
        0,
    ),
    "uvicorn": (["with_django", "uvicorn"], {"SHUTDOWN_TIMEOUT": "3"}, -signal.SIGTERM),
    "waitress": (["with_django", "waitress"], {"SHUTDOWN_TIMEOUT": "3"}, -signal.SIGTERM),
}


@pytest.mark.parametrize("name", SERVERS)
def test_answers_finish_or_are_given_up_and_readers_are_told(server, connect, name):
    arguments, env, exit_code = SERVERS[name]
    context, short, endless = (
        connect(key_prefix="resumable-sync"),
        Steering(server.client),
        Steering(server.client),
    )
    with site(server, *arguments, env=LONG_LEASE | env) as web:
        with web.stream("POST", f"/s/{short.id}?start=plain") as response:
            short.send("a")
            next(events(response))
        with web.stream("POST", f"/s/{endless.id}?start=plain") as response:
            endless.wait_for("started")
            web.process.terminate()
            short.send("b", None)
            assert list(context.resume_existing_stream(short.id)) == ["a", "b"]
            until_error(context.resume_existing_stream(endless.id), ProducerLost)
            assert name == "waitress" or pairs(response) == [end("lost")]
        assert web.process.wait(15) == exit_code


@pytest.mark.parametrize("streams", [0, 1])
def test_a_script_saves_its_streams_and_then_dies_by_the_signal(child, connect, mode, streams):
    code = f"""
        context = connect(lease=600, shutdown_timeout=0.1)
        for _ in range({streams}):
            context.start("s", lambda: time.sleep(600), on_end=bool)
        say()
        time.sleep(600)
    """
    script = child(code, mode)
    script.hear()
    script.process.terminate()
    assert script.process.wait(15) == -signal.SIGTERM
    assert [(info.state, info.saved) for info in connect().list_streams()] == [("lost", True)] * streams


def test_a_handler_that_is_put_in_front_of_ours_decides_whether_the_process_ends(child):
    code = """
        import signal
        ours = signal.signal(signal.SIGTERM, lambda *arguments: ours(*arguments))
        signal.raise_signal(signal.SIGTERM)
        if os.fork() == 0:
            os._exit(0)
        say("alive")
    """
    assert child(code).hear() == "alive"


def test_a_forked_child_has_the_default_handler_back(child):
    code = """
        import signal
        if os.fork() == 0:
            say(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
        os._exit(0)
    """
    assert child(code).hear() is True


def test_one_warning_says_where_term_cannot_be_seen(child):
    code = """
        import logging, signal
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as if it had been imported in another thread
        logging.getLogger("resumable_sync").addFilter(lambda record: warnings.append(record.getMessage()))
        warnings = []
        for name in "st":
            (thread := threading.Thread(target=connect().start, args=[name, ["a"]])).start()
            thread.join()
        say(warnings)
    """
    [warning] = child(code).hear()
    assert "INSTALLED_APPS" in warning


def test_apache_leaves_time_to_save_what_is_running(server, connect):
    context, name = connect(key_prefix="resumable-sync"), uuid.uuid4().hex
    with site(server, "with_flask", "mod_wsgi", env=LONG_LEASE) as web:
        web.post(f"/saving/{name}?seconds=0.6").raise_for_status()
        web.post(f"/saving/{name}-hangs?seconds=600")
        web.process.terminate()
        web.process.wait(30)
        log = web.log()
    assert [(info.state, info.saved) for info in map(context.info, [name, f"{name}-hangs"])] == [
        ("lost", True),
        ("lost", False),
    ]
    assert log.count("Under mod_wsgi") == 1


@pytest.mark.parametrize(
    "arguments", [["uwsgi"], ["uwsgi", "--lazy-apps"], ["uwsgi one thread"], ["uwsgi gevent"]], ids=" ".join
)
@pytest.mark.parametrize(
    "headers", [{}, {"Accept": "text/event-stream"}], ids=["held for good", "reconnects"]
)
def test_uwsgi_finishes_and_saves_an_answer_that_is_being_read(server, connect, arguments, headers):
    context, name = connect(key_prefix="resumable-sync"), uuid.uuid4().hex
    with site(server, "with_flask", *arguments, env=LONG_LEASE) as web:
        web.post(f"/counting/{name}?to=20", headers={"Connection": "close"})
        with web.stream("GET", f"/s/{name}", headers=headers) as response:
            web.process.terminate()
            seen = pairs(response)
        web.process.wait(30)
    assert (context.info(name).state, context.info(name).saved) == ("done", True)
    assert headers or seen[-1] == end("done")


def test_a_uwsgi_reload_saves_an_answer_whose_response_outlasts_the_mercy(server, connect):
    context, name = connect(key_prefix="resumable-sync"), uuid.uuid4().hex
    with site(server, "with_flask", "uwsgi", "--worker-reload-mercy", "5", env=LONG_LEASE) as web:
        web.post(f"/saving/{name}?seconds=0", headers={"Connection": "close"})
        with web.stream("GET", f"/s/{name}") as response:
            web.process.send_signal(signal.SIGHUP)
            assert pairs(response) == [end("lost")]
    assert context.info(name).saved


@pytest.mark.parametrize("first", ["term", "exit"])
def test_term_and_the_end_of_the_main_thread_in_either_order_leave_a_source_its_time(child, connect, first):
    code = f"""
        import gc, signal
        from resumable_sync import current_stream
        def source():
            while not current_stream().draining:
                time.sleep(0.01)
            if {first == "exit"}:
                os.kill(os.getpid(), signal.SIGTERM)
            for _ in range(50):  # work that needs some of that time
                time.sleep(0.01)
                yield "a"
        connect(lease=600).start("s", source, on_end=bool)
        gc.collect()  # nothing refers to the context
        if {first == "term"}:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.1)
    """
    assert child(code).process.wait(30) in (0, -signal.SIGTERM)
    assert (connect().info("s").state, connect().info("s").saved) == ("done", True)


def test_term_still_kills_after_the_library_is_reloaded(child):
    code = """
        import importlib, signal, resumable_sync
        importlib.reload(resumable_sync)
        signal.raise_signal(signal.SIGTERM)
    """
    assert child(code).process.wait(30) == -signal.SIGTERM


def test_uvicorn_holds_a_client_that_cannot_reconnect_while_time_remains(server, connect):
    name = uuid.uuid4().hex
    with site(server, "with_django", "uvicorn") as web:
        connect(key_prefix="resumable-sync").start(name, source := Feeder("a"))
        with (
            web.stream("GET", f"/s/{name}", headers={"Accept": "text/event-stream"}) as reconnects,
            web.stream("GET", f"/s/{name}?format=raw") as held,
        ):
            web.process.terminate()
            reconnects.read()  # which ends once the worker knows that it is stopping
            source.end("b")
            assert held.read() == b"ab"


def test_ctrl_c_under_uvicorn_does_not_wait_for_sources(server, connect):
    endless = Steering(server.client)
    with site(server, "with_django", "uvicorn", env=LONG_LEASE | {"SHUTDOWN_TIMEOUT": "600"}) as web:
        with web.stream("POST", f"/s/{endless.id}?start=plain"):
            endless.wait_for("started")
        web.process.send_signal(signal.SIGINT)
        web.process.wait(30)
    assert connect(key_prefix="resumable-sync").has_existing_stream(endless.id) == "lost"


UVICORN_STAND_IN = """
        import asyncio, signal, types
        class Server:
            async def shutdown(self):
                await last_requests()
        sys.modules["uvicorn.server"] = types.SimpleNamespace(Server=Server)
        context = connect(lease=600, shutdown_timeout=0.5)
"""


def test_a_stream_that_starts_while_uvicorn_stops_does_not_begin_the_wait_again(child):
    code = """
        from resumable_sync._context import engine_of
        async def last_requests():
            await asyncio.sleep(0.1)
            context.start("late", lambda: time.sleep(600))
        context.start("s", lambda: time.sleep(600))
        close = engine_of(context).close
        engine_of(context).close = lambda timeout: (say(timeout), close(timeout))
        asyncio.run(Server().shutdown())
    """
    assert child(UVICORN_STAND_IN + code).hear() <= 0


def test_term_ends_a_program_that_goes_on_after_uvicorn(child):
    code = """
        async def last_requests():
            pass
        context.has_existing_stream("s")
        asyncio.run(Server().shutdown())
        context.start("s", lambda: time.sleep(600))
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)
    """
    assert child(UVICORN_STAND_IN + code).process.wait(20) == -signal.SIGTERM


def test_streams_run_on_in_a_program_that_goes_on_after_ctrl_c_has_ended_uvicorn(child):
    code = """
        async def last_requests():
            pass
        Server._captured_signals = [signal.SIGINT]
        context.has_existing_stream("s")
        asyncio.run(Server().shutdown())
        say(list(context.resumable_stream("s", lambda: [str(current_stream().draining)])))
    """
    assert child(UVICORN_STAND_IN + code).hear() == ["False"]


def test_uwsgi_warns_if_a_thread_was_there_before_the_library(server):
    thread_first = ["--lazy-apps", "--import", "apps.starts_a_thread"]
    with site(server, "with_flask", "uwsgi", *thread_first) as web:
        web.get("/s/unknown")
        assert "before anything that starts a thread" in web.log()
