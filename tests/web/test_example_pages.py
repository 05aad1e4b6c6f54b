"""The examples in a real browser: reloads, second tabs, double presses, and servers that go away."""

import contextlib
import os
import re
import runpy
import signal
import sys

import psutil
import pytest
from playwright.sync_api import expect
from support.examples import EXAMPLES, ending, example, let_leases_run_out, wait_for_more
from support.model import model
from support.processes import free_port, kill_tree, program, running
from support.waiting import wait_until
from support.web import GUNICORN, nginx

ANSWER = runpy.run_path(EXAMPLES / "flask_chat/model.py")["ANSWER"].format(question="Well?")
COUNTED = "You asked: Well?\nThat is question 1. Let me count while you reload: " + " ".join(
    map(str, range(1, 41))
)
CHATS = {"flask_chat": ANSWER, "django_chat": COUNTED}


@pytest.fixture(params=CHATS)
def chat(request, stack, own_server, tmp_path, page):
    settings = {"port": free_port(), "REDIS_URL": own_server.url, "INSTANCE_PATH": str(tmp_path)}
    demo = stack.enter_context(example(request.param, **settings))
    demo.answer, demo.restart = (
        CHATS[request.param],
        lambda: stack.enter_context(example(request.param, **settings)),
    )
    page.goto(demo.url)
    return demo


def type_and_enter(page, question):
    page.fill("[name=question]", question)
    page.press("[name=question]", "Enter")


def ask(page, question="Well?"):
    type_and_enter(page, question)
    expect(page.locator(".question").last).to_have_text(question)


def label(page):
    return page.locator("resumable-stream").last.evaluate(
        "(each) => getComputedStyle(each, '::after').content"
    )


def test_a_reload_a_second_tab_and_a_cut_connection_lose_nothing(page, stack, server, tmp_path):
    ports, env = [free_port(), free_port()], {"REDIS_URL": server.url, "INSTANCE_PATH": str(tmp_path)}
    for port in ports:
        command = [sys.executable, "-m", *GUNICORN.format(port=port).split(), "-k", "gevent", "app:app"]
        stack.enter_context(running(command, port=port, env=env, cwd=EXAMPLES / "flask_chat"))
    url, proxy = stack.enter_context(nginx(*ports))
    page.goto(url)
    ask(page)
    wait_for_more(page)
    page.reload()
    (second := page.context.new_page()).goto(url)
    wait_for_more(page)
    for worker in psutil.Process(proxy.pid).children():
        worker.kill()  # nginx starts another
    assert ending(page) == ending(second) == ("done", ANSWER)
    with page.context.browser.new_context(java_script_enabled=False) as other:
        assert other.request.get(url + page.get_attribute("resumable-stream", "src")).status == 404
        other.add_cookies(page.context.cookies())
        (plain := other.new_page()).goto(url)
        assert plain.inner_text("resumable-stream") == ANSWER


def test_after_a_kill_the_page_says_so_and_the_answer_and_the_chat_carry_on(page, chat, own_server):
    ask(page)
    wait_for_more(page)
    kill_tree(chat.process)
    wait_until(lambda: "connection is down" in label(page))
    type_and_enter(page, "Anybody?")
    expect(page.locator("#problem")).to_have_text("The server could not be reached.")
    assert page.input_value("[name=question]") == "Anybody?"
    chat.restart()
    expect(page.locator("[status=waiting]")).to_have_count(1)
    let_leases_run_out(own_server)
    assert ending(page) == ("done", chat.answer)
    expect(page.locator("#problem")).to_be_empty()
    page.reload()
    assert ending(page) == ("done", chat.answer)


def test_stop_is_shown_at_once_and_holds_though_the_server_is_dead(page, chat, own_server):
    page.set_viewport_size({"width": 390, "height": 500})
    ask(page, "https://example.invalid/" + "x" * 300)
    place = page.get_by_role("button", name="Stop").bounding_box()
    wait_for_more(page)
    assert page.get_by_role("button", name="Stop").bounding_box() == place
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    kill_tree(chat.process)
    page.get_by_role("button", name="Stop").click()
    assert "Stopping" in label(page)
    chat.restart()
    wait_until(
        lambda: (
            [own_server.client.hget(key, "state") for key in own_server.client.keys("*:state")]
            == ["stopping"]
        )
    )
    let_leases_run_out(own_server)
    stopped = ending(page)
    page.reload()
    assert ending(page) == stopped == ("cancelled", stopped[1])


