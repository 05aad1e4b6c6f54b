"""Web servers in processes of their own, and a client for the apps in tests/apps."""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import sysconfig
import tempfile
import time
import uuid
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import httpx
from httpx_sse import EventSource

import resumable_sync

from .docs import snippet
from .processes import TESTS, free_port, missing, program, running
from .waiting import wait_until

GUNICORN = "gunicorn --no-control-socket -b 127.0.0.1:{port}"
UWSGI = "uwsgi --http-socket 127.0.0.1:{port} --master --die-on-term --module apps.{app}:app"
SERVERS = {
    "wsgiref": "apps.plain {app} {port}",
    "gevent": GUNICORN + " -k gevent apps.{app}:app",
    "gthread": GUNICORN + " --threads 4 apps.{app}:app",
    "sync": GUNICORN + " apps.{app}:app",
    "waitress": "waitress --listen 127.0.0.1:{port} apps.{app}:app",
    "flask run": "flask --app apps.{app} run --port {port}",
    "runserver": "apps.{app} runserver --noreload 127.0.0.1:{port}",
    "uwsgi": UWSGI + " --threads 4",
    "uwsgi gevent": UWSGI + " --gevent 100 --gevent-monkey-patch",
    "gunicorn asgi": GUNICORN + " -k asgi apps.{app}:asgi",
    "uvicorn": "uvicorn --port {port} --lifespan off apps.{app}:asgi",
    "uvicorn wsgi": "uvicorn --port {port} --interface wsgi apps.{app}:app",
    "WsgiToAsgi": "uvicorn --port {port} --lifespan off apps.{app}:asgi",
    "granian": "granian --port {port} --interface wsgi --blocking-threads 4 apps.{app}:app",
    "hypercorn": "hypercorn --bind 127.0.0.1:{port} --workers 0 wsgi:apps.{app}:app",
    "uwsgi one thread": UWSGI,
    "mod_wsgi": "apache2",
}


class Steering:
    """The test's end of `apps.steered.source`."""

    def __init__(self, control, stream_id=None):
        self._control = control
        self.id = stream_id or uuid.uuid4().hex

    def send(self, *orders):
        self._control.rpush(f"orders:{self.id}", *map(json.dumps, orders))

    def notes(self):
        return self._control.lrange(f"notes:{self.id}", 0, -1)

    def wait_for(self, note, times=1):
        wait_until(lambda: self.notes().count(note) >= times, 30)


@contextlib.contextmanager
def site(redis, app, server="wsgiref", *arguments, url=None, env=None):
    """Yields an HTTP client for the site; `.process` is its server, `.log()` that one's errors."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder).resolve() / "test.sqlite3"
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.execute("create table visits (id text)")
        env = {
            "REDIS_URL": url or redis.url,
            "CONTROL_URL": redis.url,
            "DATABASE": str(database),
            **(env or {}),
        }
        name, *rest = SERVERS[server].format(app=app, port=port).split()
        uwsgi = [Path(sys.executable).with_name(name), "--home", sys.prefix]
        command = [*(uwsgi if name == "uwsgi" else [sys.executable, "-m", name]), *rest, *arguments]
        command = _apache(Path(folder), app, port) if name == "apache2" else command
        log = Path(folder, "log")
        with (
            _shown_at_the_end(log) as output,
            running(command, port=port, env=env, stderr=output) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
        ):
            client.process, client.database, client.kind = process, database, server
            client.log = partial(log.read_text, errors="replace")
            yield client


def _apache(folder, app, port):
    """Debian's Apache and mod_wsgi, which runs Debian's Python on this environment's packages."""
    modules = Path("/usr/lib/apache2/modules")
    if not (modules / f"mod_wsgi.so-{sysconfig.get_python_version()}").exists():
        missing("mod_wsgi for this Python", "on Debian: apt-get install apache2 libapache2-mod-wsgi-py3")
    # Apache refuses to run as root, and its user may be unable to reach the checkout.
    folder.chmod(0o755)
    for package in (Path(resumable_sync.__file__).parent, TESTS / "apps"):
        shutil.copytree(package, folder / package.name)
    needed = "blinker click flask hiredis itsdangerous jinja2 markupsafe redis werkzeug asgiref"
    for name in needed.split():
        shutil.copytree(Path(find_spec(name).origin).parent, folder / name)
    (folder / "async_timeout.py").write_text(
        "timeout = None"
    )  # redis-py imports it on Python 3.11.2 and older
    (folder / "app.wsgi").write_text(f"from apps.{app} import app as application")
    loads = {"mpm_event": "mod_mpm_event", "authz_core": "mod_authz_core", "wsgi": "mod_wsgi"}
    lines = [f"LoadModule {name}_module {modules}/{file}.so" for name, file in loads.items()]
    lines += ["User www-data", "Group www-data"] if os.geteuid() == 0 else []
    (folder / "conf").write_text(
        "\n".join(lines)
        + f"""
        ServerName localhost
        Listen 127.0.0.1:{port}
        PidFile {folder}/pid
        ErrorLog {folder}/log
        WSGISocketPrefix {folder}/wsgi
        WSGIDaemonProcess app threads=4 request-timeout=1 python-path={folder}
        WSGIScriptAlias / {folder}/app.wsgi process-group=app application-group=%{{GLOBAL}}
        """
    )
    apache = [program("apache2"), "-d", folder, "-f", folder / "conf", "-DFOREGROUND"]
    return ["setsid", "env", "PATH=/usr/bin", "PYTHONPATH=", *apache]  # it signals its whole process group


@contextlib.contextmanager
def _shown_at_the_end(log):
    with log.open("ab") as output:
        try:
            yield output
        finally:
            sys.stderr.write(log.read_text(errors="replace"))


@contextlib.contextmanager
def nginx(*upstream_ports, read_timeout=60):
    """Debian's nginx with the documented location block, and its default buffering."""
    port, servers = free_port(), "".join(f"server 127.0.0.1:{upstream};" for upstream in upstream_ports)
    with tempfile.TemporaryDirectory() as folder:
        paths = "".join(
            f"{name}_temp_path {folder}/{name};"
            for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        Path(folder, "conf").write_text(f"""
            daemon off; pid {folder}/pid; events {{}}
            http {{
                {paths} access_log off; proxy_read_timeout {read_timeout}s; gzip on; gzip_types *;
                upstream app {{ {servers} }}
                server {{ listen 127.0.0.1:{port}; {snippet("docs/production.md", "proxy_pass", "nginx")} }}
            }}""")
        with running([program("nginx"), "-e", "stderr", "-c", f"{folder}/conf"], port=port) as process:
            yield f"http://127.0.0.1:{port}", process


def events(response):
    return EventSource(response).iter_sse()


def pairs(response):
    return [(event.event, event.data) for event in events(response)]


def end(state):
    return "end", f'{{"state": "{state}"}}'


def read_as_a_browser(web, path, seen=None):
    """Reconnects as an EventSource does, until `end`. Returns the text and that event's data."""
    seen, last_id, wait = [] if seen is None else seen, "", 0.1
    while True:
        headers = {"Accept": "text/event-stream", "Last-Event-ID": last_id, "Connection": "close"}
        with contextlib.suppress(httpx.TransportError), web.stream("GET", path, headers=headers) as response:
            for event in events(response.raise_for_status()):
                last_id, wait = event.id or last_id, event.retry / 1000 if event.retry else wait
                seen.append(event)
                if event.event == "end":
                    start = max((n + 1 for n, each in enumerate(seen) if each.event == "reset"), default=0)
                    return "".join(each.data for each in seen[start:-1]), json.loads(event.data)
        time.sleep(wait)
