import shutil
from pathlib import Path

import pytest
from chaos.checker import judge_transcript
from chaos.run import FAULTS, run
from chaos.texts import text_of

import resumable_sync

pytestmark = pytest.mark.slow

# Each build has one safeguard cut out: (file, the safeguard, what stands in its place).
BROKEN_BUILDS = {
    "never replaces": [("_producing/drain.py", "if outcome.replaces:", "if False:")],
    "every save counts": [("_producing/ending.py", "ending)) else None", "ending)) else ending.state")],
    "no gap repair": [("_following/remote.py", "if start != self.end:", "if False:")],
    "no fencing": [
        ("_redis/lua/append.lua", "f[1] ~= owner", "not f[1]"),
        ("_redis/lua/claim.lua", "if not free and mode ~= 'restore' then", "if false then"),
    ],
}


@pytest.mark.parametrize("topology", FAULTS)
def test_a_short_run_with_every_fault_breaks_no_guarantee(topology):
    problems, endings, report = run(seed=1, streams=500, faults=2 * len(FAULTS[topology]), topology=topology)
    assert not problems, report
    assert endings["clean"] > 100, report  # errors alone would pass too


def test_recoveries_hold_while_workers_are_killed_and_paused():
    """With no data lost in Redis, none of the checks on recoveries is excused."""
    kinds = ["kill_a_worker", "pause_a_worker", "kill_connections", "drop_replies", "lose_messages"]
    problems, endings, report = run(seed=3, streams=300, faults=15, kinds=kinds)
    assert not problems, report
    assert endings["recoveries"] > 50, report


@pytest.mark.parametrize("build", BROKEN_BUILDS)
def test_the_checker_catches_a_broken_build(build, tmp_path):
    package = shutil.copytree(Path(resumable_sync.__file__).parent, tmp_path / "resumable_sync")
    for name, safeguard, nothing in BROKEN_BUILDS[build]:
        text = (package / name).read_text()
        assert text.count(safeguard) == 1
        (package / name).write_text(text.replace(safeguard, nothing))
    problems, _, report = run(seed=2, streams=150, faults=12, kinds=["lose_messages"], package=tmp_path)
    expected = {"every save counts": "not saved", "never replaces": "two attempts"}.get(build, "wrong text")
    assert any(problem.startswith(expected) for problem in problems), report


def test_the_checker_catches_a_silent_short_end():
    attempt = next(name for n in range(99) if len(text_of(name := f"s/{n}")[0]) > 1)
    short = {"id": "s", "chunks": text_of(attempt)[0][:-1]}
    assert judge_transcript({**short, "ending": "clean"}) == "silent short end"
    assert judge_transcript({**short, "ending": "ProducerLost"}) is None
