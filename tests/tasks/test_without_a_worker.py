import pytest
from celery import Celery, Task
from kombu.exceptions import OperationalError
from support.processes import free_port
from support.sources import until_error

from resumable_sync import ProducerLost, StreamFailed
from resumable_sync.celery import streaming_task


@pytest.fixture
def context(connect):
    return connect("memory://", watchdog_interval=0.1)


def count(to):
    yield from map(str, range(to))
    return to


def test_a_task_that_never_starts_is_lost_after_its_reservation(context):
    task = streaming_task(Celery(broker="memory://"), context, queue_timeout=0.2, shared=False)(count)
    until_error(context.resume_existing_stream(task.delay(1).id), ProducerLost)


def test_a_failure_to_queue_leaves_no_reservation(context):
    task = streaming_task(Celery(broker=f"redis://127.0.0.1:{free_port()}"), context, shared=False)(count)
    with pytest.raises(OperationalError):
        task.apply_async([1], task_id="unsent", retry=False)
    with pytest.raises(TypeError, match="to"):
        task.apply_async(task_id="wrong")
    assert [context.has_existing_stream(name) for name in ("unsent", "wrong")] == [None, None]


def test_eager_mode_with_a_base_class_a_retry_and_a_failure(context):
    app, calls = Celery(), []
    app.conf.task_always_eager = True

    class Base(Task):
        def __call__(self, *args, **kwargs):
            calls.append(self.request.retries)
            return self.run(*args, **kwargs)

    @streaming_task(app, context, base=Base, bind=True, shared=False)
    def task(self, divisor):
        yield f"attempt {self.request.retries}"
        if not self.request.retries:
            raise self.retry()
        return 6 // divisor

    result = task.delay(2)
    assert (result.get(), calls, list(context.resume_existing_stream(result.id))) == (
        3,
        [0, 1],
        ["attempt 1"],
    )
    assert until_error(context.resume_existing_stream(task.delay(0).id), StreamFailed)[0] == ["attempt 1"]


def test_a_direct_call_gives_the_generator(context):
    assert list(streaming_task(Celery(), context, shared=False)(count)(2)) == ["0", "1"]


def test_a_function_that_does_not_yield_is_refused(context):
    with pytest.raises(TypeError, match="yield"):
        streaming_task(Celery(), context)(lambda: "text")
