"""Real servers: proxies, departed clients, deploys and Ctrl-C."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
from support.sources import until_error
from support.waiting import wait_until
from support.web import Steering, end, events, nginx, pairs, site

from resumable_sync import ProducerLost

LONG_LEASE = {"LEASE": "600"}  # so that only the worker's own word can make a stream lost


@pytest.fixture
def context(connect):
    return connect(key_prefix="resumable-sync", watchdog_interval=0.2)


@pytest.fixture
def source(server):
    return Steering(server.client)


def start_and_leave(web, source):
    with web.stream("GET", f"/s/{source.id}?start=plain&heartbeat=0.05") as response:
        source.send("a")
        assert next(events(response)).data == "a"
        return response.headers["x-worker"]


def wait_for_line(web, text):
    wait_until(lambda: text in web.log())


@pytest.mark.parametrize("name", ["waitress", "flask run", "gthread", "gevent"])
def test_each_server_takes_our_headers_and_aborts_a_cut_raw_text(server, source, name):
    with site(server, "with_flask", name) as web:
        start_and_leave(web, source)
        source.send({"do": "fail"})
        response = web.get(f"/s/{source.id}")
        assert pairs(response) == [("message", "a"), end("failed")]
        assert response.headers["cache-control"] == "no-cache"
        with pytest.raises(httpx.RemoteProtocolError):
            web.get(f"/s/{source.id}?format=raw")


def test_heartbeats_free_the_threads_of_clients_that_left(server, source):
    with site(server, "with_flask", "gthread") as web:
        with contextlib.ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(web.stream("GET", f"/s/{source.id}?start=plain&heartbeat=0.1"))
        assert web.get("/s/unknown").status_code == 404
        source.send("a", None)
        assert pairs(web.get(f"/s/{source.id}")) == [("message", "a"), end("done")]


def test_a_quiet_stream_outlasts_nginxs_read_timeout_and_is_not_buffered(server, source):
    with site(server, "with_flask", "gevent") as web, nginx(web.base_url.port, read_timeout=3) as (url, _):
        assert web.get("/s/unknown").status_code == 404  # the worker's start can outlast nginx's timeout
        with web.stream("GET", f"{url}/s/{source.id}?start=plain&heartbeat=0.25") as response:
            lines = filter(None, response.iter_lines())
            assert [next(lines) for _ in range(17)] == [": keep-alive"] * 17  # four seconds
            for token in "ab":
                source.send(token)
                assert next(line for line in lines if line.startswith("data")) == f"data: {token}"


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["plain", "preload"])
@pytest.mark.parametrize("name", ["gevent", "gthread"])
@pytest.mark.parametrize("deploy", ["TERM", "HUP", "max_requests"])
def test_a_deploy_lets_a_producer_finish(server, source, context, name, preload, deploy):
    recycle = ["--max-requests", "1"] if deploy == "max_requests" else []
    with site(server, "with_flask", name, *preload, *recycle, env={"USE_AT_IMPORT": "1"}) as web:
        worker = start_and_leave(web, source)
        if not recycle:
            web.process.send_signal(getattr(signal, f"SIG{deploy}"))
        wait_for_line(web, f"Worker exiting (pid: {worker})")
        source.send({"do": "pool"}, None)
        assert list(context.resume_existing_stream(source.id)) == ["a", "pooled"]
        if deploy == "TERM":
            assert web.process.wait(10) == 0


@pytest.mark.parametrize("name", ["gevent", "gthread"])
@pytest.mark.parametrize("client_stays", [False, True])
def test_past_the_grace_period_readers_are_told_at_once(server, source, context, name, client_stays):
    with site(server, "with_flask", name, "--graceful-timeout", "3", env=LONG_LEASE) as web:
        start_and_leave(web, source)
        with web.stream("GET", f"/s/{source.id}") if client_stays else contextlib.nullcontext() as response:
            web.process.terminate()
            assert until_error(context.resume_existing_stream(source.id), ProducerLost)[0] == ["a"]
            if client_stays:
                assert pairs(response)[-1] == end("lost")


@pytest.mark.parametrize("name", ["gevent", "gthread"])
def test_a_recycled_worker_speaks_before_its_timeout_kills_it(server, source, context, name):
    with site(server, "with_flask", name, "--max-requests", "1", "--timeout", "4", env=LONG_LEASE) as web:
        start_and_leave(web, source)
        assert until_error(context.resume_existing_stream(source.id), ProducerLost)[0] == ["a"]


@pytest.mark.parametrize("name", ["gevent", "gthread", "flask run"])
def test_ctrl_c_does_not_wait_for_producers(server, source, context, name):
    with site(server, "with_flask", name, env=LONG_LEASE) as web:
        start_and_leave(web, source)
        web.process.send_signal(signal.SIGINT)
        web.process.wait(15)  # shutdown_timeout is 25
        assert context.has_existing_stream(source.id) == "lost"


def test_a_sync_workers_last_request_is_not_cut_at_the_grace_period(server, source, context):
    with (
        site(server, "with_flask", "sync", "--max-requests", "1", "--graceful-timeout", "1") as web,
        web.stream("GET", f"/s/{source.id}?start=plain&heartbeat=0.25") as response,
    ):
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(8)] == [": keep-alive"] * 8
        source.send(None)
        assert list(lines)[-2] == 'data: {"state": "done"}'


@pytest.mark.parametrize("name", ["uwsgi", "uwsgi gevent"])
def test_uwsgi_workers_do_not_share_what_the_master_opened(server, context, source, name):
    ids = [f"{source.id}-{n}" for n in range(20)]
    for stream_id in ids:
        list(context.resumable_stream(stream_id, [stream_id]))
    with (
        site(server, "with_flask", name, "--processes", "4", env={"ASK_AT_IMPORT": "1"}) as web,
        ThreadPoolExecutor(16) as pool,
    ):
        texts = pool.map(
            lambda i: web.get(f"/s/{i}?format=raw", headers={"Connection": "close"}).text, ids * 20
        )
        assert list(texts) == ids * 20


@pytest.mark.parametrize("name", ["uwsgi", "uwsgi gevent"])
def test_a_uwsgi_reload_lets_a_producer_finish(server, source, context, name):
    deadline = partial(server.client.hget, f"resumable-sync:{{{source.id}}}:state", "deadline")
    with site(server, "with_flask", name) as web:
        start_and_leave(web, source)
        wait_until(lambda: web.get("/readers", headers={"Connection": "close"}).json() == 0)
        web.process.send_signal(signal.SIGHUP)
        wait_for_line(web, "Gracefully killing worker")
        for _ in range(3):  # a worker that does not wait is gone before it has renewed its lease this often
            renewed = deadline()
            wait_until(lambda renewed=renewed: deadline() != renewed)
        source.send("b", None)
        assert list(context.resume_existing_stream(source.id)) == ["a", "b"]


@pytest.mark.parametrize("name", ["gevent", "gthread"])
@pytest.mark.parametrize("client_stays", [False, True])
def test_a_source_that_is_given_up_cleans_up_and_is_logged(server, source, capfd, name, client_stays):
    with site(server, "with_flask", name, "--graceful-timeout", "3") as web:
        start_and_leave(web, source)
        source.send({"do": "tick"})
        with web.stream("GET", f"/s/{source.id}") if client_stays else contextlib.nullcontext():
            web.process.terminate()
            web.process.wait(15)
    assert source.notes() == ["started", "closed"]
    assert f"Stream {source.id!r} was given up" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["gevent", "gthread"])
def test_at_a_deploy_sources_are_given_up_in_time_for_their_saves(server, context, source, name):
    ids = [f"{source.id}-{n}" for n in range(80)]
    with site(server, "with_flask", name, "--graceful-timeout", "10", env=LONG_LEASE) as web:
        for stream_id in ids:
            web.post(f"/saving/{stream_id}?seconds=0.3")
        web.post(f"/saving/{source.id}?seconds=600")
        web.process.terminate()
        web.process.wait(20)
        log = web.log()
    assert {(context.info(each).state, context.info(each).saved) for each in ids} == {("lost", True)}
    assert context.info(source.id).saved is False
    assert (log.count("was not saved"), f"{source.id!r} was not saved" in log) == (1, True)


def test_a_crowded_deploy_gives_up_no_short_answer(server, context, source):
    ids = [f"{source.id}-{n}" for n in range(300)]
    context.reserve(source.id)
    with site(server, "with_flask", "gevent", env=LONG_LEASE) as web:
        for stream_id in ids:
            web.post(f"/saving/{stream_id}?seconds=0&after={source.id}")
        web.process.terminate()
        wait_for_line(web, "Worker exiting")
        context.cancel(source.id)
        web.process.wait(20)
    assert {(context.info(each).state, context.info(each).saved) for each in ids} == {("done", True)}


def test_a_client_that_cannot_reconnect_is_let_go_before_harakiri_kills_its_worker(server, source):
    with site(server, "with_flask", "uwsgi", "--harakiri", "5") as web:
        web.headers["Connection"] = "close"
        worker = web.get("/worker").text
        assert "unavailable" in web.post(f"/s/{source.id}?start=plain&format=openai&work=3").text
        source.send("a", None)
        assert (pairs(web.get(f"/s/{source.id}"))[-1], web.get("/worker").text) == (end("done"), worker)


def test_a_held_browser_does_not_get_a_recycled_uwsgi_worker_killed(server, source, context):
    recycled = ["--max-requests", "1", "--min-worker-lifetime", "0", "--worker-reload-mercy", "6"]
    with site(server, "with_flask", "uwsgi", *recycled, env=LONG_LEASE) as web:
        headers = {"Accept": "text/event-stream", "Connection": "close"}
        with web.stream("GET", f"/s/{source.id}?start=plain", headers=headers) as response:
            wait_until(lambda: web.get("/worker", headers=headers) and "Seeya" in web.log())
            assert list(events(response))[-1].retry


def test_a_client_that_stops_reading_costs_a_sync_worker_only_that_response(server, context, source):
    context.run(source.id, ("x" * 9999 + "\n" for _ in range(3000)))
    with site(server, "with_flask", "sync", "--timeout", "4") as web:
        worker = web.get("/worker").text
        with web.stream("GET", f"/s/{source.id}?format=raw"):
            assert web.get("/worker", timeout=20).text == worker


def test_readers_that_come_back_do_not_count_toward_max_requests(server, context, source):
    context.reserve(source.id)
    headers = {"Accept": "text/event-stream", "Last-Event-ID": context.snapshot(source.id).cursor}
    with site(server, "with_flask", "gevent", "--max-requests", "3") as web, contextlib.ExitStack() as stack:
        held = [stack.enter_context(web.stream("GET", f"/s/{source.id}", headers=headers)) for _ in range(8)]
        context.cancel(source.id)
        assert [pairs(response) for response in held] == [[end("cancelled")]] * 8
        assert "Autorestarting" not in web.log()
