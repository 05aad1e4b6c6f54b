import os

from celery import Celery

from resumable_sync import ResumableStreamContext
from resumable_sync.celery import streaming_task

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])


@streaming_task(app, ResumableStreamContext(), name="lines")
def lines(count):
    for n in range(count):
        yield f"line {n}\n"
