"""The JavaScript clients, at the versions that tests/node/package.json pins."""

import fcntl
import json
import subprocess
from importlib.resources import files

from .processes import TESTS, program

FOLDER = TESTS / "node"
STATIC = files("resumable_sync") / "static/resumable_sync"


def modules():
    manifest, installed = FOLDER / "package.json", FOLDER / "node_modules/installed"
    with manifest.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # other test processes may want them too
        wanted = file.read()
        if not installed.exists() or installed.read_text() != wanted:
            subprocess.run(
                [program("npm"), "install", "--silent", "--no-package-lock"], cwd=FOLDER, check=True
            )
            installed.write_text(wanted)
    return installed.parent


def node(script, *arguments, given=None):
    """Runs a script of tests/node, with `given` as JSON on its input, and returns the JSON that it prints."""
    modules()
    command = [program("node", "nodejs"), FOLDER / script, *map(str, arguments)]
    done = subprocess.run(command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def follow_js():
    return (STATIC / "follow.js").read_text()


def with_follow(code, argument):
    """Calls the JavaScript function in `code`, which can use what follow.js exports."""
    return node("follow.mjs", given=[follow_js(), code, argument])
