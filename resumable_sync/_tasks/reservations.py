"""A queued task's stream is reserved, so that readers wait for it. It is ended if the task never runs."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import current_task, signals, states
from celery.exceptions import Reject, TimeLimitExceeded, WorkerLostError
from celery.utils.time import maybe_make_aware

from .._context import engine_of
from .._errors import BackendUnavailable, StreamExists

# The messages of `Ignore` that mean that the workflow continues in another task.
DUPLICATE, _REPLACED = "its stream has another producer", "Replaced by new task"

# Keyed by task name, since most of Celery's signals do not say which app they are about.
streaming_tasks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def streams(task: Any) -> bool:
    return hasattr(task, "stream_context")


def reservation_time(task: Any, when: Any, expires: Any = None) -> float:
    timeout = _seconds_until(when) + float(task.queue_timeout)
    return max(min(timeout, _seconds_until(expires)), 0.001) if expires else timeout


def _seconds_until(when: Any) -> float:
    """`when` is a countdown or a moment, in any form that Celery takes."""
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    if isinstance(when, datetime):
        when = (maybe_make_aware(when) - datetime.now(UTC)).total_seconds()
    return float(max(when or 0, 0))


def reserve(task: Any, task_id: str, timeout: float) -> bool:
    """Returns False if the stream exists: the caller has reserved it, or the task is being sent again."""
    engine = engine_of(task.stream_context())
    try:
        # In a worker this may be a workflow's later step, reserved already. "queue" restarts its timeout.
        engine.reserve(engine.keys(task_id), timeout, "queue" if current_task else "reserve")
    except StreamExists:
        return False
    return True


def fail_if_pending(task: Any, task_id: str, token: str = "", *, timed_out: bool = False) -> None:
    with suppress(BackendUnavailable):
        engine = engine_of(task.stream_context())
        engine.fail_reservation(engine.keys(task_id), token, timed_out=timed_out)


def queue_on_commit(task: Any, task_id: str, timeout: float, queue: Any) -> None:
    """The view may hand the id to a reader before it commits, so the stream is reserved now."""
    from django.db import transaction

    engine, token = engine_of(task.stream_context()), "no reservation"
    with suppress(StreamExists):  # a transaction that is tried again takes over from its first try
        token = engine.reserve(engine.keys(task_id), timeout, "requeue")
    fail = partial(fail_if_pending, task, task_id, token)

    def send() -> None:
        queue()
        unsent.detach()

    # Django has no rollback hook, but it drops `send` after a rollback or if `send` raises. Then `fail` runs.
    unsent = weakref.finalize(send, engine.services.user_threads.spawn_soon, fail)
    transaction.on_commit(send)


def comes_again(task: Any, error: BaseException) -> bool:
    """Whether Celery may deliver the task again after this. If it does not, it sends `task_failure`."""
    if task.request.is_eager:
        return False
    if isinstance(error, Reject):
        return bool(error.requeue and task.acks_late)  # type: ignore[attr-defined]
    if isinstance(error, TimeLimitExceeded) or type(error).__module__.startswith("gevent.timeout"):
        acks = getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)
        return bool(task.acks_late and not acks)
    if isinstance(error, WorkerLostError) or not isinstance(error, Exception):  # its worker is going down
        return bool(task.acks_late or getattr(task, "retry_on_worker_lost", False))
    return False


def _later_steps(workflow: Any) -> Iterator[tuple[Any, str]]:
    """The streaming tasks, with their ids, that a message's or a request's workflow has yet to queue."""
    for part in ("chain", "chord", "callbacks", "tasks", "header", "body"):
        found = workflow.get(part) or ()
        for step in [found] if isinstance(found, dict) else found:
            options = step.get("options") or {}
            if (task := streaming_tasks.get(step["task"])) and options.get("task_id"):
                yield task, options["task_id"]
            yield from _later_steps(options)
            if step.get("subtask_type"):  # a group, a chord or a chain, whose arguments are its steps
                yield from _later_steps(step["kwargs"])


def fail_later_steps(workflow: Any) -> None:
    for task, task_id in _later_steps(workflow):
        fail_if_pending(task, task_id)


@signals.before_task_publish.connect
def _reserve_later_steps(body: Any, **_: object) -> None:
    for task, task_id in _later_steps(body if isinstance(body, dict) else body[2]):  # protocol 1, or 2
        reserve(task, task_id, task.queue_timeout)


@signals.task_failure.connect
def _on_failure(sender: Any, task_id: str, exception: BaseException, **_: object) -> None:
    """A task can fail before it claims its stream, or after it releases the stream."""
    timed_out = isinstance(exception, TimeLimitExceeded)  # Celery signals this before it kills the task
    if timed_out and comes_again(sender, exception):
        return
    if streams(sender):
        fail_if_pending(sender, task_id, timed_out=timed_out)
    if sender.request.id == task_id:
        fail_later_steps(sender.request)


@signals.task_postrun.connect
def _on_return(sender: Any, task_id: str, state: str, retval: Any, **_: object) -> None:
    if state == states.RETRY or (isinstance(retval, Reject) and comes_again(sender, retval)):
        return
    if streams(sender) and not sender.request.get("stream_reached"):  # a base class has skipped its body
        fail_if_pending(sender, task_id)
    if state in (states.REJECTED, states.IGNORED) and str(retval) not in (DUPLICATE, _REPLACED):
        fail_later_steps(sender.request)


@signals.task_revoked.connect
def _on_revoke(sender: Any, request: Any, **_: object) -> None:
    """The task was revoked, or has expired in the queue."""
    if streams(sender):
        sender.stream_context().cancel(request.id)
    fail_later_steps(request)


@signals.task_unknown.connect
@signals.task_rejected.connect
def _on_refusal(message: Any, **_: object) -> None:
    """The task is unknown or unreadable, and so is its context. Try the context of every streaming task."""
    if task_id := (message.headers or {}).get("id"):
        for task in {each.stream_context(): each for each in list(streaming_tasks.values())}.values():
            fail_if_pending(task, task_id)
    with suppress(Exception):  # the message's body may be impossible to decode
        fail_later_steps(message.decode()[2])
