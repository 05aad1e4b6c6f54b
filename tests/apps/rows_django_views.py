import os

from django.core.exceptions import PermissionDenied
from django.db import models, transaction
from django.http import HttpResponse, JsonResponse
from django.template import engines
from django.urls import path
from django.utils import translation

from resumable_sync import LaneBusy
from resumable_sync.django import stream_urls
from resumable_sync.models import StreamedModel

from . import rows_common as common


class Chat(models.Model):
    visitor = models.CharField(max_length=50)

    class Meta:
        db_table = "chat"


class Message(StreamedModel):
    chat = models.ForeignKey(Chat, models.CASCADE)
    question = models.CharField(max_length=100)
    recovers = models.BooleanField()
    format = models.CharField(max_length=20)
    endings = models.CharField(max_length=100)

    stream_recovers = property(lambda self: self.recovers)
    stream_format = property(lambda self: self.format)

    class Meta:
        db_table = "message"

    def stream_source(self):
        assert self.chat.visitor  # a query
        return common.source(self.question, look_around)

    def stream_ended(self, ending):
        self.endings += f"{ending.state}:{look_around()};"
        self.save()
        if "ended raises" in self.question:
            raise KeyError


def look_around():
    return "nothing" if translation.get_language() == "en-us" else "a request"


def mine(request):
    if "X-Visitor" not in request.headers:
        raise PermissionDenied
    return Message.objects.filter(chat__visitor=request.headers["X-Visitor"])


def begin(request, message):
    query = request.GET
    start = message.reserve_stream if "queue" in query else message.start_stream
    try:
        try:
            start(**common.limits(query))
        except LaneBusy as busy:
            if "interrupt" not in query:
                raise
            busy.row.stop_stream()
            start(**common.limits(query))
    except tuple(common.STATUSES) as error:
        holder = getattr(getattr(error, "row", None), "pk", None)
        body = {"holder": holder, "usable": Chat.objects.exists()}
        return JsonResponse(body, status=common.STATUSES[type(error)])
    if query.get("queue"):
        queue = job.delay if query["queue"] == "celery" else django_job.enqueue
        transaction.on_commit(lambda: queue(message.pk))
    if query.get("then") == "raise":
        raise KeyError
    if query.get("then") == "respond":
        return message.stream_response(request)
    if query.get("then") == "roll back":
        transaction.set_rollback(True)
    body = {"id": message.pk, "url": message.stream_url, "pid": os.getpid()}
    return JsonResponse(body, status=400 if query.get("then") == "400" else 201)


def ask(request):
    chat, query = Chat.objects.create(visitor=request.headers["X-Visitor"]), request.GET
    fields = {"recovers": "recovers" in query, "format": query.get("format", "json")}
    return begin(request, Message(chat=chat, question=query["question"], **fields))


@transaction.non_atomic_requests
def change(request, pk, action):
    message = Message.objects.get(pk=pk)
    if "wait" in request.GET:
        common.wait_for_the_test(request.GET["wait"])
    if action == "again":
        return begin(request, message)
    if action == "page":
        return HttpResponse(engines["django"].from_string(PAGE).render({"message": message}))
    if action == "edit":
        message.stream_text = request.GET["text"]
    {"delete": message.delete, "delete-chat": message.chat.delete, "stop": message.stop_stream}.get(
        action, message.save
    )()
    return HttpResponse()


@common.celery.task(**common.TASK)
def job(self, pk):
    Message.objects.get(pk=pk).run_stream(append=True, will_retry=self.request.retries < 1)


if os.environ.get("DJANGO_TASKS"):
    from django_tasks import task

    @task
    def django_job(pk):
        try:
            Message.objects.get(pk=pk).run_stream(append=True, will_retry=True)
        except RuntimeError:
            django_job.enqueue(pk)

    queue_again = [path("redeliver/<int:pk>", lambda request, pk: django_job.enqueue(pk) and HttpResponse())]
else:
    queue_again = []

PAGE = "{% load resumable_sync %}{% stream message %}"
urlpatterns = [
    path("ask", ask),
    path("ask-without-transaction", transaction.non_atomic_requests(lambda request: ask(request))),
    path("messages/<int:pk>/<action>", change),
    path(
        "streams/",
        stream_urls(Message, mine, lambda request: mine(request).exclude(question__endswith="shared")),
    ),
    *queue_again,
]
