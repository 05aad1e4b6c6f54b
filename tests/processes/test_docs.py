"""Runs every Python snippet in the docs, a page to a process, and then uses what the page made."""

import re
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from support.docs import snippet, snippets
from support.processes import ROOT, free_port, program, running
from support.waiting import wait_until

import resumable_sync

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# Their snippets are projects' files, which tests/rows and tests/web/test_tutorials.py run.
RUN_ELSEWHERE = ["docs/rows.md", "docs/guide-agents.md", "docs/tutorial-django.md", "docs/tutorial-flask.md"]
TEXT_ID = "[0-9a-f]{12}"
BEFORE = {
    "docs/guide-job-log.md": "os.environ.update(CELERY_CONFIG_MODULE='apps.eager')",
    "docs/guide-chat.md": """
from support.model import model
running, sys.modules["chat"] = model(), sys.modules["__main__"]
os.environ.update(OPENAI_BASE_URL=running.__enter__().url, OPENAI_API_KEY="none")
""",
    "docs/celery.md": "os.environ.update(CELERY_CONFIG_MODULE='apps.eager')",
    "docs/django.md": """
import django
from django.conf import settings
settings.configure(
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    ROOT_URLCONF="__main__",
    ALLOWED_HOSTS=["testserver"],
)
django.setup()
""",
}
AFTER = {
    "README.md": """
client = app.test_client()
created = client.post("/answers", json={"question": "hi there"})
assert "data: there" in client.get("/answers/" + created.json["id"]).text
""",
    "docs/guide-chat.md": """
import pytest
with pytest.MonkeyPatch.context() as monkeypatch:
    test_an_answer_is_saved(monkeypatch)
assert len(list(streams.context.resumable_stream("tools", answer_with_tools("stand-in", "hi")))) == 3
with pytest.raises(StreamFailed):
    list(streams.context.resumable_stream("cut", answer("cut", "hi")))
from werkzeug.serving import make_server
from support.docs import snippet
from support.node import with_follow
threading.Thread(target=(server := make_server("127.0.0.1", 0, app)).serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.port}/messages/{next(iter(messages))}/stream"
code = "(url) => follow(url, {headers: {Authorization: 'a user'}})"
assert with_follow(code, url) == {"state": "done"}
""",
    "docs/guide-job-log.md": """
import contextlib, io
client = httpx.Client(transport=httpx.WSGITransport(web), base_url="http://test")
url = "/jobs/" + client.post("/jobs").json()["id"]
with contextlib.redirect_stdout(io.StringIO()) as printed:
    assert print_log(client, url) == "done"
assert printed.getvalue() == "<built>\\n"
""",
    "docs/guide-operations.md": """
import shlex, subprocess
from support.docs import snippet
with context.writer("user-7:42"), context.writer("user-70:1"):
    for line in snippet("docs/guide-operations.md", "resumable-sync check", "sh").splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        subprocess.run([sys.executable, "-m", "resumable_sync", *arguments], check=True, stdout=2)
erase(7)
assert [stream.stream_id for stream in context.list_streams()] == ["user-70:1"]
import flask, resumable_sync.http
list(logs.resumable_stream("a", ["kept"]))
app = flask.Flask("test")
app.get("/")(lambda: resumable_sync.http.respond(logs, flask.request.environ, "a"))
assert "data: kept" in app.test_client().get("/").text
""",
    "docs/guide-recovery.md": """
client = app.test_client()
def cut_short():
    yield "a"
    current_stream().hand_over()
for name in ("again", "on"):
    messages[name] = {"question": "a b", "state": "running", "attempt": 0}
    streams.context.start(name, cut_short, on_end=lambda _: 1 / 0)
    while streams.context.stats().producers: time.sleep(0.01)
sweep()
assert (messages["on"]["state"], messages["on"]["text"]) == ("lost", "a")
assert '"done"' in client.get("/messages/again").text and messages["again"]["text"] == "ab"
assert streams.context.recover("on", partial(answer_on, "on"), on_end=save)
assert "".join(streams.context.resume_existing_stream("on")).startswith("aabGoon")
name = client.post("/messages", json={"text": "a b"}).json["id"]
assert '"done"' in client.get(f"/messages/{name}").text
streams.context.delete(name)  # and then Redis is back at a time when the answer was lost
streams.context.start(name, cut_short, on_end=save)
assert '"lost"' in client.get(f"/messages/{name}").text and messages[name]["text"] == "ab"
import redis, rq
jobs = rq.Queue(connection=redis.Redis.from_url(os.environ["REDIS_URL"]))
jobs.enqueue("__main__.report", "job").perform()
assert streams.context.snapshot("job").text == "areport"
""",
    "docs/api.md": "assert context.stats().done == 2",
    "docs/flask.md": """
client = app.test_client()
client.post("/answers/a", json={"question": "hi"})
assert "data: hi" in client.get("/answers/a").text
assert client.post("/answers/a/stop").json == {"stopped": False}
""",
    "docs/celery.md": """
from support.docs import snippets
assert ["".join(context.resume_existing_stream(stream_id))] == snippets("docs/celery.md", "text")
""",
    "docs/http.md": """
body = application({"PATH_INFO": "/events/a"}, lambda status, headers: None)
assert b"data: Hello" in b"".join(body)
""",
    "docs/backends.md": """
handler({"id": "a", "question": "hi"}, None)
assert context.has_existing_stream("a") == "done"
""",
    "docs/django.md": """
import unittest
result = unittest.main(argv=["test"], exit=False).result
assert result.wasSuccessful() and result.testsRun == 1
""",
}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page) and page not in RUN_ELSEWHERE])
def test_snippets(page, child, own_server, tmp_path):
    setting = """
os.environ.update(UPSTASH_REDIS_REST_URL="http://127.0.0.1", UPSTASH_REDIS_REST_TOKEN="unused")
tokens = str.split
report_to, sys.stdout = sys.stdout, sys.stderr
"""
    code = [
        setting,
        BEFORE.get(page, ""),
        *snippets(page),
        AFTER[page],
        "print('true', file=report_to, flush=True)",
    ]
    assert child("\n".join(code), url=own_server.url, cwd=tmp_path).hear(90)


