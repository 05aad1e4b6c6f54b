"""Clients that come back: what a poll costs, how late pollers get text, and the pause of a hand-over."""

import asyncio
import contextlib
import itertools
import re
import time
from functools import partial

import redis

from resumable_sync import ResumableStreamContext

from .harness import compare, cpu_seconds, redis_server
from .web import Client, gunicorn, laps_of, path, site


async def fetch(port, url_path):
    client = await Client.get(port, url_path)
    await client.closed
    return client


async def cost_lap(framework, view, polls=2000, chunks=12, **_):
    """Each poll gets `chunks` new chunks of a running stream, which were stored in batches of three."""
    tokens = [f"<{n}>" for n in range(chunks)]
    with (
        site(framework, "sync") as (port, url, pids),
        ResumableStreamContext(url) as context,
        context.writer("s") as writer,
        redis.Redis.from_url(url) as by_hand,
    ):
        writer.write("earlier")
        await asyncio.sleep(0.5)
        url_path = f"/{view}/s?lastEventId={context.snapshot('s').cursor}"
        for at in range(0, chunks, 3):
            by_hand.xadd("s", {"text": "".join(tokens[at : at + 3])})
            writer.writelines(tokens[at : at + 3])
            writer.flush()
            await asyncio.sleep(0.1)
        for _ in range(100):
            (await fetch(port, url_path)).check(chunks)
        before = sum(map(cpu_seconds, pids))
        for _ in range(polls):
            await fetch(port, url_path)
        return {"cpu_us": (sum(map(cpu_seconds, pids)) - before) / polls * 1e6}


class EventSource:
    """Reads to the `end` event as a browser does, and notes when each chunk came and when it was made."""

    def __init__(self, url_path):
        self.url_path, self.numbers, self.heard, self.made = url_path, [], [], []

    async def read(self, ports, count):
        last_id, text = "", b""
        while b"event: end" not in text:
            client = await fetch(ports[0], f"{self.url_path}&lastEventId={last_id}")
            for piece, heard in zip(client.pieces, client.times, strict=True):
                for number, made in re.findall(rb"<(\d+)>([\d.]+);", piece):
                    self.numbers.append(int(number)), self.heard.append(heard), self.made.append(float(made))
            text = b"".join(client.pieces)
            last_id = [last_id, *re.findall(r"\bid: (\S+)", text.decode())][-1]
            await asyncio.sleep(sum(map(int, re.findall(rb"retry: (\d+)", text))) / 1e3)
        if self.numbers != list(range(count)):
            raise RuntimeError("a client got a wrong text")


async def warm_up(port):
    for _ in range(5):
        await asyncio.gather(*(fetch(port, path("ours")) for _ in range(10)))


async def delay_lap(framework, streams=50, followers=4, chunks=500, rate=50, **_):
    with redis_server() as (url, _, _), gunicorn(framework, "three sync", url) as (port, _):
        await warm_up(port)
        paths = [path("stamped", chunks=chunks, gap=1 / rate) for _ in range(streams)]
        readers = [EventSource(each) for each in paths * followers]
        tasks = []
        for reader in readers:
            tasks.append(asyncio.create_task(reader.read([port], chunks)))
            await asyncio.sleep(0.25 / len(readers))
        await asyncio.gather(*tasks)
    delays = sorted(
        heard - made for each in readers for heard, made in zip(each.heard, each.made, strict=True)
    )
    return {"p50_ms": delays[len(delays) // 2] * 1e3, "p99_ms": delays[len(delays) * 99 // 100] * 1e3}


async def hand_over_lap(kind, streams=100, chunks=200, rate=50, **_):
    """As behind a load balancer: the new server is up before the old one is told to stop."""
    with contextlib.ExitStack() as stack:
        url, _, _ = stack.enter_context(redis_server())
        (old_port, old), (new_port, _) = (stack.enter_context(gunicorn("flask", kind, url)) for _ in "ab")
        await asyncio.gather(warm_up(old_port), warm_up(new_port))
        ports = [old_port]
        readers = [EventSource(path("stamped", chunks=chunks, gap=1 / rate)) for _ in range(streams)]
        reading = asyncio.gather(*(reader.read(ports, chunks) for reader in readers))
        await asyncio.sleep(1.5)
        ports[0], stopped_at = new_port, time.monotonic()
        old.terminate()
        await reading
    pairs = (pair for reader in readers for pair in itertools.pairwise(reader.heard))
    return {"worst_pause_s": max(later - earlier for earlier, later in pairs if later > stopped_at)}


def cost(options):
    laps = {
        f"{framework} {view}": partial(cost_lap, framework, view)
        for framework in ("flask", "django")
        for view in ("plain-poll", "poll")
    }
    return compare("a poll, on a sync worker", laps_of(options, **laps), options.laps)


def delay(options):
    laps = {framework: partial(delay_lap, framework) for framework in ("flask", "django")}
    return compare("pollers on three sync workers", laps_of(options, **laps), options.laps)


def hand_over(options):
    laps = {kind: partial(hand_over_lap, kind) for kind in ("gevent", "gthread", "three sync")}
    return compare("answers handed over at once", laps_of(options, **laps), options.laps)
