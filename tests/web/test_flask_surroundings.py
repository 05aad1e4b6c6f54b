"""What a source gets from a Flask request, whichever call starts it."""

import contextlib
import contextvars
import io
import sqlite3
import threading
from concurrent.futures import wait
from functools import partial

import pytest
import sentry_sdk
from flask import (
    Flask,
    abort,
    copy_current_request_context,
    g,
    got_request_exception,
    redirect,
    request,
    session,
)
from flask.sessions import SecureCookieSessionInterface
from flask_sqlalchemy import SQLAlchemy
from sentry_sdk.integrations.flask import FlaskIntegration
from sqlalchemy import inspect
from support.sources import Feeder, never, take, until_error
from support.waiting import background, wait_until

from resumable_sync import PublicError, StreamCancelled, StreamFailed
from resumable_sync.flask import ResumableStreams

WAYS = {
    "start": lambda streams, plain, *args: plain.start(*args) or "",
    "response": lambda streams, plain, *args: streams.response(*args),
    "create": lambda streams, plain, *args: streams.context.create_new_resumable_stream(*args).close() or "",
    "plain context": lambda streams, plain, *args: plain.resumable_stream(*args).close() or "",
}
AFTER_THE_VIEW = pytest.mark.parametrize("start", ["response", "start"], indirect=True)


@pytest.fixture
def app(server, prefix, stack):
    app = Flask("test")
    app.config.update(RESUMABLE_SYNC_URL=server.url, RESUMABLE_SYNC_KEY_PREFIX=prefix)
    app.streams = ResumableStreams(app)
    stack.callback(app.streams.context.close, 0)
    return app


@pytest.fixture
def context(connect):
    return connect()


@pytest.fixture(params=WAYS)
def start(request, app, connect):
    plain = connect()
    return lambda stream_id, source: WAYS[request.param](app.streams, plain, stream_id, source)


def test_a_source_has_its_own_session_and_gives_its_connection_back(app, start, context, tmp_path):
    app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path}/db"
    db = SQLAlchemy(app)

    class User(db.Model):
        id = db.Column(db.Integer, primary_key=True)

    def source(views_session):
        user = db.session.get(User, g.user.id)
        yield f"{db.session() is views_session} {inspect(g.user).detached} {user.id}"

    @app.post("/<name>")
    def view(name):
        g.user = db.session.get(User, 7)
        return start(name, source(db.session()))

    with app.app_context():
        db.create_all(), db.session.add(User(id=7)), db.session.commit()
        pool = db.engine.pool
    for name in map(str, range(20)):
        app.test_client().post(f"/{name}")
        assert list(context.resume_existing_stream(name)) == ["False True 7"]
    assert pool.checkedout() == 0


def test_a_connection_on_g_is_never_shared(app, start, context):
    def database():
        if "db" not in g:
            g.db = sqlite3.connect(":memory:")  # which refuses any other thread
        return g.db

    @app.post("/")
    def view():
        g.name, _ = "kept", database()
        return start("s", lambda: [g.name, *database().execute("select 'own'").fetchone()])

    app.test_client().post("/")
    assert list(context.resume_existing_stream("s")) == ["kept", "own"]


def test_a_source_can_start_another(app, start, context):
    def source():
        yield from context.resumable_stream("inner", lambda: [request.path])

    app.post("/path")(lambda: start("s", source))
    app.test_client().post("/path")
    assert list(context.resume_existing_stream("s")) == ["/path"]


@pytest.mark.parametrize("size", [10, 2**20 + 70_000])
def test_a_chunked_body_is_kept_or_left_whole_for_the_view(app, start, context, size):
    connection, source, in_view = io.BytesIO(b"x" * size), Feeder(), []

    @app.post("/")
    def view():
        response = start("s", lambda: (*source(), str(len(request.get_data()))))
        if size > 2**20:
            in_view.append(len(request.get_data()))
        return response

    environ = {"wsgi.input": connection, "wsgi.input_terminated": True, "HTTP_TRANSFER_ENCODING": "chunked"}
    app.test_client().post("/", environ_overrides=environ)
    connection.close()
    source.end()
    assert list(context.resume_existing_stream("s")) == [str(size)]
    assert in_view == ([size] if size > 2**20 else [])


def test_an_exception_reaches_sentry_once_with_its_user(app, start, context):
    reported = []

    class Transport(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                reported.append((event["exception"]["values"][-1]["type"], event["user"]["id"]))

    @app.post("/")
    def view():
        sentry_sdk.set_user({"id": "the user"})
        return start("s", lambda: 1 / 0)

    options = {"integrations": [FlaskIntegration()], "default_integrations": False}
    sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Transport, **options)
    try:
        app.test_client().post("/")
        until_error(context.resume_existing_stream("s"), StreamFailed)
    finally:
        sentry_sdk.get_global_scope().set_client(None)
    assert reported == [("ZeroDivisionError", "the user")]


