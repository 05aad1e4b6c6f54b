"""One set of cases for both frameworks and three databases, on gunicorn, while nothing breaks."""

import contextlib
import re
import uuid

import pytest
from support.rows import DATABASES, FRAMEWORKS, Project, read
from support.waiting import background, wait_until
from support.web import Steering, end, events, pairs

from resumable_sync.http import sse

# Each project's cases go to one test process, which sets it up once.
PROJECTS = [
    pytest.param((one, other), id=f"{one}-{other}", marks=pytest.mark.xdist_group(f"{one}-{other}"))
    for one in FRAMEWORKS
    for other in DATABASES
]


@pytest.fixture(scope="module", params=PROJECTS)
def project(request, server):
    framework, database = request.param
    with contextlib.ExitStack() as stack:
        project = Project(stack, framework, request.getfixturevalue(database), server)
        project.web = project.serve("gthread", "--threads", "15", "--workers", "2")
        yield project


@pytest.fixture
def web(project):
    project.web.headers["X-Visitor"] = uuid.uuid4().hex
    return project.web


@pytest.fixture
def name():
    return uuid.uuid4().hex


def stored_keys(server, source):
    return server.client.keys(f"*{source.url.rpartition('/')[2]}*:log")


def race(count, work):
    return [racer.result(60) for racer in [background(work) for _ in range(count)]]


def test_an_answer_is_followed_saved_listed_and_served_from_its_row(project, web, server):
    source = project.ask(web, "a😀", "\0<b>\r")
    with web.stream("GET", source.url) as response:
        first = next(seen := events(response))
        assert web.get("/streams/").json() == {
            "streams": [{"id": source.pk, "state": "running", "url": source.url}]
        }
        source.send({"do": "look"}, None)
        assert list(seen)[-1].data == '{"state": "done"}'
    row = project.row(source)  # the end comes after the save
    assert (row.stream_state, row.stream_text, row.endings) == (
        "done",
        "a😀\ufffd<b>\rnothing",
        "done:nothing;",
    )
    server.client.delete(*server.client.keys(f"*{row.stream_id}*"))
    assert read(web, source.url) == (row.stream_text, {"state": "done"})
    rest = pairs(web.get(source.url, headers={"Last-Event-ID": first.id}))
    assert (
        rest
        == pairs(web.get(f"{source.url}?resumeAt=3"))
        == [("message", '"\\ufffd<b>\\rnothing"'), end("done")]
    )
    assert web.get("/streams/").json()["streams"][0]["state"] == "done"
    assert (
        ">a😀\ufffd&lt;b&gt;&#13;nothing</resumable-stream>" in web.post(f"/messages/{source.pk}/page").text
    )


def test_a_page_of_a_running_answer_has_its_text_and_where_to_go_on(project, web):
    source = project.ask(web, "<a>")
    page = wait_until(lambda: "&lt;a&gt;<" in (text := web.post(f"/messages/{source.pk}/page").text) and text)
    attributes = dict(re.findall(r'([\w-]+)="([^"]*)"', page.partition(">")[0]))
    source.send("b", None)
    assert (attributes["src"], attributes["state"]) == (source.url, "running")
    assert pairs(web.get(source.url, params={"lastEventId": attributes["after"]})) == [
        ("message", '"b"'),
        end("done"),
    ]


def test_a_failure_keeps_its_text_and_only_a_public_message(project, web):
    public, secret = project.ask(web, "a", {"do": "refuse"}), project.ask(web, "a", {"do": "fail"})
    assert [project.wait_for_end(each) for each in (public, secret)] == [("failed", "a")] * 2
    assert read(web, public.url) == ("a", {"state": "failed", "message": "The model is \ufffd busy."})
    assert read(web, secret.url) == ("a", {"state": "failed"})


def test_a_long_text_is_saved_whole(project, web):
    source = project.ask(web, text := "😀x" * 100_000, None)
    assert (project.wait_for_end(source), read(web, source.url)[0]) == (("done", text), text)


def test_the_save_stands_if_stream_ended_raises(project, web, name):
    source = project.ask(web, "a", None, name=f"{name} ended raises")
    assert (project.wait_for_end(source), project.row(source).endings) == (("done", "a"), "")
    assert "stream_ended of stream" in web.log()


@pytest.mark.parametrize(
    ("format", "ending"), [("raw", "a\n\n"), ("openai", "\n\n"), ("ai-sdk", "\n\n"), ("framed", ".end\n\n")]
)
def test_a_post_can_stream_back_and_its_row_gives_the_same_in_each_format(project, web, format, ending):
    live = project.ask(web, sse("a"), None, format=format, then="respond").response
    stored = web.get(live.headers["Content-Location"])
    assert (stored.text, "data: a\n" in live.text, live.text.endswith(ending)) == (live.text, True, True)


@pytest.mark.parametrize(
    ("query", "winners", "status"), [({"lane": 1}, 1, 409), ({"owner": 1, "limit": 3}, 3, 429)]
)
def test_twelve_racing_starts(project, web, name, query, winners, status):
    query = {key: value if key == "limit" else name for key, value in query.items()}
    sources = race(12, lambda: project.ask(web, **query))
    started = [each for each in sources if each.status == 201]
    assert sorted(each.status for each in sources) == [201] * winners + [status] * (12 - winners)
    for each in sources:
        if each not in started:
            assert (project.row(each), each.notes(), each.response.json()["usable"]) == (None, [], True)
    assert project.ask(web, **query).response.json()["holder"] == (started[0].pk if status == 409 else None)
    for each in started:
        each.send(None)
        project.wait_for_end(each)
    assert project.ask(web, None, **query).status == 201


