import os
import subprocess
import sys

from celery import Celery
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

from resumable_sync import ResumableStreamContext, current_stream
from resumable_sync.celery import streaming_task

from . import steered

app = Celery(broker=os.environ["BROKER_URL"], backend=os.environ["BROKER_URL"])
app.conf.update(task_default_queue=os.environ["QUEUE"], worker_lost_wait=0.5)
context = ResumableStreamContext(os.environ["CONTROL_URL"], lease=2, watchdog_interval=0.2)


@streaming_task(app, context, bind=True, autoretry_for=[KeyError], max_retries=2, default_retry_delay=0)
def job(self):
    probes = {"retry": self.retry, "autoretry": lambda: {}["missing"], "pid": lambda: str(os.getpid())}
    yield from steered.source(self.request.id, **probes)
    return "the result"


@streaming_task(app, context, bind=True, acks_late=True, reject_on_worker_lost=True)
def redelivered(self):
    yield from steered.source(self.request.id, pid=lambda: str(os.getpid()))


@streaming_task(app, context, queue_timeout=30)
def double(number):
    yield f"doubling {number}"
    return 2 * number


@streaming_task(app, context, bind=True, autoretry_for=[Exception])
def tidy(self):
    steered.note(self.request.id, f"attempt {self.request.retries}")
    try:
        if not self.request.retries:
            raise self.retry(countdown=0)
    finally:
        yield "tidied"


@streaming_task(app, context, bind=True)
def replaced(self):
    yield from ()
    return self.replace(double.s(5))


@streaming_task(app, context)
def quiet_subprocess():
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        current_stream().on_stop(process.terminate)
        yield None
        yield str(process.pid)
        yield from process.stdout
    raise RuntimeError("which is the stop's doing")


@streaming_task(app, context, bind=True, append=True, acks_late=True, reject_on_worker_lost=True)
def appending(self):
    yield from steered.source(
        self.request.id, retry=lambda: self.retry(countdown=0), pid=lambda: str(os.getpid())
    )


@streaming_task(app, context)
def chatty():
    try:
        while True:
            yield "row\n"
    except SoftTimeLimitExceeded:
        yield "out of time"
        return "partial"


@app.task
def divide(number):
    if isinstance(number, str):
        raise {"ignore": Ignore(), "reject": Reject(requeue=False)}[number]
    return 6 // number


@app.task(bind=True)
def starts(self):
    context.start(self.request.id, ["a"])
