import asyncio
import contextlib
import itertools
import os
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from functools import partial

import django
import redis
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import execute_from_command_line
from django.core.signals import got_request_exception
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.dispatch import receiver
from django.http import Http404, HttpResponse, HttpResponseRedirect, StreamingHttpResponse
from django.urls import path
from django.utils import timezone, translation
from django.utils.decorators import async_only_middleware
from django.utils.deprecation import MiddlewareMixin
from support.docs import snippet

from apps import recovering, steered
from resumable_sync import ResumableStreamContext, StreamFailed
from resumable_sync.django import get_context, stream_response

settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    MIDDLEWARE=[f"{__name__}.impatient"]
    if os.environ.get("IMPATIENT")
    else ["django.middleware.gzip.GZipMiddleware", f"{__name__}.Middleware"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": os.environ["DATABASE"],
            "ATOMIC_REQUESTS": True,
            "CONN_MAX_AGE": 600,
        }
    },
    RESUMABLE_SYNC={
        "URL": os.environ["REDIS_URL"],
        "WATCHDOG_INTERVAL": 0.2,
        "LEASE": os.environ.get("LEASE", 2),
        "SHUTDOWN_TIMEOUT": os.environ.get("SHUTDOWN_TIMEOUT", 25),
    },
)
django.setup()
plain, given_up = ResumableStreamContext(), threading.Event()


def let_early_sources_run():
    """A source that is started now and has ended shows that an earlier one has had its chance."""
    name = uuid.uuid4().hex
    list(plain.resumable_stream(name, lambda: steered.note(name, "ran") or []))


def look_around(stream_id):

    with connection.cursor() as cursor:
        cursor.execute("select count(*) from visits where id = %s", [stream_id])
        [rows] = cursor.fetchone()
    return f"{translation.get_language()}, {timezone.get_current_timezone_name()}, {rows} row"


def stream(request, stream_id=None):
    if "write" in request.GET:
        connection.cursor().execute("insert into visits values (%s)", [stream_id])
    source = partial(
        steered.source, stream_id, look=partial(look_around, stream_id), body=lambda: request.body.decode()
    )
    with translation.override("de"), timezone.override("Europe/Paris"):
        response = stream_response(
            request, stream_id, source if "start" in request.GET else None, **steered.options(request.GET)
        )
    if "write" in request.GET:
        let_early_sources_run()
    return response


def failing_view(request, stream_id):
    how = request.GET["how"]
    response = stream_response(request, stream_id, partial(steered.source, stream_id))
    if how == "rollback":
        transaction.set_rollback(True)
        return response
    raise Http404 if how == "404" else RuntimeError


def started(request, stream_id):
    source = partial(steered.source, stream_id, look=partial(look_around, stream_id))
    plain.start(stream_id, source, on_end=lambda ending: steered.note(stream_id, look_around(stream_id)))
    let_early_sources_run()
    connection.cursor().execute("insert into visits values (%s)", [stream_id])
    transaction.set_rollback("rollback" in request.GET)
    if "beside" in request.GET:
        with contextlib.suppress(StreamFailed):
            list(plain.resumable_stream(f"beside-{stream_id}", lambda: 1 / 0))
    if "endless" in request.GET:
        return StreamingHttpResponse(time.sleep(0.05) or "." for _ in itertools.count())
    return HttpResponse()


@transaction.non_atomic_requests
def on_a_plain_context(request, stream_id):
    with translation.override("de"):
        plain.resumable_stream(
            stream_id, steered.source(stream_id, look=partial(look_around, stream_id))
        ).close()
    return HttpResponse()


@dataclass(frozen=True)
class Frozen(Exception):
    pass


class Middleware(MiddlewareMixin):
    def process_view(self, request, view, args, kwargs):
        if request.GET.get("how") == "started before":
            plain.start(kwargs["stream_id"], ["a"])

    def process_response(self, request, response):
        if isinstance(response, dict):
            return HttpResponse()
        if request.GET.get("how") == "read after":
            return HttpResponse(list(plain.resume_existing_stream(request.path.rpartition("/")[2])))
        if request.GET.get("how") == "slow refusal":
            plain.start(f"first-{request.path}", ["a"])
            plain.start(stream_id := request.GET["second"], partial(steered.source, stream_id))
            with redis.Redis.from_url(os.environ["REDIS_URL"]) as client:
                client.client_pause(1600)
            return HttpResponse(status=403)
        if request.GET.get("how") == "403":
            return HttpResponseRedirect("/login")
        if request.GET.get("how") == "fails late":
            let_early_sources_run()
            return HttpResponse(status=500)
        return response

    def process_exception(self, request, error):
        return HttpResponseRedirect("/sorry") if request.GET.get("how") == "handled" else None


