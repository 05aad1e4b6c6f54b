"""Writers, Celery tasks, and resuming near the end of a long stream."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial

from celery import Celery

from resumable_sync import ResumableStreamContext, Utf16Offset

from .harness import WORKERS, compare, redis_server, running


def checked_rate(context, stream_id, count, started):
    """Writes a second, up to when the end was stored."""
    rate = count / (time.monotonic() - started)
    if list(context.resume_existing_stream(stream_id)) != [f"line {n}\n" for n in range(count)]:
        raise RuntimeError("the replay has a wrong text")
    return {"writes_per_s": rate}


def writer_lap(count):
    with redis_server() as (url, _, _), ResumableStreamContext(url) as context:
        started = time.monotonic()
        with context.writer("s") as writer:
            for n in range(count):
                writer.write(f"line {n}\n")
        return checked_rate(context, "s", count, started)


def celery_lap(pool, count):
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "celery_app",
        "worker",
        "-P",
        pool,
        "-c",
        1,
        "--without-mingle",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        redis_server() as (url, _, _),
        ResumableStreamContext(url) as context,
        Celery(broker=url, backend=url) as app,
        running(command, cwd=WORKERS, env={**os.environ, "REDIS_URL": url}, **quiet) as worker,
    ):
        app.send_task("lines", [1]).get(60)
        started = time.monotonic()
        (result := app.send_task("lines", [count])).get(60)
        figures = checked_rate(context, result.id, count, started)
        del result
        worker.terminate()
        worker.wait()
        return figures


def near_end_lap(length):
    with redis_server() as (url, _, _), ResumableStreamContext(url) as context:
        with context.writer("s") as writer:
            for _ in range(length // 50):
                writer.write("😀" + "x" * 49)
        figures = {}
        for name, offset in (
            ("characters_ms", length - 100),
            ("utf16_ms", Utf16Offset(length // 50 * 51 - 102)),
        ):
            times = []
            for _ in range(50):
                started = time.monotonic()
                if len("".join(context.resume_existing_stream("s", offset))) != 100:
                    raise RuntimeError("the rest has a wrong length")
                times.append(time.monotonic() - started)
            figures[name] = statistics.median(times) * 1e3
        return figures


def writes(options):
    count = options.changes.get("chunks", 500_000)
    laps = {"writer": partial(writer_lap, count)}
    laps |= {f"celery {pool}": partial(celery_lap, pool, count) for pool in ("prefork", "gevent")}
    return compare(f"writes: {count:,} short lines", laps, options.laps)


def near_end(options):
    laps = {f"{length:,}": partial(near_end_lap, length) for length in (2**15 * 3 // 50 * 50, 2**15 * 1500)}
    return compare("near-end: the last 100 characters of a stream of this length", laps, options.laps)
