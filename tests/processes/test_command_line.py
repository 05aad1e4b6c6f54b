import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from support.processes import free_port, running
from support.sources import Feeder, until_error

from resumable_sync import PublicError, StreamFailed

EVIL = "\x1b]0;title\x07\x9b"


@pytest.fixture
def command(server, prefix):
    return [sys.executable, "-m", "resumable_sync", "--url", server.url, "--key-prefix", prefix]


@pytest.fixture
def run(command):
    def run(*arguments):
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


def test_list_show_cancel_and_delete(connect, run):
    context = connect()
    until_error(context.resumable_stream(f"bad{EVIL}", Feeder("x" * 2500, PublicError(EVIL))), StreamFailed)
    context.start("running", Feeder())
    _, table, _ = run("list")
    header, *rows = table.splitlines()
    assert sorted(row[header.index("SIZE") :].split()[0] for row in rows) == ["0", "2.5k"]
    shown = run("show", f"bad{EVIL}")[1]
    assert "PublicError" in shown
    assert (table + shown).replace("\n", "").isprintable()
    assert json.loads(run("list", "bad", "--json")[1])["message"] == EVIL
    assert [run("cancel", "running")[0], run("cancel", "running")[0], run("delete", "running")[0]] == [
        0,
        1,
        0,
    ]
    assert run("show", "running") == (1, "", "resumable-sync: stream 'running' is unknown\n")


def test_a_save_that_failed_is_shown(connect, run):
    list(connect().resumable_stream("s", ["a"], on_end=lambda ending: 1 / 0))
    header, row = run("list")[1].splitlines()
    assert row[header.index("SAVED") :].startswith("no ")
    assert ["saved", "no"] in [line.split() for line in run("show", "s")[1].splitlines()]
    assert json.loads(run("show", "s", "--json")[1])["saved"] is False


def test_a_redis_that_is_down_is_one_line_without_the_password(run):
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    code, _, error = run("check", "--url", url)
    assert (code, error.count("\n")) == (3, 1)
    assert "hunter2" not in error + run("check", url)[2]


@pytest.mark.parametrize("arguments", [["list", "--key-prefix", ""], ["tail", "-n", "+2", "s"]])
def test_an_argument_that_would_be_misread_is_refused(run, arguments):
    code, _, error = run(*arguments)
    assert (code, error.count("\n")) == (2, 1)


def test_output_that_cannot_be_written_is_one_line(command):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*command, "check"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n"), "No space" in done.stderr) == (4, 1, True)


def test_check_warns_of_eviction(run, own_server):
    assert run("check", "--url", own_server.url) == (0, "Redis can serve streams.\n", "")
    own_server.client.config_set("maxmemory-policy", "volatile-lru")
    assert "volatile-lru" in run("check", "--url", own_server.url)[2]


@pytest.mark.parametrize(
    ("ending", "code"), [("done", 0), ("cancel", 1), ("ctrl-c", 130), ("closed pipe", 141)]
)
def test_tail_follows_and_ends_quietly(connect, command, ending, code):
    context, pipes = connect(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with context.writer("s") as writer:
        writer.write("one\ntwo\n")
        next(connect().resume_existing_stream("s"))
        with running([*command, "tail", "-n", "1", "-f", "s"], **pipes) as process:
            assert process.stdout.readline() == b"two\n"
            if ending == "closed pipe":
                process.stdout.close()
                writer.write("three\n")
            else:
                actions = {"done": writer.close, "cancel": lambda: context.cancel("s")}
                actions.get(ending, lambda: process.send_signal(signal.SIGINT))()
            assert process.wait(15) == code
            assert process.stderr.read().count(b"\n") == (ending == "cancel")


def test_a_terminal_gets_colours_and_no_other_escape_code(connect, command):
    list(connect().resumable_stream("s", [f"\x1b[31mred{EVIL}\n"]))
    screen, terminal = pty.openpty()
    subprocess.run([*command, "tail", "s"], stdout=terminal, check=True)
    assert os.read(screen, 1000) == b"\x1b[31mred\\x1b]0;title\\x07\\x9b\r\n\x1b[0m"
    os.close(screen), os.close(terminal)
