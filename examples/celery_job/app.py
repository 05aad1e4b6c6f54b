"""Starts Redis (unless REDIS_URL is set), a worker and a web server: scripts/demo celery_job."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path


def start(stack: ExitStack, *command: str) -> subprocess.Popen[bytes]:
    # In its own session, Ctrl-C reaches only this script, which stops the three in order.
    process = stack.enter_context(
        subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True)
    )
    stack.callback(process.terminate)
    return process


def leave(*_: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closing terminal can send a second
    sys.exit()


def main() -> None:
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the last comes when the terminal closes
        signal.signal(name, leave)
    with ExitStack() as stack:
        if not os.environ.get("REDIS_URL"):
            if not shutil.which("redis-server"):
                sys.exit("This example needs REDIS_URL, or redis-server (apt-get install redis-server).")
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            start(stack, "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "")
            os.environ["REDIS_URL"] = f"redis://127.0.0.1:{port}"
        start(stack, sys.executable, "job.py").wait()  # which makes the table
        start(stack, sys.executable, "-m", "celery", "-A", "job.celery", "worker", "--concurrency=2")
        web_port = os.environ.get("PORT", "8000")
        start(stack, sys.executable, "-m", "flask", "--app", "job:web", "run", "--port", web_port).wait()


if __name__ == "__main__":
    main()
