"""Kills, deploys, outages and queues, for both frameworks, on gunicorn and PostgreSQL."""

import os
import signal
import uuid

import pytest
import sqlalchemy as sa
from support.processes import kill_tree
from support.proxy import Proxy
from support.rows import FRAMEWORKS, Project, read
from support.waiting import background, wait_until
from support.web import end, pairs

from resumable_sync import ResumableStreamContext
from resumable_sync.http import sse

pytestmark = pytest.mark.slow
NO_SWEEP = {"SWEEP_INTERVAL": "600"}  # once it has had its first request


@pytest.fixture(params=FRAMEWORKS)
def project(request, stack, postgres, server, own_server):
    return Project(
        stack, request.param, postgres, server, REDIS_URL=own_server.url, LEASE="2", SWEEP_INTERVAL="0.5"
    )


def two_workers(project, **env):
    """The first is for producing, and the second serves the same visitor."""
    one, other = project.serve("gevent", **env), project.serve(**env)
    other.headers["X-Visitor"] = one.headers["X-Visitor"]
    other.get("/nothing")
    return one, other


def begin(project, web, text="a", **query):
    source = project.ask(web, text, **query)
    project.wait_for_text(source, text)
    return source


@pytest.mark.parametrize("how", ["kill", "deploy"])
@pytest.mark.parametrize("with_a_reader", [False, True])
def test_a_row_ends_with_its_text_after_its_worker_has_gone(project, how, with_a_reader):
    dying, web = two_workers(project, **NO_SWEEP if with_a_reader else {})
    plain, recovering = begin(project, dying), begin(project, dying, recovers=1)
    readers = [background(read, web, each.url) for each in (plain, recovering) if with_a_reader]
    kill_tree(dying.process) if how == "kill" else dying.process.terminate()
    dying.process.wait(30)
    assert project.wait_for_end(plain, web) == ("lost", "a")
    wait_until(lambda: web.get("/nothing") and recovering.notes().count("started") == 2, interval=0.1)
    assert project.row(recovering).stream_state == "running"
    recovering.send("a", {"do": "look"}, None)
    assert project.wait_for_end(recovering) == ("done", "anothing")
    assert [project.row(each).endings for each in (plain, recovering)] == ["lost:nothing;", "done:nothing;"]
    expected = [("a", {"state": "lost"}), ("anothing", {"state": "done"})]
    assert [reader.result(30) for reader in readers] == expected[: len(readers)]


def test_after_a_kill_stop_cancels_a_lane_is_taken_over_and_an_sdk_gets_the_new_answer(project):
    dying, web = two_workers(project, **NO_SWEEP)
    stopped, holder = begin(project, dying, recovers=1), begin(project, dying, recovers=1, lane="chat")
    for_an_sdk = begin(project, dying, sse("old"), recovers=1, format="openai")
    kill_tree(dying.process)
    assert web.post(f"{stopped.url}/stop").json() == {"stopped": True}
    assert (project.row(stopped).stream_state, read(web, stopped.url)) == (
        "cancelled",
        ("a", {"state": "cancelled"}),
    )
    wait_until(lambda: project.ask(web, None, lane="chat").status == 201, interval=0.1)
    assert (project.wait_for_end(holder), project.row(holder).endings) == (
        ("cancelled", "a"),
        "cancelled:nothing;",
    )
    with ResumableStreamContext(project.env["REDIS_URL"]) as context:
        wait_until(lambda: context.has_existing_stream(project.row(for_an_sdk).stream_id) == "lost")
    for_an_sdk.send(sse("new"), sse("[DONE]"), None)
    assert pairs(web.get(for_an_sdk.url)) == [("message", "new"), ("message", "[DONE]")]
    assert project.recover_streams().strip() == "Recovered or saved: 0"
    assert [each.notes().count("started") for each in (stopped, holder)] == [1, 1]


def test_the_command_recovers_saves_and_waits(project, own_server):
    web = project.serve()
    plain, recovering, unknown = begin(project, web), begin(project, web, recovers=1), begin(project, web)
    kill_tree(web.process)
    own_server.client.delete(*own_server.client.keys(f"*{project.row(unknown).stream_id}*"))
    with ResumableStreamContext(own_server.url) as context:
        wait_until(lambda: {info.state for info in context.list_streams()} == {"lost"})
    recovering.send("ab", None)
    assert project.recover_streams().strip() == "Recovered or saved: 3"
    ends = [(row.stream_state, row.stream_text) for row in map(project.row, [plain, recovering, unknown])]
    assert ends == [("lost", "a"), ("done", "ab"), ("lost", "")]


def test_a_row_is_lost_once_its_recoveries_are_used_up(project, own_server):
    dying, web = two_workers(project)
    source = begin(project, dying, recovers=1)
    kill_tree(dying.process)
    own_server.client.hset(
        f"resumable-sync:{{{project.row(source).stream_id}}}:state", "tries", "4,3,0,0,0,0,recovery"
    )
    assert (project.wait_for_end(source, web), source.notes()) == (("lost", "a"), ["started"])


