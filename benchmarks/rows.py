"""Answers as rows, on one gunicorn worker and PostgreSQL, against plain views of the same app."""

import contextlib
import json
import statistics
import time
from functools import partial
from http.client import HTTPConnection

import psycopg

from .harness import compare, cpu_seconds, family_cpu_seconds, only_child, postgres_server, redis_server
from .web import gunicorn

APPS = {f"django, {kind}": ("django", kind) for kind in ("closed", "kept", "pooled")} | {
    "flask": ("flask", "")
}
AT_SCALE = {name: APPS[name] for name in ("django, kept", "flask")}


class Site:
    """A user who is logged in."""

    def __init__(self, stack, framework, connections):
        url, self.redis, self._redis_process = stack.enter_context(redis_server())
        database_port, self._postgres = stack.enter_context(postgres_server())
        env = {"DATABASE_PORT": str(database_port), "CONNECTIONS": connections}
        self._port, master = stack.enter_context(gunicorn(framework, "sync", url, "rows_app", **env))
        self._worker, self._headers = only_child(master), {"Accept": "text/event-stream"}
        self._headers["Cookie"] = self.open("/log-in/").getheader("Set-Cookie").partition(";")[0]
        address = f"host=127.0.0.1 port={database_port} user=postgres"
        self.sql = stack.enter_context(psycopg.connect(address, autocommit=True)).execute

    def open(self, path, **headers):
        connection = HTTPConnection("127.0.0.1", self._port)
        connection.request("GET", path, headers=self._headers | headers)
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(f"{path} answered {response.status}")
        return response

    def get(self, path):
        return self.open(path).read().decode()

    def start_and_wait(self):
        """Returns the follow route of an answer that has one chunk, and then stays silent."""
        path = self.get("/start/?question=wait")
        while "<0>" not in self.get(path):
            time.sleep(0.05)
        return path

    def add_ended_rows(self, count, user_id):
        self.sql(
            """insert into message (user_id, question, stream_id, stream_state, stream_text, stream_ended_at)
            select %s, 'a question', md5(random()::text), 'done', repeat('a word ', 30), n
            from generate_series(1, %s) n""",
            [user_id, count],
        )
        self.sql("analyze message")

    def cpu_ms(self, path, times):
        def spent():
            ours = cpu_seconds(self._worker) + cpu_seconds(self._redis_process.pid)
            return ours + family_cpu_seconds(self._postgres.pid)

        before = spent()
        for _ in range(times):
            self.get(path)
        return (spent() - before) / times * 1e3

    def median_ms(self, path, times=100):
        def once():
            started = time.monotonic()
            self.get(path)
            return time.monotonic() - started

        return statistics.median(once() for _ in range(times)) * 1e3

    def first_chunk_ms(self, path):
        started, text = time.monotonic(), b""
        response = self.open(path, Accept="*/*")
        while b"<0>" not in text:
            if not (piece := response.read1()):
                raise RuntimeError("a client got no text")
            text += piece
        took = time.monotonic() - started
        response.read()
        return took * 1e3

    def queries_of(self, path):
        self.get("/queries/")
        self.get(path)
        return json.loads(self.get("/queries/"))


def poll_lap(site, polls=300):
    path = site.start_and_wait()
    paths = {"ours": f"{path}?describe=1", "plain": f"/plain{path}"}
    laps = [{name: site.cpu_ms(path, polls // 3) for name, path in paths.items()} for _ in range(4)][1:]
    ours, plain = (statistics.mean(lap[name] for lap in laps) for name in paths)
    queries = [sql for sql in site.queries_of(paths["ours"]) if "message" in sql]
    loads_text = sum('stream_text"' in sql or "stream_text," in sql for sql in queries)
    return {
        "cpu_ms": ours,
        "plain_ms": plain,
        "ratio": ours / plain,
        "queries": len(queries),
        "with_text": loads_text,
    }


def start_lap(site, starts=60):
    paths = "/start/?question=hi", "/plain-start/?question=hi"
    ours, plain = (
        statistics.median([site.first_chunk_ms(path) for _ in range(starts)][10:]) for path in paths
    )
    return {"first_ms": ours, "plain_ms": plain, "ratio": ours / plain}


def list_lap(site, rows=1_000_000):
    """A hundredth of the rows are this user's, and one is unfinished."""
    site.start_and_wait()
    figures = {}
    for name, count in (("small", 1000), ("large", rows - 1000)):
        site.add_ended_rows(count // 100, user_id=1)
        site.add_ended_rows(count - count // 100, user_id=2)
        site.sql("checkpoint")
        figures[name] = site.median_ms("/streams/"), site.median_ms("/look/")
    (small_list, small_look), (large_list, large_look) = figures.values()
    return {
        "list_ms": large_list,
        "list_ratio": large_list / small_list,
        "look_ms": large_look,
        "look_ratio": large_look / small_look,
    }


def page_lap(site, rows=200):
    site.add_ended_rows(rows, user_id=1)
    site.start_and_wait()
    figures = {"page_ms": site.median_ms("/page/ours", 30), "plain_ms": site.median_ms("/page/plain", 30)}
    calls = []
    for _ in range(5):  # a renewal of the running answer's lease may fall into one of these
        site.redis.config_resetstat()
        site.get("/page/ours")
        calls.append(site.redis.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"])
    return figures | {"redis_calls": statistics.median(calls)}


def _run(title, lap, apps, options):
    def on_a_site(*app):
        with contextlib.ExitStack() as stack:
            return lap(Site(stack, *app), **options.changes)

    return compare(title, {name: partial(on_a_site, *app) for name, app in apps.items()}, options.laps)


poll = partial(_run, "a poll of a row, against a view that checks the login and loads it", poll_lap, APPS)
start = partial(
    _run, "a start with a lane and a limit, against an insert and a plain stream", start_lap, APPS
)
listing = partial(_run, "a million rows, against a thousand", list_lap, AT_SCALE)
page = partial(_run, "a page of ended rows and one that is running", page_lap, AT_SCALE)
