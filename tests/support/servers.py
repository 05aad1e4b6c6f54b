"""Real Redis servers on loopback. RESUMABLE_SYNC_TEST_SERVER names another binary to try."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import redis

from .processes import free_port, kill_tree, listening, missing, program, running
from .waiting import wait_until


class Server:
    def __init__(self, *arguments, config=""):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._binary = os.environ.get("RESUMABLE_SYNC_TEST_SERVER") or program("redis-server")
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        (self.folder / "conf").write_text(f'bind 127.0.0.1\nport {self.port}\nsave ""\n{config}')
        self._arguments = [str(argument) for argument in arguments]
        self.client = redis.Redis.from_url(self.url, decode_responses=True, protocol=2)

    def start(self):
        command = [self._binary, self.folder / "conf", *self._arguments]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_until(self._ready)

    def _ready(self):
        assert self.process.poll() is None, "the server exited"
        try:
            return listening(self.port) and self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def stop(self, *, keep_data=False):
        if keep_data:
            with contextlib.suppress(redis.ConnectionError):
                self.client.shutdown(save=True)
            self.process.wait()
        else:
            kill_tree(self.process)
            (self.folder / "dump.rdb").unlink(missing_ok=True)
        self.client.connection_pool.disconnect()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()
        self._folder.cleanup()


@contextlib.contextmanager
def cluster(size=3, config=""):
    with contextlib.ExitStack() as stack:
        nodes, buses = [], [free_port() for _ in range(size)]
        for n, bus in enumerate(buses):
            node = stack.enter_context(
                Server("--cluster-enabled", "yes", "--cluster-port", bus, config=config)
            )
            node.client.execute_command(
                "CLUSTER ADDSLOTSRANGE", 16384 * n // size, 16384 * (n + 1) // size - 1
            )
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", n + 1)
            nodes.append(node)
        for node in nodes[1:]:
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes), 30)
        yield nodes


@contextlib.contextmanager
def sentinel():
    """Yields a Sentinel client, the master and its replica."""
    with (
        Server("--repl-diskless-sync-delay", 0) as master,
        Server("--replicaof", "127.0.0.1", master.port, "--repl-diskless-sync-delay", 0) as replica,
    ):
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        config = (
            f"sentinel monitor main 127.0.0.1 {master.port} 1\nsentinel down-after-milliseconds main 1500\n"
        )
        with Server("--sentinel", config=config + "sentinel failover-timeout main 3000\n") as watcher:
            client = redis.Sentinel([("127.0.0.1", watcher.port)])
            wait_until(lambda: client.discover_slaves("main"))
            yield client, master, replica


@contextlib.contextmanager
def postgres():
    """Yields the port."""
    tools = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    tools = tools or missing("PostgreSQL", "on Debian: apt-get install postgresql")
    port, user = free_port(), {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "postgres")
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, **user}
        subprocess.run(
            [tools / "initdb", "-N", "-A", "trust", "-U", "postgres", "data"], check=True, **options
        )
        address = ["-h", "127.0.0.1", "-p", str(port)]
        with running(
            [tools / "postgres", "-D", "data", "-k", folder, *address], port=port, **options
        ) as process:
            wait_until(lambda: subprocess.run([tools / "pg_isready", "-q", *address]).returncode == 0)
            yield port
            process.send_signal(signal.SIGQUIT)  # so that it frees its shared memory
            process.wait()


@contextlib.contextmanager
def mariadb():
    """Yields the port. The user `root` has no password."""
    install, daemon = (program(name, "mariadb-server") for name in ("mariadb-install-db", "mariadbd"))
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        common = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=8M"]
        common += [f"--tmpdir={folder}"]  # servers that share one delete each other's temporary tables
        common += ["--user=root"] if os.geteuid() == 0 else []
        subprocess.run([install, *common, "--auth-root-authentication-method=normal"], check=True)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        address = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        with running([daemon, *common, *address, "--character-set-server=utf8mb4"], port=port, **quiet):
            yield port