def test_a_frozen_workers_late_save_changes_no_final_row(project, own_server, stack):
    link = stack.enter_context(Proxy(own_server.port))
    frozen, web = project.serve(REDIS_URL=link.url), project.serve()
    web.headers["X-Visitor"] = frozen.headers["X-Visitor"]
    source = begin(project, frozen)
    link.cut()
    os.kill(source.pid, signal.SIGSTOP)
    assert project.wait_for_end(source, web) == ("lost", "a")
    own_server.client.flushall()  # so that it does not hear of that
    source.send("late", None)
    link.mend()
    os.kill(source.pid, signal.SIGCONT)
    with ResumableStreamContext(own_server.url) as context:
        wait_until(lambda: getattr(context.info(project.row(source).stream_id), "saved", None))
    assert (project.wait_for_end(source), read(web, source.url)) == (("lost", "a"), ("a", {"state": "lost"}))


def test_a_redis_that_goes_back_or_is_emptied_changes_no_final_row_and_leaves_none_unfinished(
    project, own_server
):
    dying, web = two_workers(project)
    ended = begin(project, dying, recovers=1)
    own_server.client.save()
    web.post(f"{ended.url}/stop")
    forgotten = begin(project, dying, recovers=1)
    kill_tree(dying.process)
    kill_tree(own_server.process)
    assert web.post(f"/messages/{ended.pk}/page").text.count(">a</") == 1
    assert web.post(f"/messages/{forgotten.pk}/page").text.count("></resumable-stream>") == 1
    assert read(web, ended.url) == ("a", {"state": "cancelled"})
    assert ((refused := project.ask(web, lane="x")).status, project.row(refused)) == (503, None)
    assert web.post(f"/messages/{copy_of_an_ended_row(project)}/delete").status_code == 200
    own_server.start()
    assert web.get(forgotten.url).status_code == 503
    assert read(web, forgotten.url) == ("", {"state": "lost"})
    assert (project.wait_for_end(ended), ended.notes().count("started")) == (("cancelled", "a"), 1)


def copy_of_an_ended_row(project):
    with project.engine.begin() as connection:
        columns = "chat_id, recovers, format, endings, stream_state"
        copy = f"select 'copy', 'copy', {columns} from message where stream_state = 'cancelled'"
        insert = f"insert into message (question, stream_id, {columns}) {copy} returning id"
        return connection.exec_driver_sql(insert).scalar()


def test_a_database_that_is_away_delays_the_save(project, postgres):
    web, name = project.serve(), project.database_url.rpartition("/")[2]
    source = begin(project, web)
    with sa.create_engine(postgres, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as admin:
        admin.exec_driver_sql(f"alter database {name} allow_connections false")
        admin.exec_driver_sql(
            f"select pg_terminate_backend(pid) from pg_stat_activity where datname = '{name}'"
        )
        source.send("b", None)
        wait_until(lambda: "on_end of stream" in web.log())
        admin.exec_driver_sql(f"alter database {name} allow_connections true")
    assert (project.wait_for_end(source, web), project.row(source).endings) == (
        ("done", "ab"),
        "done:nothing;",
    )


def test_twelve_answers_run_on_four_connections(project):
    web = project.serve("gevent", POOL="4", LEASE="15")
    sources = [begin(project, web) for _ in range(12)]
    readers = [background(read, web, each.url) for each in sources]
    assert "running" in web.post(f"/messages/{sources[0].pk}/page").text
    stops = [background(web.post, f"{each.url}/stop") for each in sources]
    assert [each.result(30).json() for each in stops] == [{"stopped": True}] * 12
    assert [each.result(30) for each in readers] == [("a", {"state": "cancelled"})] * 12


@pytest.mark.parametrize(
    ("project", "queue"),
    [("flask", "celery"), ("django", "celery"), ("django", "django-tasks")],
    indirect=["project"],
)
def test_a_job_stays_unfinished_through_a_retry_a_kill_and_a_redelivery(project, queue):
    def start_worker():
        if queue == "celery":
            return project.start("celery", "-A", f"apps.{project.app}:celery", "-q", "worker", "-c", "1")
        return project.start(
            "apps.rows_django", "db_worker", "--interval", "0.1", "--no-reload", "--no-startup-delay"
        )

    if queue == "django-tasks":
        project.env["DJANGO_TASKS"] = "1"
        project.run("apps.rows_django", "migrate")
    web = project.serve()
    source = project.ask(
        web, "a", {"do": "fail"}, "b", {"do": "pid"}, queue=queue, lane=(lane := uuid.uuid4().hex)
    )
    reader = background(read, web, source.url)
    assert (project.row(source).stream_state, project.ask(web, lane=lane).status) == ("pending", 409)
    start_worker()
    with ResumableStreamContext(project.env["REDIS_URL"]) as context:
        stream_id = project.row(source).stream_id
        pid = wait_until(lambda: context.snapshot(stream_id).text[2:], 60)
        os.kill(int(pid), signal.SIGKILL)
        if queue == "django-tasks":  # which has no redelivery of its own
            wait_until(lambda: context.has_existing_stream(stream_id) == "lost")
            assert (project.recover_streams().strip()[-1], project.row(source).stream_state) == (
                "0",
                "running",
            )
            web.post(f"/redeliver/{source.pk}")
            start_worker()
    source.wait_for("started", 3)
    source.send("c", None)
    assert (project.wait_for_end(source), project.row(source).endings) == (
        ("done", f"ab{pid}c"),
        "done:nothing;",
    )
    assert reader.result(30) == (f"ab{pid}c", {"state": "done"})


def test_a_job_is_lost_once_its_timeout_has_passed_with_no_producer(project):
    web = project.serve()
    source = project.ask(web, queue="", timeout=1)
    assert pairs(web.get(source.url)) == [end("lost")]
    assert project.wait_for_end(source) == ("lost", "")
