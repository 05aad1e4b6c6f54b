import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from resumable_sync._process import runtime, throttle
from resumable_sync._process.pacer import Pacer


@pytest.fixture
def paused(monkeypatch):
    """Lets each source yield once, at the time `now`, and returns how many were paused."""
    pacer = Pacer(Mock(), on_threads=True)

    def paused(sources, *, now=100, threads=900, overdue=True, parallel=True, may_wait=True):
        monkeypatch.setattr(throttle, "time", clock := Mock())
        running = SimpleNamespace(count=threads, runtime=Mock(parallel=parallel))
        limiter = throttle.Throttle(running, Mock(due_at=now - 0.01 if overdue else now + 1), pacer)
        for source in sources:
            limiter.after_chunk(source, now, may_wait=may_wait)
        return clock.sleep.call_count

    return paused


def queue_of(length):
    return [object() for _ in range(length)]


def test_a_queue_that_clears_by_itself_pauses_nobody(paused):
    assert [paused(queue_of(150), now=now) for now in (100, 100.1, 100.2)] == [0, 0, 0]


@pytest.mark.parametrize("threads", [300, 900])
def test_the_rest_of_a_long_queue_is_paused(paused, threads):
    assert paused(queue_of(300), threads=threads) == 100


def test_the_queue_is_then_kept_short_for_a_while(paused):
    paused(queue_of(300))
    assert [paused(queue_of(100), now=now) for now in (101, 102, 104)] == [68, 68, 0]


def test_one_quick_source_is_no_queue(paused):
    assert paused([object()] * 300) == 0


@pytest.mark.parametrize(
    "case",
    [{"threads": 200}, {"overdue": False}, {"parallel": False}, {"may_wait": False}],
)
def test_nothing_else_is_paused(paused, case):
    assert paused(queue_of(300), **case) == 0


def test_every_chunk_of_a_long_queue_is_seen_however_close_they_come(connect, monkeypatch):
    seen = []
    monkeypatch.setattr(runtime.current(), "paced_at", -math.inf)
    monkeypatch.setattr(
        throttle.Throttle, "after_chunk", lambda *_, **__: seen.append(1)
    )  # which never paces
    connect().run("s", ["a"] * 1000)
    assert len(seen) == 1000
