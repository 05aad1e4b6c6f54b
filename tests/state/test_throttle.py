import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from resumable_sync._process import runtime, throttle


@pytest.fixture
def paused(monkeypatch):
    """Lets each source yield once, and returns how many were paused."""

    def paused(sources, *, threads=900, overdue=True, parallel=True, may_wait=True):
        monkeypatch.setattr(throttle, "time", clock := Mock())
        running = SimpleNamespace(count=threads, runtime=Mock(parallel=parallel))
        limiter = throttle.Throttle(running, Mock(due_at=1.99 if overdue else 3), Mock())
        for source in sources:
            limiter.after_chunk(source, 2, may_wait=may_wait)
        return clock.sleep.call_count

    return paused


def test_sources_past_the_first_few_that_get_ahead_of_the_scheduler_are_paused(paused):
    assert paused([object() for _ in range(100)]) == 68


def test_one_quick_source_is_no_queue(paused):
    assert paused([object()] * 100) == 0


@pytest.mark.parametrize(
    "case",
    [{"threads": 500}, {"overdue": False}, {"parallel": False}, {"may_wait": False}],
)
def test_nothing_else_is_paused(paused, case):
    assert paused([object() for _ in range(100)], **case) == 0


def test_every_chunk_of_a_long_queue_is_seen_however_close_they_come(connect, monkeypatch):
    seen = []
    monkeypatch.setattr(runtime.current(), "paced_at", -math.inf)
    monkeypatch.setattr(
        throttle.Throttle, "after_chunk", lambda *_, **__: seen.append(1)
    )  # which never paces
    connect().run("s", ["a"] * 1000)
    assert len(seen) == 1000
