"""A real Celery worker, with Redis as its broker."""

import contextlib
import os
import runpy
import signal
import sys
import uuid
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from celery import chain, chord
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError
from support.processes import running
from support.sources import take, until_error
from support.waiting import background, wait_until
from support.web import Steering

from resumable_sync import ProducerLost, StreamCancelled, StreamFailed, StreamInterrupted, StreamRestarted
from resumable_sync.celery import streaming_task
from resumable_sync.http import respond

POOLS = {"prefork": ["--max-tasks-per-child=1"], "gevent": [], "threads": []}
prefork_only = pytest.mark.parametrize("tasks", ["prefork"], indirect=True)


def worker(pool, env, *arguments):
    command = f"-m celery -A apps.with_celery worker -c 3 -P {pool} --without-mingle --without-gossip"
    return running([sys.executable, *command.split(), *POOLS[pool], *arguments], env=env)


@pytest.fixture(scope="module", params=POOLS)
def tasks(request, server):
    env = {"BROKER_URL": server.url + "/9", "CONTROL_URL": server.url, "QUEUE": uuid.uuid4().hex}
    with mock.patch.dict(os.environ, env):
        module = SimpleNamespace(**runpy.run_module("apps.with_celery"))
    module.app.set_current()
    module.pool, module.worker = request.param, partial(worker, request.param, env)
    with module.worker():
        yield module
    module.app.close()


@pytest.fixture
def start(tasks, server):
    def start(*orders, task=tasks.job, **options):
        source = Steering(server.client)
        if orders:
            source.send(*orders)
        source.result = task.apply_async(task_id=source.id, **options)
        source.follow = lambda *position: tasks.context.resume_existing_stream(source.id, *position)
        source.reader = source.follow()
        return source

    return start


def test_readers_before_during_and_after_get_the_whole_text(start, tasks):
    job = start("a", countdown=0.5)
    assert tasks.context.has_existing_stream(job.id) in ("pending", "running")
    assert next(job.reader) == "a"
    during = job.follow()
    job.send("b", None)
    assert job.result.get(30) == "the result"
    assert ["a", *job.reader] == list(during) == list(job.follow()) == ["a", "b"]


def test_a_chain_passes_results_on(tasks):
    last = chain(tasks.double.s(2), tasks.double.s()).delay()
    assert last.get(30) == 8
    assert list(tasks.context.resume_existing_stream(last.id)) == ["doubling 4"]


def test_a_cancel_while_queued_never_runs_the_body(start, tasks):
    job = start(countdown=1)
    assert tasks.context.cancel(job.id)
    until_error(job.reader, StreamCancelled)
    with pytest.raises(TaskRevokedError):
        job.result.get(30)
    assert job.notes() == []


def test_a_cancel_while_running_closes_the_generator(start, tasks):
    job = start("a")
    next(job.reader)
    tasks.context.cancel(job.id)
    until_error(job.reader, StreamCancelled)
    job.send("b")
    job.wait_for("closed")
    wait_until(lambda: job.result.state == "REVOKED")


@pytest.mark.parametrize("how", ["retry", "autoretry"])
def test_a_retry_before_any_output_is_invisible(start, how):
    job = start({"do": how}, "ab", None)
    assert list(job.reader) == ["ab"]
    assert list(job.follow(1)) == ["b"]
    assert job.notes().count("started") == 2


@pytest.mark.parametrize("how", ["retry", "autoretry"])
def test_a_retry_after_output_restarts_the_text(start, tasks, how):
    job = start("first")
    assert next(job.reader) == "first"
    page = respond(tasks.context, {}, job.id).body
    assert b"first" in b"".join(take(page, 2))
    job.send({"do": how}, "second", None)
    assert until_error(job.reader, StreamRestarted)[0] == []
    assert [line for line in b"".join(page).split(b"\n") if line[:5] in (b"event", b"data:")] == [
        *(b"event: reset", b"data: {}", b"data: second", b"event: end", b'data: {"state": "done"}')
    ]


def test_the_last_failure_fails_the_stream(start):
    job = start({"do": "autoretry"}, {"do": "autoretry"}, "last", {"do": "autoretry"})
    assert until_error(job.reader, StreamFailed)[0] == ["last"]
    with pytest.raises(KeyError):
        job.result.get(30)


