import contextlib
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from .waiting import background, wait_until

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
MODES = ["threads", "gevent"]


def missing(what, advice):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; {advice}")


def program(name, package=None):
    path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    return path or missing(name, f"on Debian: apt-get install {package or name}")


_ports = iter(range(10**9))


def free_port():
    """Below the ephemeral range, so that no outgoing connection takes it, and apart for each test process."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10
    while True:
        port = 11000 + worker * 2000 + (os.getpid() * 37 + next(_ports)) % 2000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            process.send_signal(psutil.signal.SIGSTOP)  # or it would replace the children
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
    process.wait()


@contextlib.contextmanager
def running(command, *, port=None, env=None, **options):
    env = {**os.environ, "PYTHONPATH": str(TESTS), **(env or {})}
    process = subprocess.Popen([str(part) for part in command], env=env, **options)
    try:
        if port:
            wait_until(lambda: process.poll() is not None or listening(port), 60)
            assert process.poll() is None, f"{command} exited"
        yield process
    finally:
        kill_tree(process)


_PRELUDE = """
import json, os, sys, threading, time
from resumable_sync import *

def say(value=None):
    print(json.dumps(value), flush=True)

def hear():
    import select
    select.select([sys.stdin], [], [])
    sys.stdin.readline()

def connect(**options):
    return ResumableStreamContext(os.environ["REDIS_URL"], key_prefix=os.environ["PREFIX"], **options)
"""
PATCH = "from gevent import monkey; monkey.patch_all()\n"


class Child:
    """A Python process that talks in lines of JSON."""

    def __init__(self, stack, code, mode, env, **options):
        script = (PATCH if mode == "gevent" else "") + _PRELUDE + textwrap.dedent(code)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = stack.enter_context(
            running([sys.executable, "-c", script], env=env, **pipes, **options)
        )
        self._lines = queue.Queue()
        background(self._read)

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def hear(self, timeout=30):
        line = self._lines.get(timeout=timeout)
        assert line is not None, f"the child exited with {self.process.wait()}"
        return json.loads(line)

    def tell(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
