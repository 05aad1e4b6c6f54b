import shutil
from pathlib import Path

import pytest
from chaos.checker import judge, judge_transcript
from chaos.run import FAULTS, Rig, run
from chaos.texts import text_of
from support.waiting import wait_until

import resumable_sync

pytestmark = pytest.mark.slow

LONG = [f"s/{n}" for n in range(99) if len(text_of(f"s/{n}")[0]) > 9 and not text_of(f"s/{n}")[1]]
GO_ON, LOG = {"do": "go on"}, "resumable-sync:{s}:log"


def stored(rig, stream_id, field):
    return rig.servers[0].client.hget(f"resumable-sync:{{{stream_id}}}:state", field)


def log_holds(rig, attempt):
    return f"{attempt}:" in str(rig.servers[0].client.xrange(LOG))


def a_recovery_that_differs(rig):
    rig.give(0, {"do": "begin", "id": "r", "hands over": 1, "after": 1})
    wait_until(lambda: stored(rig, "r", "state") == "lost")
    rig.give(1, {"do": "recover", "id": "r", "hands over": 0, "repeats": 0})


def a_save_that_fails(rig):
    rig.give(0, {"do": "start", "id": "s", "attempt": LONG[0], "saves": True, "save fails": 1})


def a_lost_message(rig):
    def lose_the_second_chunk(link, message):
        if b":01:" not in message[2]:
            return [message]
        rig.give(0, GO_ON)
        return []

    rig.proxies[0].on_message, client = lose_the_second_chunk, rig.servers[0].client
    listener = rig.stack.enter_context(client.pubsub())  # so that every chunk is published
    listener.subscribe(LOG)
    wait_until(lambda: client.pubsub_numsub(LOG) == [(LOG, 1)])
    rig.give(0, {"do": "write", "id": "s", "attempt": LONG[0], "saves": False, "pauses": [1, 2]})
    wait_until(lambda: log_holds(rig, LONG[0]))
    rig.proxies[0].on_command = (commands := []).extend
    rig.give(1, {"do": "follow", "id": "s", "reconnects": 0})
    wait_until(lambda: b"follow" in commands)  # which comes once it has subscribed
    rig.give(0, GO_ON)
    wait_until(lambda: stored(rig, "s", "state") == "done")


def a_producer_that_goes_on_after_a_takeover(rig):
    for n, action in enumerate(["write", "take over"]):
        rig.give(n, {"do": action, "id": "s", "attempt": LONG[n], "saves": False, "pauses": [1]})
        wait_until(lambda n=n: log_holds(rig, LONG[n]))
    rig.give(0, GO_ON)
    wait_until(lambda: stored(rig, "s", "state") == "done")
    rig.give(2, {"do": "follow", "id": "s"})
    rig.give(1, GO_ON)


# Each build has one safeguard cut out, by (file, the safeguard, what stands in its place). It comes with
# a case that needs the safeguard, and the problem that the checker must then find.
BROKEN_BUILDS = {
    "never replaces": (
        [("_producing/attempt.py", "if outcome.replaces:", "if False:")],
        a_recovery_that_differs,
        "two attempts",
    ),
    "every save counts": (
        [("_producing/on_end.py", "ending)) else None", "ending)) else ending.state")],
        a_save_that_fails,
        "not saved",
    ),
    "no gap repair": (
        [("_following/remote.py", "if start != self.end:", "if False:")],
        a_lost_message,
        "wrong text",
    ),
    "no fencing": (
        [
            ("_redis/lua/append.lua", "f[1] ~= owner", "not f[1]"),
            ("_redis/lua/claim.lua", "if not free and mode ~= 'restore' then", "if false then"),
        ],
        a_producer_that_goes_on_after_a_takeover,
        "wrong text",
    ),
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
def test_the_checker_catches_a_broken_build(build, tmp_path, stack):
    cuts, case, expected = BROKEN_BUILDS[build]
    package = shutil.copytree(Path(resumable_sync.__file__).parent, tmp_path / "resumable_sync")
    for name, safeguard, nothing in cuts:
        text = (package / name).read_text()
        assert text.count(safeguard) == 1
        (package / name).write_text(text.replace(safeguard, nothing))
    case(rig := Rig(stack, "server", tmp_path))
    for worker in rig.workers:
        worker.stdin.close()
        worker.wait(60)
    problems = judge([*rig.journal(), *rig.stored_streams()], set(), [])
    assert any(problem.startswith(expected) for problem in problems), problems


def test_the_checker_catches_a_silent_short_end():
    attempt = next(name for n in range(99) if len(text_of(name := f"s/{n}")[0]) > 1)
    short = {"id": "s", "chunks": text_of(attempt)[0][:-1]}
    assert judge_transcript({**short, "ending": "clean"}) == "silent short end"
    assert judge_transcript({**short, "ending": "ProducerLost"}) is None
