"""The examples, in a real browser and under the AI SDK's own client."""

import contextlib
import html
import os
import re
import runpy
import signal
import sys
from functools import partial
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from support.docs import snippet
from support.examples import EXAMPLES, ending, example, wait_for_more
from support.model import model
from support.node import modules, node
from support.processes import free_port, kill_tree, program, running
from support.waiting import wait_until
from support.web import GUNICORN, Steering, nginx, site

from resumable_sync.http import respond

ANSWER = runpy.run_path(EXAMPLES / "flask_chat/model.py")["ANSWER"].format(
    question="What happens if I reload?"
)
HTMX = ["htmx.org/dist/htmx.js", "htmx-ext-sse/sse.js"]


@pytest.fixture(scope="module")
def two_servers(server, tmp_path_factory):
    ports = [free_port(), free_port()]
    env = {
        "REDIS_URL": server.url,
        "INSTANCE_PATH": str(tmp_path_factory.mktemp("chat")),
    }
    with contextlib.ExitStack() as stack:
        for port in ports:
            command = [sys.executable, "-m", *GUNICORN.format(port=port).split(), "-k", "gevent", "app:app"]
            stack.enter_context(running(command, port=port, env=env, cwd=EXAMPLES / "flask_chat"))
        yield stack.enter_context(nginx(*ports))


def ask(page, url):
    page.goto(url)
    with page.expect_response("**/messages") as created:
        page.click("#ask")
    wait_for_more(page)
    return created.value.json()["id"]


def test_a_reload_a_second_tab_and_a_cut_connection_lose_nothing(page, two_servers, tmp_path):
    url, _ = two_servers
    stream_id = ask(page, url)
    page.reload()
    wait_for_more(page)
    second = page.context.new_page()
    second.goto(url)
    page.click("#cut")
    expect(page.locator("mark")).to_have_count(2)
    page.screenshot(path=tmp_path / "chat.png")

    assert ending(page) == ending(second) == ("done", ANSWER)
    page.reload()
    assert (*ending(page), page.text_content(".note")) == ("done", ANSWER, "")
    with page.context.browser.new_context() as stranger:
        assert stranger.request.get(f"{url}/messages/{stream_id}/stream").status == 404


def test_event_source_reconnects_by_itself_and_stops_after_the_end(page, two_servers):
    url, proxy = two_servers
    stream_id = ask(page, url)
    page.evaluate(
        """(url) => {
            Object.assign(window, { text: "", opens: 0, source: new EventSource(url) });
            source.onopen = () => opens++;
            source.onmessage = (event) => (text += JSON.parse(event.data));
        }""",
        f"/messages/{stream_id}/stream",
    )
    page.wait_for_function("text.length > 0")
    for worker in psutil.Process(proxy.pid).children():
        worker.kill()  # nginx starts another
    page.wait_for_function("source.readyState === EventSource.CLOSED")  # though nobody called close()
    assert page.evaluate("[text, opens]") == [ANSWER, 2]
    assert ending(page) == ("done", ANSWER)


def test_on_a_phone_stop_stays_put_and_stops_its_own_tabs_answer(page):
    page.set_viewport_size({"width": 390, "height": 500})
    with example("flask_chat") as demo:
        page.goto(demo.url)
        page.fill("input", "  ")
        page.click("#ask")
        expect(page.locator("#problem")).to_have_text("Type a question first.")
        page.fill("input", "https://example.invalid/" + "x" * 300)
        page.click("#ask")
        wait_for_more(page)
        place = page.locator("#stop").bounding_box()
        ask(page.context.new_page(), demo.url)
        assert (page.locator("#stop").bounding_box(), page.evaluate("document.body.scrollWidth")) == (
            place,
            390,
        )
        page.click("#stop")
        stopped = ending(page)
        page.reload()
        assert ending(page) == stopped == ("cancelled", stopped[1])
        expect(page.locator(".state").last).to_have_text("running")
    page.click("#stop")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")


@pytest.mark.parametrize(("name", "selector"), [("flask_chat", ".answer"), ("django_chat", "#answer")])
def test_an_answer_carries_on_when_its_server_is_killed_and_started_again(
    page, own_server, tmp_path, name, selector
):
    env = {
        "port": free_port(),
        "REDIS_URL": own_server.url,
        "INSTANCE_PATH": str(tmp_path),
        "SECRET_KEY": "test",
    }
    with example(name, **env) as demo:
        page.goto(demo.url)
        page.get_by_role("button", name="Ask").click()
        [log] = wait_until(lambda: own_server.client.keys("*:log"))
        expect(page.locator(selector)).to_contain_text("You asked")
    own_server.client.hset(log.removesuffix("log") + "state", "deadline", 1)  # its lease runs out
    counted = "You asked: Can you count?\nLet me count while you reload: " + " ".join(map(str, range(1, 41)))
    with example(name, **env):
        assert ending(page, selector) == ("done", ANSWER if name == "flask_chat" else counted)
        page.reload()
        assert ending(page, selector) == ("done", ANSWER if name == "flask_chat" else counted)


