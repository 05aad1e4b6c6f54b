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
from django.views.decorators.http import require_POST

from resumable_sync import BackendUnavailable, Ending
from resumable_sync.django import get_context, stream_response

settings.configure(
    SECRET_KEY=os.environ.get("SECRET_KEY") or secrets.token_hex(),  # several workers need the same one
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
    yield f"You asked: {question}\nLet me count while you reload:"
    for number in range(1, 41):
        time.sleep(0.1)
        yield f" {number}"


def save(ending: Ending):
    cache.set(ending.stream_id, {"text": ending.text, "state": ending.state}, None)  # stands for your model


def own_answer(request, stream_id: str) -> str:
    if stream_id not in request.session.get("answers", []):
        raise Http404
    return stream_id


def page(request):
    answers = request.session.get("answers", [])
    if request.method == "GET":
        latest = {"stream_id": answers[-1], "saved": cache.get(answers[-1])} if answers else {}
        return render(request, "chat.html", latest)
    stream_id = secrets.token_urlsafe(16)
    try:
        get_context().start(stream_id, partial(answer_to, request.POST.get("question", "")), on_end=save)
    except BackendUnavailable:
        problem = "The chat cannot answer just now. Try again in a moment."
        return render(request, "chat.html", {"problem": problem}, status=503)
    request.session["answers"] = [*answers[-19:], stream_id]
    return redirect("/")


def follow(request, stream_id: str):
    return stream_response(request, own_answer(request, stream_id))


@require_POST
def stop(request, stream_id: str):
    get_context().cancel(own_answer(request, stream_id))
    return HttpResponse(status=204)


urlpatterns = [path("", page), path("answers/<stream_id>", follow), path("answers/<stream_id>/stop", stop)]

if __name__ == "__main__":
    execute_from_command_line(
        ["app", "runserver", "--noreload", "--insecure", os.environ.get("PORT", "8000")]
    )
