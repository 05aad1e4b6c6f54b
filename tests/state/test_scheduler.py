import queue
import time

from resumable_sync._options import Options
from resumable_sync._process import runtime
from resumable_sync._process.services import Services


def test_a_task_runs_once_at_the_earliest_of_its_times_unless_it_is_cancelled():
    scheduler, ran, now = Services(runtime.current(), Options()).scheduler, queue.Queue(), time.monotonic()
    moved, cancelled, last = (lambda name=name: ran.put(name) for name in ("moved", "cancelled", "last"))

    def arrange():  # on the scheduler's own thread, so that nothing runs meanwhile
        for delay, task in [(0.02, moved), (0.01, moved), (600, moved), (0, cancelled), (0.03, last)]:
            scheduler.call_at(now + delay, task)
        scheduler.cancel(cancelled)

    scheduler.call_at(0, arrange)
    assert [ran.get(timeout=10), ran.get(timeout=10)] == ["moved", "last"]
