from uuid import uuid4

from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache

from resumable_sync import BackendUnavailable, LaneBusy, LimitExceeded
from resumable_sync.django import stream_urls

from .models import Chat, Message


def mine(request):
    return Message.objects.filter(chat__visitor=request.session.get("visitor")).order_by("pk")


@never_cache
def page(request, chat_id):
    if request.method == "POST":
        return ask(request, chat_id, request.POST.get("question", "").strip())
    latest = {each.chat_id: each for each in mine(request).defer("stream_text")}
    context = {"chat_id": chat_id, "latest": latest.values(), "turns": mine(request).filter(chat=chat_id)}
    return render(request, "chat.html", context)


def ask(request, chat_id, question):
    if not 0 < len(question) <= 2000:
        return HttpResponse("A question needs 1 to 2,000 characters.", status=400)
    visitor = request.session.setdefault("visitor", uuid4().hex)
    Chat.objects.get_or_create(pk=chat_id, defaults={"visitor": visitor})
    message = Message(chat=get_object_or_404(Chat, pk=chat_id, visitor=visitor), question=question)
    try:
        message.start_stream(lane=f"chat:{chat_id}", owner=visitor, limit=3)
    except (LaneBusy, LimitExceeded):
        return HttpResponse("Wait for your last answer, or stop it.", status=409)
    except BackendUnavailable:
        return HttpResponse("The chat could not answer. Try again in a moment.", status=503)
    return redirect(request.path)


urlpatterns = [
    path("", lambda request: redirect(f"/{uuid4()}")),  # a new chat
    path("<uuid:chat_id>", page),
    path("streams/", stream_urls(Message, mine)),
]
