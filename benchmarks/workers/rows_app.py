"""A chat on rows and PostgreSQL, beside plain views that do the least that an app could.

CONNECTIONS is how Django treats them: `closed` after each request (its default), `kept` or `pooled`.
"""

import os
import sys
import time

PORT = int(os.environ["DATABASE_PORT"])
queries = []  # since /queries/ was last asked, and only once it has been


def words(question):
    yield "<0>"
    if question == "wait":
        time.sleep(600)


def django_app():
    import django
    from django.conf import settings

    kind = os.environ["CONNECTIONS"]
    database = {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": PORT}
    database |= {"NAME": "postgres", "USER": "postgres", "CONN_MAX_AGE": 600 * (kind == "kept")}
    settings.configure(
        DATABASES={"default": database | {"OPTIONS": {"pool": kind == "pooled"}}},
        INSTALLED_APPS=[f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]
        + ["resumable_sync"],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="for a benchmark",
        STATIC_URL="/static/",
    )
    django.setup()

    from django.contrib import auth
    from django.core.exceptions import PermissionDenied
    from django.core.management import call_command
    from django.core.wsgi import get_wsgi_application
    from django.db import connection, models
    from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
    from django.template import engines
    from django.urls import path

    from resumable_sync.django import stream_urls
    from resumable_sync.models import StreamedModel

    class Message(StreamedModel):
        user_id = models.IntegerField(db_index=True)
        question = models.TextField()

        class Meta:
            app_label, db_table = "resumable_sync", "message"

        def stream_source(self):
            return words(self.question)

    def mine(request):
        if not request.user.is_authenticated:
            raise PermissionDenied
        return Message.objects.filter(user_id=request.user.pk)

    def log_in(request):
        call_command("migrate", verbosity=0)
        with connection.schema_editor() as editor:
            editor.create_model(Message)
        auth.login(request, auth.get_user_model().objects.create(username="a user"))
        return HttpResponse()

    def start(request):
        row = Message(user_id=request.user.pk, question=request.GET["question"])
        row.start_stream(lane="chat:1", owner="user:1", limit=3)
        return HttpResponse(row.stream_url) if row.question == "wait" else row.stream_response(request)

    def plain_start(request):
        row = Message.objects.create(user_id=request.user.pk, question=request.GET["question"])
        return StreamingHttpResponse(f"data: {word}\n\n" for word in words(row.question))

    def plain_poll(request, stream_id):
        return HttpResponse(mine(request).get(stream_id=stream_id).stream_state)

    pages = {
        "ours": engines["django"].from_string(
            "{% load resumable_sync %}{% for row in rows %}{% stream row %}{% endfor %}"
        ),
        "plain": engines["django"].from_string("{% for row in rows %}{{ row.stream_text }}{% endfor %}"),
    }

    def note_query(execute, sql, *rest):
        queries.append(sql)
        return execute(sql, *rest)

    def recent_queries(request):
        connection.execute_wrappers[:] = [note_query]
        found, queries[:] = queries[:], []
        return JsonResponse(found, safe=False)

    def look(request):
        call_command("recover_streams", stdout=(response := HttpResponse()))
        return response

    sys.modules[__name__].urlpatterns = [
        path("log-in/", log_in),
        path("start/", start),
        path("plain-start/", plain_start),
        path("streams/", stream_urls(Message, mine)),
        path("plain/streams/<stream_id>", plain_poll),
        path("page/<kind>", lambda request, kind: HttpResponse(pages[kind].render({"rows": mine(request)}))),
        path("queries/", recent_queries),
        path("look/", look),
    ]
    return get_wsgi_application()


def flask_app():
    import flask
    import sqlalchemy as sa
    from flask_sqlalchemy import SQLAlchemy

    from resumable_sync.flask import ResumableStreams
    from resumable_sync.sqlalchemy import StreamedMixin

    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = f"postgresql+psycopg://postgres@127.0.0.1:{PORT}/postgres"
    app.secret_key = "for a benchmark"
    db = SQLAlchemy(app)
    streams = ResumableStreams(app, session=db.session)

    class Message(StreamedMixin, db.Model):
        id = db.Column(db.Integer, primary_key=True)
        user_id = db.Column(db.Integer, index=True)
        question = db.Column(db.Text)

        def stream_source(self):
            return words(self.question)

    def mine():
        return db.select(Message).filter_by(user_id=flask.session["user_id"])

    streams.add_routes("/streams/", Message, mine)

    @app.get("/log-in/")
    def log_in():
        db.create_all()
        flask.session["user_id"] = 1
        return ""

    @app.get("/start/")
    def start():
        row = Message(user_id=flask.session["user_id"], question=(question := flask.request.args["question"]))
        row.start_stream(lane="chat:1", owner="user:1", limit=3)
        db.session.commit()
        return row.stream_url if question == "wait" else row.stream_response()

    @app.get("/plain-start/")
    def plain_start():
        question = flask.request.args["question"]
        db.session.add(Message(user_id=flask.session["user_id"], question=question))
        db.session.commit()
        return (f"data: {word}\n\n" for word in words(question))

    @app.get("/plain/streams/<stream_id>")
    def plain_poll(stream_id):
        return db.session.scalars(mine().filter_by(stream_id=stream_id)).one().stream_state

    pages = {
        "ours": app.jinja_env.from_string("{% for row in rows %}{{ stream(row) }}{% endfor %}"),
        "plain": app.jinja_env.from_string("{% for row in rows %}{{ row.stream_text }}{% endfor %}"),
    }

    @app.get("/page/<kind>")
    def page(kind):
        return flask.render_template(pages[kind], rows=db.session.scalars(mine()).all())

    def note_query(connection, cursor, sql, *rest):
        queries.append(sql)

    @app.get("/queries/")
    def recent_queries():
        if not sa.event.contains(db.engine, "before_cursor_execute", note_query):
            sa.event.listen(db.engine, "before_cursor_execute", note_query)
        found, queries[:] = queries[:], []
        return found

    @app.get("/look/")
    def look():
        return app.test_cli_runner().invoke(args="recover-streams", catch_exceptions=False).output

    return app
