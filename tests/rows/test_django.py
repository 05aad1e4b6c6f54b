"""`StreamedModel` among the rest of Django, each project in a process of its own."""

from functools import partial

import pytest
from sqlalchemy import make_url
from support.django_project import PLAIN, django_project
from support.docs import snippet
from support.rows import CHECK_RELEASED_TABLE, DATABASES, new_database, released_table


@pytest.fixture
def project(child, tmp_path):
    return partial(django_project, child, tmp_path)


def test_the_documented_app(project, tmp_path):
    (templates := tmp_path / "chat/templates").mkdir(parents=True)
    (templates / "chat.html").write_text(snippet("docs/rows.md", "{% load", "html"))
    (tmp_path / "chat/tasks.py").write_text(snippet("docs/rows.md", "chat/tasks.py"))
    (tmp_path / "chat/limits.py").write_text(snippet("docs/rows.md", "start_if_allowed"))
    code = """
        import celery, chat.models, re, threading
        may_answer = threading.Event()
        chat.models.tokens = lambda question: may_answer.wait() and question.split()
        from django.contrib.auth.models import User
        from chat.tasks import ask_later
        client, user = Client(), User.objects.create()
        client.force_login(user)
        page = client.post("/", {"question": "a <b>"}, follow=True).text
        url = re.search('src="(/streams/.*?)"', page)[1]
        may_answer.set()
        assert b'"done"' in client.get(url).getvalue() and Client().get(url).status_code == 403
        strict = Client(enforce_csrf_checks=True)
        strict.cookies = client.cookies
        header, token = re.search('csrf-header="(.*?)" csrf-token="(.*?)"', page).groups()
        stops = [strict.post(f"{url}/stop", headers=each).status_code for each in ({}, {header: token})]
        celery.current_app.conf.task_always_eager = True
        ask_later(Message(user=user, question="c d"))
        rows = list(Message.objects.values_list("stream_state", "stream_text"))
        may_answer.clear()
        from chat.limits import start_if_allowed
        allowed = [start_if_allowed(Message(user=user)) for _ in range(3)]
        may_answer.set()
        say([stops, rows, allowed])
    """
    models, urls = snippet("docs/rows.md", "chat/models.py"), snippet("docs/rows.md", "chat/urls.py")
    stops, rows, allowed = project(models, code, urls=urls)
    assert (stops, allowed) == ([403, 200], [True, True, False])
    assert rows == [["done", "a<b>"], ["done", "cd"]]


@pytest.mark.parametrize("database", DATABASES)
def test_makemigrations_adds_the_columns_to_a_table_with_rows(project, request, database, tmp_path):
    url = new_database(request.getfixturevalue(database))
    before = "say([Message.objects.create().pk for _ in 'ab'])"
    assert project(PLAIN.replace("StreamedModel", "models.Model"), before, urls="urlpatterns = []", url=url)
    code = """
        call_command("makemigrations", check=True, verbosity=0)
        connection.cursor().execute("insert into chat_message (question) values ('from an old worker')")
        states = [[row.stream_id, row.stream_state, row.stream_url] for row in Message.objects.all()]
        (row := Message.objects.first()).start_stream()
        say([states, finish(row)])
    """
    assert project(PLAIN, code, url=url) == [[[None, "", ""]] * 3, ["done", "ab"]]
    assert not any("resumable_sync" in file.read_text() for file in tmp_path.glob("chat/migrations/*.py"))


def test_the_released_table_opens(project, tmp_path):
    models = """
        class Message(StreamedModel):
            stream_source = list
            Meta = type("Meta", (), {"db_table": "message"})
    """
    code = """
    get = lambda pk: Message.objects.get(pk=pk)
    follow = lambda row, query: Client().get(f"{row.stream_url}?{query}").getvalue().decode()
    recover_streams = lambda: call_command("recover_streams", stdout=sys.stderr)
    """
    url = f"sqlite:///{released_table(tmp_path)}"
    assert project(models, code + CHECK_RELEASED_TABLE, url=url, migrate=False) == "opened"