@async_only_middleware
def impatient(get_response):
    async def middleware(request):
        try:
            return await asyncio.wait_for(get_response(request), 0.3)
        except TimeoutError:
            given_up.set()
            return HttpResponse(status=504)

    return middleware


def starts_late(request, stream_id):
    given_up.wait()
    plain.start(stream_id, partial(steered.source, stream_id))
    steered.note(stream_id, "in the view")
    return HttpResponse()


@transaction.non_atomic_requests
async def async_view(request, stream_id):
    how, start = request.GET["how"], partial(plain.start, stream_id, partial(steered.source, stream_id))
    if how != "started before":
        await (asyncio.to_thread(start) if "to_thread" in request.GET else sync_to_async(start)())
    if how in ("reads", "started before"):
        read = sync_to_async(lambda: list(plain.resume_existing_stream(stream_id)), thread_sensitive=False)
        return HttpResponse(await read())
    steered.note(stream_id, "in the view")
    await (asyncio.sleep(600) if how == "waits" else asyncio.to_thread(let_early_sources_run))
    if how == "handled":
        raise Frozen
    return {} if how == "dict" else HttpResponse(status=int(how) if how.isdigit() else 200)


def starts_in_its_body(request, stream_id):
    def body(request):
        plain.start(stream_id, ["a"])
        yield "started"

    return StreamingHttpResponse(body(request))


@transaction.non_atomic_requests
async def fills_the_pool(request, stream_id):
    plain.start(stream_id, ["a"])
    reader = partial(plain.resume_existing_stream, stream_id)
    for _ in range(40):  # as other requests would, with no context of this one
        asyncio.get_running_loop().run_in_executor(None, lambda: list(reader()))
    return HttpResponse()


def outlasts_its_client(request, stream_id):
    plain.start(stream_id, ["a"])
    steered.note(stream_id, "in the view")
    time.sleep(0.5)  # time for the server to see the client leave
    return HttpResponse()


def nesting(request, stream_id):
    async def outer(request):
        await asyncio.sleep(0.1)  # until the request is over
        plain.start(stream_id, ["inner"])
        yield "outer"

    plain.start(f"outer-{stream_id}", outer(request))
    return HttpResponse()


def recovered(request, name):
    if request.method == "POST":
        return HttpResponse(recovering.start(get_context(), name))
    return stream_response(request, name, **recovering.options(name))


@receiver(got_request_exception)
def report(request, **_):
    if "beside" not in request.GET:
        steered.note(request.path.rpartition("/")[2], f"reported {sys.exc_info()[0].__name__}")


def routes():

    recipe = {"tokens": lambda question: [question]}
    exec(snippet("docs/django.md", "BaseRenderer"), recipe)
    return [
        path("s", stream),
        path("recovering/<name>", recovered),
        path("fails/<stream_id>", failing_view),
        path("fails-without-transaction/<stream_id>", transaction.non_atomic_requests(partial(failing_view))),
        path("async/<stream_id>", async_view),
        path("outlasts/<stream_id>", outlasts_its_client),
        path("body/<stream_id>", starts_in_its_body),
        path("pool/<stream_id>", fills_the_pool),
        path("late/<stream_id>", starts_late),
        path("nesting/<stream_id>", nesting),
        path("started/<stream_id>", started),
        path("plain/<stream_id>", on_a_plain_context),
        path("readers", lambda request: HttpResponse(get_context().stats().readers)),
        path("s/<stream_id>", stream),
        path("drf/<stream_id>", recipe["Answer"].as_view()),
    ]


urlpatterns = routes()
app = get_wsgi_application()
asgi = get_asgi_application()

if __name__ == "__main__":
    execute_from_command_line(sys.argv)
elif os.environ.get("WITH_USER"):
    execute_from_command_line(["django", "migrate", "--verbosity=0"])
    django.contrib.auth.get_user_model().objects.create_user("user", password="password")
