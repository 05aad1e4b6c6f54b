"""A crowd's renewals, retries and unfollowed text are sent in turns."""

import threading
from unittest.mock import patch

import pytest

from resumable_sync._context import engine_of
from resumable_sync._process.threads import UserThreads
from resumable_sync._producing.producer import Producer
from resumable_sync._redis.scripts import Unavailable

crowds = pytest.mark.parametrize(("sources", "turns"), [(0, 1), (100, 1), (900, 8)])


@crowds
def test_renewals_share_one_round_trip_unless_there_is_a_crowd(connect, stack, sources, turns):
    context = connect(lease=16)
    producers = [stack.enter_context(context.writer(str(n)))._producer for n in range(120)]
    with patch.object(UserThreads, "count", sources):
        times = {producer.next_renewal(1001.25) for producer in producers}
    assert len(times) == turns
    assert 1001.25 < min(times) <= max(times) <= 1005.25


@crowds
def test_so_does_text_that_waits(connect, stack, sources, turns):
    context = connect(batch_interval=10**8)  # so that all of it is written within one interval
    writers = [stack.enter_context(context.writer(str(n))) for n in range(120)]
    scheduler = engine_of(context).services.scheduler
    with patch.object(UserThreads, "count", sources):
        for writer in writers:
            writer._producer._send_later(awaited=False)
    assert len({scheduler._times[writer._producer.send] for writer in writers}) == turns


@crowds
def test_so_do_retries_in_an_outage(connect, stack, sources, turns):
    context = connect(lease=10**7)
    producers = [stack.enter_context(context.writer(str(n)))._producer for n in range(120)]
    scheduler, caller, times = engine_of(context).services.scheduler, threading.get_ident(), set()
    real_call_at = scheduler.call_at

    def call_at(when, task):
        if threading.get_ident() == caller:
            times.add(when)
        return real_call_at(when, task)

    with (
        patch.object(UserThreads, "count", sources),
        patch.object(scheduler, "call_at", call_at),
        patch.object(Producer, "_unfollowed_wait", lambda _: 10**8),  # so that all fail within one wait
    ):
        for producer in producers:
            producer.link.failing_since = 1.0
            producer.fail(Unavailable("no answer"))
    assert len(times) == turns