def test_a_task_delivered_twice_leaves_one_attempts_text(start, tasks):
    job = start("first")
    next(job.reader)
    tasks.app.send_task(tasks.job.name, task_id=job.id)
    job.wait_for("started", 2)
    until_error(job.reader, StreamRestarted)
    while "closed" not in job.notes():  # either attempt may take an order; the old one stops at its next
        job.send("x")
        with contextlib.suppress(AssertionError):
            wait_until(lambda: "closed" in job.notes(), 0.3)
    job.send("second", None)
    assert job.result.get(30) == "the result"
    assert [chunk for chunk in job.follow() if chunk != "x"] == ["second"]

    tasks.app.send_task(tasks.job.name, task_id=job.id)  # done by now, so it is ignored
    assert tasks.double.delay(1).get(30) == 2
    assert job.notes().count("started") == 2


def test_a_revoke_while_queued_ends_readers(start, tasks):
    wait_until(
        lambda: tasks.app.control.ping(limit=1), 60
    )  # a worker that is still starting would miss the revoke
    job = start(countdown=2)
    job.result.revoke()
    until_error(job.reader, StreamCancelled)


@prefork_only
def test_a_redelivery_after_kill_9_restarts_the_text(start, tasks):
    job = start({"do": "pid"}, task=tasks.redelivered)
    os.kill(int(next(job.reader)), signal.SIGKILL)
    assert type(background(list, job.reader).exception(30)) in (ProducerLost, StreamRestarted)
    job.wait_for("started", 2)
    job.send("second", None)
    assert list(job.follow()) == ["second"]


@prefork_only
def test_a_soft_time_limit_fails_the_stream(start):
    job = start("a", soft_time_limit=1)
    assert until_error(job.reader, StreamFailed)[0] == ["a"]
    with pytest.raises(SoftTimeLimitExceeded):
        job.result.get(30)


@prefork_only
@pytest.mark.parametrize("how", ["time_limit", "terminate"])
def test_a_killed_task_ends_its_readers(start, how):
    job = start("a", time_limit=2 if how == "time_limit" else None)
    assert next(job.reader) == "a"
    if how == "terminate":
        job.result.revoke(terminate=True)
    assert isinstance(background(list, job.reader).exception(30), StreamInterrupted)


@prefork_only
def test_a_reservation_lasts_until_the_eta_plus_queue_timeout(tasks, server):
    eta = datetime.now(UTC) + timedelta(seconds=100)
    for when in (
        {"countdown": 100},
        {"eta": eta},
        {"eta": eta.replace(tzinfo=None)},
        {"eta": eta.isoformat()},
    ):
        task_id = tasks.double.apply_async([1], queue="nobody", **when).id
        deadline = int(server.client.hget(f"resumable-sync:{{{task_id}}}:state", "deadline")) / 1000
        assert deadline == pytest.approx(eta.timestamp() + 30, abs=10)


@prefork_only
def test_a_yield_on_the_way_out_of_a_retry_is_dropped(start, tasks):
    job = start(task=tasks.tidy)
    assert list(job.reader) == ["tidied"]
    job.result.get(30)
    assert job.notes() == ["attempt 0", "attempt 1"]


@prefork_only
def test_a_replacement_takes_the_stream_over(start, tasks):
    job = start(task=tasks.replaced)
    assert (list(job.reader), job.result.get(30)) == (["doubling 5"], 10)


@prefork_only
def test_a_queued_task_does_not_bring_a_deleted_stream_back(start, tasks):
    job = start(countdown=1)
    tasks.context.delete(job.id)
    wait_until(lambda: job.result.state == "REVOKED", 30)
    assert (tasks.context.has_existing_stream(job.id), job.notes()) == (None, [])


