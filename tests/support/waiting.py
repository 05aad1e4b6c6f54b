import threading
import time
import uuid
from concurrent.futures import Future


def wait_until(condition, timeout=15, interval=0.005):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


def background(work, *args):
    """Run in a daemon thread, so that a hang fails one test and not the whole run."""
    future = Future()

    def run():
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait_on_redis_clock(context, seconds):
    """Returns once Redis has let a reservation of that length run out, and `context` has seen that."""
    context.reserve(clock := uuid.uuid4().hex, timeout=seconds)
    wait_until(lambda: context.has_existing_stream(clock) == "lost", seconds + 15)
    context.delete(clock)
