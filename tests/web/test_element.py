"""<resumable-stream> and `watch`, in Chromium, on rows."""

import contextlib
import re
import uuid

import pytest
from playwright.sync_api import expect
from support.browser import QUIET
from support.docs import snippet
from support.examples import ending
from support.node import modules
from support.processes import program
from support.rows import Project

from resumable_sync.http import sse

pytestmark = pytest.mark.xdist_group("element")
RECORD = """<script>
    window.seen = [];
    for (const type of ["stream-text", "stream-event", "stream-reset", "stream-end", "stream-error"])
        addEventListener(type, ({ detail }) => seen.push([type, detail?.status ?? detail]));
</script>"""
IMPORTS = {"markdown-it": "/markdown-it.js", "resumable-sync/element": "/resumable_sync/element.js"}
IMPORTS["resumable-sync"] = "/resumable_sync/follow.js"
IMPORT_MAP = f'<script type="importmap">{{"imports": {IMPORTS}}}</script>'.replace("'", '"')


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        project = Project(stack, "flask", f"sqlite:///{tmp_path_factory.mktemp('rows')}/", server)
        project.web = project.serve()
        yield project


@pytest.fixture
def web(project, page):
    project.web.headers["X-Visitor"] = visitor = uuid.uuid4().hex
    page.set_extra_http_headers({"X-Visitor": visitor})
    return project.web


@pytest.fixture
def source(project, web):
    source = project.ask(web, "a😀")
    project.wait_for_text(source, "a😀")
    source.tag = lambda: web.post(f"/messages/{source.pk}/page").text
    yield source
    source.send(None)


@pytest.fixture
def show(page, web):
    def show(html):
        page.goto(address_of(web, IMPORT_MAP + RECORD + html))
        return page.locator("resumable-stream").first

    return show


def address_of(web, html):
    return f"{web.base_url}/echo/{web.post('/echo', content=html).text}"


def wait_for_text(page, text):
    page.wait_for_function(
        "(text) => document.querySelector('resumable-stream').textContent === text", arg=text
    )


def test_it_follows_tells_of_each_step_and_is_announced_once(page, show, source):
    element = show(source.tag())
    expect(element).to_have_attribute("status", "waiting")
    source.send("<b>\r\n")
    wait_for_text(page, "a😀<b>\r\n")
    assert list(map(element.get_attribute, ["aria-live", "aria-busy"])) == ["off", "true"]
    source.send({"do": "refuse"})
    assert ending(page) == ("failed", "a😀<b>\r\n")
    end = {"state": "failed", "message": "The model is \0 busy."}
    assert page.evaluate("seen") == [["stream-text", {"text": "<b>\r\n"}], ["stream-end", end]]
    assert list(map(element.get_attribute, ["status", "aria-live", "aria-busy"])) == [None, "polite", None]


def test_stop_is_shown_at_once_and_sent_again_until_the_server_takes_it(page, show, source):
    element = show(
        f'<form>{source.tag()}<button data-stop-stream="stream-{source.url[9:]}">Stop</button></form>'
    )
    expect(element).to_have_attribute("status", re.compile("live|waiting"))
    page.route("**/stop", lambda route: route.fulfill(status=403), times=1)
    page.click("button")
    expect(element).to_have_attribute("error", "403")
    page.route("**/stop", lambda route: route.abort(), times=1)
    page.route("**/stop", lambda route: route.fulfill(status=503), times=1)
    assert (
        element.evaluate("(each) => (document.querySelector('button').click(), each.getAttribute('status'))")
        == "stopping"
    )
    assert (ending(page), element.get_attribute("error")) == (("cancelled", "a😀"), None)


def test_it_can_be_moved_removed_copied_and_left(page, show, source, project):
    element = show(f"<div id=one>{source.tag()}</div><div id=two></div>")
    steps = [
        "two.append(element)",
        "element.remove(), setTimeout(() => one.append(element), 50)",
        "one.innerHTML = one.innerHTML",
        "for (const type of ['pagehide', 'pageshow']) dispatchEvent(new PageTransitionEvent(type))",
        "element.firstChild.data = 'translated', one.innerHTML = one.innerHTML",
    ]
    for n, step in enumerate(steps):
        element.evaluate(f"(element) => {{ {step} }}")
        source.send(str(n))
        expect(element).to_have_text("a😀" + "01234"[: n + 1])
    element.evaluate("(element) => element.remove()")
    page.wait_for_function("async () => !(await navigator.locks.query()).held.length")


