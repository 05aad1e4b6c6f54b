"""A seeded run of random jobs and faults: cd tests && python -m chaos.run --streams 10000 --faults 1000"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path

import redis
from support import servers
from support.processes import MODES, TESTS, free_port, kill_tree, running
from support.proxy import Proxy
from support.waiting import background, wait_until

from resumable_sync import BackendUnavailable, ResumableStreamContext, StreamExpired

from .checker import judge

WORKERS = 4
STREAMS_A_SECOND = 25
WITHOUT_TTL = """
local found = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
  if redis.call('PTTL', key) == -1 then found[#found + 1] = key end
end
return found
"""


def plan_recoveries(dice, n):
    later = ["recover"] * dice.randrange(1, 4) + dice.choices(
        [[], ["cancel"], ["delete"], ["sweep"]], [6, 1, 1, 1]
    )[0]
    job = {"id": f"r{n}", "hands over": dice.choice([0, 0.6, 0.6, 0.6, 0.8, 1])}
    steps = [(0, "begin"), *((dice.uniform(0.05, 0.8), action) for action in later)]
    return [(n / STREAMS_A_SECOND + delay, dice.randrange(WORKERS), {**job, "do": do}) for delay, do in steps]


def plan_jobs(dice, streams):
    jobs = []
    for n in range(streams):
        first = dice.choice(
            [["start"], ["start"] * 3, ["create"], ["write"], ["reserve", "write"], ["reserve"]]
        )
        later = ["follow"] * dice.randrange(1, 4)
        later += dice.choices(
            [[], ["cancel"], ["take over"], ["create"], ["delete", "start"], ["append"], ["append"] * 2],
            [10, 2, 3, 1, 1, 3, 1],
        )[0]
        for k, action in enumerate(first + later):
            delay = 0.01 * k if k < len(first) else dice.uniform(0, 0.6)
            job = {"do": action, "id": f"s{n}", "attempt": f"s{n}/{k}", "saves": n % 2}
            jobs.append((n / STREAMS_A_SECOND + delay, dice.randrange(WORKERS), job))
        if n % 4 == 0:
            jobs += plan_recoveries(dice, n)
    return sorted(jobs, key=lambda planned: planned[0])


def _connected(kind, port):
    with contextlib.suppress(redis.RedisError, redis.exceptions.RedisClusterException):  # a node is rejoining
        return kind("127.0.0.1", port)


def _all_ended(context):
    with contextlib.suppress(BackendUnavailable):
        return all(info.state != "running" for info in context.list_streams())


class Rig:
    def __init__(self, stack, topology, package=None):
        """`package` is a folder with a broken build, for a directed case."""
        self.stack, self.topology = stack, topology
        if topology == "sentinel":  # which gives out the servers' own addresses, so no proxy is in the way
            self.sentinel, *self.servers = stack.enter_context(servers.sentinel())
            self.proxies = [None] * 2
            self.url = json.dumps(
                {"sentinel": self.sentinel.sentinels[0].connection_pool.connection_kwargs["port"]}
            )
        else:
            one = topology == "server"
            self.servers = (
                [stack.enter_context(servers.Server())] if one else stack.enter_context(servers.cluster())
            )
            self.proxies = [stack.enter_context(Proxy(server.port)) for server in self.servers]
            self.url = (
                self.proxies[0].url
                if one
                else json.dumps({proxy.target: proxy.port for proxy in self.proxies})
            )
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.env = {"PYTHONPATH": f"{package}:{TESTS}", "CASE": "1"} if package else {}
        self.workers = [self.start_worker(n) for n in range(WORKERS)]
        self.losses, self.pauses, self.without_ttl = [], [], set()

    def start_worker(self, n):
        journal = tempfile.mkstemp(dir=self.folder)[1]
        command = [sys.executable, "-m", "chaos.worker", MODES[n % 2], self.url, journal]
        options = {
            "env": self.env,
            "cwd": self.folder,
            "stdin": subprocess.PIPE,
            "bufsize": 0,
        }
        return self.stack.enter_context(running(command, **options))

    def give(self, n, job):
        with contextlib.suppress(BrokenPipeError):  # it was just killed
            self.workers[n].stdin.write(json.dumps(job).encode() + b"\n")

    def journal(self):
        # A killed worker may leave half a line.
        return [
            json.loads(line) for file in self.folder.iterdir() for line in file.read_text().split("\n")[:-1]
        ]

    def stored_streams(self):
        """What an operator sees once the workers have gone."""
        if self.topology == "sentinel":
            client = self.sentinel.master_for("main")
        else:
            kind = redis.RedisCluster if self.topology == "cluster" else redis.Redis
            client = wait_until(partial(_connected, kind, self.servers[0].port), 30)
        with ResumableStreamContext(client) as context:
            wait_until(partial(_all_ended, context), 30)  # a worker may have been killed just now
            for info in context.list_streams():
                with contextlib.suppress(StreamExpired):
                    text = context.snapshot(info.stream_id).text
                    yield {"kind": "stored", "id": info.stream_id, "chunks": [text], **asdict(info)}

    def check_ttls(self):
        for server in self.servers:
            with contextlib.suppress(redis.ResponseError):  # a node that is rejoining its cluster
                self.without_ttl.update(server.client.eval(WITHOUT_TTL, 0))


class Faults:
    """Each public method is one fault, undone when it returns unless the library has to undo it."""

    def __init__(self, rig, dice):
        self._rig, self._dice = rig, dice
        self._server, self._proxy = dice.choice(list(zip(rig.servers, rig.proxies, strict=True)))

    def _linger(self):
        time.sleep(self._dice.uniform(0.05, 0.4))

    def _links(self, subscriber):
        links = [link for link in list(self._proxy.links) if link.subscriber == subscriber]
        return links[: self._dice.randrange(1, 5)]

    def _messages(self, change):
        self._proxy.on_message = change
        self._linger()
        self._proxy.on_message = lambda link, message: [message]

    def _command(self, fault, cure):
        self._server.client.execute_command(*fault.split())
        self._linger()
        self._server.client.execute_command(*cure.split())

    def _evict(self, suffix):
        keys = sorted(self._server.client.keys(f"*:{suffix}"), key=lambda key: (len(key), key))
        self._rig.losses.append(time.time())
        for key in keys[-10:]:
            with contextlib.suppress(redis.ResponseError):  # a replica, or a node that is rejoining
                self._server.client.delete(key)

    def kill_connections(self):
        for link in self._links(self._dice.random() < 0.5):
            link.kill()

    def half_open_connections(self):
        side = self._dice.choice(["requests", "replies"])
        for link in self._links(self._dice.random() < 0.5):
            link.swallows.add(side)

    def lose_messages(self):
        self._messages(lambda link, message: [message] * random.randrange(2))

    def repeat_messages(self):
        self._messages(lambda link, message: [message, message])

    def delay_messages(self):
        held = {}

        def delay(link, message):
            held.setdefault(link, []).append(message)
            return [] if random.random() < 0.8 else held.pop(link)[::-1]

        self._messages(delay)

    def drop_replies(self):
        self._proxy.on_command = lambda command: command[0].startswith(b"EVAL") and random.random() < 0.3
        self._linger()
        self._proxy.on_command = lambda command: False

    def flush_scripts(self):
        self._server.client.script_flush()

    def freeze_redis(self):
        self._server.process.send_signal(signal.SIGSTOP)
        time.sleep(self._dice.choice([0.1, 0.3, 1.2]))
        self._server.process.send_signal(signal.SIGCONT)

    def restart_with_data(self):
        self._server.stop(keep_data=True)
        self._server.start()

    def restart_without_data(self):
        self._rig.check_ttls()
        self._server.stop()
        self._rig.losses.append(time.time())
        self._server.start()

    def restart_from_an_older_snapshot(self):
        self._server.client.save()
        self._linger()
        kill_tree(self._server.process)
        self._rig.losses.append(time.time())
        self._server.start()

    def read_only(self):
        self._command(f"REPLICAOF 127.0.0.1 {free_port()}", "REPLICAOF NO ONE")

    def out_of_memory(self):
        self._command("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0")

    def evict_logs(self):
        self._evict("log")

    def evict_sentinels(self):
        self._evict("state")

    def kill_clients(self):
        with contextlib.suppress(redis.ConnectionError):  # in a failover, Sentinel kills this client too
            self._server.client.client_kill_filter(_type=self._dice.choice(["normal", "pubsub"]))

    def planned_failover(self):
        with contextlib.suppress(redis.ResponseError):  # the last one is not over
            self._rig.sentinel.sentinels[0].execute_command("SENTINEL", "FAILOVER", "main")
            self._rig.losses += [time.time(), time.time() + 2]

    def kill_a_worker(self):
        n = self._dice.randrange(WORKERS)
        old, self._rig.workers[n] = self._rig.workers[n], self._rig.start_worker(n)
        kill_tree(old)

    def pause_a_worker(self):
        worker = self._dice.choice(self._rig.workers)
        worker.send_signal(signal.SIGSTOP)
        self._rig.pauses.append(background(lambda: time.sleep(1.5) or worker.send_signal(signal.SIGCONT)))


ALL_FAULTS = [name for name in vars(Faults) if not name.startswith(("_", "planned"))]
FAULTS = {
    "server": ALL_FAULTS,
    "cluster": [name for name in ALL_FAULTS if name != "read_only"],
    "sentinel": [
        "planned_failover",
        "kill_clients",
        "flush_scripts",
        "freeze_redis",
        "evict_logs",
        "evict_sentinels",
        "kill_a_worker",
        "pause_a_worker",
    ],
}


def follow_schedule(began, schedule, act):
    for at, *step in schedule:
        time.sleep(max(0, began + at - time.monotonic()))
        act(*step)


def run(seed, streams, faults, topology="server", kinds=None):
    """Returns the problems, how the readers ended, and a report."""
    dice, kinds = random.Random(seed), kinds or FAULTS[topology]
    jobs = plan_jobs(dice, streams)
    names = [name for _ in range(faults // len(kinds) + 1) for name in dice.sample(kinds, len(kinds))][
        :faults
    ]
    schedule = [(streams / STREAMS_A_SECOND * n / faults, name) for n, name in enumerate(names)]

    with contextlib.ExitStack() as stack:
        rig = Rig(stack, topology)
        began = time.monotonic() + 1.5

        def inject(name):
            getattr(Faults(rig, dice), name)()
            with contextlib.suppress(redis.ConnectionError):
                rig.check_ttls()

        injecting = background(follow_schedule, began, schedule, inject)
        follow_schedule(began, jobs, rig.give)
        injecting.result()
        for task in rig.pauses:
            task.result()
        for worker in rig.workers:
            worker.stdin.close()
        problems = [f"a worker exited with {code}" for worker in rig.workers if (code := worker.wait(60))]
        rig.check_ttls()
        journal = [*rig.journal(), *rig.stored_streams()]

    problems += judge(journal, {job["id"] for *_, job in jobs if job["do"] == "delete"}, rig.losses)
    problems += [f"no TTL: {key}" for key in rig.without_ttl]
    endings = Counter(entry["ending"] for entry in journal if entry["kind"] == "transcript")
    endings["recoveries"] = sum(entry["kind"] == "attempt" and entry["number"] > 1 for entry in journal)
    report = f"seed {seed}: {streams} streams, {faults} faults, {dict(endings)}"
    if problems:
        report = "\n".join([report, *(f"{at:8.2f} s  {name}" for at, name in schedule), *problems])
    return problems, endings, report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--seed", 1), ("--streams", 500), ("--faults", 50)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--topology", choices=FAULTS, default="server")
    problems, _, report = run(**vars(parser.parse_args()))
    print(f"{report}\n{len(problems)} problems")
    sys.exit(bool(problems))