def test_what_a_source_raises_after_a_stop_is_not_reported(app, start, context, caplog):
    reported, source, torn_down = [], Feeder("a"), []
    app.post("/")(lambda: start("s", source))
    app.teardown_appcontext(lambda error: torn_down.append(error))
    with got_request_exception.connected_to(lambda _, exception: reported.append(exception), app):
        app.test_client().post("/")
        reader = context.resume_existing_stream("s")
        next(reader)
        context.cancel("s")
        until_error(reader, StreamCancelled)
        source.send(ConnectionError())
        wait_until(lambda: len(torn_down) == 2)
    assert (reported, caplog.text) == ([], "")


@AFTER_THE_VIEW
@pytest.mark.parametrize(
    "where", ["view", "abort", "handled", "status", "after_request", "replaced", "teardown"]
)
def test_no_source_runs_for_a_request_that_fails(app, start, context, where):
    def fail(*_):
        raise KeyError

    @app.post("/")
    def view():
        response = start("s", never)
        if where in ("view", "handled"):
            fail()
        return abort(403) if where == "abort" else ("rolled back", 409) if where == "status" else response

    if where == "handled":
        app.register_error_handler(KeyError, lambda error: redirect("/sorry"))
    elif where == "after_request":
        app.after_request(fail)
    elif where == "replaced":
        app.after_request(lambda response: app.make_response(("the commit failed", 500)))
    elif where == "teardown":
        app.teardown_appcontext(fail)
    with pytest.raises(KeyError) if where == "teardown" else contextlib.nullcontext():
        app.test_client().post("/")
    assert context.has_existing_stream("s") is None
    assert list(context.resumable_stream("s", ["again"])) == ["again"]
    app.streams.context.close()  # which waits for the first source's thread


@AFTER_THE_VIEW
def test_a_source_begins_after_the_teardown_unless_its_view_reads_it(app, start, context):
    order = []
    app.teardown_request(lambda error: order.append("teardown"))

    @app.post("/<name>")
    def view(name):
        response = start(name, lambda: order.append("source") or ["a"])
        if name == "read":
            assert list(app.streams.context.resume_existing_stream(name)) == ["a"]
        return response

    for name in ("unread", "read"):
        app.test_client().post(f"/{name}")
        assert list(context.resume_existing_stream(name)) == ["a"]
    assert order == ["teardown", "source", "source", "teardown"]


def test_a_start_from_a_teardown_function_runs(app, context):
    app.teardown_request(lambda error: context.start("s", ["a"]))
    app.post("/")(lambda: "")
    app.test_client().post("/")
    assert background(list, context.resume_existing_stream("s")).result(10) == ["a"]


def test_a_copy_of_the_request_context_does_not_end_the_view(app, context):
    @app.post("/")
    def view():
        context.start("before", never)
        copy_current_request_context(lambda: None)()
        background(copy_current_request_context(context.start), "from a copy", never).result(10)
        context.start("after", never)
        raise KeyError

    app.test_client().post("/")
    assert list(context.list_streams()) == []  # a source that had been let run would have left its stream


def test_a_thread_that_outlives_the_view_and_fails_does_not_touch_its_streams(app, context):
    started, view_is_over = threading.Event(), threading.Event()

    @app.post("/")
    def view():
        @copy_current_request_context
        def side_job():
            context.start("title", ["a title"])
            started.set()
            view_is_over.wait()
            context.start("late", ["late"])
            raise OSError

        jobs.append(background(side_job))
        started.wait()
        context.start("answer", ["an answer"])
        return ""

    jobs = []
    app.test_client().post("/")
    assert background(list, context.resume_existing_stream("answer")).result(10) == ["an answer"]
    view_is_over.set()
    jobs[0].exception(10)
    assert [list(context.resume_existing_stream(name)) for name in ("title", "late")] == [
        ["a title"],
        ["late"],
    ]


@pytest.mark.parametrize(
    "how", ["copied context", "context variables", "plain thread", "snapshots", "states", "lists"]
)
def test_nothing_that_a_view_does_with_its_own_stream_hangs_it(app, context, how):
    def read():
        return "".join(app.streams.context.resume_existing_stream("s"))

    @app.post("/")
    def view():
        context.start("s", ["a"])
        if how == "snapshots":
            return wait_until(lambda: context.snapshot("s").text)
        if how == "states":
            return wait_until(lambda: context.has_existing_stream("s") == "done") and "a"
        if how == "lists":
            return wait_until(lambda: [info.state for info in context.list_streams()] == ["done"]) and "a"
        helpers = {
            "copied context": copy_current_request_context(read),
            "context variables": partial(contextvars.copy_context().run, read),
            "plain thread": read,
        }
        return background(helpers[how]).result(10)

    assert app.test_client().post("/").text == "a"


