"""Databases, and a project of tests/apps/rows_*.py on gunicorn."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import uuid

import httpx
import pytest
import sqlalchemy as sa

from resumable_sync import ResumableStreamContext

from . import servers
from .processes import TESTS, running
from .waiting import wait_until
from .web import Steering, read_as_a_browser, site

FRAMEWORKS = ["django", "flask"]
DATABASES = ["postgres", "mariadb", "sqlite"]
FINAL = ("done", "failed", "cancelled", "lost")


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as port:
        yield f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres"


@pytest.fixture(scope="session")
def mariadb():
    with servers.mariadb() as port:
        yield f"mysql+pymysql://root@127.0.0.1:{port}/mysql"


@pytest.fixture(scope="session")
def sqlite(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/"


def new_database(server_url):
    name = f"test_{uuid.uuid4().hex}"
    if server_url.startswith("sqlite"):
        return server_url + name
    with sa.create_engine(server_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as admin:
        admin.exec_driver_sql(f"create database {name}")
    return f"{server_url.rpartition('/')[0]}/{name}"


class Project:
    """`control` steers the sources. The streams are in it too, unless `REDIS_URL` is given."""

    def __init__(self, stack, framework, server_url, control, **env):
        self.stack, self.framework, self.control, self.app = stack, framework, control, f"rows_{framework}"
        self.database_url = new_database(server_url)
        self.env = {"DATABASE_URL": self.database_url, "CONTROL_URL": control.url, "REDIS_URL": control.url}
        self.env |= {"QUEUE": uuid.uuid4().hex, "PYTHONPATH": str(TESTS), **env}
        self.engine = sa.create_engine(self.database_url, pool_pre_ping=True)
        stack.callback(self.engine.dispose)
        self.run(f"apps.{self.app}", "create")

    def run(self, *arguments):
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(
            command, env=os.environ | self.env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def start(self, *arguments):
        return self.stack.enter_context(running([sys.executable, "-m", *arguments], env=self.env))

    def recover_streams(self):
        if self.framework == "django":
            return self.run("apps.rows_django", "recover_streams")
        return self.run("flask", "--app", "apps.rows_flask", "recover-streams")

    def serve(self, server="gthread", *arguments, **env):
        arguments = arguments or (["--threads", "30"] if server == "gthread" else [])
        web = self.stack.enter_context(site(self.control, self.app, server, *arguments, env=self.env | env))
        web.headers.update({"X-Visitor": uuid.uuid4().hex, "Accept-Language": "de", "Connection": "close"})
        return web

    def ask(self, web, *orders, path="/ask", name=None, **query):
        """Returns the steering of the new row's source, with the `response` and what that holds."""
        source = Steering(self.control.client, name)
        if orders:
            source.send(*orders)
        source.response = web.post(path, params={"question": source.id, **query})
        body = source.response.json() if source.response.headers["content-type"].endswith("json") else {}
        source.pk, source.url, source.pid = body.get("id"), body.get("url"), body.get("pid")
        source.status = source.response.status_code
        return source

    def rows(self, where="1 = 1", **values):
        with self.engine.connect() as connection:
            return connection.execute(sa.text(f"select * from message where {where}"), values).all()

    def row(self, source):
        return next(iter(self.rows("question = :name", name=source.id)), None)

    def wait_for_end(self, source, web=None):
        """With `web`, a stranger keeps asking the site for a page that it does not have."""

        def ended():
            with contextlib.suppress(httpx.TransportError):
                web and web.get("/nothing")
            return (row := self.row(source)).stream_state in FINAL and row

        row = wait_until(ended, 60, interval=0.1)
        assert (row.stream_lane, row.stream_slot) == (None, None)
        return row.stream_state, row.stream_text

    def wait_for_text(self, source, text):
        """Until Redis has stored it."""
        with ResumableStreamContext(self.env["REDIS_URL"]) as context:
            wait_until(lambda: context.snapshot(source.url.rpartition("/")[2]).text == text)


def read(web, url):
    """The text of a `json` row, and its end, as a browser gets them."""
    _, end = read_as_a_browser(web, url, seen := [])
    start = max((n + 1 for n, each in enumerate(seen) if each.event == "reset"), default=0)
    return "".join(json.loads(each.data) for each in seen[start:-1] if each.data), end


# For a process that has a `Message` on that table, `get(pk)`, `follow(row, query)` and `recover_streams()`.
CHECK_RELEASED_TABLE = """
    import pytest
    rest = follow(get(1), "lastEventId=0123456789ab.1")
    assert 'data: "bc"' in rest and '{"state": "failed", "message": "Sorry."}' in rest and "reset" not in rest
    pytest.raises(LaneBusy, Message().start_stream, lane="a")
    pytest.raises(LimitExceeded, Message().start_stream, owner="a", limit=1)
    recover_streams()
    assert (get(2).stream_state, get(2).stream_text) == ("lost", "abc")
    say("opened")
"""


def released_table(folder):
    with contextlib.closing(sqlite3.connect(path := folder / "released.sqlite3")) as connection:
        connection.executescript((TESTS / "rows/table_of_release_0_4.sql").read_text())
    return path
