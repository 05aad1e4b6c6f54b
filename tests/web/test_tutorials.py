"""Follows each tutorial, and README's app, as a reader would: in an empty folder, with a browser."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.docs import snippet
from support.model import openai_part
from support.node import modules
from support.processes import ROOT, free_port, listening, program, running
from support.waiting import wait_until

SERVERS = {
    "python manage.py runserver": "127.0.0.1:{}",
    "flask run": "--port {}",
    "gunicorn": "-b 127.0.0.1:{}",
}


class Model(BaseHTTPRequestHandler):
    """Repeats the questions. It holds the end of a story back until `may_finish` is set."""

    def do_POST(self):
        turns = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        asked = [turn["content"] for turn in turns if turn["role"] == "user"]
        self.send_response(200)
        self.end_headers()
        is_story = "story" in asked[-1]
        text = f"Story {next(self.server.stories)}" if is_story else " / ".join(asked[-2:])
        with contextlib.suppress(OSError):  # the worker has been killed
            self.wfile.write(openai_part(text).encode())
            if is_story:
                self.server.may_finish.wait(120)
            self.wfile.write(openai_part(".", "stop").encode())


class Reader:
    """Does what a tutorial says, one numbered step at a time."""

    def __init__(self, stack, name, folder, env):
        self.steps = re.split(r"^## \d\. ", (ROOT / f"docs/tutorial-{name}.md").read_text(), flags=re.M)
        self.folder, self.port, self.server = folder, free_port(), stack.enter_context(contextlib.ExitStack())
        self.env = {**os.environ, **env, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def do(self, step):
        """Writes the step's files and runs its commands. Returns the blocks that the reader should see."""
        printed, expected = "", []
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", self.steps[step], re.S | re.M):
            if language == "text":
                expected.append(code.strip())
            elif language != "sh":
                at_the_end, name = re.match(r"\{?# (at the end of )?(\S+)", code).groups()
                with (self.folder / name).open("a" if at_the_end else "w") as file:
                    file.write(code)
            else:
                printed += "".join(self.run(line) for line in code.splitlines() if "kill" not in line)
        return printed, expected

    def run(self, line):
        if line.startswith(("python3 -m venv", ". .venv", "pip install", "export REDIS_URL")):
            return ""  # the test's own environment has the packages, and its own Redis
        if line.startswith("npm install"):
            (self.folder / "node_modules").symlink_to(modules())
        elif line.startswith("export "):
            self.env.update(each.split("=") for each in line.split()[1:])
        elif address := next((option for start, option in SERVERS.items() if line.startswith(start)), None):
            self.server_line = f"exec {line} {address.format(self.port)}"
            self.restart()
        else:
            return subprocess.check_output(line, shell=True, text=True, env=self.env, cwd=self.folder)
        return ""

    def restart(self):
        self.server.close()
        wait_until(lambda: not listening(self.port), 30)
        command = ["sh", "-c", self.server_line]
        self.server.enter_context(running(command, port=self.port, env=self.env, cwd=self.folder))


def ask(page, question):
    count = page.locator("resumable-stream").count()
    page.fill("[name=question]", question)
    with page.expect_navigation():
        page.click("text=Ask >> nth=-1")
    return page.locator("resumable-stream").nth(count)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", ["django", "flask"])
def test_a_tutorial(name, stack, own_server, tmp_path, page):
    program("pkill", "procps")
    model = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Model))
    model.stories, model.may_finish = itertools.count(1), threading.Event()
    threading.Thread(target=model.serve_forever, daemon=True).start()
    stack.callback(model.shutdown)
    stack.callback(model.may_finish.set)
    env = {"REDIS_URL": own_server.url, "OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}"}
    reader = Reader(stack, name, tmp_path, env)
    home = f"http://127.0.0.1:{reader.port}/"

    for step in (1, 2):
        printed, [expected] = reader.do(step)
        assert all(line in printed for line in expected.splitlines())

    _, [counting] = reader.do(3)
    page.goto(home)
    if name == "django":
        page.fill("[name=username]", "me")
        page.fill("[name=password]", "secret")
        page.click("[type=submit]")
        page.wait_for_url(home)
    expect(answer := ask(page, "Hello")).to_contain_text(counting)
    page.reload()
    expect(answer).to_have_text(f"You asked: Hello {' '.join(map(str, range(1, 31)))}")
    expect(answer).to_have_attribute("state", "done")

    _, [stopped] = reader.do(4)
    # A development server notices a changed file by itself, but nothing tells us when it has.
    reader.restart()
    page.reload()
    expect(answer := ask(page, "Hello")).to_contain_text(stopped.removesuffix(" (stopped)"))
    page.click("button:text('Stop'):visible")
    expect(answer).to_have_attribute("state", "cancelled")
    assert answer.evaluate("(element) => getComputedStyle(element, '::after').content") == '" (stopped)"'
    expect(page.locator("button:text('Stop'):visible")).to_have_count(0)

    reader.server.close()
    reader.do(5)
    expect(answer := ask(page, "My name is Ada")).to_have_text("My name is Ada.")
    expect(answer).to_have_attribute("state", "done")

    reader.server.close()
    reader.do(6)
    reader.restart()
    expect(answer := ask(page, "What is my name?")).to_have_text("My name is Ada / What is my name?.")
    expect(answer).to_have_attribute("state", "done")

    reader.do(7)
    expect(answer := ask(page, "A story")).to_have_text("Story 1")
    reader.run(snippet(f"docs/tutorial-{name}.md", "kill -HUP", "sh"))
    second = page.request.post(home, form=dict(page.evaluate("[...new FormData(document.forms[0])]")))
    assert second.text() in reader.steps[3]  # it is told to wait
    model.may_finish.set()
    expect(answer).to_have_attribute("state", "done")
    expect(answer).to_have_text("Story 1.")

    model.may_finish.clear()
    expect(answer := ask(page, "Another story")).to_have_text("Story 2")
    reader.run(snippet(f"docs/tutorial-{name}.md", "pkill", "sh"))
    model.may_finish.set()
    expect(answer).to_have_text("Story 3.", timeout=90_000)
    expect(answer).to_have_attribute("state", "done")

    reader.server.close()
    reader.do(8)
    expect(ask(page, "Say **this**").locator("strong")).to_have_text("this")


def test_the_app_in_readme(tmp_path, page):
    (tmp_path / "app.py").write_text(snippet("README.md", "# app.py"))
    command = [sys.executable, "-m", "flask", "run", "--port", port := free_port()]
    with running(command, port=port, env={"REDIS_URL": "memory://"}, cwd=tmp_path):
        page.goto(f"http://127.0.0.1:{port}")
        expect(answer := ask(page, "Hi")).to_contain_text("You asked")
        page.reload()
        expect(answer).to_have_text("You asked: Hi. Reload the page while I go on.")
        expect(answer).to_have_attribute("state", "done")
