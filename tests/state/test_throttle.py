import math
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from support.waiting import wait_until

from resumable_sync._process import runtime, throttle
from resumable_sync._process.scheduler import Scheduler
from resumable_sync._process.threads import SharedThreads


class Process:
    """A throttle whose scheduler runs only when it is told to, and whose pauses return at once."""

    def __init__(self, *, threads=900, parallel=True):
        self.now, self.wakeups, self.task = 100, [], None
        self.due_at, self.task_at = self.now, math.inf
        self.runtime = Mock(parallel=parallel, wakeup=self.wakeup)
        running = SimpleNamespace(count=threads, runtime=self.runtime)
        self.throttle = throttle.Throttle(running, self)

    def wakeup(self):
        self.wakeups.append(Mock())
        return self.wakeups[-1]

    def call_at(self, when, task):
        self.task_at, self.task = min(self.task_at, when), task

    def paused(self, sources, *, may_pause=True):
        """Lets each source yield once, and returns how many were paused."""
        before = len(self.wakeups)
        for source in sources:
            self.throttle.after_chunk(source, self.now, may_pause=may_pause)
        return len(self.wakeups) - before

    def take_turn(self, late_by=0):
        """The scheduler runs, and is at once overdue again. Returns the numbers of all resumed pauses."""
        with patch.object(throttle, "time", Mock(monotonic=lambda: self.due_at + late_by)):
            again = self.task and self.task()
        assert again is None or again < self.due_at + late_by + 0.01
        self.task, self.task_at = again and self.task, again or math.inf
        self.due_at = self.now = self.now + 0.01
        return [n for n, wakeup in enumerate(self.wakeups) if wakeup.set.called]


def queue_of(length):
    return [object() for _ in range(length)]


def test_a_queue_that_clears_by_itself_pauses_nobody():
    process = Process()
    for _ in range(3):
        assert process.paused(queue_of(150)) == 0
        process.take_turn()
    assert not process.throttle.is_pausing


@pytest.mark.parametrize("threads", [300, 900])
def test_the_rest_of_a_long_queue_is_paused(threads):
    process = Process(threads=threads)
    assert process.paused(queue_of(300)) == 100
    assert process.throttle.is_pausing
    assert process.task_at < process.now + 0.01
    assert not process.runtime.pace.called  # that would hide the next chunks from the throttle


def test_each_turn_resumes_the_few_that_have_waited_longest():
    process = Process()
    process.paused(queue_of(240))
    assert [process.take_turn() for _ in range(3)] == [list(range(n)) for n in (16, 32, 40)]
    assert process.task is None


@pytest.mark.parametrize(("late_by", "resumed"), [(0.004, 16), (0.0151, 80), (3, 200)])
def test_a_turn_that_other_work_has_made_late_resumes_more(late_by, resumed):
    process = Process()
    process.paused(queue_of(800))
    assert len(process.take_turn(late_by)) == resumed


def test_a_source_that_was_held_up_does_not_make_the_next_turn_look_late():
    process = Process()
    process.paused(queue_of(300))
    process.take_turn()
    next_turn, process.now = process.task_at, process.now - 0.05
    process.paused(queue_of(1))
    assert process.task_at == next_turn


def test_a_writer_is_not_paused_and_does_not_hide_the_queue():
    process = Process()
    assert process.paused(queue_of(300), may_pause=False) == 0
    assert not process.runtime.pace.called


def test_the_queue_is_kept_short_only_while_some_are_paused():
    process = Process()
    process.paused(queue_of(300))
    process.take_turn()
    assert process.paused(queue_of(100)) == 36
    while process.task:
        process.take_turn()
    assert process.paused(queue_of(150)) == 0


def test_an_idle_scheduler_is_made_due_so_that_a_queue_is_seen():
    process = Process()
    process.due_at = process.now + 1
    assert process.paused(queue_of(300)) == 0
    assert process.task_at < process.now + 0.01
    assert process.runtime.pace.called


def test_one_quick_source_is_no_queue():
    assert Process().paused([object()] * 300) == 0


@pytest.mark.parametrize("kind", [{"threads": 200}, {"parallel": False}])
def test_few_threads_and_greenlets_are_not_paused(kind):
    process = Process(**kind)
    assert process.paused(queue_of(300)) == 0
    assert process.runtime.pace.called


@pytest.mark.parametrize("scheduler_returns", [True, False])
def test_real_threads_go_on_at_the_schedulers_turn_or_after_the_longest_pause(monkeypatch, scheduler_returns):
    monkeypatch.setattr(throttle, "_LONGEST_PAUSE", 600 if scheduler_returns else 0.05)
    native = runtime.Runtime()
    scheduler = Scheduler(SharedThreads(native, Mock()))
    limiter = throttle.Throttle(SimpleNamespace(count=900, runtime=native), scheduler)
    held_up, go_on = threading.Event(), threading.Event()

    def hold_up():
        held_up.set()
        go_on.wait(60)

    def yield_chunk(source):
        limiter.after_chunk(source, time.monotonic(), may_pause=True)

    scheduler.call_at(0, hold_up)
    assert held_up.wait(30)
    sources = queue_of(250)
    for source in sources[:200]:
        yield_chunk(source)
    threads = [threading.Thread(target=yield_chunk, args=[source], daemon=True) for source in sources[200:]]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(limiter._paused) == 50)
    if scheduler_returns:
        assert all(thread.is_alive() for thread in threads)
        go_on.set()
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
    go_on.set()


def test_every_chunk_of_a_long_queue_is_seen_however_close_they_come(connect, monkeypatch):
    seen = []
    monkeypatch.setattr(runtime.current(), "paced_at", -math.inf)
    monkeypatch.setattr(
        throttle.Throttle, "after_chunk", lambda *_, **__: seen.append(1)
    )  # which never paces
    connect().run("s", ["a"] * 1000)
    assert len(seen) == 1000
