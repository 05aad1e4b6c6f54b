"""The code of earlier releases, from git."""

import io
import subprocess
import tarfile

from .processes import ROOT, missing, program

RELEASES = {"0.1.0": "2875295", "0.2.0": "dd0675f", "0.3.0": "1b6e41c"}


def unpack(release, folder):
    """Returns a folder to put on PYTHONPATH."""
    command = [program("git"), "archive", RELEASES[release], "resumable_sync"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"release {release}", "clone the repository with its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
