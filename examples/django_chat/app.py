"""A Django project in one file. Run it with scripts/demo django_chat."""

import os
import secrets
import time
from functools import partial
from pathlib import Path

from django.conf import settings
from django.core.cache import cache
from django.core.management import execute_from_command_line
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from resumable_sync import BackendUnavailable, Ending, PublicError
from resumable_sync.django import get_context, stream_response

settings.configure(
    SECRET_KEY=os.environ.get("SECRET_KEY") or secrets.token_hex(),  # set it to outlast a restart
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django.contrib.staticfiles", "resumable_sync"],  # for follow.js
    STATIC_URL="static/",
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
    ],
    SESSION_COOKIE_NAME="django_chat",
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    TEMPLATES=[
        {"BACKEND": "django.template.backends.django.DjangoTemplates", "DIRS": [Path(__file__).parent]}
    ],
    RESUMABLE_SYNC={"URL": os.environ.get("REDIS_URL") or "memory://"},  # memory:// suits one process only
)


def answer_to(question: str):
    if question.lower() == "fail":
        raise PublicError("You asked me to fail.")
    yield f"You asked: {question}\nLet me count while you reload:"
    for number in range(1, 41):
        time.sleep(0.1)
        yield f" {number}"


def save(ending: Ending):
    problem = ending.error.message if isinstance(ending.error, PublicError) else ""
    saved = {"text": ending.text, "state": ending.state, "problem": problem, "attempt": ending.attempt}
    newest = (
        ending.attempt - 1 if ending.state == "lost" else ending.attempt
    )  # the latest that this may overwrite
    if cache.get(ending.stream_id, {"attempt": 0})["attempt"] <= newest:  # the cache stands for your model
        cache.set(ending.stream_id, saved, None)


def question_of(request, stream_id: str) -> str:
    """Raises unless the answer is this visitor's."""
    for asked_id, question in request.session.get("asked", []):
        if asked_id == stream_id:
            return question
    raise Http404


def latest_id(request) -> str:
    return request.session.get("asked", [("", "")])[-1][0]


@never_cache
def latest(request):
    return HttpResponse(latest_id(request), content_type="text/plain")


@never_cache  # for Back
def page(request):
    asked = request.session.get("asked", [])
    if request.method == "GET":
        saved = cache.get(stream_id := latest_id(request))
        over = saved and saved["state"] != "lost"  # a lost answer may yet be recovered
        return render(request, "chat.html", {"stream_id": stream_id, "saved": saved if over else None})
    stream_id, question = secrets.token_urlsafe(16), request.POST.get("question", "")[:200]
    try:
        get_context().start(stream_id, partial(answer_to, question), on_end=save)
    except BackendUnavailable:
        problem = "The chat cannot answer just now. Try again in a moment."
        return render(request, "chat.html", {"problem": problem}, status=503)
    request.session["asked"] = [*asked[-2:], (stream_id, question)]  # a cookie has room for no more
    return redirect("/")


def follow(request, stream_id: str):
    """If the answer's worker has died, this one takes it up."""
    again = partial(answer_to, question_of(request, stream_id))
    return stream_response(request, stream_id, recover=again, on_end=save)


@require_POST
def stop(request, stream_id: str):
    question_of(request, stream_id)
    try:
        get_context().cancel(stream_id)
    except BackendUnavailable:
        return HttpResponse(status=503)
    return HttpResponse(status=204)


urlpatterns = [
    path("", page),
    path("latest", latest),
    path("answers/<stream_id>", follow),
    path("answers/<stream_id>/stop", stop),
]

if __name__ == "__main__":
    execute_from_command_line(
        ["app", "runserver", "--noreload", "--insecure", os.environ.get("PORT", "8000")]
    )
