"""A seeded run of answers as rows among random faults: cd tests && python -m chaos.rows --seconds 300"""

import argparse
import contextlib
import random
import sys
import time
from collections import Counter

import httpx
import psutil
from support import servers
from support.processes import kill_tree
from support.rows import FINAL, FRAMEWORKS, Project, read
from support.waiting import background, wait_until

LANES = 8
STEPS_A_SECOND = 12


def judge_text(text, state):
    """Each attempt yields forty numbered words that name it."""
    name = text.partition(":")[0]
    words = [f"{name}:{n} " for n in range(40)]
    if text != "".join(words[: text.count(" ")]):
        return "it is not what one attempt yielded"
    return "it is done and short" if state == "done" and text != "".join(words) else None


class Run:
    def __init__(self, stack, framework, postgres, dice):
        self.dice, self.sources, self.tasks, self.finals, self.problems = dice, [], [], {}, []
        control, self.redis = (stack.enter_context(servers.Server()) for _ in "12")
        settings = {"REDIS_URL": self.redis.url, "LEASE": "1.5", "SWEEP_INTERVAL": "1"}
        self.project = Project(stack, framework, postgres, control, **settings)
        self.sites = [
            self.project.serve("gevent"),
            self.project.serve("gthread", "--threads", "40", "--preload"),
        ]
        for web in self.sites:
            web.headers["X-Visitor"] = "one"
            web.get("/streams/")

    def step(self, n):
        dice, web = self.dice, self.dice.choice(self.sites)
        source = dice.choice(self.sources[-8:] or [None])
        action = dice.choices(
            ["ask", "read", "stop", "again", "delete", "kill", "restart"], [40, 20, 8, 8, 3, 3, 1]
        )[0]
        if action == "kill":
            for worker in psutil.Process(web.process.pid).children():
                dice.choice([worker.kill, worker.terminate])()
        elif action == "restart":
            self.restart_redis()
        elif action == "ask" or not source:
            query = {"lane": dice.randrange(LANES), "owner": "one", "limit": LANES - 1}
            self.soon(self.ask, web, f"count {n}", query | ({"recovers": 1} if dice.random() < 0.6 else {}))
        elif action == "read":
            self.soon(self.read, web, source)
        else:
            self.soon(
                web.post, f"{source.url}/stop" if action == "stop" else f"/messages/{source.pk}/{action}"
            )
        self.check_rows()

    def soon(self, work, *arguments):
        def call():
            with contextlib.suppress(httpx.HTTPError):  # its worker was killed, or its row has gone
                work(*arguments)

        self.tasks.append(background(call))

    def ask(self, web, name, query):
        if (source := self.project.ask(web, name=name, **query)).status == 201:
            self.sources.append(source)

    def read(self, web, source):
        text, end = read(web, source.url)
        if problem := judge_text(text, end["state"]):
            self.problems.append(f"a reader of {source.id}: {problem}: {text!r}")

    def restart_redis(self):
        how = self.dice.choice(["with its data", "empty", "from an older snapshot"])
        if how == "from an older snapshot" and (self.redis.folder / "dump.rdb").exists():
            kill_tree(self.redis.process)
        else:
            self.redis.stop(keep_data=how != "empty")
        self.redis.start()

    def check_rows(self):
        for row in (rows := self.project.rows()):
            if row.stream_state in FINAL or row.stream_id in self.finals:
                ending = row.stream_state, row.stream_text
                if self.finals.setdefault(row.stream_id, ending) != ending:
                    self.problems.append(f"a final row has changed: {row}")
        return rows

    def all_have_ended(self):
        for web in self.sites:
            with contextlib.suppress(httpx.HTTPError):
                web.get("/nothing")
        return all(task.done() for task in self.tasks) and all(
            row.stream_state in FINAL for row in self.check_rows()
        )


def run(seed, seconds, framework, postgres):
    """Returns the problems, and how the rows ended."""
    with contextlib.ExitStack() as stack:
        chaos = Run(stack, framework, postgres, random.Random(seed))
        for n in range(seconds * STEPS_A_SECOND):
            chaos.step(n)
            time.sleep(1 / STEPS_A_SECOND)
        wait_until(chaos.all_have_ended, 60, interval=0.2)
        for task in chaos.tasks:
            task.result()
        for row in (rows := chaos.check_rows()):
            problem = judge_text(row.stream_text, row.stream_state)
            if row.stream_lane or row.stream_slot:
                problem = "it holds its lane or slot"
            elif not row.endings.endswith(f"{row.stream_state}:nothing;"):
                problem = "stream_ended was not told of it"
            chaos.problems += [f"{problem}: {row}"] if problem else []
    return chaos.problems, Counter(row.stream_state for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--framework", choices=FRAMEWORKS, default="django")
    with servers.postgres() as port:
        url = f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres"
        problems, endings = run(**vars(parser.parse_args()), postgres=url)
    print(*problems, f"{dict(endings)}\n{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))
