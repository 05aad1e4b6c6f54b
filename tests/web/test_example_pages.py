"""What people do to the example pages: double clicks, Back, second tabs, and servers that go away."""

import signal
from contextlib import suppress

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from support.examples import ending, example
from support.model import model
from support.processes import program
from support.waiting import wait_until

SHOW_AGAIN = "document.dispatchEvent(new Event('visibilitychange'))"  # headless tabs are never hidden
CHATS = {"flask_chat": ".question", "django_chat": "#answer"}


@pytest.fixture(params=CHATS)
def chat(request, stack, own_server):
    demo = stack.enter_context(example(request.param, REDIS_URL=own_server.url))
    demo.question = CHATS[request.param]
    return demo


@pytest.fixture
def silent_chat(stack, own_server):
    """Its model says one word and then nothing."""
    env = {"MODEL": "silent", "OPENAI_BASE_URL": stack.enter_context(model()).url, "OPENAI_API_KEY": "x"}
    return stack.enter_context(example("flask_chat", REDIS_URL=own_server.url, **env))


def ask(page, question):
    page.fill("input[name=question]", question)
    page.click("#ask")
    expect(page.locator("main")).to_contain_text(question)


def test_a_double_click_asks_once(page, chat, own_server):
    page.goto(chat.url)
    page.dblclick("#ask", delay=60)
    expect(page.locator("main")).to_contain_text("You asked")
    page.click("#stop")
    assert (ending(page, "main")[0], len(own_server.client.keys("*:state"))) == ("cancelled", 1)


def test_a_public_errors_sentence_is_still_there_after_a_reload(page, chat):
    page.goto(chat.url)
    page.fill("input[name=question]", "fail")
    page.click("#ask")
    for _ in range(2):
        expect(page.locator(".note, #note")).to_have_text("You asked me to fail. Ask again.")
        page.reload()


def test_back_and_a_tab_that_is_shown_again_have_the_chat_as_it_is_now(page, chat):
    page.goto(chat.url)
    (second := page.context.new_page()).goto(chat.url)
    ask(page, "The first?")
    second.evaluate(SHOW_AGAIN)
    expect(second.locator("main")).to_contain_text("The first?")
    page.goto("about:blank")
    ask(second, "The second?")
    page.go_back()
    expect(page.locator("main")).to_contain_text("The second?")


def test_two_first_requests_at_once_make_one_visitor(page, chat):
    first, second = (httpx.get(chat.url, trust_env=False) for _ in "ab")
    page.route("**/", lambda route: route.fulfill(headers=dict(first.headers), body=first.text), times=1)
    page.goto(chat.url)
    if chat.question == ".question":  # asked before the other reply has come
        ask(page, "The first?")
    page.context.add_cookies([{"name": k, "value": v, "url": chat.url} for k, v in second.cookies.items()])
    ask(page, "The second?")
    page.reload()
    expect(page.locator(chat.question)).to_contain_text(
        ["The first?", "The second?"] if chat.question == ".question" else "The second?"
    )


def test_six_answers_can_be_stopped_and_each_new_question_scrolls_into_view(page, silent_chat):
    page.goto(silent_chat.url)
    for n in range(6):
        page.evaluate("document.querySelector('main').scrollTop = -1e6")
        ask(page, f"Question {n}")
        expect(page.locator(".question").last).to_be_in_viewport()
    expect(page.locator(".answer")).to_have_text(["Hello"] * 6)
    page.click("#stop")
    expect(page.locator(".state")).to_have_text(["cancelled"] * 6)


def test_the_note_on_a_connection_goes_while_the_source_is_silent(page, silent_chat):
    page.goto(silent_chat.url)
    ask(page, "Well?")
    expect(page.locator(".answer")).to_have_text("Hello")
    page.route("**/stream?*", lambda route: route.abort())
    page.reload()
    expect(page.locator(".note")).to_contain_text("The connection is down.")
    page.unroute("**/stream?*")
    expect(page.locator(".note")).to_have_text("")
    assert (page.text_content(".state"), page.text_content(".answer")) == ("running", "Hello")


@pytest.fixture
def job(page, stack, own_server):
    program("redis-server")
    demo = stack.enter_context(example("celery_job", REDIS_URL=own_server.url))
    page.goto(demo.url)
    page.dblclick("#build", delay=60)
    expect(page.locator("#log")).to_contain_text("Page 2")
    return demo


def test_build_during_a_job_shows_that_job(page, job, own_server):
    page.click("#build")
    expect(page.locator("#problem")).to_contain_text("being built already")
    assert (ending(page, "#log")[0], len(own_server.client.keys("*:state"))) == ("done", 1)


def test_a_dead_worker_and_a_dead_redis_get_a_sentence(page, job, own_server):
    for process in psutil.Process(job.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # a child may have died with its parent
            if "celery" in process.cmdline():
                process.send_signal(signal.SIGKILL)
    [state] = wait_until(lambda: own_server.client.keys("*:state"))
    own_server.client.hset(state, "deadline", 1)  # its lease runs out
    expect(page.locator("#note")).to_contain_text("worker went away")
    page.click("#build")
    expect(page.locator("#note")).to_contain_text("waiting for a worker")

    own_server.stop()
    page.click("#stop")
    expect(page.locator("#note")).to_contain_text("could not stop it")
    assert page.reload().status == 503
    page.context.clear_cookies()  # so that the broker is the first to fail, or the reservation
    with page.expect_navigation() as navigation:
        page.click("#build")
    assert navigation.value.status == 503
    expect(page.locator("#problem")).to_contain_text("cannot reach Redis")
