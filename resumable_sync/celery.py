"""Celery tasks that write a resumable stream."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NoReturn

from celery import Celery, current_task, shared_task, uuid
from celery.exceptions import Ignore, Retry

from ._context import ResumableStreamContext, engine_of
from ._errors import BackendUnavailable, ProducerLost
from ._options import Seconds, seconds
from ._producing.attempt import Delivery
from ._producing.forms import StreamOptionArguments, StreamOptions
from ._producing.state import End
from ._request.surroundings import Surroundings
from ._states import Phase
from ._tasks import reservations
from ._tasks.reservations import comes_again, reservation_time
from ._tasks.time_limits import TimeLimits

__all__ = ["streaming_task"]


def streaming_task(
    app: Celery | None,
    context: ResumableStreamContext | Callable[[], ResumableStreamContext],
    *,
    queue_timeout: Seconds = 3600,
    append: bool = False,
    **options: Any,
) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that gives a source into a Celery task. The task's id is the stream's id.

    With `app=None` it is a shared task. `context` may be a function that returns the context.
    The stream is reserved before the task is queued, until its ETA plus `queue_timeout` seconds.
    With `append`, a retry's text follows that of the attempt before it, and does not replace it.
    `on_end` and `unwatched_timeout` are as for `start`. Other options are Celery's own.
    """
    if not isinstance(context, ResumableStreamContext) and not callable(context):
        raise TypeError(f"context must be a ResumableStreamContext or give one, not {type(context).__name__}")
    given = {name: options.pop(name) for name in StreamOptionArguments.__annotations__ if name in options}
    # Options become members of the task's class. A base class of ours would replace the app's own
    # base class, which Celery picks only later, when it creates the task.
    members = {
        "stream_context": staticmethod(context if callable(context) else lambda: context),
        "queue_timeout": seconds("queue_timeout", queue_timeout),
        "stream_append": append,
        "stream_options": StreamOptions.parse(given),
        "__init__": _init,
        "apply_async": _apply_async,
        "apply_async_on_commit": _apply_async_on_commit,
        "retry": _retry,
        "on_replace": _on_replace,
        "__call__": _call,
    }

    def decorate(body: Callable[..., Any]) -> Any:
        # Celery wraps `autoretry_for` around this function, so the claim and the draining happen inside it.
        @wraps(body)
        def run(*args: Any, **kwargs: Any) -> Any:
            make_stream, attempt = partial(body, *args, **kwargs), _attempt_of(current_task)
            return attempt.drain(make_stream) if attempt and not attempt.delivery else make_stream()

        run.__signature__ = inspect.signature(body)  # type: ignore[attr-defined]
        register: Any = shared_task if app is None else app.task
        return register(**options, **members)(run)

    return decorate


class _Attempt:
    """One run of a task in a worker."""

    def __init__(self, task: Any) -> None:
        self.task = task
        self.delivery: Delivery | None = None
        self.eager_retry: Retry | None = None

    def drain(self, make_stream: Callable[[], Any]) -> Any:
        task, engine = self.task, engine_of(self.task.stream_context())
        task.request.stream_reached = True
        delivery = engine.launcher.deliver(
            engine.keys(task.request.id), task.stream_options, Surroundings(), append=task.stream_append
        )
        if isinstance(delivery, Phase):
            self._give_way(delivery)
        self.delivery = delivery
        with TimeLimits(task, delivery.producer) as limits:
            delivery.drain(lambda: limits.watch(make_stream()))
        if delivery.producer.interrupted:
            self._give_way(delivery.finish(End(Phase.LOST)))
        return limits.result

    def release(self, timeout: float) -> None:
        if self.delivery:
            self.delivery.finish(End(Phase.PENDING, None, timeout))

    def finish(self, error: BaseException | None) -> None:
        if isinstance(error, Retry):
            self.release(reservation_time(self.task, error.when))
        elif error and comes_again(self.task, error):
            self.release(self.task.queue_timeout)
        elif self.delivery:
            self.delivery.finish(
                End(Phase.DONE) if error is None or isinstance(error, Ignore) else End(Phase.FAILED, error)
            )

    def _give_way(self, phase: Phase) -> NoReturn:
        """End a task that does not own its stream. `Ignore` skips `autoretry_for`, and stores no result."""
        task, request = self.task, self.task.request
        if phase is Phase.LOST:
            raise ProducerLost(request.id, "its context was closed")
        if phase in (Phase.DONE, Phase.REPLACED):
            raise Ignore(reservations.DUPLICATE)
        if not request.is_eager:  # mark it as revoked, or whoever waits for the result would hang
            stores = not task.ignore_result
            task.backend.mark_as_revoked(
                request.id, "its stream was cancelled", request=request, store_result=stores
            )
        raise Ignore


def _attempt_of(task: Any) -> _Attempt | None:
    return getattr(task.request, "stream_attempt", None) if task else None


def _inherited(task: Any) -> Any:
    return super(type(task), task)


def _init(task: Any) -> None:
    _inherited(task).__init__()
    reservations.streaming_tasks[task.name] = task


def _call(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    request = task.request
    if request.called_directly or _attempt_of(task):
        return task.run(*args, **kwargs)
    request.stream_attempt = attempt = _Attempt(task)
    try:
        result = _inherited(task).__call__(*args, **kwargs)
    except BaseException as error:
        attempt.finish(error)
        raise
    else:
        attempt.finish(attempt.eager_retry)
        return attempt.eager_retry or result
    finally:
        request.stream_attempt = None


def _apply_async(
    task: Any, args: Any = None, kwargs: Any = None, task_id: Any = None, *rest: Any, **options: Any
) -> Any:
    task_id, context = task_id or uuid(), task.stream_context()
    timeout = _time_in_queue(task, options)
    attempt, reserved = _attempt_of(task) if task.request.id == task_id else None, False
    if attempt:  # this is a retry: release the stream first, since another worker may start at once
        task.request.stream_reached = True
        attempt.release(timeout)
    else:
        reserved = reservations.reserve(task, task_id, timeout)
    try:
        return _inherited(task).apply_async(args, kwargs, task_id, *rest, **options)
    except BaseException:
        if attempt:
            reservations.fail_if_pending(task, task_id)
        with suppress(BackendUnavailable):
            if reserved and context.has_existing_stream(task_id) == "pending":  # in eager mode it has run
                context.delete(task_id)
        raise


def _apply_async_on_commit(
    task: Any, args: Any = None, kwargs: Any = None, task_id: Any = None, *rest: Any, **options: Any
) -> None:
    task_id = task_id or uuid()
    queue = partial(task.apply_async, args, kwargs, task_id, *rest, **options)
    reservations.queue_on_commit(task, task_id, _time_in_queue(task, options), queue)


def _time_in_queue(task: Any, options: dict[str, Any]) -> float:
    when = options.get("eta") or options.get("countdown")
    return reservation_time(task, when, options.get("expires", task.expires))


def _retry(task: Any, *args: Any, **options: Any) -> Any:
    """In eager mode, Celery acts on `retry(throw=False)` only if the task returns the `Retry`."""
    retry = _inherited(task).retry(*args, **options)
    if task.request.is_eager and (attempt := _attempt_of(task)):
        attempt.eager_retry = retry
    return retry


def _on_replace(task: Any, sig: Any) -> Any:
    """The replacement takes the task's id. Unless it is known not to stream, it takes the stream too."""
    successor = task.app.tasks.get(sig.task)
    if (attempt := _attempt_of(task)) and (
        successor is None or sig.subtask_type or reservations.streams(successor)
    ):
        attempt.release(task.queue_timeout)
    return _inherited(task).on_replace(sig)
