"""A Celery job whose live log survives a reload, a retry and a killed worker. app.py starts all it needs."""

import io
import os
import subprocess
import sys
from pathlib import Path

from celery import Celery
from flask import Flask, abort, redirect, render_template, session

from resumable_sync import current_stream
from resumable_sync.celery import streaming_task
from resumable_sync.flask import ResumableStreams

web = Flask(__name__)
web.config.update(
    SECRET_KEY=os.environ["SECRET_KEY"], SESSION_COOKIE_NAME="celery_job", SESSION_COOKIE_SAMESITE="Lax"
)
streams = ResumableStreams(web)  # REDIS_URL
celery = Celery(broker=os.environ["REDIS_URL"])


@streaming_task(celery, streams.context, append=True, bind=True, acks_late=True, reject_on_worker_lost=True)
def build_report(self, pages: int):
    yield f"\nAttempt {self.request.retries + 1}, in process {os.getpid()}\n"
    command = [sys.executable, Path(__file__).with_name("render.py"), str(pages), str(self.request.retries)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        current_stream().on_stop(process.terminate)
        # With newline="", a \r ends a line too, and is kept.
        yield from io.TextIOWrapper(process.stdout, "utf-8", errors="replace", newline="")
    if process.returncode and not current_stream().stopped:
        raise self.retry(countdown=0.5)


def own_job(job_id: str) -> str:
    return job_id if job_id in session.get("jobs", []) else abort(404)


@web.get("/")
def page():
    return render_template("job.html", job_id=session.get("jobs", [None])[-1])


@web.post("/jobs")
def start():
    session["jobs"] = [*session.get("jobs", [])[-19:], build_report.delay(40).id]
    return redirect("/")


@web.get("/jobs/<job_id>")
def log(job_id: str):
    return streams.response(own_job(job_id), format="json", last_lines=30)  # json keeps the \r


@web.post("/jobs/<job_id>/stop")
def stop(job_id: str):
    streams.context.cancel(own_job(job_id))
    return "", 204
