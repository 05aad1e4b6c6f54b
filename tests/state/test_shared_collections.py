"""Shared collections. Python 3.11 can run a finalizer, and so another thread, in any allocation."""

import gc
from contextlib import contextmanager
from unittest.mock import Mock
from weakref import WeakKeyDictionary

import pytest

from resumable_sync._context import engine_of
from resumable_sync._feed import Feed
from resumable_sync._process import runtime, shutdown
from resumable_sync._producing.outbox import Withdrawals
from resumable_sync._redis.keys import stream_keys

KEYS = stream_keys("p", "s")
repeated = pytest.mark.parametrize("threshold", [1, 2, 3])  # which moves the collections about


@contextmanager
def at_each_collection(change, threshold):
    def callback(phase, info):
        change()

    before = gc.get_threshold()
    gc.collect()  # which empties the free lists, so that every new tuple is an allocation
    gc.callbacks.append(callback)
    gc.set_threshold(threshold)
    try:
        yield
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(callback)


@repeated
@pytest.mark.parametrize("kind", ["feed", "condition"])
def test_waiters_are_woken_while_others_leave(kind, threshold):
    feed, condition = Feed(KEYS, "life"), runtime.Condition(runtime.current())
    wakeups, wake = (feed.wakeups, feed.wake) if kind == "feed" else (condition._wakeups, condition.notify)
    leaving = [runtime.current().wakeup() for _ in range(500)]
    wakeups.update([*leaving, staying := Mock()])
    with at_each_collection(lambda: leaving and wakeups.discard(leaving.pop()), threshold):
        for _ in range(10):
            wake()
    assert staying.set.call_count == 10


@repeated
def test_withdrawals_are_sent_while_others_are_answered(connect, threshold):
    withdrawals = Withdrawals(Mock(options=engine_of(connect()).services.options), store := Mock())
    for n in range(500):
        withdrawals.add(stream_keys("p", "other"), b"%d" % n)
    answered = list(withdrawals._waiting)
    withdrawals.add(KEYS, b"owner")
    with at_each_collection(lambda: answered and withdrawals._answered(answered.pop(), b""), threshold):
        withdrawals.send("s")
        withdrawals.send_and_wait("s")
    assert (store.client.submit.call_count, store.call.call_count) == (1, 1)


def test_two_first_engines_at_once_are_both_finished_at_exit(monkeypatch):
    one, other, make = Mock(), Mock(), shutdown._Process

    def make_while_another_thread_does():
        monkeypatch.setattr(shutdown, "_Process", make)
        shutdown.watch(other)
        return make()

    monkeypatch.setattr(shutdown, "_engines", WeakKeyDictionary())
    monkeypatch.setattr(shutdown, "_process", None)
    monkeypatch.setattr(shutdown, "_hook_exit", lambda: None)
    monkeypatch.setattr(shutdown, "_Process", make_while_another_thread_does)
    shutdown.watch(one)
    shutdown._finish()
    assert (one.finish_at_exit.call_count, other.finish_at_exit.call_count) == (1, 1)
