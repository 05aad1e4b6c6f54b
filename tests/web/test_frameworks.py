"""What a source can count on under Flask and Django."""

import contextlib
import socket
import uuid

import psutil
import pytest
from support.servers import postgres
from support.waiting import background, wait_until
from support.web import Steering, end, events, pairs, site


@pytest.mark.parametrize("server_name", ["gevent", "gthread"])
def test_flask_context_outlives_the_client_and_teardown_stays_right(server, server_name):
    with site(server, "with_flask", server_name) as web:
        web.post("/notes")
        for way in ("plain", "wrapped", "decorated"):
            source = Steering(server.client)
            with web.stream("POST", f"/s/{source.id}?start={way}", content="a body"):
                source.wait_for("started")
            source.send({"do": "look"}, None)
            assert pairs(web.get(f"/s/{source.id}")) == [
                ("message", f"the app, a user, {way}, a body"),
                end("done"),
            ]
            if way == "plain":  # the POST's, the source's and the GET's: each once
                assert sorted(web.post("/notes").json()) == ["the source's", "the view's", "the view's"]
        assert web.post("/notes").json().count("the source's") == 3


@pytest.fixture(scope="module", params=["gevent", "runserver", "uvicorn"])
def django(request, server):
    with site(server, "with_django", request.param) as client:
        yield client


def open_databases(web):
    master = psutil.Process(web.process.pid)
    files = [file for process in (master, *master.children()) for file in process.open_files()]
    return sum(file.path == str(web.database) for file in files)


def test_django_source_has_the_language_the_zone_and_the_views_row(django, server):
    source = Steering(server.client)
    source.send({"do": "look"}, None)
    response = django.get(f"/s/{source.id}?start=plain&write=1")
    assert pairs(response) == [("message", "de, Europe/Paris, 1 row"), end("done")]


def test_django_streams_chunk_by_chunk_behind_gzip(django, server):
    source = Steering(server.client)
    with django.stream("GET", f"/s/{source.id}?start=plain", headers={"Accept-Encoding": "gzip"}) as response:
        seen = events(response)
        for token in "abc":
            source.send(token)
            assert next(seen).data == token
        source.send(None)


def test_django_responses_and_ended_sources_hold_no_database_connection(django, server):
    sources = [Steering(server.client) for _ in range(30)]
    with contextlib.ExitStack() as stack:
        seen = [
            events(stack.enter_context(django.stream("GET", f"/s/{s.id}?start=plain&write=1")))
            for s in sources
        ]
        wait_until(lambda: open_databases(django) == 0)
        for source, each in zip(sources[:2], seen, strict=False):
            source.send({"do": "look"})
            next(each)
        assert open_databases(django) == 2
        sources[0].send({"do": "fail"})
        for source in sources[1:]:
            source.send(None)
        wait_until(lambda: open_databases(django) == 0)


def test_the_rest_framework_recipe(server):
    with site(server, "with_django", env={"WITH_USER": "1"}) as web:
        accept = {"Accept": "text/event-stream"}
        assert web.get("/drf/a", headers=accept).status_code == 403
        response = web.post("/drf/a", json={"question": "hi"}, headers=accept, auth=("user", "password"))
        assert pairs(response) == [("message", "hi"), end("done")]


def test_a_django_source_can_read_the_body_after_the_client_has_gone(django, server):
    source = Steering(server.client)
    with django.stream("POST", f"/s/{source.id}?start=plain&heartbeat=0.02", content="a body"):
        source.wait_for("started")
    wait_until(lambda: django.get("/readers").text == "0")
    source.send({"do": "body"}, None)
    assert pairs(django.get(f"/s/{source.id}")) == [("message", "a body"), end("done")]


@pytest.mark.parametrize(
    "path",
    [
        "fails/{}?how=500",
        "fails/{}?how=rollback",
        *(f"fails-without-transaction/{{}}?how={n}" for n in (404, 500, "handled")),
    ],
)
def test_no_django_source_runs_for_a_view_that_fails(django, server, connect, path):
    source, context = Steering(server.client), connect(key_prefix="resumable-sync")
    source.send("a", None)
    assert "data: a" not in django.get(path.format(source.id)).text
    wait_until(lambda: context.has_existing_stream(source.id) is None)
    assert "started" not in source.notes()
    assert pairs(django.get(f"/s/{source.id}?start=plain")) == [("message", "a"), end("done")]


def test_a_source_on_a_plain_context_has_djangos_surroundings_and_its_error_is_reported(django, server):
    source = Steering(server.client)
    source.send({"do": "look"}, {"do": "fail"})
    kept_by_views = open_databases(django)
    django.get(f"/plain/{source.id}")
    assert pairs(django.get(f"/s/{source.id}")) == [("message", "de, America/Chicago, 0 row"), end("failed")]
    assert source.notes() == ["started", "closed", "reported RuntimeError"]
    wait_until(lambda: open_databases(django) <= kept_by_views)


def test_a_source_reads_its_requests_tenant(server, stack):
    env = {"POSTGRES_PORT": str(stack.enter_context(postgres()))}
    for name in ("gevent", "gthread"):
        with site(server, "with_tenants", name, env=env) as web:
            for way in ("response", "context", "async"):
                for tenant in ("one", "two"):
                    assert (
                        web.get(f"/{way}/{uuid.uuid4()}", headers={"Host": f"{tenant}.test"}).text == tenant
                    )


