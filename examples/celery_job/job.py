"""A Celery job whose live log survives a reload. app.py starts all that it needs."""

import os
import time

from celery import Celery
from flask import Flask, abort, redirect, render_template, session

from resumable_sync.celery import streaming_task
from resumable_sync.flask import ResumableStreams

web = Flask(__name__)
web.config.update(SECRET_KEY=os.environ["SECRET_KEY"], SESSION_COOKIE_SAMESITE="Lax")
streams = ResumableStreams(web)  # REDIS_URL
celery = Celery(broker=os.environ["REDIS_URL"])


@streaming_task(celery, streams.context)
def build_report(pages: int):
    for page in range(1, pages + 1):
        time.sleep(0.15)
        yield f"Rendered page {page} of {pages}\n"


def own_job(job_id: str) -> str:
    return job_id if session.get("job") == job_id else abort(404)


@web.get("/")
def page():
    return render_template("job.html", job_id=session.get("job"))


@web.post("/jobs")
def start():
    session["job"] = build_report.delay(40).id
    return redirect("/")


@web.get("/jobs/<job_id>")
def log(job_id: str):
    return streams.response(own_job(job_id))


@web.post("/jobs/<job_id>/stop")
def stop(job_id: str):
    streams.context.cancel(own_job(job_id))
    return "", 204
