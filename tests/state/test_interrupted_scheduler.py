"""A finalizer or a signal handler can enter the scheduler, or raise, in the middle of its own code."""

import gc
import heapq
from unittest.mock import Mock

import pytest

from resumable_sync._process import scheduler as module
from resumable_sync._process.scheduler import Scheduler


@pytest.fixture
def scheduler():
    """It has no thread: the test runs what is due."""
    return Scheduler(Mock())


def run_all(scheduler):
    while scheduler._run_due() is not None:
        pass


def after_next_heappush(monkeypatch, handler):
    def heappush(heap, when):
        monkeypatch.undo()
        heapq.heappush(heap, when)
        handler()

    monkeypatch.setattr(module, "heapq", Mock(heappush=heappush))


def test_a_task_is_kept_if_a_handler_raises_while_it_is_moved(scheduler, monkeypatch):
    scheduler.call_at(2, task := Mock(return_value=None))
    after_next_heappush(monkeypatch, Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        scheduler.call_at(1, task)
    run_all(scheduler)
    assert task.call_count == 1


def test_a_task_that_a_handler_adds_at_the_same_moment_runs_once(scheduler, monkeypatch):
    task = Mock(return_value=None)
    after_next_heappush(monkeypatch, lambda: scheduler.call_at(1, task))
    scheduler.call_at(2, task)
    scheduler.call_at(3, last := Mock(return_value=None))
    run_all(scheduler)
    assert (task.call_count, last.call_count) == (1, 1)


@pytest.mark.parametrize("allocations", range(1, 8))
def test_a_task_that_a_finalizer_adds_as_the_scheduler_goes_idle_runs(scheduler, allocations):
    class Garbage:
        def __del__(self):
            scheduler.call_at(1, task)

    task, threshold = Mock(return_value=None), gc.get_threshold()
    gc.collect()
    in_use = [([], {}) for _ in range(100)]  # a list or dict that is used again sets off no collection
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    try:
        scheduler._run_due()
    finally:
        gc.set_threshold(*threshold)
    del in_use
    gc.collect()
    run_all(scheduler)
    assert task.call_count == 1