def test_the_chat_uses_the_openai_package_when_a_model_is_named(page):
    with (
        model() as stand_in,
        example("flask_chat", MODEL="whole", OPENAI_BASE_URL=stand_in.url, OPENAI_API_KEY="x") as demo,
    ):
        page.goto(demo.url)
        page.click("#ask")
        assert ending(page) == ("done", "Hello world")


@pytest.mark.parametrize(
    ("name", "button", "selector", "last_words"),
    [
        ("django_chat", "Ask", "#answer", " 39 40"),
        ("celery_job", "Build a report", "#log", "Page 40 of 40: rendered\n"),
    ],
    ids=["django_chat", "celery_job"],
)
def test_a_page_survives_a_reload_and_has_a_stop_button(page, name, button, selector, last_words):
    def begin(page):
        page.goto(demo.url)
        with page.expect_navigation():
            page.get_by_role("button", name=button).click()
        expect(page.locator(selector)).to_contain_text(" 2")

    program("redis-server")
    page.set_viewport_size({"width": 390, "height": 500})
    with example(name) as demo:
        begin(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert "width=device-width" in page.get_attribute("meta[name=viewport]", "content")
        page.reload()
        state, text = ending(page, selector)
        assert (state, text.endswith(last_words), page.is_disabled("#stop")) == ("done", True, True)

        begin(page)
        page.evaluate("document.querySelector('[name=question]')?.setAttribute('value', '')")
        page.click("#stop")
        assert ending(page, selector)[0] == "cancelled"

        begin(page)
        kill_tree(demo.process)
        expect(page.locator("#note")).to_contain_text("The connection is down.")


def test_two_examples_work_in_one_browser(page):
    program("redis-server")
    with example("flask_chat") as chat, example("celery_job") as job:
        ask(page, chat.url)
        (other := page.context.new_page()).goto(job.url)
        other.click("text=Build a report")
        expect(other.locator("#log")).to_contain_text(" 2")
        page.reload()
        assert ending(page) == ("done", ANSWER)
        other.reload()
        expect(other.locator("#log")).to_contain_text("Page")


def test_the_jobs_log_outlasts_a_retry_and_a_killed_worker_and_the_demo_ends_with_its_terminal(page):
    program("redis-server")
    with example("celery_job") as demo:
        page.goto(demo.url)
        page.click("text=Build a report")
        expect(page.locator("#log")).to_contain_text("Attempt 2")
        os.kill(int(re.findall(r"process (\d+)", page.text_content("#log"))[-1]), signal.SIGKILL)
        state, text = ending(page, "#log")
        assert (state, text.count("Attempt"), "font server" in page.text_content(".c31")) == ("done", 3, True)
        expect(page.locator(".c32").last).to_be_in_viewport()
        page.reload()
        assert ending(page, "#log")[1].splitlines() == text.splitlines()[-30:]
        expect(page.locator("#shortened")).to_contain_text("Earlier lines are left out.")
        with page.expect_navigation():
            page.click("text=Show the whole log")
        assert (ending(page, "#log")[1], page.locator("#shortened").count()) == (text, 0)

        children = psutil.Process(demo.process.pid).children(recursive=True)
        demo.process.send_signal(signal.SIGHUP)
        demo.process.wait(30)
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def test_htmx_shows_markup_from_a_source_as_text_and_stops_at_the_end(page, connect, stack):
    context, requests = connect(), []
    list(context.resumable_stream("s", ["<img src=x onerror='window.ran = true'>", " &\nmore"]))
    recipe = {"streams": SimpleNamespace(response=partial(respond, context, {})), "own": str, "html": html}
    exec(snippet("docs/guide-job-log.md", "render=html.escape").partition("\n")[2], recipe)

    def serve(route):
        requests.append(route.request.url)
        response = recipe["log_as_html"]("s")
        route.fulfill(headers=response.headers, body=b"retry: 20\n" + b"".join(response.body))

    scripts = "".join(f"<script>{(modules() / path).read_text()}</script>" for path in HTMX)
    page.route(
        "http://127.0.0.1/",
        lambda route: route.fulfill(
            content_type="text/html", body=scripts + snippet("docs/guide-job-log.md", "sse-close", "html")
        ),
    )
    page.route("http://127.0.0.1/jobs/**", serve)
    page.goto("http://127.0.0.1/")
    expect(page.locator("pre")).to_contain_text("more")
    page.wait_for_timeout(1500)  # in which a client that had not stopped would come back
    assert page.text_content("pre") == "<img src=x onerror='window.ran = true'> &\nmore"
    assert (page.evaluate("window.ran"), len(requests)) == (None, 1)


def test_the_documented_clients(page, server):
    source = Steering(server.client)
    with site(server, "with_flask", "gevent") as web:
        page.goto(f"{web.base_url}/s/unknown")
        for name, containing in (("json", "EventSource"), ("raw", "textId")):
            code = snippet("docs/http.md", containing, "js")
            page.evaluate(
                f"""(url) => {{
                    const output = window.{name} = document.createElement("pre");
                    const show = (state) => (output.title = state);
                    (async () => {{ {code} }})();
                }}""",
                f"/s/{source.id}?start=plain&format={name}",
            )
        source.send("a😀", "\r\n漢")
        page.wait_for_function("raw.textContent.length === 6")
        source.send(None)
        page.wait_for_function("json.title && raw.title")
        assert (
            page.evaluate("[json, raw].map((o) => [o.title, o.textContent])") == [["done", "a😀\r\n漢"]] * 2
        )


@pytest.mark.parametrize("trouble", ["cut", "failed", "replaced"])
def test_the_documented_raw_client_is_not_fooled_by_a_cut_that_looks_whole(page, server, connect, trouble):
    context, name, responses = connect(key_prefix="resumable-sync"), Steering(server.client).id, []
    with contextlib.suppress(KeyError), context.writer(name) as writer:
        writer.write("Yes 😀 it is safe.")
        if trouble == "failed":
            raise KeyError

    def cut_the_first(route):
        with httpx.stream("GET", route.request.url, trust_env=False) as response:
            body = b"".join(response.iter_raw())
        if not responses and trouble == "replaced":
            for key in server.client.keys(f"*{name}*"):  # as when Redis loses everything
                server.client.delete(key)
            list(context.resumable_stream(name, ["No, that is unwise."]))
        headers = {key: value for key, value in response.headers.items() if key.startswith("stream-")}
        route.fulfill(status=response.status_code, headers=headers, body=body if responses else body[:6])
        responses.append(response)

    with site(server, "with_flask") as web:
        page.goto(f"{web.base_url}/s/unknown")
        page.route("**/*format=raw*", cut_the_first)
        result = page.evaluate(
            f"""async (url) => {{
                const output = document.createElement("pre"), show = (state) => (output.title = state);
                {snippet("docs/http.md", "textId", "js")}
                return [output.title, output.textContent];
            }}""",
            f"/s/{name}?format=raw",
        )
    text = "No, that is unwise." if trouble == "replaced" else "Yes 😀 it is safe."
    assert result == ["failed" if trouble == "failed" else "done", text]


def test_javascript_resumes_at_every_boundary_that_it_can_count(page, server):
    source, chunks = Steering(server.client), ["a😀b", "漢字", "👩\u200d👧", "z"]
    source.send(*chunks, None)
    with site(server, "with_flask") as web:
        web.get(f"/s/{source.id}?start=plain")
        page.goto(f"{web.base_url}/s/unknown")
        joined = page.evaluate(
            """async ([url, text]) => {
                const joined = [];
                for (let at = 0; at <= text.length; at++) {
                    const source = new EventSource(`${url}?format=json&resumeAt=${at}`);
                    let rest = "";
                    source.onmessage = (event) => (rest += JSON.parse(event.data));
                    await new Promise((resolve) => source.addEventListener("end", resolve));
                    source.close();
                    joined.push(text.slice(0, at) + rest);
                }
                return joined;
            }""",
            [f"/s/{source.id}", "".join(chunks)],
        )
    assert joined == ["".join(chunks)] * 13


@pytest.mark.timeout(240)
def test_the_ai_sdk_resumes_one_exact_message():
    with example("ai_sdk") as demo:
        result = node("chat.mjs", demo.url)

    whole = "".join(f"{n}… " for n in range(1, 41))
    for cut_short in (result["cut"], result["stopped"]):
        [text] = cut_short["answers"]
        assert text and text != whole and whole.startswith(text)
    assert (result["cut"]["status"], result["stopped"]["status"]) == ("error", "ready")
    assert result["resumed"] == result["reloaded"] == {"status": "ready", "error": None, "answers": [whole]}
    assert result["sameId"]
    assert result["later"]["answers"] == []
    assert result["failed"] == {
        "status": "error",
        "error": "The stream was interrupted: failed.",
        "answers": ["1… 2… 3… 4… "],
    }