def test_uuid_keys_several_models_a_filtering_manager_a_replica_and_a_namespace(project, tmp_path):
    models = f"""{PLAIN}
    class Nothing(models.Manager):
        def get_queryset(self):
            return super().get_queryset().none()

    class Report(StreamedModel):
        id = models.UUIDField(primary_key=True, default=uuid.uuid4)
        objects, everything = Nothing(), models.Manager()

        async def stream_source(self):
            yield str(self.pk)

    class Reply(Message):
        def stream_source(self):
            return ["a reply"]

    class Router:
        db_for_read = lambda self, model, **hints: "empty"
        db_for_write = lambda self, model, **hints: "default"
    """
    urls = """
        inner = [path("reports/", stream_urls(Report, lambda request: Report.everything.all()))]
        urlpatterns = [path("app/", include((inner, "app")))]
        urlpatterns += [path("messages/", stream_urls(Message, lambda request: Message.objects))]
    """
    code = """
        from resumable_sync._rows.sweep import _unfinished
        message, report, reply = Message(), Report(), Reply()
        with transaction.atomic():
            message.start_stream(lane="one"), report.start_stream(lane="one"), reply.start_stream()
            swept = [len(_unfinished(row._stream_table())) for row in (message, report, reply)]
        texts = [finish(row)[1] for row in (message, report, reply)]
        assert Client().get("/app/reports/").json()["streams"] == [
            {"id": str(report.pk), "state": "done", "url": f"/app/reports/{report.stream_id}"}
        ]
        assert all(b'"done"' in Client().get(row.stream_url).getvalue() for row in (report, reply))
        say([swept, texts == ["ab", str(report.pk), "a reply"]])
    """
    empty = {"empty": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
    assert project(models, code, urls=urls, databases=empty, DATABASE_ROUTERS=["chat.models.Router"]) == [
        [1] * 3,
        True,
    ]


def test_no_form_sets_the_columns_and_the_admin_shows_them(project):
    urls = """
        from django.contrib import admin
        admin.site.register(Message)
        urlpatterns = [path("admin/", admin.site.urls)]
    """
    code = """
        from django.contrib.auth.models import User
        from django.forms import modelform_factory
        from rest_framework.serializers import ModelSerializer
        class Serializer(ModelSerializer):
            class Meta:
                model, fields = Message, "__all__"

        (row := Message(question="the answer")).start_stream()
        finish(row)
        forged = {"question": "new", "stream_text": "forged", "stream_state": "running", "stream_id": "x"}
        modelform_factory(Message, fields="__all__")(forged, instance=row).save()
        (serializer := Serializer(data=forged)).is_valid(raise_exception=True)
        assert serializer.save().stream_text == ""
        (client := Client()).force_login(User.objects.create_superuser("admin"))
        page = client.get(url := f"/admin/chat/message/{row.pk}/change/").text
        assert client.post(url, forged).status_code == 302
        say([finish(row), "theanswer" in page, 'name="stream_' in page])
    """
    settings = {"apps": ["django.contrib.admin", "django.contrib.messages"], "urls": urls}
    middleware = [
        "sessions.middleware.Session",
        "auth.middleware.Authentication",
        "messages.middleware.Message",
    ]
    settings["MIDDLEWARE"] = [f"django.contrib.{each}Middleware" for each in middleware]
    processors = ["django.contrib.auth.context_processors.auth", "django.template.context_processors.request"]
    template = {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
    settings["TEMPLATES"] = [template | {"OPTIONS": {"context_processors": processors}}]
    assert project(PLAIN, code, **settings) == [["done", "theanswer"], True, False]


def test_bad_use_gets_a_clear_error_and_changes_nothing(project):
    models = f"""{PLAIN}
    class Sourceless(StreamedModel):
        pass
    """
    code = """
        from django.template import engines
        from resumable_sync.django import stream_urls
        def refused(kind, words, call, *args, **kwargs):
            with pytest.raises(kind, match=words):
                call(*args, **kwargs)

        refused(TypeError, "must define stream_source", Sourceless().start_stream)
        refused(ValueError, "limit needs an owner", Message().start_stream, limit=3)
        refused(ValueError, "limit must be", Message().start_stream, owner="a", limit="many")
        refused(TypeError, "lane must be a str", Message().start_stream, lane=Message())
        refused(ValueError, "timeout must be", Message().reserve_stream, timeout=-1)
        (row := Message()).stream_format = "xml"
        refused(ValueError, "format must be", row.start_stream)
        refused(TypeError, "must be functions", stream_urls, Message, Message.objects.all())
        page = engines["django"].from_string("{% load resumable_sync %}{% stream typo %}")
        refused(TypeError, "streamed model", page.render)
        nothing_changed = not [*Message.objects.all(), *Sourceless.objects.all()]
        assert not list(get_context().list_streams())
        refused(ValueError, "reserve_stream", Message.objects.create().run_stream)
        with transaction.atomic():
            (row := Message()).start_stream()
            refused(RuntimeError, "commit first", finish, row)
            refused(StreamExists, "no task may run it", row.run_stream)
        refused(RuntimeError, "has no routes", lambda: row.stream_url)
        refused(ValueError, "framed", lambda: row.stream_events)
        say([nothing_changed, finish(row)])
    """
    assert project(models, code, urls="urlpatterns = []") == [True, ["done", "ab"]]


def test_a_poll_makes_one_query_without_the_text_and_no_test_client_sweeps(project):
    code = """
        from django.test.utils import CaptureQueriesContext
        from resumable_sync._rows import sweep
        (row := Message()).reserve_stream()
        with transaction.atomic(), CaptureQueriesContext(connection) as queries:
            Client().get(f"{row.stream_url}?poll=1", headers={"Accept": "text/event-stream"}).getvalue()
            Client().get("/streams/")
        say([['"stream_text",' in query["sql"] for query in queries], len(sweep._due_at)])
    """
    assert project(PLAIN, code) == [[False, False], 0]


def test_a_task_that_runs_in_the_views_transaction_is_saved_at_the_commit(project, postgres):
    code = """
        with transaction.atomic():
            (row := Message()).reserve_stream()
            state = row.run_stream()
        row.refresh_from_db()
        say([state, row.stream_text, row.run_stream()])
    """
    assert project(PLAIN, code, url=new_database(postgres)) == ["done", "ab", "done"]


def test_a_framed_row_has_its_events_and_its_tag_shows_those_without_a_name(project):
    models = """
        class Message(StreamedModel):
            stream_format = "framed"

            def stream_source(self):
                return ["event: tool\\r\\ndata: a\\r\\ndata: b\\r\\n\\r\\n: note\\n\\nda", "ta: <c>"]
    """
    code = """
        from django.template import engines
        (row := Message()).start_stream()
        finish(row)
        tag = engines["django"].from_string("{% load resumable_sync %}{% stream row data_x=quote %}")
        page = tag.render({"row": row, "quote": '"'})
        say([row.stream_events, 'data-x="&quot;">&lt;c&gt;</' in page, "after=" in page])
    """
    assert project(models, code) == [[["tool", "a\nb"], ["message", "<c>"]], True, False]


def test_an_app_with_no_streamed_model_gets_no_migration_query_or_thread(project):
    code = """
        from django.core.signals import request_finished
        from django.core.wsgi import get_wsgi_application
        from django.db.backends.signals import connection_created
        from django.test import RequestFactory
        connection_created.connect(lambda **_: say("a connection"), weak=False)
        get_wsgi_application()(RequestFactory().get("/").environ, lambda *_: None).close()
        from django.apps import apps
        say([threading.active_count(), list(apps.get_app_config("resumable_sync").get_models())])
    """
    assert project("", code, urls="urlpatterns = []", migrate=False) == [1, []]


def test_each_tenants_rows_are_started_and_swept_in_its_schema(project, postgres):
    models = """
        from django.db import connection
        from django_tenants.models import DomainMixin, TenantMixin
        from resumable_sync import current_stream

        class Customer(TenantMixin):
            auto_create_schema = False

        class Domain(DomainMixin):
            pass

        class Message(StreamedModel):
            stream_recovers = True

            def stream_source(self):
                yield f"{connection.schema_name} {current_stream().attempt}"
                if current_stream().attempt == 1:
                    current_stream().hand_over()
    """
    code = """
        from django.core.wsgi import get_wsgi_application
        from django.test import RequestFactory
        from django_tenants.utils import tenant_context
        from support.waiting import wait_until
        with connection.schema_editor() as editor:
            editor.create_model(Customer), editor.create_model(Domain)
        tenants = [Customer.objects.create(schema_name=name) for name in ("one", "two")]
        for tenant in tenants:
            Domain.objects.create(domain=f"{tenant.schema_name}.test", tenant=tenant)
            connection.cursor().execute(f"create schema {tenant.schema_name}")
            with tenant_context(tenant):
                with connection.schema_editor() as editor:
                    editor.create_model(Message)
                Message().start_stream(lane="the same")
        wait_until(lambda: not get_context().stats().producers)

        def row_of(tenant):
            with tenant_context(tenant):
                return list(Message.objects.values_list("stream_state", "stream_text").get())

        request = RequestFactory().get("/streams/", HTTP_HOST="two.test")
        get_wsgi_application()(request.environ, lambda *_: None).close()
        wait_until(lambda: row_of(tenants[1])[0] == "done")
        with tenant_context(tenants[0]):
            row = Message.objects.get()
        with tenant_context(tenants[1]):  # which has another row with the same primary key
            assert row.stream_response(request).status_code == 404
        say(list(map(row_of, tenants)))
    """
    url, apps = (
        make_url(new_database(postgres)),
        ["django_tenants", "resumable_sync", "chat", "django.contrib.contenttypes"],
    )
    where = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    settings = {
        **{"INSTALLED_APPS": apps, "SHARED_APPS": apps, "TENANT_APPS": ["chat"]},
        **{"TENANT_MODEL": "chat.Customer", "TENANT_DOMAIN_MODEL": "chat.Domain"},
        "DATABASES": {"default": {"ENGINE": "django_tenants.postgresql_backend", **where}},
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
        "MIDDLEWARE": ["django_tenants.middleware.main.TenantMainMiddleware"],
    }
    assert project(models, code, migrate=False, **settings) == [["running", "one 1"], ["done", "two 2"]]


ENDLESS = """
    import time

    class Message(StreamedModel):
        def stream_source(self):
            while True:
                yield "a"
                time.sleep(0.05)
"""


def test_a_stop_that_has_committed_holds_though_redis_was_not_told(project):
    code = """
        from unittest import mock
        (row := Message()).start_stream(lane="a")
        next(get_context().resume_existing_stream(row.stream_id))
        with mock.patch("resumable_sync._engine.Engine.cancel", side_effect=OSError), transaction.atomic():
            row.stop_stream()
        call_command("recover_streams", stdout=sys.stderr)
        pytest.raises(StreamCancelled, finish, row)
        say(Message.objects.get().stream_state)
    """
    assert project(ENDLESS, code) == "cancelled"


def test_a_stop_after_a_commit_gives_its_connection_back(project, postgres):
    code = """
        (row := Message()).start_stream()
        with transaction.atomic():
            row.stop_stream()
        say([connection.connection is None, Message.objects.get().stream_state])
    """
    assert project(ENDLESS, code, url=new_database(postgres)) == [True, "cancelled"]


def test_a_task_in_a_transaction_can_be_stopped_from_another(project, postgres):
    code = """
        import threading
        (row := Message()).reserve_stream()

        def stop():
            next(get_context().resume_existing_stream(row.stream_id))
            with transaction.atomic():
                row.stop_stream()

        threading.Thread(target=stop, daemon=True).start()
        with transaction.atomic():
            state = row.run_stream()
        say([state, Message.objects.get().stream_state])
    """
    assert project(ENDLESS, code, url=new_database(postgres)) == ["cancelled", "cancelled"]


def test_the_save_stands_though_the_commit_refuses_what_stream_ended_wrote(project):
    models = f"""{PLAIN}
        def stream_ended(self, ending):
            Note.objects.create(message_id=404)

    class Note(models.Model):
        message = models.ForeignKey(Message, models.CASCADE)
    """
    code = """
        (row := Message()).start_stream()
        say([finish(row), Note.objects.count()])
    """
    assert project(models, code) == [["done", "ab"], 0]


def test_a_task_hides_its_callers_variables_and_is_refused_under_test_case(project):
    models = """
    import contextvars
    user = contextvars.ContextVar("user", default="nobody")

    class Message(StreamedModel):
        def stream_source(self):
            return [user.get()]
    """
    code = """
        from django.test import TestCase
        user.set("a stranger")
        (row := Message()).reserve_stream()
        row.run_stream()
        row.refresh_from_db()
        TestCase.setUpClass()
        (other := Message()).reserve_stream()
        pytest.raises(RuntimeError, other.run_stream).match("TransactionTestCase")
        say(row.stream_text)
    """
    assert project(models, code) == "nobody"


def test_a_poll_keeps_its_connection_and_a_held_response_gives_it_back(project):
    code = """
        (row := Message()).reserve_stream()
        kept = []
        for query in ("poll=1", "poll=0"):
            reply = Client().get(f"{row.stream_url}?{query}", headers={"Accept": "text/event-stream"})
            next(reply.streaming_content)
            kept.append(connection.connection is not None)
        say(kept)
    """
    assert project(PLAIN, code) == [True, False]


@pytest.mark.parametrize("kind", ["wsgi", "asgi"])
def test_a_source_gets_its_row_as_the_view_left_it_and_nothing_of_the_request(project, kind):
    models = """
        import threading
        from django.utils.translation import get_language

        class Message(StreamedModel):
            question = models.TextField()
            current = threading.local()

            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.seen = f"{get_language()} {getattr(self.current, 'user', None)}"

            def stream_source(self):
                return [f"{self.question} {self.seen}"]
    """
    urls = """
        from django.http import HttpResponse
        from django.utils import translation

        def ask(request):
            translation.activate("fr")
            Message.current.user = "the visitor"
            (row := Message(question="first")).start_stream()
            Message.objects.update(question="edited")
            return HttpResponse()

        urlpatterns = [path("", ask)]
    """
    code = f"""
        import asyncio
        from django.test import AsyncClient
        Client().post("/") if {kind == "wsgi"} else asyncio.run(AsyncClient().post("/"))
        say(finish(Message.objects.get()))
    """
    assert project(models, code, urls=urls) == ["done", "edited en-us None"]
