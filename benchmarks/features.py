"""What the optional features cost, small and large, and how many commands an answer takes."""

import html
import threading
import time
from functools import partial

from resumable_sync import ResumableStreamContext
from resumable_sync.http import respond

from .harness import compare, redis_server


def blocking(count):
    return (f"line {n}\n" for n in range(count))


async def asynchronous(count):
    for line in blocking(count):
        yield line


SOURCES = {
    "plain source": lambda context, name, count: context.resumable_stream(name, blocking(count)),
    "on_end": lambda context, name, count: context.resumable_stream(name, blocking(count), on_end=id),
    "async source": lambda context, name, count: context.resumable_stream(name, asynchronous(count)),
    "response": lambda context, name, count: respond(context, {}, name, blocking(count)).body,
    "render": lambda context, name, count: (
        respond(context, {}, name, blocking(count), render=html.escape).body
    ),
}


def seconds_each(work, times):
    started = time.monotonic()
    for n in range(times):
        work(str(n))
    return (time.monotonic() - started) / times


def source_lap(start):
    with redis_server() as (url, _, _), ResumableStreamContext(url) as context:
        small = seconds_each(lambda name: list(start(context, name, 3)), 300)
        large = seconds_each(lambda _: list(start(context, "large", 200_000)), 1)
        if context.snapshot("large").text != "".join(blocking(200_000)):
            raise RuntimeError("the replay has a wrong text")
    return {"3_chunks_ms": small * 1e3, "large_us_each": large / 200_000 * 1e6}


def log_lap(length):
    with redis_server() as (url, _, _), ResumableStreamContext(url) as context:
        with context.writer("s") as writer:
            writer.writelines(["x" * 49 + "\n"] * (length // 50))
        if len(context.snapshot("s", last_lines=100).text) != 5000:
            raise RuntimeError("the tail has a wrong length")
        return {
            "last_100_ms": seconds_each(lambda _: context.snapshot("s", last_lines=100), 100) * 1e3,
            "snapshot_ms": seconds_each(lambda _: context.snapshot("s"), 3) * 1e3,
        }


def list_lap(count):
    with redis_server() as (url, client, _), ResumableStreamContext(url) as context:
        context.reserve("0")
        fields = client.hgetall("resumable-sync:{0}:state")
        with client.pipeline(transaction=False) as pipeline:
            for n in range(count):
                pipeline.hset(f"resumable-sync:{{{n}}}:state", mapping=fields)
            pipeline.execute()
        client.slowlog_reset(), client.config_set("slowlog-log-slower-than", 500)
        started = time.monotonic()
        if sum(1 for _ in context.list_streams()) != count:
            raise RuntimeError("the list has a wrong length")
        longest = max((entry["duration"] for entry in client.slowlog_get(128)), default=0)
        return {"us_each": (time.monotonic() - started) / count * 1e6, "redis_block_ms": longest / 1e3}


class EvalOnly:
    def __init__(self, client):
        self.eval = lambda script, keys, args: client.eval(script, len(keys), *keys, *args)


def commands_lap(eval_only, batch_interval):
    def tokens():
        for _ in range(500):
            time.sleep(0.02)
            yield "token "

    with redis_server() as (url, client, _):
        where = {"publisher": EvalOnly(client)} if eval_only else {"redis": url}
        make = partial(ResumableStreamContext, batch_interval=batch_interval, **where)
        with make() as here, make() as there:
            here.start("s", tokens)
            if "".join(there.resume_existing_stream("s")) != "token " * 500:
                raise RuntimeError("the follower got a wrong text")
            return {"commands": client.info("stats")["total_commands_processed"]}


def saves_lap(streams=1000, save_ms=5, **_):
    def source():
        yield "text"
        go.wait()

    def save(ending):
        time.sleep(save_ms / 1e3)
        saved.append(time.monotonic())

    go, saved = threading.Event(), []
    with redis_server() as (url, _, _), ResumableStreamContext(url) as context:
        for n in range(streams):
            context.start(str(n), source, on_end=save)
        time.sleep(1)
        started = time.monotonic()
        go.set()
    if len(saved) != streams:
        raise RuntimeError("an ending was not saved")
    least = streams * save_ms / 1e3 / 10  # with the default `max_on_end_calls`
    return {"seconds": max(saved) - started, "against_least": (max(saved) - started) / least}


def saves(options):
    return compare("endings at once", {"threads": partial(saves_lap, **options.changes)}, options.laps)


def run(options):
    compare(
        "sources and responses, on threads",
        {name: partial(source_lap, start) for name, start in SOURCES.items()},
        options.laps,
    )
    compare(
        "logs of this many characters",
        {f"{n:,}": partial(log_lap, n) for n in (50_000, 50_000_000)},
        options.laps,
    )
    compare(
        "list_streams over this many ids",
        {f"{n:,}": partial(list_lap, n) for n in (100, 100_000)},
        options.laps,
    )


def commands(options):
    laps = {
        f"{'eval only' if eval_only else 'URL'}, {interval}": partial(commands_lap, eval_only, interval)
        for eval_only in (False, True)
        for interval in (None, 0.5)
    }
    return compare("commands for a followed 10-second answer, by batch_interval", laps, 1)