def test_a_limit_counts_the_rows_that_began_under_a_higher_one_or_none(project, web, name):
    first, *others = [project.ask(web, owner=name) for _ in range(3)]
    first.send(None)
    project.wait_for_end(first)
    assert [project.ask(web, None, owner=name, limit=limit).status for limit in (0, 2, " 3 ")] == [
        429,
        429,
        201,
    ]
    for each in others:
        each.send(None)


def test_two_racing_restarts_call_the_model_once_and_erase_the_old_answer(project, web, server, name):
    source = project.ask(web, "old", None)
    project.wait_for_end(source)
    racers = [background(web.post, f"/messages/{source.pk}/again?wait={name}&lane={name}") for _ in "12"]
    (both := Steering(server.client, name)).wait_for("waiting", 2)
    both.send("go", "go")
    responses = sorted((racer.result(30) for racer in racers), key=lambda each: each.status_code)
    assert [each.status_code for each in responses] == [201, 412]
    assert (web.post(f"/messages/{source.pk}/again").status_code, project.row(source).stream_text) == (
        412,
        "",
    )
    source.send("new", None)
    assert (project.wait_for_end(source), source.notes().count("started")) == (("done", "new"), 2)
    assert (web.get(source.url).status_code, stored_keys(server, source)) == (404, [])


@pytest.mark.parametrize("queue", [{}, {"queue": ""}], ids=["start", "reserve"])
@pytest.mark.parametrize(
    ("path", "then", "state"),
    [
        ("/ask", "raise", None),
        ("/ask", "roll back", None),
        ("/ask", "400", "failed"),
        ("/ask-without-transaction", "raise", "failed"),
    ],
)
def test_a_view_that_fails_runs_no_source_and_leaves_its_lane_free(
    project, web, name, path, then, state, queue
):
    limits = {"lane": name, "owner": name, "limit": 1}
    source = project.ask(web, path=path, then=then, **limits, **queue)
    assert getattr(project.row(source), "stream_state", None) == state
    assert project.wait_for_end(project.ask(web, "a", None, **limits)) == ("done", "a")
    assert source.notes() == []


def test_another_user_gets_nothing(project, web, name):
    source, stranger = project.ask(web, "a", name=f"{name} shared"), {"X-Visitor": "a stranger"}
    assert web.get("/streams/", headers=stranger).json() == {"streams": []}
    refused = [web.get(source.url, headers=stranger), web.post(f"{source.url}/stop", headers=stranger)]
    refused += [web.post(f"{source.url}/stop"), web.get("/streams/a%00"), web.get("/streams/" + "a" * 500)]
    assert [each.status_code for each in refused] == [404] * 5
    del web.headers["X-Visitor"]
    assert [web.get(path).status_code for path in ("/streams/", source.url)] == [403, 403]
    source.send(None)
    assert project.wait_for_end(source) == ("done", "a")


@pytest.mark.parametrize("how", ["route", "method", "queued"])
def test_stop_returns_once_the_row_is_saved(project, web, how):
    source = project.ask(web, "a", **{"queue": ""} if how == "queued" else {})
    project.wait_for_text(source, text := "" if how == "queued" else "a")
    reply = web.post(f"/messages/{source.pk}/stop" if how == "method" else f"{source.url}/stop")
    row = project.row(source)
    assert (row.stream_state, row.stream_text, row.endings) == ("cancelled", text, "cancelled:nothing;")
    assert (how == "method" or reply.json()["stopped"], web.post(f"{source.url}/stop").json()) == (
        True,
        {"stopped": False},
    )
    source.send(None)


def test_a_view_can_stop_the_holder_and_take_its_lane_in_one_transaction(project, web, name):
    old = project.ask(web, "a", lane=name)
    project.wait_for_text(old, "a")
    new = project.ask(web, "b", None, lane=name, interrupt=1)
    assert (project.row(old).stream_state, project.wait_for_end(new)) == ("cancelled", ("done", "b"))
    old.send(None)


def test_an_old_instances_save_changes_nothing_but_an_assigned_text_is_kept(project, web, server, name):
    source, view = project.ask(web, "a"), Steering(server.client, name)
    saving = background(web.post, f"/messages/{source.pk}/save?wait={name}")
    view.wait_for("waiting")
    source.send(None)
    cursor = next(events(web.get(source.url))).id
    view.send("go")
    assert (saving.result(30).status_code, project.wait_for_end(source)) == (200, ("done", "a"))
    web.post(f"/messages/{source.pk}/edit?text=edited")
    assert pairs(web.get(source.url, params={"lastEventId": cursor})) == [
        ("reset", "{}"),
        ("message", '"edited"'),
        end("done"),
    ]


@pytest.mark.parametrize("action", ["delete", "delete-chat"])
def test_a_delete_stops_the_source_and_erases_the_text(project, web, server, action):
    source = project.ask(web, "a", {"do": "tick"})
    wait_until(lambda: stored_keys(server, source))
    web.post(f"/messages/{source.pk}/{action}").raise_for_status()
    assert stored_keys(server, source) == []
    source.wait_for("closed")


def test_a_save_that_finds_its_row_gone_erases_the_text(project, web, server):
    source = project.ask(web, "a")
    wait_until(lambda: stored_keys(server, source))
    with project.engine.begin() as connection:
        connection.exec_driver_sql(f"delete from message where id = {source.pk}")
    source.send(None)
    wait_until(lambda: not stored_keys(server, source))