def test_neither_a_look_by_the_view_nor_another_requests_reader_starts_its_source(app, context):
    @app.post("/")
    def view():
        context.start("s", never)
        context.snapshot("s")
        list(context.list_streams())
        assert background(app.test_client().get, "/").result(10).text == ": keep-alive\n" * 3
        abort(403)

    app.get("/")(lambda: b"".join(take(app.streams.response("s", heartbeat=0.01).response, 3)))
    assert app.test_client().post("/").status_code == 403
    assert context.has_existing_stream("s") is None


@pytest.mark.parametrize("websocket", [True, False])
def test_a_websockets_handler_starts_a_source_at_once_but_a_header_alone_does_not(app, context, websocket):
    @app.route("/", websocket=websocket)
    def handler():
        context.start("s", source)
        return str(source.started.wait(10))

    source = Feeder(None)
    response = app.test_client().get("/", headers={"Upgrade": "websocket", "Connection": "Upgrade"})
    assert (response.status_code, source.calls) == ((200, 1) if websocket else (400, 0))
    assert not websocket or response.text == "True"


def test_middleware_from_before_the_librarys_import_does_not_hide_the_request(child):
    code = """
        import flask
        from werkzeug.middleware.proxy_fix import ProxyFix
        app = flask.Flask("test")
        app.wsgi_app = ProxyFix(app.wsgi_app)
        context = connect()
        app.post("/")(lambda: context.start("s", ["a"]) or flask.abort(403))
        app.test_client().post("/")
        say(context.has_existing_stream("s"))
    """
    assert child(code).hear() is None


@pytest.mark.parametrize("before", ["failed", "lost", "pending"])
def test_a_start_whose_request_fails_leaves_what_was_there(app, context, server, prefix, before):
    @app.post("/")
    def retry():
        context.start("s", never)
        abort(503)

    if before == "pending":
        context.reserve("s")
        reader = context.resume_existing_stream("s")
    else:
        next(reader := context.resumable_stream("s", source := Feeder("old"), on_end=bool))
        context.close(0) if before == "lost" else source.send(PublicError("Sorry."))
        wait_until(lambda: context.info("s").saved)
    known = context.info("s"), context.snapshot("s")
    app.test_client().post("/")
    assert (context.info("s"), context.snapshot("s")) == known
    assert all(server.client.pttl(key) > 0 for key in server.client.keys(f"{prefix}*"))
    context.start("s", ["new"])
    assert list(reader if before == "pending" else context.resume_existing_stream("s")) == ["new"]


def test_a_save_whose_teardown_fails_is_not_saved_but_a_source_is_still_done(app, context):
    @app.teardown_appcontext
    def commit(error):
        if "row" in g:
            raise ConnectionError

    def add_row(*_):
        g.row = 1
        return ["a"]

    with app.app_context():
        assert list(context.resumable_stream("s", add_row, on_end=add_row)) == ["a"]
    assert context.info("s").saved is False


def test_a_view_can_read_its_stream_through_a_reader_from_before_the_start(app, context):
    @app.post("/")
    def view():
        context.reserve("s")
        reader = context.resume_existing_stream("s")
        context.start("s", ["a"])
        return "".join(reader)

    assert background(app.test_client().post, "/").result(10).text == "a"


def test_a_request_that_ends_does_not_hide_the_gate_of_a_later_start_of_its_id(app, context):
    started, first_is_over = threading.Event(), threading.Event()

    @app.post("/first")
    def first():
        context.start("s", never)
        second.append(background(app.test_client().post, "/second"))
        return str(started.wait(10))

    @app.post("/second")
    def again():
        context.delete("s")
        context.start("s", ["a"])
        started.set()
        first_is_over.wait()
        return "".join(context.resume_existing_stream("s"))

    second = []
    app.test_client().post("/first")
    first_is_over.set()
    assert second[0].result(10).text == "a"


def test_an_error_handler_can_start_a_stream_of_its_own(app, context):
    app.post("/")(lambda: context.start("s", never) or abort(404))
    app.register_error_handler(404, lambda error: context.start("fallback", ["a"]) or "")
    app.test_client().post("/")
    assert (context.has_existing_stream("s"), list(context.resume_existing_stream("fallback"))) == (
        None,
        ["a"],
    )


def test_a_recovered_source_has_the_request_that_recovered_it_unless_that_fails(app, context):
    @app.get("/<name>")
    def view(name):
        response = app.streams.response("s", recover=never if name == "fails" else lambda: [request.path])
        return abort(403) if name == "fails" else response

    next(context.resumable_stream("s", Feeder("/")))
    context.close(0)
    before = context.info("s")
    assert (app.test_client().get("/fails").status_code, context.info("s")) == (403, before)
    assert "data: works" in app.test_client().get("/works").text


