import pytest
from celery import Celery, Task, signals
from celery.exceptions import Ignore, Reject
from kombu.exceptions import OperationalError
from support.processes import free_port
from support.sources import until_error
from support.waiting import background

from resumable_sync import ProducerLost, StreamFailed, current_stream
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


@pytest.fixture
def eager(context):
    app = Celery(set_as_current=False)
    app.conf.task_always_eager = True
    return lambda **options: streaming_task(app, context, shared=False, **options)


def test_a_task_can_call_itself(eager, context):
    @eager()
    def countdown(n):
        yield str(n)
        if n:
            yield from countdown(n - 1)

    assert list(context.resume_existing_stream(countdown.delay(2).id)) == ["2", "1", "0"]


def test_ignore_is_a_clean_end_and_a_reject_that_nobody_will_redeliver_is_not(eager, context):
    @eager()
    def ending(error):
        yield "a"
        raise error

    tasks = [ending.apply([error]) for error in (Ignore(), Reject(requeue=True))]
    assert [context.has_existing_stream(task.id) for task in tasks] == ["done", "failed"]


def test_a_failure_before_the_body_fails_the_reservation(eager, context):
    class Base(Task):
        def before_start(self, *args):
            raise RuntimeError

    until_error(context.resume_existing_stream(eager(base=Base)(count).delay(1).id), StreamFailed)


def test_a_shared_task_finds_its_app_its_base_and_its_context_late(context):
    contexts, calls = [], []

    @streaming_task(None, lambda: contexts[0])
    def shared():
        yield "a"

    class Base(Task):
        def __call__(self, *args):
            calls.append(self.name)
            return self.run(*args)

    contexts.append(context)
    Celery(task_cls=Base).conf.task_always_eager = True
    assert list(context.resume_existing_stream(shared.delay().id)) == ["a"]
    assert calls == [shared.name]


@pytest.mark.parametrize("returned", [True, False])
def test_an_eager_retry_that_does_not_throw_runs_again(eager, context, returned):
    @eager(bind=True)
    def twice(self):
        yield f"attempt {self.request.retries}"
        retry = None if self.request.retries else self.retry(throw=False)
        return retry if returned else None

    assert list(context.resume_existing_stream(twice.delay().id)) == ["attempt 1"]


def test_a_failure_never_hits_a_stream_that_another_worker_has_just_claimed(connect, proxy):
    other, writers = connect(), []
    task = streaming_task(Celery(set_as_current=False), connect(proxy.url), shared=False)(count)

    def claim_first(command):
        if not writers and any(word in command for word in (b"takeover", b"fail")):
            writers.append(other.writer("s"))

    other.reserve("s")
    proxy.on_command = claim_first
    signals.task_failure.send(task, task_id="s", exception=KeyError())
    with writers[0] as writer:
        writer.write("a")
    assert list(other.resume_existing_stream("s")) == ["a"]


def test_a_reservation_ends_when_its_task_expires(context):
    task = streaming_task(Celery(broker="memory://"), context, shared=False)(count)
    reader = context.resume_existing_stream(task.apply_async([1], expires=0.2).id)
    assert type(background(list, reader).exception(10)) is ProducerLost


@pytest.mark.parametrize("how", ["returns", "ignores"])
def test_a_task_whose_body_is_skipped_fails_its_stream(eager, context, how):
    class Base(Task):
        def before_start(self, *args):
            if how == "ignores":
                raise Ignore

        def __call__(self, *args):
            return "a duplicate is running"

    assert context.has_existing_stream(eager(base=Base)(count).delay(1).id) == "failed"


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_task_that_django_queues_on_commit_can_be_followed_at_once(child, rolls_back):
    code = f"""
        import django
        from celery import Celery
        from django.conf import settings
        from django.db import transaction
        from resumable_sync.celery import streaming_task
        settings.configure(DATABASES=dict(default=dict(ENGINE="django.db.backends.sqlite3", NAME=":memory:")))
        django.setup()
        app, context = Celery(task_cls="celery.contrib.django.task:DjangoTask"), connect()
        app.conf.task_always_eager = True

        @streaming_task(app, context)
        def job():
            yield "a"

        with transaction.atomic():  # a first try, as before a deadlock
            job.apply_async_on_commit(task_id="s")
            transaction.set_rollback(True)
        with transaction.atomic():
            job.apply_async_on_commit(task_id="s")
            reader = context.resume_existing_stream("s")
            transaction.set_rollback({rolls_back})
        try:
            say(list(reader))
        except StreamFailed:
            say("failed")
    """
    assert child(code).hear() == ("failed" if rolls_back else ["a"])


def test_a_task_takes_every_kind_of_source_and_an_on_end(eager):
    async def async_source():
        yield current_stream().id

    def listed():
        return [current_stream().id]

    def text():
        return "text"

    endings = []
    for body in (listed, async_source):
        task = eager(name=body.__name__, on_end=endings.append)(body)
        assert task.apply(task_id=body.__name__).successful()
    assert [(ending.text, ending.attempt) for ending in endings] == [("listed", 1), ("async_source", 1)]
    with pytest.raises(TypeError, match="bare str"):
        eager()(text).delay().get()
