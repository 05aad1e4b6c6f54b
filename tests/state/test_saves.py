import queue
import threading
from functools import partial

from support.waiting import background

from resumable_sync._options import Options
from resumable_sync._process import runtime
from resumable_sync._process.services import Services
from resumable_sync._producing.on_end import Saves


def test_a_save_that_must_wait_is_queued_without_the_lock():
    saves = Saves(Services(runtime.current(), Options(max_on_end_calls=1)))
    may_return, saved = threading.Event(), queue.Queue()
    saves.submit(partial(may_return.wait, 30))
    with saves._lock:
        background(saves.submit, partial(saved.put, "second")).result(10)
    may_return.set()
    assert saved.get(timeout=10) == "second"