@AFTER_THE_VIEW
@pytest.mark.parametrize("how", ["answers 500", "raises"])
def test_no_source_runs_if_wsgi_middleware_fails_the_request(app, start, context, how):
    def committing(environ, start_response):
        inner(environ, lambda *args: None).close()
        if how == "raises":
            raise KeyError
        start_response("500 Commit Failed", [])
        return []

    app.post("/")(lambda: start("s", never))
    inner, app.wsgi_app = app.wsgi_app, committing
    with pytest.raises(KeyError) if how == "raises" else contextlib.nullcontext():
        assert app.test_client().post("/").status_code == 500
    assert context.has_existing_stream("s") is None


def test_a_request_that_a_view_makes_is_judged_by_itself(app, context):
    app.post("/inner", endpoint="inner")(lambda: context.start("s", ["a"]) or "")
    app.post("/")(lambda: (app.test_client().post("/inner").text, 403))
    app.test_client().post("/")
    assert list(context.resume_existing_stream("s")) == ["a"]


def test_a_view_can_wait_for_the_future_that_wait_until_got(app, connect):
    context = connect(wait_until=(running := []).append)
    app.post("/")(lambda: context.start("s", ["a"]) or str(wait(running).done.pop().result()))
    assert background(app.test_client().post, "/").result(20).text == "done"


@pytest.mark.parametrize("changes", [None, "in the view", "afterwards"])
def test_a_response_writes_the_session_back_only_if_that_has_changed(app, context, changes):
    class Counting(SecureCookieSessionInterface):
        def save_session(self, *args):
            saves.append(request.path)
            super().save_session(*args)

    @app.get("/follow")
    def follow():
        session.permanent = True  # which it is already
        if changes == "in the view":
            session["seen"] = True
        return app.streams.response("s")

    app.secret_key, app.session_interface, saves = "test", Counting(), []
    app.get("/login", endpoint="login")(lambda: setattr(session, "permanent", True) or "")
    app.get("/page")(lambda: "")
    app.after_request(
        lambda response: (changes == "afterwards" and session.update(late=request.path)) or response
    )
    context.run("s", ["a"])
    client = app.test_client()
    cookies = ["Set-Cookie" in client.get(path).headers for path in ("/login", "/follow", "/page")]
    assert (cookies, "/follow" in saves) == ([True, bool(changes), True], bool(changes))


def test_the_wrappers_pass_on_the_context_that_a_later_flask_gives_its_methods(child):
    code = """
        import flask
        calls = []
        flask.Flask.handle_user_exception = lambda app, context, error: [context, error]
        flask.Flask.do_teardown_request = lambda app, context, exc=None: calls.append(exc)
        context, app = connect(), flask.Flask("a")
        def source():
            app.do_teardown_request(flask.globals.app_ctx._get_current_object(), "the source's")
            return []
        with app.app_context() as own:
            list(context.resumable_stream("s", source))
            app.do_teardown_request(own, exc="the view's")
        say([app.handle_user_exception("context", error="404"), calls])
    """
    assert child(code).hear() == [["context", "404"], ["the view's"]]


def test_run_does_not_wait_for_ever_for_a_save_that_its_session_blocks(app, connect, tmp_path):
    app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path}/db?timeout=600"
    db, context = SQLAlchemy(app), connect(lease=1)

    def save(ending):
        db.session.execute(db.text("update jobs set state = 'done'"))
        db.session.commit()

    def job():
        with app.app_context():
            db.session.execute(db.text("create table jobs (state text)"))
            db.session.execute(db.text("insert into jobs values ('running')"))
            context.run("s", ["a"], on_end=save)
            db.session.commit()

    background(job).result(30)
    wait_until(lambda: context.info("s").saved)


def test_a_response_does_not_bring_back_a_session_that_was_deleted_meanwhile(app, context):
    class OnTheServer(SecureCookieSessionInterface):
        def open_session(self, app, request):
            sid = request.cookies.get("session")
            opened = self.session_class(stored.get(sid))
            opened.sid = sid if sid in stored else "new"
            return opened

        def save_session(self, app, session, response):
            stored[session.sid] = dict(session)

    @app.get("/follow")
    def follow():
        session.permanent = True
        stored.clear()  # as a logout in another request does
        return app.streams.response("s")

    app.session_interface, stored, client = OnTheServer(), {"old": {"user": 1}}, app.test_client()
    context.run("s", ["a"])
    client.set_cookie("session", "old")
    assert (client.get("/follow").status_code, stored) == (200, {})
    assert (client.get("/follow").status_code, list(stored)) == (200, ["new"])
