"""The race against peers: a producer process, a follower process and a Redis server for each lap.

Every follower's text is checked after the clock stops; a wrong text voids the lap.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from .harness import WORKERS, compare, cpu_seconds, far_away, hear, memory_mb, redis_server, running

PEERS = Path(__file__).parents[1] / ".venvs/peers"
SYSTEMS = ["ours-gevent", "ours-threads", "npm", "pypi-port", "pypi-fastapi", "xadd-gevent"]
# The sources and readers alone, with nothing passed between them. The last runs on threads and also stores.
FLOORS = ["floor-gevent", "floor-threads", "floor-storing"]

# backlog: chunks made before followers attach. chunks: made after. rate: a stream a second, 0 for flat out.
# views: threads that compute in the producer's process. With them, a source's lateness counts as delay.
WORKLOADS = {
    "burst": {"streams": 1, "followers": 1, "backlog": 0, "chunks": 50_000, "rate": 0},
    "bursts": {"streams": 10, "followers": 1, "backlog": 0, "chunks": 5_000, "rate": 0},
    "chat": {"streams": 200, "followers": 1, "backlog": 0, "chunks": 200, "rate": 50},
    "quiet": {"streams": 10, "followers": 1, "backlog": 0, "chunks": 200, "rate": 50},
    "chat-500": {"streams": 500, "followers": 1, "backlog": 0, "chunks": 200, "rate": 50},
    "chat-550": {"streams": 550, "followers": 1, "backlog": 0, "chunks": 220, "rate": 55},
    "async-550": {"streams": 550, "followers": 1, "backlog": 0, "chunks": 220, "rate": 55, "async": 1},
    "chat-900": {"streams": 900, "followers": 1, "backlog": 0, "chunks": 200, "rate": 50},
    "slow-900": {"streams": 900, "followers": 1, "backlog": 0, "chunks": 80, "rate": 20},
    "fast-500": {"streams": 500, "followers": 1, "backlog": 0, "chunks": 600, "rate": 200},
    "beside-views": {"streams": 300, "followers": 1, "backlog": 0, "chunks": 400, "rate": 50, "views": 2},
    "busy": {"streams": 1_000, "followers": 1, "backlog": 0, "chunks": 200, "rate": 50},
    "overload": {"streams": 2_400, "followers": 1, "backlog": 0, "chunks": 200, "rate": 50},
    "solo": {"streams": 1, "followers": 1, "backlog": 0, "chunks": 200, "rate": 50},
    "fanout": {"streams": 5, "followers": 100, "backlog": 0, "chunks": 200, "rate": 50},
    "unfollowed": {"streams": 200, "followers": 0, "backlog": 0, "chunks": 200, "rate": 50},
    "unfollowed-900": {"streams": 900, "followers": 0, "backlog": 0, "chunks": 200, "rate": 50},
    "resume": {"streams": 50, "followers": 1, "backlog": 4_000, "chunks": 1, "rate": 0},
    "short": {"streams": 5_000, "lanes": 50},
    "far": {"streams": 1_000, "lanes": 1_000, "round_trip_ms": 20},
}


def install_peers():
    if (PEERS / "ready").exists() and (PEERS / "node_modules/markdown-it").exists():
        return
    PEERS.mkdir(parents=True, exist_ok=True)
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    run(["npm", "install", "--prefix", PEERS, "resumable-stream", "redis", "markdown-it"])
    run([sys.executable, "-m", "venv", PEERS / "venv"])
    packages = ["redis[hiredis]", "gevent", "resumable-stream", "fastapi-resumable-stream"]
    run([PEERS / "venv/bin/pip", "install", "-qq", *packages])
    (PEERS / "ready").touch()


def worker(system, **spec):
    ours = system.startswith(("ours", "floor"))
    if not ours:
        install_peers()
    if system == "npm":
        command = ["node", shutil.copy(WORKERS / "npm_worker.mjs", PEERS)]
    else:
        script = "asyncio_worker.py" if system.startswith("pypi") else "blocking_worker.py"
        command = [sys.executable if ours else PEERS / "venv/bin/python", WORKERS / script]
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": None if ours else subprocess.DEVNULL,
    }
    return running([*command, json.dumps({**spec, "system": system})], bufsize=0, **pipes)


def lap(system, work):
    if system == "floor-storing" and work["followers"]:
        raise RuntimeError("it has no followers")
    if "views" in work and not system.startswith("ours"):
        raise RuntimeError("it does not run this workload")
    with contextlib.ExitStack() as stack:
        url, client, server = stack.enter_context(redis_server())
        producer = stack.enter_context(worker(system, role="producer", url=url, **work))
        hear(producer)
        time.sleep(0.3)
        follower = stack.enter_context(worker(system, role="follower", url=url, **work))
        catch_up_ms = hear(follower)["catch_up_ms"]
        time.sleep(0.5)

        pids = [producer.pid, follower.pid, server.pid]
        client.config_resetstat()
        before = [cpu_seconds(pid) for pid in pids]
        started = time.monotonic()
        producer.stdin.write(b"go\n")
        hear(producer)
        hear(follower)
        elapsed = time.monotonic() - started
        spent = [cpu_seconds(pid) - then for pid, then in zip(pids, before, strict=True)]
        commands = client.info("stats")["total_commands_processed"]
        rss = memory_mb(producer.pid) + memory_mb(follower.pid)
        follower.stdin.write(b"check\n")
        verdict = hear(follower)

    if verdict["wrong"]:
        raise RuntimeError(f"{verdict['wrong']} followers got a wrong text")
    delivered = work["streams"] * work["chunks"] * max(work["followers"], 1)
    delays = sorted(verdict["delays_ms"]) or [0]
    return {
        "chunks_per_s": delivered / elapsed,
        "cpu_us": sum(spent) / delivered * 1e6,
        "producer_us": spent[0] / delivered * 1e6,
        "redis_cpu_us": spent[2] / delivered * 1e6,
        "p50_ms": delays[len(delays) // 2],
        "p99_ms": delays[len(delays) * 99 // 100],
        "worst_p99_ms": delays[len(delays) * 99 // 100],
        "catch_up_ms": catch_up_ms,
        "commands": commands / work["streams"],
        "rss_mb": rss,
    }


def short_lap(system, work):
    with (
        redis_server() as (near, _, server),
        far_away(near, work.get("round_trip_ms")) as url,
        worker(system, role="starter", url=url, **work) as starter,
    ):
        hear(starter)
        before, started = cpu_seconds(starter.pid) + cpu_seconds(server.pid), time.monotonic()
        starter.stdin.write(b"go\n")
        if (answer := hear(starter))["right"] != work["streams"]:
            raise RuntimeError("a reader got a wrong text")
        spent = cpu_seconds(starter.pid) + cpu_seconds(server.pid) - before
        return {
            "streams_per_s": work["streams"] / (time.monotonic() - started),
            "cpu_us": spent / work["streams"] * 1e6,
            "last_first_ms": answer["last_first_ms"],
        }


def run(name, options):
    work = {**WORKLOADS[name], **options.changes}
    if "lanes" in work:
        laps = {
            system: partial(short_lap, system, work)
            for system in options.systems
            if system not in SYSTEMS[3:]
        }
    else:
        laps = {system: partial(lap, system, work) for system in options.systems}
    return compare(f"{name} {work}", laps, options.laps)


def growth(options):
    """The same work at ten times the streams, the readers and the length."""
    sizes = {
        "streams": ({**WORKLOADS["chat"], "chunks": 20, "rate": 5}, 200),
        "followers": ({**WORKLOADS["fanout"], "streams": 1, "chunks": 20, "rate": 5}, 500),
        "chunks": (WORKLOADS["burst"], 50_000),
    }
    laps = {
        f"{n:,} {name}": partial(lap, "ours-gevent", {**work, name: n})
        for name, (work, size) in sizes.items()
        for n in (size, 10 * size)
    }
    return compare("growth (ours-gevent)", laps, options.laps)
