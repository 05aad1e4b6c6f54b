"""`run`, on every back end."""

import threading

import pytest
from support.sources import Feeder, never, until_error
from support.waiting import background, wait_on_redis_clock, wait_until

from resumable_sync import LimitExceeded, ProducerLost, StreamFailed, current_stream


def test_it_drains_in_the_callers_thread_and_returns_after_the_save(here, there):
    def source():
        yield f"{current_stream().id} {current_stream().attempt} {threading.get_ident()}"

    endings = []
    there.reserve("s")
    assert here.run("s", source, on_end=endings.append) == "done"
    assert (endings[0].text, there.info("s").saved) == (f"s 1 {threading.get_ident()}", True)
    with pytest.raises(RuntimeError):
        current_stream()


@pytest.mark.parametrize("before", ["done", "cancel", "delete"])
def test_a_stream_that_is_done_or_was_stopped_while_queued_is_not_run(here, before):
    here.reserve("s")
    here.run("s", ["a"]) if before == "done" else getattr(here, before)("s")
    assert here.run("s", never) == ("done" if before == "done" else "cancelled")


@pytest.mark.parametrize("append", [False, True])
def test_a_try_that_will_be_repeated_keeps_readers_waiting(here, there, append):
    def second():
        yield f"{current_stream().attempt}:{current_stream().earlier_text}"

    endings = []
    with pytest.raises(KeyError):
        here.run("s", Feeder("a", KeyError()), append=append, will_retry=True, on_end=endings.append)
    assert (there.info("s").state, there.info("s").saved) == ("pending", None)
    assert there.run("s", second, append=append, on_end=endings.append) == "done"
    assert [(ending.attempt, ending.text) for ending in endings] == [(2, "a2:a" if append else "2:")]


def test_the_last_failure_is_stored_and_raised(here):
    with pytest.raises(KeyError):
        here.run("s", Feeder("a", KeyError()))
    assert until_error(here.resume_existing_stream("s"), StreamFailed)[0] == ["a"]


@pytest.mark.parametrize("chunk", ["ab", "a\ud83d"], ids=["whole", "ends in half a character"])
def test_a_limit_is_raised(connect, chunk):
    with pytest.raises(LimitExceeded, match="max_stream_size"):
        connect(max_stream_size=1).run("s", [chunk], will_retry=True)
    assert connect().has_existing_stream("s") == "failed"


def test_a_stop_is_no_failure_whatever_the_source_then_raises(connect):
    def source():
        current_stream().on_stop((stopped := threading.Event()).set)
        yield "a"
        stopped.wait()
        raise ConnectionError

    running, there = background(lambda: connect().run("s", source, will_retry=True)), connect()
    wait_until(lambda: there.has_existing_stream("s") and there.info("s").length)
    there.cancel("s")
    assert running.result(10) == "cancelled"


def test_an_async_source(child, mode):
    code = """
        async def source():
            yield current_stream().id
        context = connect()
        say([context.run("s", source), *context.resume_existing_stream("s")])
    """
    assert child(code, mode).hear() == ["done", "s"]


def test_a_job_that_was_cancelled_and_then_deleted_while_queued_is_not_run(here):
    here.reserve("s")
    here.cancel("s")
    here.delete("s")
    assert here.run("s", never) == "cancelled"


def test_a_try_that_is_not_run_saves_what_the_last_one_left(here):
    endings = []
    with pytest.raises(KeyError):
        here.run("s", Feeder("a", KeyError()), will_retry=True, on_end=endings.append)
    here.cancel("s")
    for _ in range(2):
        assert here.run("s", never, on_end=endings.append) == "cancelled"
        assert [(ending.state, ending.text) for ending in endings] == [("cancelled", "a")]


def test_a_shutdown_is_raised_so_that_the_queue_tries_again(connect):
    def source():
        yield "a"
        context.close(0)
        yield "b"

    with pytest.raises(ProducerLost):
        (context := connect()).run("s", source)


def test_a_run_without_an_on_end_leaves_the_saving_to_the_producer_that_it_takes_over(here, there):
    endings = []
    here.start("s", Feeder("a"), on_end=endings.append)
    wait_until(lambda: there.info("s").length)
    assert there.run("s", ["b"]) == "done"
    assert (wait_until(lambda: endings)[0].state, endings[0].text) == ("lost", "a")


def test_a_save_between_a_cancel_and_a_delete_does_not_let_the_queued_retry_run(here):
    with pytest.raises(KeyError):
        here.run("s", Feeder("a", KeyError()), will_retry=True, on_end=bool)
    here.cancel("s")
    assert here.recover("s", on_end=bool)
    wait_until(lambda: here.info("s").saved)
    here.delete("s")
    assert here.run("s", never) == "cancelled"


def test_a_delete_frees_the_id_once_the_cancelled_job_has_come_and_gone(here):
    here.reserve("s")
    here.cancel("s")
    assert here.run("s", never) == "cancelled"
    here.delete("s")
    assert here.run("s", ["a"]) == "done"


def test_a_shutdown_keeps_readers_waiting_for_a_job_that_will_be_tried_again(connect):
    def source():
        yield "a"
        context.close(0)
        yield "not stored"

    context, there, endings = connect(), connect(), []
    there.reserve("s")
    reader = background(list, there.resume_existing_stream("s"))
    with pytest.raises(ProducerLost):
        context.run("s", source, append=True, will_retry=True, on_end=endings.append)
    assert there.has_existing_stream("s") == "pending"
    there.run("s", ["b"], append=True, on_end=endings.append)
    assert (reader.result(10), [ending.state for ending in endings]) == (["a", "b"], ["done"])


@pytest.mark.parametrize(
    ("dies_in", "state"), [(["save"], "done"), (["source"], "cancelled"), (["save"] * 2, "done")]
)
def test_a_job_that_comes_again_at_once_makes_the_save_that_a_killed_try_left(child, connect, dies_in, state):
    context, endings = connect(), []
    for place in dies_in:
        code = f"""
            def source():
                yield "a"
                while connect().info("s").length < 1: time.sleep(0.01)
                if {place == "source"}:
                    os._exit(1)

            connect(lease=1.5).run("s", source, on_end=lambda ending: os._exit(1))
        """
        assert child(code).process.wait(30) == 1
    context.cancel("s")
    assert context.run("s", never, on_end=endings.append) == state
    assert ([(ending.state, ending.text) for ending in endings], context.info("s").saved) == (
        [(state, "a")],
        True,
    )


def test_a_duplicate_delivery_does_not_wait_for_ever_for_a_save_that_hangs(connect, stack):
    stack.callback((over := threading.Event()).set)
    saving, context = threading.Event(), connect(lease=1)
    background(lambda: context.run("s", ["a"], on_end=lambda ending: saving.set() or over.wait()))
    assert saving.wait(10)
    assert background(lambda: context.run("s", never, on_end=lambda ending: never())).result(20) == "done"


def test_a_duplicate_delivery_leaves_the_save_to_a_try_that_is_alive(connect):
    saving, go, context = threading.Event(), threading.Event(), connect()
    first = background(lambda: context.run("s", ["a"], on_end=lambda ending: saving.set() or go.wait()))
    assert saving.wait(10)
    second = background(lambda: [connect().run("s", never, on_end=lambda ending: never()), go.is_set()])
    wait_on_redis_clock(context, 0.3)
    go.set()
    assert (first.result(10), second.result(10)) == ("done", ["done", True])
