"""Does the jobs on its standard input, each in a thread, and appends what happened to a file."""

import sys

if sys.argv[1] == "gevent":
    from gevent import monkey

    monkey.patch_all()

import contextlib
import json
import logging
import os
import queue
import random
import select
import threading
import time
import traceback
from functools import partial

import redis

from chaos.texts import recovered_text, text_of
from resumable_sync import (
    BackendUnavailable,
    ResumableStreamContext,
    ResumableStreamError,
    StreamNotFound,
    current_stream,
)
from resumable_sync.http import respond

url, journal = sys.argv[2], os.open(sys.argv[3], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def client():
    """`url` is a URL, or JSON that says where a Sentinel is, or which proxy stands for each cluster node."""
    if url.startswith("redis:"):
        return url
    where = json.loads(url)
    if "sentinel" in where:
        return redis.Sentinel([("127.0.0.1", where["sentinel"])]).master_for("main")
    nodes = [redis.cluster.ClusterNode("127.0.0.1", port) for port in where.values()]
    while True:
        with contextlib.suppress(redis.RedisError, redis.exceptions.RedisClusterException):  # a fault is on
            return redis.RedisCluster(
                startup_nodes=nodes,
                address_remap=lambda at: (at[0], where.get(str(at[1]), at[1])),
                protocol=2,
                socket_timeout=1,
            )


lease = 600 if os.environ.get("CASE") else 1  # in a directed case, no timer may change the course
context = ResumableStreamContext(client(), lease=lease, watchdog_interval=lease / 5, shutdown_timeout=5)


def record(**fields):
    os.write(journal, json.dumps(fields).encode() + b"\n")


class Crashes(logging.Handler):
    def emit(self, entry):
        if entry.exc_info and entry.exc_info[0] is not OnPurpose:
            record(kind="crash", trace="".join(traceback.format_exception(entry.exc_info[1])))


class OnPurpose(Exception):
    pass


def source(job):
    record(kind="source", pid=os.getpid(), **job)
    chunks, fails = text_of(job["attempt"])
    for n, chunk in enumerate(chunks):
        if n in job.get("pauses", ()):
            permits.get()
        yield chunk
        time.sleep(random.choice([0, 0.002, 0.02, 0.04]))
    if fails:
        raise OnPurpose


def read(job, reader):
    """Reads to the end, reconnecting by cursor now and then, and whenever Redis is away."""
    chunks, ending, tries, cursor = [], None, 0, reader.cursor
    while ending is None:
        try:
            reader = reader or context.resume_existing_stream(job["id"], after=cursor)
            for chunk in reader:
                chunks.append(chunk)
                if random.random() < job.get("reconnects", 0.01):
                    break
            else:
                ending = "clean"
        except ResumableStreamError as error:
            tries += 1
            if not isinstance(error, BackendUnavailable) or tries > 5:
                ending = type(error).__name__
            time.sleep(0.1)
        cursor, reader = reader.cursor if reader else cursor, None
    record(kind="transcript", ended=time.time(), chunks=chunks, ending=ending, **job)


def write(job):
    with context.writer(job["id"], restart=job["do"] == "take over", append=job["do"] == "append") as writer:
        for chunk in source(job):
            writer.write(chunk)


def start(method, job):
    def save(ending):
        time.sleep(random.choice([0, 0.02]))
        fails = random.random() < job.get("save fails", 0.1)
        record(kind="saved", fails=fails, state=ending.state, chunks=ending.chunks, ended=time.time(), **job)
        if fails:
            raise OnPurpose

    options = {"on_end": save} if job["saves"] else {}
    read(job, method(job["id"], lambda: source(job), **options))


def follow(job):
    for _ in range(10):
        try:
            return read(job, context.resume_existing_stream(job["id"]))
        except (StreamNotFound, BackendUnavailable):
            time.sleep(0.05)


def recoverable(job):
    stream, variant = current_stream(), os.urandom(4).hex()
    if "." in stream.earlier_text and random.random() < job.get("repeats", 0.7):
        variant = stream.earlier_text.partition(":")[2].partition(".")[0]
    record(kind="attempt", id=job["id"], number=stream.attempt, variant=variant, began=time.time())
    chunks = recovered_text(job["id"], variant)
    last = job.get("after", random.randrange(len(chunks))) if random.random() < job["hands over"] else None
    for n, chunk in enumerate(chunks):
        yield chunk
        time.sleep(random.choice([0, 0.002, 0.02]))
        if n == last:
            with contextlib.suppress(RuntimeError):  # it has just been stopped
                stream.hand_over()
            return


def save_attempt(ending):
    record(
        kind="attempt saved", id=ending.stream_id, number=ending.attempt, state=ending.state, text=ending.text
    )


def recover(job):
    """Follows the stream as a browser would, through responses that recover it."""
    text, last_id, options = "", "", {"recover": partial(recoverable, job), "on_end": save_attempt}
    for _ in range(40):
        environ = {"HTTP_ACCEPT": "text/event-stream", "HTTP_LAST_EVENT_ID": last_id}
        environ["QUERY_STRING"] = random.choice(["", "poll=1"])
        body = b"".join(respond(context, environ, job["id"], heartbeat=None, **options).body).decode()
        for event in body.split("\n\n"):
            fields = dict(line.split(": ", 1) for line in event.splitlines() if ": " in line)
            last_id, name = fields.get("id", last_id), fields.get("event")
            if name == "end":
                return record(
                    kind="followed", id=job["id"], text=text, state=json.loads(fields["data"])["state"]
                )
            text = "" if name == "reset" else text + fields.get("data", "")
        time.sleep(0.1)


def stop(method, job):
    known = context.has_existing_stream(job["id"])
    if method(job["id"]) is not False and known:
        record(kind="stopped", ended=time.time(), **job)


permits = queue.Queue()  # for a source that pauses
ACTIONS = {
    "go on": permits.put,
    "begin": lambda job: context.start(job["id"], partial(recoverable, job), on_end=save_attempt),
    "recover": recover,
    "sweep": lambda job: context.recover(job["id"], on_end=save_attempt),
    "start": partial(start, context.resumable_stream),
    "create": partial(start, context.create_new_resumable_stream),
    "append": write,
    "reserve": lambda job: context.reserve(job["id"], timeout=1),
    "write": write,
    "take over": write,
    "follow": follow,
    "cancel": partial(stop, context.cancel),
    "delete": partial(stop, context.delete),
}


def do(job):
    try:
        ACTIONS[job["do"]]({**job, "began": time.time()})
    except (ResumableStreamError, OnPurpose):
        pass
    except BaseException:
        record(kind="crash", trace=traceback.format_exc())
    finally:
        open_jobs.remove(job)


logging.getLogger("resumable_sync").addHandler(Crashes())
open_jobs, pending = [], b""
while select.select([0], [], []) and (data := os.read(0, 65536)):
    *lines, pending = (pending + data).split(b"\n")
    for line in lines:
        open_jobs.append(job := json.loads(line))
        threading.Thread(target=do, args=[job], daemon=True).start()

deadline = time.monotonic() + 20
while time.monotonic() < deadline:
    stats = context.stats()
    if not (open_jobs or stats.producers or stats.readers or stats.subscriptions):
        break
    time.sleep(0.05)
else:
    record(kind="hang", jobs=open_jobs, stats=repr(stats))
context.close()
record(kind="exit", pid=os.getpid())
