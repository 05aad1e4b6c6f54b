"""Processes on loopback, their CPU and memory, and tables. Linux only."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis

WORKERS = Path(__file__).parent / "workers"
PATIENCE = 90


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port=None, **options):
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            while port and process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield process
        finally:
            if port:  # a server takes its workers with it
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
            process.kill()


@contextlib.contextmanager
def redis_server():
    port = free_port()
    command = ["redis-server", "--port", port, "--bind", "127.0.0.1", "--save", ""]
    with running(command, port, stdout=subprocess.DEVNULL) as process, redis.Redis(port=port) as client:
        yield f"redis://127.0.0.1:{port}", client, process


@contextlib.contextmanager
def postgres_server():
    """Yields the port and the process. Commits do not wait for the disk, which would hide our own share."""
    tools, port = max(Path("/usr/lib/postgresql").glob("*/bin")), free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(folder, options.setdefault("user", "postgres"))
        subprocess.check_call([tools / "initdb", "-N", "-A", "trust", "-U", "postgres", "."], **options)
        command = [tools / "postgres", "-F", "-D", ".", "-k", "", "-h", "127.0.0.1", "-p", port]
        with running(command, port, **options) as process:
            while subprocess.call([tools / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]):
                time.sleep(0.02)
            yield port, process


@contextlib.contextmanager
def far_away(url, round_trip_ms):
    """Yields a URL for the same server, behind a link with that round trip."""
    if not round_trip_ms:
        yield url
        return
    port = free_port()
    with running(
        [sys.executable, WORKERS / "slow_link.py", port, url.rpartition(":")[2], round_trip_ms], port
    ):
        yield f"redis://127.0.0.1:{port}"


def cpu_seconds(pid):
    # The clock id that clock_getcpuclockid(3) gives for another process.
    return time.clock_gettime((~pid << 3) | 2)


def family_cpu_seconds(pid):
    """With that of its children, living or not."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    total = cpu_seconds(pid) + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):  # it has just exited
            total += cpu_seconds(int(child))
    return total


def memory_mb(pid, field="VmHWM"):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def only_child(process):
    while not (children := Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()):
        time.sleep(0.02)
    return int(children[0])


def hear(worker):
    if not select.select([worker.stdout], [], [], PATIENCE)[0]:
        raise RuntimeError(f"no answer in {PATIENCE} s")
    if not (line := worker.stdout.readline()):
        raise RuntimeError("worker crashed")
    return json.loads(line)


def _summary(column, figures):
    return max(figures) if column.startswith("worst") else statistics.median(figures)


def compare(title, contenders, laps):
    """Print and return each contender's median figures. Laps alternate, so that noise hits all alike."""
    rows, failures = {name: [] for name in contenders}, {}
    for _ in range(laps):
        for name, lap in contenders.items():
            try:
                if name not in failures:
                    rows[name].append(lap())
            except RuntimeError as error:
                failures[name] = str(error)
    medians = {
        name: {column: _summary(column, [row[column] for row in laps]) for column in laps[0]}
        for name, laps in rows.items()
        if name not in failures
    }
    print(f"\n{title}\n{'':22}" + "".join(f"{column:>14}" for column in next(iter(medians.values()), ())))
    for name in contenders:
        cells = failures.get(name) or "".join(f"{figure:14,.2f}" for figure in medians[name].values())
        print(f"{name:22}{cells}", flush=True)
    return medians
