"""The examples, in a real browser and under the AI SDK's own client."""

import contextlib
import re
import runpy
import sys

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from support.docs import snippet
from support.node import node
from support.processes import ROOT, free_port, program, running
from support.web import GUNICORN, Steering, nginx, site

EXAMPLES = ROOT / "examples"
ANSWER = runpy.run_path(EXAMPLES / "flask_chat/model.py")["ANSWER"].format(
    question="What happens if I reload?"
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=QUIET) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 860, "height": 560}) as context:
        yield context.new_page()


@contextlib.contextmanager
def example(name):
    """As scripts/demo runs it, with no REDIS_URL."""
    port = free_port()
    with running(
        [sys.executable, EXAMPLES / name / "app.py"], port=port, env={"PORT": str(port), "REDIS_URL": ""}
    ):
        yield f"http://127.0.0.1:{port}"


def wait_for_more(page, selector):
    length = len(page.text_content(selector))
    page.wait_for_function(f"document.querySelector('{selector}').textContent.length > {length + 30}")


def ending(page, selector):
    expect(page.locator("#state")).to_have_text(re.compile("done|failed|cancelled|lost|gone"))
    return page.text_content("#state"), page.text_content(selector)


@pytest.fixture(scope="module")
def two_servers(server, tmp_path_factory):
    log, ports = tmp_path_factory.mktemp("chat") / "log", [free_port(), free_port()]
    with contextlib.ExitStack() as stack:
        options = {"env": {"REDIS_URL": server.url, "SECRET_KEY": "test"}, "cwd": EXAMPLES / "flask_chat"}
        output = stack.enter_context(log.open("a"))
        for port in ports:
            command = [sys.executable, "-m", *GUNICORN.format(port=port).split(), "-k", "gevent", "app:app"]
            stack.enter_context(running(command, port=port, stderr=output, **options))
        yield *stack.enter_context(nginx(*ports)), log


def ask(page, url):
    page.goto(url)
    with page.expect_response("**/answers") as created:
        page.click("text=Ask >> nth=-1")
    wait_for_more(page, "#answer")
    return created.value.json()["id"]


def test_a_reload_a_second_tab_and_a_cut_connection_lose_nothing(page, two_servers, tmp_path):
    url, _, log = two_servers
    stream_id = ask(page, url)
    page.reload()
    wait_for_more(page, "#answer")
    second = page.context.new_page()
    second.goto(url)
    page.click("#cut")
    expect(page.locator("mark")).to_have_count(2)
    wait_for_more(page, "#answer")
    page.screenshot(path=tmp_path / "chat.png")

    assert ending(page, "#answer") == ending(second, "#answer") == ("done", ANSWER)
    assert [0 < int(mark.get_attribute("data-at")) < len(ANSWER) for mark in page.locator("mark").all()] == [
        True
    ] * 2
    assert log.read_text().count(f"Answering {stream_id}") == 1
    with page.context.browser.new_context() as stranger:
        assert stranger.request.get(f"{url}/answers/{stream_id}").status == 404


def test_event_source_reconnects_by_itself_and_stops_after_the_end(page, two_servers):
    url, proxy, _ = two_servers
    stream_id = ask(page, url)
    page.evaluate(
        """(url) => {
            Object.assign(window, { text: "", opens: 0, source: new EventSource(url) });
            source.onopen = () => opens++;
            source.onmessage = (event) => (text += JSON.parse(event.data));
        }""",
        f"/answers/{stream_id}",
    )
    page.wait_for_function("text.length > 0")
    for worker in psutil.Process(proxy.pid).children():
        worker.kill()  # nginx starts another
    page.wait_for_function("source.readyState === EventSource.CLOSED")  # though nobody called close()
    assert page.evaluate("[text, opens]") == [ANSWER, 2]
    assert ending(page, "#answer") == ("done", ANSWER)


def test_the_demo_stops_on_request(page):
    with example("flask_chat") as url:
        ask(page, url)
        page.click("#stop")
        state, text = ending(page, "#answer")
        assert state == "cancelled"
        assert ANSWER.startswith(text)
        assert text != ANSWER


@pytest.mark.parametrize(
    ("name", "button", "selector", "expected"),
    [
        (
            "django_chat",
            "Ask",
            "#answer",
            "You asked: Can you count?\nLet me count while you reload:"
            + "".join(f" {n}" for n in range(1, 41)),
        ),
        ("celery_job", "Build a report", "#log", "".join(f"Rendered page {n} of 40\n" for n in range(1, 41))),
    ],
    ids=["django_chat", "celery_job"],
)
def test_a_page_survives_a_reload_and_has_a_stop_button(page, name, button, selector, expected):
    program("redis-server")
    with example(name) as url:
        page.goto(url)
        page.get_by_role("button", name=button).click()
        expect(page.locator(selector)).to_contain_text(" 2")
        page.reload()
        assert ending(page, selector) == ("done", expected)

        with page.expect_navigation():
            page.get_by_role("button", name=button).click()
        expect(page.locator(selector)).to_contain_text(" 2")
        page.get_by_role("button", name="Stop").click(no_wait_after=True)
        assert ending(page, selector)[0] == "cancelled"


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
    with example("ai_sdk") as url:
        result = node("chat.mjs", url)

    whole = "".join(f"{n}… " for n in range(1, 41))
    for partial in (result["cut"], result["stopped"]):
        [text] = partial["answers"]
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