def test_the_sample_responses_are_real():
    port, text_ids = free_port(), {}  # the random id in the page, and the one in this run
    server = [sys.executable, "-m", "gunicorn", "--threads", "4", "--bind", f"127.0.0.1:{port}", "app"]

    def is_as_shown(sample):
        command, _, shown = sample.removeprefix("$ ").replace(":8000", f":{port}").partition("\n")
        command = re.sub(TEXT_ID, lambda found: text_ids[found[0]], command)
        arguments = [program("curl"), "--noproxy", "*", *shlex.split(command)[1:]]
        got = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
        text_ids.update(zip(re.findall(TEXT_ID, shown), re.findall(TEXT_ID, got), strict=False))
        shown, got = (re.sub(rf"{TEXT_ID}|Date: .*|retry: \d+", "?", text).strip() for text in (shown, got))
        return got == shown

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.py").write_text(snippet("docs/http.md", "# app.py"))
        with running(server, port=port, env={"REDIS_URL": "memory://"}, cwd=folder):
            samples = snippets("docs/http.md", "console")
            assert len(samples) == 5
            for sample in samples:
                wait_until(partial(is_as_shown, sample), 30)  # a poll may come before the first chunk


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]


def test_every_public_name_has_a_docstring(child):
    code = """
        import django, importlib, inspect
        from django.conf import settings
        settings.configure()
        django.setup()
        names = "", ".celery", ".django", ".flask", ".http", ".models", ".opentelemetry", ".sqlalchemy"
        modules = [importlib.import_module(f"resumable_sync{name}") for name in names]
        things = [getattr(module, name) for module in modules for name in module.__all__]
        classes = [each for each in things if inspect.isclass(each)]
        members = [member for each in classes for name, member in vars(each).items() if name[0] != "_"]
        members = [each.fget if isinstance(each, property) else each for each in members]
        functions = list(filter(inspect.isfunction, things + members))
        ours = [each for each in classes + functions if each.__module__.startswith("resumable_sync")]
        # A dataclass or a model with no docstring is given its signature as one.
        openings = {each: (each.__doc__ or "").partition("(")[0] for each in ours}
        say([each.__qualname__ for each, opening in openings.items() if opening in ("", each.__name__)])
    """
    assert child(code).hear(60) == []
    assert repr(resumable_sync.StreamFailed("17")) == """StreamFailed("stream '17' failed")"""
