"""Async sources. All of a process's run on one event loop, while each one's own thread waits for it.

The loop has a native thread, also under gevent. In a greenlet it would be the running loop of every greenlet,
and Django's ORM would refuse to work in any of them.
"""

import asyncio
import inspect
import time
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from typing import Any

from .._process.monitor import logger
from .._process.runtime import Condition, Runtime, current, short_lock
from .._request.surroundings import Surroundings
from .producer import Caller, Producer
from .state import INTERRUPT
from .tools import DefaultExecutor, reach_pools

# Another thread takes the GIL only after waiting 5 ms, and each pause resets that. So pause less often.
_TIME_SLICE = 0.01
_ROOM_POLL = 0.002

Add = Callable[[tuple[str], Caller], bool]  # as `Producer.add`

_loops: dict[Runtime, list[asyncio.AbstractEventLoop | OSError]] = {}  # empty while a loop starts
_lock = short_lock()


def drain(runtime: Runtime, producer: Producer, add: Add, source: Any, surroundings: Surroundings) -> None:
    """Blocks until the source is closed, and raises what it raised."""
    errors: list[BaseException | None] = []
    ended = Condition(runtime)

    async def work() -> None:
        error = None
        try:
            reach_pools(surroundings.pool_scope)
            await _add_all(producer, add, source)
        except BaseException as failure:  # a SystemExit would stop the loop, and with it every other source
            error = failure
        errors.append(error)
        ended.notify()

    loop = _loop(runtime)
    try:
        if not surroundings.run_on_loop(loop, work):
            task = asyncio.run_coroutine_threadsafe(work(), loop)  # with this thread's context variables
            while not ended.wait_for(lambda: errors, 60):
                pass
            del task  # held until here, since the loop keeps only a weak reference
    except BaseException:  # a task's time limit has interrupted the wait, so cancel the source
        producer.call_stop_callbacks()
        raise
    if (error := errors.pop()) is not None:
        raise error if isinstance(error, Exception) else RuntimeError(f"the source raised {error!r}")


def close_unused(source: Any) -> None:
    asyncio.run_coroutine_threadsafe(_close(source), _loop(current()))


async def _add_all(producer: Producer, add: Add, source: Any) -> None:
    loop, task, closing = asyncio.get_running_loop(), asyncio.current_task(), False

    def cancel() -> None:
        if task and not closing:  # or it would cut the source's own clean-up short
            task.cancel()

    producer.call_on(INTERRUPT, lambda: loop.call_soon_threadsafe(cancel))
    chunks = source
    try:
        if inspect.isawaitable(source) and not isinstance(source, AsyncIterable):
            chunks = source = await source
            if not isinstance(source, AsyncIterable):
                raise TypeError(
                    f"an async make_stream must give an async iterable, not {type(source).__name__}"
                )
        chunks = aiter(source)
        pause_at = time.monotonic() + _TIME_SLICE
        async for chunk in chunks:
            segment = producer.feed.tail
            if not add((chunk,), "event loop"):
                break
            while segment is not producer.feed.tail and not producer.job.has_room():
                await asyncio.sleep(_ROOM_POLL)
            if time.monotonic() > pause_at:  # a source that never waits must not hold up the others
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _TIME_SLICE
    finally:
        closing = True
        await _close(chunks)
        if chunks is not source:
            await _close(source)


async def _close(source: Any) -> None:
    try:
        close = getattr(source, "aclose", None) or getattr(source, "close", None)
        if close and inspect.isawaitable(closing := close()):
            await closing
    except Exception:
        logger.exception("Closing a source failed")


def _loop(runtime: Runtime) -> asyncio.AbstractEventLoop:
    started = Condition(runtime)

    def run() -> None:
        try:
            loop = asyncio.new_event_loop()
        except OSError as error:  # out of file descriptors, so let the next source try again
            with _lock:
                del _loops[runtime]
            return made.append(error)
        runtime.event_loop_thread = runtime.native_thread()
        asyncio.set_event_loop(loop)
        loop.set_default_executor(DefaultExecutor(thread_name_prefix="resumable-sync-tool"))
        made.append(loop)
        started.notify()
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task that a source has started
                loop.run_forever()

    with _lock:
        made = _loops.get(runtime, [])
        if runtime not in _loops:
            runtime.spawn_native("event-loop", run)
            _loops[runtime] = made
    while not started.wait_for(lambda: made, 0.01):
        pass
    if isinstance(made[0], OSError):
        raise made[0]
    return made[0]
