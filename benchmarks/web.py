"""Through HTTP: one gunicorn worker, against the same view with no resumability, and against Nchan."""

import asyncio
import contextlib
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from resumable_sync import ResumableStreamContext

from .harness import WORKERS, compare, cpu_seconds, free_port, memory_mb, only_child, redis_server, running

FORMATS = ["events", "json", "framed", "ai-sdk", "raw"]
KINDS = {
    "gevent": "-k gevent --worker-connections 10000",
    "gthread": "--threads 2000 --worker-connections 10000",
    "sync": "",
    "three sync": "--workers 3",
}
NCHAN = Path("/usr/lib/nginx/modules/ngx_nchan_module.so")


class Client(asyncio.Protocol):
    def __init__(self):
        loop = asyncio.get_running_loop()
        self.pieces, self.times, self.closed = [], [], loop.create_future()
        self.answered, self.first_chunk = loop.create_future(), loop.create_future()

    @classmethod
    async def get(cls, port, path):
        transport, client = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        client.transport, client.sent = transport, time.monotonic()
        headers = "Host: localhost\r\nAccept: text/event-stream\r\nConnection: close"
        transport.write(f"GET {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        return client

    def data_received(self, data):
        self.pieces.append(data)
        self.times.append(time.monotonic())
        if not self.first_chunk.done():
            if not self.answered.done():
                self.answered.set_result(None)
            if b"<0>" in data:
                self.first_chunk.set_result(time.monotonic() - self.sent)

    def connection_lost(self, error):
        self.closed.set_result(None)

    def check(self, count):
        if re.findall(rb"<(\d+)>", b"".join(self.pieces)) != [b"%d" % n for n in range(count)]:
            raise RuntimeError("a client got a wrong text")


@contextlib.contextmanager
def gunicorn(framework, kind, url, module="web_app", **env):
    """Yields the port and the master process."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "--no-control-socket", "--log-level", "critical"]
    command += [*KINDS[kind].split(), "-b", f"127.0.0.1:{port}", f"{module}:{framework}_app()"]
    with running(command, port, cwd=WORKERS, env={**os.environ, "REDIS_URL": url, **env}) as master:
        yield port, master


@contextlib.contextmanager
def site(framework, kind="gevent", **env):
    """Yields the port, the Redis URL, and the pids of the worker and of Redis."""
    with redis_server() as (url, _, redis), gunicorn(framework, kind, url, **env) as (port, master):
        yield port, url, [only_child(master), redis.pid]


def path(view, format="events", chunks=1, gap=0, stream_id=None):
    return f"/{view}/{stream_id or uuid.uuid4().hex}?format={format}&chunks={chunks}&gap={gap}"


async def first_chunk_ms(port, view, format, requests=40):
    delays = []
    for _ in range(requests):
        client = await Client.get(port, path(view, format, gap=0.005))
        delays.append(await client.first_chunk)
        await client.closed
    return statistics.median(delays) * 1e3


async def streaming_lap(kind, framework, view, format, streams=200, chunks=200, rate=50, env=None, **_):
    with site(framework, kind, **env or {}) as (port, _, pids):
        first = await first_chunk_ms(port, view, format)
        before, clients = [cpu_seconds(pid) for pid in pids], []
        for _ in range(streams):
            clients.append(await Client.get(port, path(view, format, chunks, 1 / rate)))
            await asyncio.sleep(0.002)
        for client in clients:
            await client.closed
        spent = [
            (cpu_seconds(pid) - then) / streams / chunks * 1e6 for pid, then in zip(pids, before, strict=True)
        ]
    for client in clients:
        client.check(chunks)
    return {"cpu_us": sum(spent), "redis_cpu_us": spent[1], "first_ms": first}


async def crowd_lap(framework, view, own_streams, clients=5000, **_):
    with site(framework) as (port, _, [worker, _]):
        await first_chunk_ms(port, view, "events", 5)
        before, crowd = memory_mb(worker, "VmRSS"), []
        for _ in range(clients):
            crowd.append(
                await Client.get(port, path(view, gap=600, stream_id=None if own_streams else "one"))
            )
            await crowd[-1].first_chunk
        idle_from = cpu_seconds(worker)
        await asyncio.sleep(15)  # one heartbeat each
        figures = {
            "kb_a_client": (memory_mb(worker, "VmRSS") - before) * 1024 / clients,
            "idle_cpu_%": (cpu_seconds(worker) - idle_from) / 15 * 100,
        }
        for client in crowd:
            client.transport.abort()
        return figures


@contextlib.contextmanager
def ours_for_fanout():
    with (
        site("flask") as (port, url, pids),
        ResumableStreamContext(url) as context,
        context.writer("one") as writer,
    ):
        yield port, path("ours", stream_id="one"), pids, writer.write


@contextlib.contextmanager
def nchan_for_fanout():
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conf").write_text(f"""
            load_module {NCHAN}; daemon off; pid {folder}/pid; events {{ worker_connections 10000; }}
            http {{ access_log off; client_body_temp_path {folder}; server {{ listen 127.0.0.1:{port};
                location /sub {{ nchan_subscriber; nchan_channel_id one; }}
                location /pub {{ nchan_publisher; nchan_channel_id one; }} }} }}""")
        command = ["/usr/sbin/nginx", "-e", "stderr", "-c", f"{folder}/conf"]
        with running(command, port, stderr=subprocess.DEVNULL) as master:
            publisher = HTTPConnection("127.0.0.1", port)

            def publish(text):
                publisher.request("POST", "/pub", text)
                publisher.getresponse().read()

            yield port, "/sub", [only_child(master)], publish


async def fanout_lap(server, followers=500, chunks=200, rate=50, **_):
    with server() as (port, url_path, pids, publish):
        clients = [await Client.get(port, url_path) for _ in range(followers)]
        for client in clients:
            await client.answered
        before = sum(map(cpu_seconds, pids))
        for n in range(chunks):
            publish(f"<{n}>")
            await asyncio.sleep(1 / rate)
        await asyncio.sleep(0.5)
        spent = sum(map(cpu_seconds, pids)) - before
        for client in clients:
            client.transport.abort()
    for client in clients:
        client.check(chunks)
    return {"cpu_us": spent / followers / chunks * 1e6}


def laps_of(options, **laps):
    return {name: lambda lap=lap: asyncio.run(lap(**options.changes)) for name, lap in laps.items()}


def streaming(kind, options):
    laps = {
        f"{framework} {format} {view}": partial(streaming_lap, kind, framework, view, format)
        for framework in ("flask", "django")
        for format in options.formats
        for view in (("plain", "floor", "ours") if format == "events" else ("plain", "ours"))
    }
    return compare(
        f"{kind}: each client starts a stream and reads it", laps_of(options, **laps), options.laps
    )


def through_openai(options):
    """The stand-in model's own CPU is not counted."""
    port = free_port()
    sizes = {"streams": 50, "env": {"MODEL_URL": f"http://127.0.0.1:{port}"}}
    laps = {
        f"{kind} {view}": partial(streaming_lap, kind, "flask", view, "events", **sizes)
        for kind in ("gevent", "gthread")
        for view in ("plain", "ours")
    }
    with running([sys.executable, WORKERS / "model.py", port], port, stderr=subprocess.DEVNULL):
        return compare("the openai package as the source", laps_of(options, **laps), options.laps)


def crowd(options):
    kinds = {"plain": ("plain", True), "one stream": ("ours", False), "a stream each": ("ours", True)}
    laps = {
        f"{framework} {name}": partial(crowd_lap, framework, *kind)
        for framework in ("flask", "django")
        for name, kind in kinds.items()
    }
    return compare("crowd: open, quiet SSE clients on one worker", laps_of(options, **laps), 1)


def fanout(options):
    laps = {"flask": partial(fanout_lap, ours_for_fanout)}
    if NCHAN.exists():
        laps["nchan"] = partial(fanout_lap, nchan_for_fanout)
    else:
        print("Nchan is left out: apt-get install nginx-light libnginx-mod-nchan")
    return compare(
        "http-fanout: SSE clients of one stream, CPU a delivery", laps_of(options, **laps), options.laps
    )
