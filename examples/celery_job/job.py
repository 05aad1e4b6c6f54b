"""A Celery job whose live log survives a reload, a retry and a killed worker. app.py starts all it needs."""

import io
import os
import secrets
import subprocess
import sys
from pathlib import Path

from celery import Celery
from celery.exceptions import OperationalError
from flask import Flask, redirect, render_template, session
from flask_sqlalchemy import SQLAlchemy

from resumable_sync import BackendUnavailable, LaneBusy, current_stream
from resumable_sync.flask import ResumableStreams
from resumable_sync.sqlalchemy import StreamedMixin

web = Flask(__name__, instance_path=os.environ.get("INSTANCE_PATH"))
web.config.update(SESSION_COOKIE_NAME="celery_job", SESSION_COOKIE_SAMESITE="Lax")
web.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///jobs.sqlite3"  # in the instance folder
db = SQLAlchemy(web)
streams = ResumableStreams(web, session=db.session)  # REDIS_URL
celery = Celery(broker=os.environ["REDIS_URL"])
if not (key := Path(web.instance_path, "secret_key")).exists():  # kept, so that a restart loses no job
    key.write_text(secrets.token_hex())
web.secret_key = key.read_text()


class Report(StreamedMixin, db.Model):
    id = db.Column(db.Integer, primary_key=True)
    visitor = db.Column(db.String(32), index=True)  # stands for your user
    pages = db.Column(db.Integer)

    def stream_source(self):
        stream = current_stream()
        yield f"Attempt {stream.attempt}, in process {os.getpid()}\n"
        command = [
            sys.executable,
            Path(__file__).with_name("render.py"),
            str(self.pages),
            str(stream.attempt),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            stream.on_stop(process.terminate)
            # With newline="", a \r ends a line too, and is kept.
            yield from io.TextIOWrapper(process.stdout, "utf-8", errors="replace", newline="")
        if process.returncode:
            raise ChildProcessError(process.returncode)


@celery.task(
    bind=True,
    acks_late=True,
    reject_on_worker_lost=True,
    autoretry_for=[ChildProcessError],
    default_retry_delay=1,
)
def build(self, report_id: int):
    with web.app_context():
        db.session.get(Report, report_id).run_stream(
            append=True, will_retry=self.request.retries < self.max_retries
        )


def mine():
    return db.select(Report).filter_by(visitor=session.get("visitor", ""))


streams.add_routes("/streams/", Report, mine)


@web.get("/")
def page(problem: str = ""):
    latest = db.session.scalar(mine().order_by(Report.id.desc()).limit(1))
    return render_template("job.html", report=latest, problem=problem), {"Cache-Control": "no-store"}


@web.post("/")
def start():
    report = Report(visitor=session.setdefault("visitor", secrets.token_hex(16)), pages=40)
    try:
        report.reserve_stream(lane=report.visitor)
        db.session.commit()
        build.delay(report.id)
    except LaneBusy:
        pass  # the page shows the job that is running
    except (BackendUnavailable, OperationalError):  # the second is the broker's
        html, headers = page("The server could not reach Redis. Try again in a moment.")
        return html, 503, headers
    return redirect("/")


if __name__ == "__main__":
    with web.app_context():
        db.create_all()