@pytest.mark.parametrize("tasks", ["prefork", "gevent"], indirect=True)
def test_a_cold_shutdown_is_no_failure_of_a_task_that_comes_again(start, tasks):
    queue = uuid.uuid4().hex
    job = start("first", task=tasks.redelivered, queue=queue)
    with tasks.worker("-Q", queue) as first:
        assert next(job.reader) == "first"
        first.send_signal(signal.SIGQUIT)
        first.wait(60)
    assert tasks.context.has_existing_stream(job.id) == "pending"
    with tasks.worker("-Q", queue):
        if tasks.pool == "gevent":  # which leaves the message to the broker's visibility timeout
            tasks.app.send_task(tasks.redelivered.name, task_id=job.id, queue=queue)
        # Under gevent, Celery's signal handler can block the very greenlet that would store the release.
        assert type(background(list, job.reader).exception(60)) in (StreamRestarted, ProducerLost)
        job.wait_for("started", 2)
        job.send("second", None)
        assert list(job.follow()) == ["second"]


@prefork_only
def test_a_hard_time_limit_ends_an_acks_late_task_that_does_not_come_again(start, tasks):
    job = start("a", task=tasks.redelivered, time_limit=2)
    assert type(background(list, job.reader).exception(30)) in (StreamFailed, ProducerLost)


def test_a_cancel_ends_a_quiet_subprocess_and_is_no_failure(start, tasks):
    job = start(task=tasks.quiet_subprocess)
    pid = int(next(job.reader))
    tasks.context.cancel(job.id)
    wait_until(lambda: not psutil.pid_exists(pid) and job.result.state == "REVOKED")


@prefork_only
def test_append_keeps_the_log_across_a_retry_and_a_killed_worker(start, tasks):
    job = start("one", {"do": "retry"}, {"do": "pid"}, task=tasks.appending)
    first, pid = take(job.reader, 2)
    os.kill(int(pid), signal.SIGKILL)
    job.wait_for("started", 3)
    job.send("three", None)
    assert [first, *job.follow()] == ["one", "one", pid, "three"]
    assert list(tasks.context.resume_existing_stream(job.id, after=job.reader.cursor)) == ["three"]


@prefork_only
def test_a_soft_time_limit_reaches_the_task_wherever_it_lands(tasks):
    results = [tasks.chatty.apply_async(soft_time_limit=0.3) for _ in range(6)]
    assert [result.get(60) for result in results] == ["partial"] * 6
    assert tasks.context.snapshot(results[0].id, last_lines=2).text == "row\nout of time"


@pytest.mark.parametrize(
    ("tasks", "limit"),
    [("prefork", "soft_time_limit"), ("prefork", "time_limit"), ("gevent", "time_limit")],
    indirect=["tasks"],
)
def test_a_time_limit_ends_the_command_that_the_task_waits_for(start, tasks, limit):
    job = start(task=tasks.quiet_subprocess, **{limit: 1})
    command = psutil.Process(int(next(job.reader)))
    assert type(background(list, job.reader).exception(30)) in (StreamFailed, ProducerLost)
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: command.status() == psutil.STATUS_ZOMBIE)


@prefork_only
def test_a_task_that_the_worker_does_not_know_or_cannot_read_fails_its_stream(tasks):
    @streaming_task(tasks.app, tasks.context, shared=False)
    def newer():
        yield "a"

    for result in (newer.delay(), tasks.double.apply_async([1], serializer="pickle")):
        assert (
            type(background(list, tasks.context.resume_existing_stream(result.id)).exception(30))
            is StreamFailed
        )


@prefork_only
@pytest.mark.parametrize("shape", ["chain", "chord"])
@pytest.mark.parametrize("number", [2, 0, "ignore", "reject"])
def test_a_later_step_can_be_followed_at_once_and_fails_with_an_earlier_one(tasks, shape, number):
    first = tasks.divide.s(number).set(countdown=1)
    last = (chain(first, tasks.double.s()) if shape == "chain" else chord([first], tasks.double.s())).delay()
    reading = background(list, tasks.context.resume_existing_stream(last.id))
    if number == 2:
        assert reading.result(30) == ["doubling 3" if shape == "chain" else "doubling [3]"]
    else:
        assert type(reading.exception(30)) is StreamFailed


@prefork_only
def test_a_start_in_a_child_that_runs_no_exit_hook_is_not_silent(tasks, tmp_path):
    with tasks.worker("-Q", queue := uuid.uuid4().hex, "--logfile", log := tmp_path / "log"):
        tasks.starts.apply_async(queue=queue).get(60)
        assert "Use run()" in log.read_text()
