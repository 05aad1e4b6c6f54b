"""Celery tasks that write a resumable stream."""

import inspect
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import wraps
from typing import Any

from celery import Celery, signals, uuid
from celery.exceptions import Ignore, Reject, Retry
from celery.utils.time import maybe_make_aware

from ._context import ResumableStreamContext
from ._errors import BackendUnavailable, StreamCancelled, StreamExists, StreamSuperseded
from ._options import Seconds, seconds
from ._producing.writer import StreamWriter

__all__ = ["streaming_task"]

_Body = Callable[..., Generator[str, None, Any]]


def streaming_task(
    app: Celery, context: ResumableStreamContext, *, queue_timeout: Seconds = 3600, **options: Any
) -> Callable[[_Body], Any]:
    """Make a generator function a task whose id is a stream's id. Other options are Celery's own.

    The stream is reserved before the task is queued, until its ETA plus `queue_timeout` seconds.
    """
    if not isinstance(context, ResumableStreamContext):
        raise TypeError(f"context must be a ResumableStreamContext, not {type(context).__name__}")
    members = {"stream_context": context, "queue_timeout": seconds("queue_timeout", queue_timeout)}
    base = type("StreamingTask", (_Streaming, options.pop("base", None) or app.Task), members)

    def decorate(body: _Body) -> Any:
        if not inspect.isgeneratorfunction(inspect.unwrap(body)):
            raise TypeError(
                f"streaming_task needs a function that yields str; {body.__name__} does not yield"
            )

        # Celery wraps `autoretry_for` around this function, so the draining must happen inside it.
        @wraps(body)
        def run(*args: Any, **kwargs: Any) -> Any:
            chunks = body(*args, **kwargs)
            writer = getattr(task.request, "stream_writer", None)
            return chunks if writer is None else _drain(task, chunks, writer)

        run.__signature__ = inspect.signature(body)  # type: ignore[attr-defined]
        task: Any = app.task(base=base, **options)(run)
        return task

    return decorate


class _Streaming:
    """Mixed in before the app's task class."""

    stream_context: ResumableStreamContext
    queue_timeout: float
    request: Any
    run: Any

    def apply_async(
        self, args: Any = None, kwargs: Any = None, task_id: str | None = None, *rest: Any, **options: Any
    ) -> Any:
        task_id = task_id or uuid()
        timeout = self._reservation(options.get("eta") or options.get("countdown"))
        writer = getattr(self.request, "stream_writer", None) if self.request.id == task_id else None
        reserved = False
        if writer:  # a retry: let go first, since another worker may have it at once
            writer.release(timeout)
        else:
            with suppress(StreamExists):  # the caller's own reservation, or a task sent again
                self.stream_context.reserve(task_id, timeout)
                reserved = True
        try:
            return super().apply_async(args, kwargs, task_id, *rest, **options)  # type: ignore[misc]
        except BaseException as error:
            self._withdraw(task_id, error, reserved=reserved, released=writer is not None)
            raise

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        if request.called_directly:
            return self.run(*args, **kwargs)
        try:
            writer = self.stream_context.writer(request.id, restart=True)
        except StreamExists:
            raise Ignore from None
        except StreamCancelled:
            raise _revoked(self) from None
        with writer:
            request.stream_writer = writer
            try:
                return self._call_base(args, kwargs)
            except Retry as retry:
                writer.release(self._reservation(retry.when))
                raise
            except Reject as rejection:
                if rejection.requeue:  # type: ignore[attr-defined]
                    writer.release(self.queue_timeout)
                raise
            finally:
                request.stream_writer = None

    def _call_base(self, args: Any, kwargs: Any) -> Any:
        """A base class may have a `__call__` of its own, as Flask's recipe for an app context does."""
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def _reservation(self, when: Any) -> float:
        """`when` is a countdown or an ETA, in any form that Celery takes."""
        if isinstance(when, str):
            when = datetime.fromisoformat(when)
        if isinstance(when, datetime):
            when = (maybe_make_aware(when) - datetime.now(UTC)).total_seconds()
        return max(float(when or 0), 0) + self.queue_timeout

    def _withdraw(self, task_id: str, error: BaseException, *, reserved: bool, released: bool) -> None:
        """Queueing failed, so nobody will claim the stream. In eager mode, somebody already has."""
        with suppress(BackendUnavailable, StreamExists, StreamCancelled):
            if self.stream_context.has_existing_stream(task_id) != "pending":
                return
            if reserved:
                self.stream_context.delete(task_id)
            elif released:
                self.stream_context.writer(task_id, restart=True).__exit__(type(error), error, None)


def _drain(task: Any, chunks: Generator[str, None, Any], writer: StreamWriter) -> Any:
    with closing(chunks):
        while True:
            try:
                chunk = next(chunks)
            except StopIteration as end:
                return end.value
            try:
                writer.write(chunk)
            except StreamCancelled:
                raise _revoked(task) from None
            except StreamSuperseded:
                raise Ignore from None  # the result is the other attempt's to store


def _revoked(task: Any) -> Ignore:
    """Ignore passes through `autoretry_for`, but stores no state: whoever waits for a result would hang."""
    if not task.request.is_eager:
        task.backend.mark_as_revoked(
            task.request.id,
            "its stream was cancelled",
            request=task.request,
            store_result=not task.ignore_result,
        )
    return Ignore()


@signals.task_revoked.connect
def _cancel_revoked(sender: Any, request: Any, **_: object) -> None:
    """A task that is revoked or expires in the queue never runs, and its readers would wait for it."""
    if isinstance(sender, _Streaming):
        sender.stream_context.cancel(request.id)
