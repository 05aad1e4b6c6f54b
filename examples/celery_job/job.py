"""A Celery job whose live log survives a reload, a retry and a killed worker. app.py starts all it needs."""

import io
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from celery import Celery
from celery.exceptions import OperationalError
from flask import Flask, abort, flash, redirect, render_template, request, session

from resumable_sync import BackendUnavailable, StreamExpired, StreamNotFound, current_stream
from resumable_sync.celery import streaming_task
from resumable_sync.flask import ResumableStreams

LINES = 30  # that a reload shows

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


def latest_job() -> str | None:
    return session.get("jobs", [None])[-1]


@web.get("/")
def page():
    job_id, lines, cursor, whole = latest_job(), [], None, "whole" in request.args
    with suppress(StreamNotFound, StreamExpired):  # the page finds that out as it follows
        if job_id:
            now = streams.context.snapshot(job_id, last_lines=None if whole else LINES + 1)
            lines, cursor = re.findall(r".*\n|.+", now.text), now.cursor
    shortened = not whole and len(lines) > LINES
    text = "".join(lines[1:] if shortened else lines)
    html = render_template("job.html", job_id=job_id, text=text, cursor=cursor, shortened=shortened)
    return html, {"Cache-Control": "no-store"}


@web.post("/jobs")
def start():
    if earlier := latest_job():
        if streams.context.has_existing_stream(earlier) in ("pending", "running"):
            flash("A report is being built already. Stop it if you want another.")
            return redirect("/")
        streams.context.cancel(earlier)  # a lost job could be delivered again, and run unseen
    session["jobs"] = [*session.get("jobs", [])[-19:], build_report.delay(40).id]
    return redirect("/")


@web.errorhandler(BackendUnavailable)
@web.errorhandler(OperationalError)  # the broker's
def unavailable(error):
    return render_template("job.html", problem="The server cannot reach Redis. Try again in a moment."), 503


@web.get("/jobs/<job_id>")
def log(job_id: str):
    return streams.response(own_job(job_id), format="json")  # json keeps the \r


@web.post("/jobs/<job_id>/stop")
def stop(job_id: str):
    streams.context.cancel(own_job(job_id))
    return "", 204