def test_back_from_the_browsers_page_cache_goes_on(browser, web, source):
    options = {
        "executable_path": program("chromium"),
        "args": QUIET,
        "ignore_default_args": ["--disable-back-forward-cache"],
    }
    with browser.browser_type.launch(**options) as caching:
        page = caching.new_page(extra_http_headers={"X-Visitor": web.headers["X-Visitor"]})
        notes = f"""<script>
            const note = (what) => fetch(`/note/{source.id}/${{what}}`);
            addEventListener("pageshow", (event) => note(event.persisted));
            addEventListener("stream-end", () => note(document.body.innerText));
        </script>"""
        page.goto(address_of(web, source.tag() + notes))
        expect(page.locator("[status]")).to_have_count(1)
        page.goto(address_of(web, "<script>onload = () => setTimeout(() => history.back(), 500)</script>"))
        source.wait_for("true")  # Playwright cannot see into a page that was restored
        source.send("b", None)
        source.wait_for("a😀b")


@pytest.mark.parametrize(("version", "swap"), [(2, "innerHTML"), (4, "innerHTML"), (4, "innerMorph")])
def test_htmx_can_swap_it_and_trigger_on_its_end(page, show, source, version, swap):
    show(f"""<div id=place>{source.tag()}</div>
        <button hx-post="/messages/{source.pk}/page" hx-target="#place" hx-swap="{swap}">Swap</button>
        <p hx-get="/streams/" hx-trigger="stream-end from:body"></p>
        <script>{(modules() / f"htmx{version}/dist/htmx.js").read_text()}</script>""")
    for n in range(5):
        with page.expect_response("**/page"):
            page.click("button")
            source.send(str(n))
        wait_for_text(page, "a😀" + "01234"[: n + 1])
    source.send(None)
    assert ending(page) == ("done", "a😀01234")
    expect(page.locator("p")).to_contain_text("streams")


@pytest.mark.parametrize("version", [2, 4])
def test_the_job_guides_page_starts_over_at_a_retry(page, show, connect, version):
    context, name = connect(key_prefix="resumable-sync"), uuid.uuid4().hex
    recipe = snippet("docs/guide-job-log.md", "stream-end", "html").replace("/jobs/42/result", "/streams/")
    with context.writer(name) as first:
        first.write("<img src=x onerror='window.ran = true'>")
        htmx = (modules() / f"htmx{version}/dist/htmx.js").read_text()
        element = show(recipe.replace("/jobs/42", f"/plain/{name}") + f"<script>{htmx}</script>")
        expect(element).to_contain_text("<img")
        expect(element).to_have_attribute("state", "running")
        context.run(name, ["the retry"])
    assert (ending(page), page.evaluate("window.ran")) == (("done", "the retry"), None)
    expect(page.locator("div")).to_contain_text("streams")


def test_a_framed_row_gives_each_event_once(page, show, project, web):
    source = project.ask(web, text := sse("a") + sse("search", event="tool") + "data: ", format="framed")
    project.wait_for_text(source, text)
    tag = web.post(f"/messages/{source.pk}/page").text
    assert ">a</" in tag
    show(tag)
    source.send("b\n\n", None)
    assert ending(page) == ("done", "ab")
    assert [each["data"] for name, each in page.evaluate("seen") if name == "stream-event"] == [
        "a",
        "search",
        "b",
    ]


def test_a_refusal_is_told_and_goes_with_its_cause(page, show, source):
    page.route("**/streams/*", lambda route: route.fulfill(status=403), times=1)
    expect(element := show(source.tag())).to_have_attribute("error", "403")
    source.send(None)
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    assert (ending(page), element.get_attribute("error")) == (("done", "a😀"), None)
    assert page.evaluate("seen[0]") == ["stream-error", 403]


@pytest.fixture
def markdown(page):
    page.route("**/markdown-it.js", lambda route: route.fulfill(content_type="text/javascript", body=bundle))
    bundle = next(modules().glob("markdown-it/dist/**/markdown-it.esm.min.mjs")).read_text()
    return f'<script type="module">{snippet("docs/browser.md", "markdownit", "js")}</script>'