@pytest.mark.parametrize("how", ["", "rollback", "endless", "beside"])
def test_start_under_django_waits_for_the_commit(django, server, connect, how):
    source, context = Steering(server.client), connect(key_prefix="resumable-sync")
    if how == "endless" and django.kind == "uvicorn":
        how = ""  # where Django would read it to its end before it sent anything
    source.send({"do": "look"}, None)
    with django.stream("GET", f"/started/{source.id}?{how}"):
        if how == "rollback":
            wait_until(lambda: context.has_existing_stream(source.id) is None)
            assert source.notes() == []
        else:
            [seen] = context.resume_existing_stream(source.id)
            assert source.notes() == ["started", "closed", seen]
            assert seen.endswith("1 row")


@pytest.fixture(scope="module", params=["gthread", "uvicorn"])
def async_django(request, server):
    with site(server, "with_django", request.param) as client:
        yield client


@pytest.mark.parametrize("thread", ["sync_to_async", "to_thread"])
@pytest.mark.parametrize("how", ["200", "400", "403", "handled", "fails late"])
def test_a_start_from_an_async_views_thread_waits_for_the_view(async_django, server, connect, thread, how):
    source, context = Steering(server.client), connect(key_prefix="resumable-sync")
    source.send("a", {"do": "fail"} if how == "200" else None)
    response = async_django.get(f"/async/{source.id}?how={how}&{thread}")
    assert response.status_code == int({"handled": 302, "403": 302, "fails late": 500}.get(how, how))
    if how == "200":
        source.wait_for("reported RuntimeError")
        assert source.notes()[:2] == ["in the view", "started"]
    else:
        wait_until(lambda: context.has_existing_stream(source.id) is None)
        assert source.notes() == ["in the view"]


@pytest.mark.parametrize("how", ["reads", "started before", "read after", "dict"])
def test_a_view_and_its_middleware_can_read_what_either_has_started(async_django, server, connect, how):
    source, context = Steering(server.client), connect(key_prefix="resumable-sync")
    source.send("a", None)
    assert async_django.get(f"/async/{source.id}?how={how}").text == ("" if how == "dict" else "a")
    assert list(context.resume_existing_stream(source.id)) == ["a"]


def test_a_view_that_finishes_after_its_client_has_left_has_its_source_run(async_django, server, connect):
    source, context = Steering(server.client), connect(key_prefix="resumable-sync")
    with socket.create_connection(("127.0.0.1", async_django.base_url.port)) as client:
        client.sendall(f"GET /outlasts/{source.id} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
        source.wait_for("in the view")
    assert background(list, context.resume_existing_stream(source.id)).result(10) == ["a"]


@pytest.mark.parametrize("async_django", ["uvicorn"], indirect=True)
@pytest.mark.parametrize("path", ["body", "pool"])
def test_under_asgi_no_source_waits_for_ever(async_django, connect, path):
    stream_id, context = uuid.uuid4().hex, connect(key_prefix="resumable-sync")
    async_django.get(f"/{path}/{stream_id}", timeout=10)
    assert background(list, context.resume_existing_stream(stream_id)).result(10) == ["a"]


@pytest.mark.parametrize("async_django", ["uvicorn"], indirect=True)
def test_an_async_view_that_is_cancelled_frees_its_id(async_django, server, connect):
    source, context = Steering(server.client), connect(key_prefix="resumable-sync")
    with socket.create_connection(("127.0.0.1", async_django.base_url.port)) as client:
        client.sendall(f"GET /async/{source.id}?how=waits HTTP/1.1\r\nHost: test\r\n\r\n".encode())
        source.wait_for("in the view")
    wait_until(lambda: context.has_existing_stream(source.id) is None)
    assert "started" not in source.notes()


def test_a_source_that_holds_the_request_can_start_another(async_django, connect):
    stream_id, context = uuid.uuid4().hex, connect(key_prefix="resumable-sync")
    async_django.get(f"/nesting/{stream_id}")
    assert list(context.resume_existing_stream(f"outer-{stream_id}")) == ["outer"]
    assert background(list, context.resume_existing_stream(stream_id)).result(10) == ["inner"]


def test_a_slow_redis_lets_no_source_of_a_failed_request_run(own_server, connect):
    source, context = Steering(own_server.client), connect(own_server.url, key_prefix="resumable-sync")
    source.send("a", None)
    with site(own_server, "with_django", "gthread") as web:
        assert web.get(f"/readers?how=slow refusal&second={source.id}").status_code == 403
        wait_until(lambda: context.has_existing_stream(source.id) is None)
    assert source.notes() == []


def test_no_source_runs_for_a_view_that_middleware_has_given_up_on(server, connect):
    source, context = Steering(server.client), connect(key_prefix="resumable-sync")
    source.send("a", None)
    with site(server, "with_django", "uvicorn", env={"IMPATIENT": "1"}) as web:
        assert web.get(f"/late/{source.id}").status_code == 504
        source.wait_for("in the view")
        wait_until(lambda: context.has_existing_stream(source.id) is None)
    assert source.notes() == ["in the view"]


def test_a_burst_of_endings_reaches_a_stock_postgresql(child, stack, mode):
    port = stack.enter_context(postgres())
    code = f"""
        import django
        from django.conf import settings
        from django.db import connection
        place = dict(HOST="127.0.0.1", PORT={port}, USER="postgres", NAME="postgres")
        settings.configure(DATABASES={{"default": {{"ENGINE": "django.db.backends.postgresql", **place}}}})
        django.setup()

        def source():
            go.wait()
            yield "a"

        def save(ending):
            connection.cursor().execute("insert into answers values (%s)", [ending.text])
            time.sleep(0.1)

        (cursor := connection.cursor()).execute("create table answers (text text)")
        context, go = connect(), threading.Event()
        for n in range(300):
            context.start(str(n), source, on_end=save)
        go.set()
        context.close(60)
        cursor.execute("select count(*) from answers")
        say(*cursor.fetchone())
    """
    assert child(code, mode).hear(90) == 300