def test_what_people_type(page, chat, own_server):
    field, problem = page.locator("[name=question]"), page.locator("#problem")
    type_and_enter(page, "x" * 2001)
    expect(problem).to_contain_text("2,000 characters")
    expect(field).to_have_value("x" * 2001)

    type_and_enter(page, "fail")
    page.keyboard.press("Enter")
    assert ending(page) == ("failed", "")
    expect(field).to_be_focused()
    page.reload()
    assert ("You asked me to fail." in label(page), len(own_server.client.keys("*:state"))) == (True, 1)

    field.evaluate("(input) => (input.value = '<b>half \\ud83d')")
    field.press("Enter")
    expect(page.locator(".question").last).to_have_text("<b>half \ufffd")
    type_and_enter(page, "Too soon?")
    expect(problem).to_contain_text("Wait for your last answer")
    page.get_by_role("button", name="Stop").click()
    expect(problem).to_be_empty()
    expect(field).to_have_value("Too soon?")


def test_another_tabs_questions_come_in_order_and_back_has_them_too(page, chat):
    ask(page, "fail")
    (second := page.context.new_page()).goto(page.url)
    for tab, question in [(second, "FAIL"), (page, "Fail")]:
        ending(tab)
        ask(tab, question)
    for tab in (page, second):
        expect(tab.locator(".question")).to_have_text(["fail", "FAIL", "Fail"])
    page.goto("about:blank")
    ending(second)
    ask(second, "The last?")
    page.go_back()
    expect(page.locator("resumable-stream").last).to_contain_text("The last?")


@pytest.mark.parametrize("chat", ["django_chat"], indirect=True)
def test_the_sidebar_marks_the_chats_that_are_running(page, chat):
    (other := page.context.new_page()).goto(chat.url)
    ask(page, "fail")
    other.reload()
    ask(other)
    expect(page.locator("nav .running")).to_have_text("Well?")
    expect(page.locator("nav .running")).to_have_count(0)
    page.click("nav >> text=Well?")
    assert ending(page) == ("done", COUNTED)


def test_the_django_chat_is_short():
    folder = EXAMPLES / "django_chat"
    python = [folder / name for name in ("app.py", "chat/models.py", "chat/urls.py")]
    scripts = re.findall(
        r"<script.*?>(.*?)</script>", (folder / "chat/templates/chat.html").read_text(), re.DOTALL
    )
    assert sum(len(file.read_text().splitlines()) for file in python) < 80
    assert len("".join(scripts).strip().splitlines()) < 20


def test_the_chat_uses_the_openai_package_when_a_model_is_named(page):
    with (
        model() as stand_in,
        example("flask_chat", MODEL="whole", OPENAI_BASE_URL=stand_in.url, OPENAI_API_KEY="x") as demo,
    ):
        page.goto(demo.url)
        ask(page)
        assert ending(page) == ("done", "Hello world")


def test_the_jobs_log_outlasts_a_retry_and_a_killed_worker_and_the_demo_ends_with_its_terminal(page):
    program("redis-server")
    with example("celery_job") as demo:
        page.goto(demo.url)
        page.dblclick("#build", delay=60)
        expect(page.locator("#log")).to_contain_text("Attempt 2")
        os.kill(int(re.findall(r"process (\d+)", page.text_content("#log"))[-1]), signal.SIGKILL)
        page.reload()
        state, text = ending(page)
        assert (state, text.count("Attempt"), "font server" in page.text_content(".c31")) == ("done", 3, True)
        expect(page.locator(".c32").last).to_be_in_viewport()

        children = psutil.Process(demo.process.pid).children(recursive=True)
        demo.process.send_signal(signal.SIGHUP)
        demo.process.wait(30)
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def test_a_job_with_no_worker_says_so_can_be_stopped_and_a_dead_redis_gets_a_sentence(page, own_server):
    with example("celery_job", REDIS_URL=own_server.url) as demo:
        for process in psutil.Process(demo.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # a child may have died with its parent
                if "celery" in process.cmdline():
                    process.kill()
        page.goto(demo.url)
        with page.expect_navigation():
            page.click("#build")
        wait_until(lambda: "Waiting for a worker" in label(page))
        page.get_by_role("button", name="Stop").click()
        assert ending(page) == ("cancelled", "")
        own_server.stop()
        with page.expect_navigation() as navigation:
            page.click("#build")
        assert navigation.value.status == 503
        expect(page.locator("#problem")).to_contain_text("could not reach Redis")
