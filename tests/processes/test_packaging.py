import shutil
import subprocess
import sys

import pytest
from support.processes import ROOT, program

JOB = """
import importlib.resources, sys, resumable_sync
assert resumable_sync.__file__.startswith(sys.prefix)
assert (importlib.resources.files("resumable_sync") / "py.typed").is_file()
assert (importlib.resources.files("resumable_sync") / "static/resumable_sync/follow.js").is_file()
context = resumable_sync.ResumableStreamContext(sys.argv[1], key_prefix=sys.argv[2])
list(context.resumable_stream("s", ["a", "b"]))
print(*context.resume_existing_stream("s", 1))
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(way, tmp_path, server, prefix):
    def run(*command, cwd=tmp_path):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    git, copy, python = program("git"), tmp_path / "copy", tmp_path / "venv/bin/python"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "node_modules"))
    run(sys.executable, "-m", "venv", "venv")
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", copy)
        [package] = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
            run(git, *command, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(python, "-m", "pip", "install", "-q", package)
    assert run(python, "-I", "-c", JOB, server.url, prefix) == "b\n"
