"""Plain functions that a source runs in other threads, as agents do with their tools.

Django keeps a connection for each thread, and closes only those of requests. Under gevent, a thread that the
event loop starts is a greenlet of the loop's native thread, where Django refuses to query at all.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

from .._options import blocking_function
from .._process.runtime import Condition, Runtime, current
from .._request.surroundings import Scope, Surroundings
from .current import running

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_pool_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("resumable_sync.pool_scope")


def in_own_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a tool that queries. Each call runs as a source does, with its own connections and session.

    The caller waits for the result. Raises `TypeError` unless `function` is a blocking function.
    """
    blocking_function("in_own_thread's function", function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        stream = running.get(None)
        surroundings = (stream and stream._surroundings) or Surroundings()
        return _in_new_thread(partial(_call_in, surroundings.entered, partial(function, *args, **kwargs)))

    return call


def reach_pools(scope: Scope | None) -> None:
    """Make the work that the current task sends to asyncio's or anyio's thread pool run in `scope`."""
    _pool_scope.set(scope)
    if scope:
        _wrap_anyio()


class DefaultExecutor(ThreadPoolExecutor):
    """The event loop's default executor. It runs each call in the scope of the task that submitted it."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        work = partial(_call_in, _pool_scope.get(None) or nullcontext, partial(fn, *args, **kwargs))
        if (runtime := current()).parallel:
            return super().submit(work)
        # Under gevent, avoid the pool: at exit Python joins its greenlets, cannot wake them, and hangs.
        loop, future = asyncio.get_running_loop(), Future[Result]()
        future.set_running_or_notify_cancel()
        _spawn(runtime, work, lambda outcome: loop.call_soon_threadsafe(_pass_on, future, outcome))
        return future


@cache
def _wrap_anyio() -> None:
    """Patch anyio's backend. Patching `run_sync` would miss frameworks that have imported it by name."""
    with suppress(ImportError, AttributeError):  # before 4.11, anyio does not name its backend
        from anyio.lowlevel import current_token

        backend: Any = current_token().backend_class
        run = backend.run_sync_in_worker_thread

        async def run_sync_in_worker_thread(func: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
            return await run(_for_pool(func), *args, **kwargs)

        backend.run_sync_in_worker_thread = staticmethod(run_sync_in_worker_thread)


def _for_pool(function: Callable[..., object]) -> Callable[..., object]:
    if not (scope := _pool_scope.get(None)):
        return function

    def call(*args: object) -> object:
        work = partial(_call_in, scope, partial(function, *args))
        return work() if current().parallel else _in_new_thread(work)

    return call


def _call_in(scope: Scope, work: Callable[[], Result]) -> Result:
    with scope():
        return work()


def _in_new_thread(work: Callable[[], Result]) -> Result:
    runtime, outcomes = current(), list[Future[Result]]()
    ended = Condition(runtime)

    def note(outcome: Future[Result]) -> None:
        outcomes.append(outcome)
        ended.notify()

    _spawn(runtime, partial(contextvars.copy_context().run, work), note)
    while not ended.wait_for(lambda: outcomes, 60):
        pass
    return outcomes[0].result()


def _spawn(runtime: Runtime, work: Callable[[], Result], then: Callable[[Future[Result]], object]) -> None:
    """`then` gets a finished future, since under gevent a future cannot wake another native thread."""

    def run() -> None:
        outcome: Future[Result] = Future()
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        then(outcome)

    runtime.spawn("tool", run)


def _pass_on(future: Future[Result], outcome: Future[Result]) -> None:
    if (error := outcome.exception()) is None:
        future.set_result(outcome.result())
    else:
        future.set_exception(error)
