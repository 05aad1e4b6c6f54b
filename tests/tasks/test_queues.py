"""`run` under a real RQ worker, a real Django tasks worker and a management command."""

import os
import signal
import subprocess
import sys
import uuid

import pytest
import redis
import rq
from support.processes import kill_tree, running
from support.sources import take, until_error
from support.waiting import wait_until
from support.web import Steering

from resumable_sync import ProducerLost, StreamCancelled

MANAGE = [sys.executable, "-m", "apps.with_queues"]


@pytest.fixture
def env(server, tmp_path):
    return {"REDIS_URL": server.url, "CONTROL_URL": server.url, "DATABASE": str(tmp_path / "tasks")}


@pytest.fixture
def rq_queue(server):
    return rq.Queue(uuid.uuid4().hex, connection=redis.Redis.from_url(server.url))


@pytest.fixture
def work(stack, env, rq_queue):
    """Gives a function that has one try of a job run, by a worker of its own."""

    def start(*command, **options):
        return stack.enter_context(running(command, env=env, **options))

    def work(kind, name, will_retry):
        if kind == "command":
            return start(*MANAGE, "job", name, will_retry)
        if kind == "rq":
            rq_queue.enqueue("apps.with_queues.job", name, will_retry)
            return work.rq()
        for arguments in (["migrate", "--verbosity=0"], ["enqueue", name, will_retry]):
            assert start(*MANAGE, *arguments).wait(60) == 0
        return start(*MANAGE, "db_worker", "--batch", "--no-reload")

    burst = [sys.executable, "-m", "rq.cli", "worker", "--burst", "--url", env["REDIS_URL"], rq_queue.name]
    work.rq = lambda **options: start(*burst, **options)
    return work


@pytest.mark.parametrize("kind", ["rq", "django", "command"])
def test_one_log_through_a_retry_a_killed_worker_and_a_stop(server, connect, work, kind):
    context, job = connect(key_prefix="resumable-sync", watchdog_interval=0.2), Steering(server.client)
    context.reserve(job.id)
    reader = context.resume_existing_stream(job.id)
    job.send("one", {"do": "fail"})
    first_worker = work(kind, job.id, True)
    wait_until(lambda: (info := context.info(job.id)).length and info.state == "pending", 60)
    kill_tree(first_worker)  # or it might take the next try

    job.send({"do": "pid"})
    work(kind, job.id, False)
    first, pid = take(reader, 2)
    os.kill(int(pid), signal.SIGKILL)
    until_error(reader, ProducerLost)

    job.send("three")
    work(kind, job.id, False)
    wait_until(lambda: context.snapshot(job.id).text.endswith("three"), 60)
    context.cancel(job.id)
    until_error(context.resume_existing_stream(job.id), StreamCancelled)
    job.send("too late")
    job.wait_for("returned cancelled")
    assert until_error(context.resume_existing_stream(job.id), StreamCancelled)[0] == [first, pid, "three"]


def test_a_start_in_an_rq_job_is_not_silent(work, rq_queue):
    rq_queue.enqueue("apps.with_queues.starts", uuid.uuid4().hex)
    assert any("Use run()" in line for line in work.rq(stderr=subprocess.PIPE, text=True).stderr)
