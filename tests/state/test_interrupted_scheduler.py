"""A finalizer or a signal handler can enter the scheduler, or raise, in the middle of its own code."""

import gc
import sys
import threading
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import pytest

from resumable_sync._process.scheduler import Scheduler


@pytest.fixture
def scheduler():
    """It has no thread: the test runs what is due."""
    return Scheduler(Mock())


def run_all(scheduler):
    while scheduler._run_due() is not None:
        pass


@contextmanager
def after_first_call_into_c(name, handler):
    """Runs the handler where a signal's can run, on this thread only."""

    def profile(frame, event, function):
        if event == "c_return" and function.__name__ == name:
            sys.setprofile(None)
            handler()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_task_is_kept_if_a_handler_raises_while_it_is_moved(scheduler):
    scheduler.call_at(2, task := Mock(return_value=None))
    with pytest.raises(TimeoutError), after_first_call_into_c("heappush", Mock(side_effect=TimeoutError)):
        scheduler.call_at(1, task)
    run_all(scheduler)
    assert task.call_count == 1


def test_a_task_that_a_handler_adds_at_the_same_moment_runs_once(scheduler):
    task = Mock(return_value=None)
    with after_first_call_into_c("heappush", lambda: scheduler.call_at(1, task)):
        scheduler.call_at(2, task)
    scheduler.call_at(3, last := Mock(return_value=None))
    run_all(scheduler)
    assert (task.call_count, last.call_count) == (1, 1)


def test_a_handler_that_raises_in_a_cancel_costs_no_other_task(scheduler):
    scheduler.call_at(1, cancelled := Mock(return_value=None))
    scheduler.call_at(1, other := Mock(return_value=None))
    with suppress(TimeoutError), after_first_call_into_c("pop", Mock(side_effect=TimeoutError)):
        scheduler.cancel(cancelled)
    run_all(scheduler)
    assert (cancelled.call_count, other.call_count) == (0, 1)


@pytest.mark.parametrize("allocations", range(1, 8))
def test_a_task_that_a_finalizer_adds_as_the_scheduler_goes_idle_runs(scheduler, allocations):
    """Only Python 3.11 collects at an allocation."""

    class Garbage:
        def __del__(self):
            scheduler.call_at(1, task)
            added.set()

    task, added, threshold = Mock(return_value=None), threading.Event(), gc.get_threshold()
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
    while not added.is_set():  # `collect` does nothing while another thread collects
        gc.collect()
    run_all(scheduler)
    assert task.call_count == 1