@pytest.mark.parametrize("rendering", ["plain", "markdown"])
def test_the_users_selection_stays_while_text_arrives(page, show, source, markdown, rendering):
    element = show(source.tag() + markdown * (rendering == "markdown"))
    expect(page.locator("[rendered]" if rendering == "markdown" else "[status]")).to_have_count(1)
    element.evaluate("""(element) => {
        const text = document.createNodeIterator(element, NodeFilter.SHOW_TEXT).nextNode();
        getSelection().setBaseAndExtent(text, 0, text, 1);
    }""")
    source.send("b", None)
    expect(element).to_have_attribute("state", "done")
    assert page.evaluate("getSelection().toString()") == "a"
    element.evaluate("(element) => (document.body.append(element), getSelection().empty())")
    expect(element).to_have_text("a😀b")


def test_in_the_markdown_recipe_html_script_links_and_images_do_nothing(page, show, source, markdown):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    element = show(source.tag() + markdown)
    source.send(" **bold** <img src=/one onerror='window.ran = true'> [x](javascript:alert(1)) ![y](/two)")
    expect(element.locator("strong")).to_have_text("bold")
    page.evaluate("document.body.innerHTML = document.body.innerHTML")  # as htmx's history does
    source.send(" *end*", None)
    expect(element.locator("em")).to_have_text("end")
    assert (element.locator("img, [href^=javascript]").count(), element.locator("strong").count()) == (0, 1)
    assert (page.evaluate("window.ran"), [url for url in requests if url.endswith(("one", "two"))]) == (
        None,
        [],
    )


def test_render_gets_the_whole_text_at_most_once_a_frame(page, show, source):
    show(
        source.tag()
        + """<script type="module">
        import { ResumableStream } from "resumable-sync/element";
        window.frames_ = [];
        ResumableStream.render = (text, element) => {
            frames_.push(document.timeline.currentTime);
            element.innerText = text;
        };
    </script>"""
    )
    expect(page.locator("[rendered]")).to_have_count(1)
    source.send(*["x" * 100] * 2000, None)
    assert ending(page) == ("done", "a😀" + "x" * 200_000)
    assert len(frames := page.evaluate("frames_")) == len(set(frames))


def test_watch_tells_of_changes_and_of_a_page_that_is_shown_again(page, show, project, web):
    code = snippet("docs/browser.md", "watch(", "js").replace("console.log", "seen.push")
    show(f'<script type="module">{code}</script>')
    page.wait_for_function("seen.length === 1")
    source = project.ask(web)
    page.wait_for_function("seen.length === 2")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    page.wait_for_function("seen.length === 3")
    listed = [{"id": source.pk, "state": "running", "url": source.url}]
    assert page.evaluate("seen") == [[], listed, listed]
    source.send(None)


def test_an_element_that_is_morphed_into_the_next_answer_can_stop_that(page, show, source, project, web):
    element = show(source.tag())
    expect(element).to_have_attribute("status", re.compile("."))
    assert element.evaluate("(element) => element.stop()")
    expect(element).to_have_attribute("state", "cancelled")
    second = project.ask(web)
    morph = """async (element, src) => {
        for (const [name, value] of [["state", "running"], ["after", ""], ["src", src]])
            element.setAttribute(name, value);
        await null;
        return element.stop();
    }"""
    assert (element.evaluate(morph, second.url), project.row(second).stream_state) == (True, "cancelled")
    assert ["stream-reset", None] in page.evaluate("seen")
    second.send(None)


def test_watch_refuses_a_page_in_place_of_the_list(page, show, web):
    show("")
    code = "async (url) => (await import('resumable-sync')).watch(url, {}).catch((error) => error.status)"
    assert page.evaluate(code, address_of(web, "<p>Log in")) == 200


def test_resumable_fetch_stays_on_a_route_that_names_the_stream(page, show, source):
    show("")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    source.send(None)
    code = """async (url) => {
        const response = await (await import("resumable-sync")).resumableFetch(url);
        return [response.headers.get("Content-Length"), (await response.text()).includes("done")];
    }"""
    assert page.evaluate(code, f"{source.url}?token=t") == [None, True]
    assert {"token=t" in url for url in asked if source.url in url} == {True}
