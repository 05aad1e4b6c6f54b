"""follow.js, in Chromium and in Node, through a proxy that makes trouble."""

import uuid

import pytest
from support.docs import snippet
from support.http_proxy import http_proxy
from support.node import with_follow
from support.sources import Feeder
from support.waiting import background, wait_until
from support.web import site

from resumable_sync import PublicError

IMPORT = "async () => { window.follow = (await import('/resumable_sync/follow.js')).follow; }"
READ_EACH = """(urls) => Promise.all(urls.map(async (url) => {
    const got = { pieces: [], statuses: [] };
    const options = {
        onText: (text) => got.pieces.push(text),
        onEvent: ({ event, data }) => got.pieces.push(`${event}=${data}`),
        onReset: () => got.pieces.push("reset"),
        onStatus: (status) => got.statuses.push(status),
    };
    got.end = await follow(url, options).catch((error) => [error.status ?? null, error.message]);
    return got;
}))"""
STREAMS = {
    "events": (["a😀", " b\n\u2028c"], ["a😀", " b\n\u2028c"]),
    "json": (["a😀", "\r\n"], ["a😀", "\r\n"]),
    "framed": (["event: tool\nda", "ta: 😀\n\ndata:\n\n"], ["tool=😀", "message="]),
}


@pytest.fixture(scope="module")
def proxy(server):
    with site(server, "with_flask", "gevent") as web, http_proxy(web.base_url.port) as proxy:
        # gunicorn listens before its worker has loaded, and a slow first reply would count as trouble.
        web.get("/s/unknown")
        yield proxy


@pytest.fixture
def context(connect):
    return connect(key_prefix="resumable-sync")


@pytest.fixture
def tab(page, proxy):
    page.goto(f"{proxy.url}/s/unknown")
    page.evaluate(IMPORT)
    return page


@pytest.fixture(params=["chromium", "node"])
def run(request):
    return request.getfixturevalue("tab").evaluate if request.param == "chromium" else with_follow


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.mark.parametrize("format", STREAMS)
def test_a_cut_at_any_byte_loses_and_repeats_nothing(run, proxy, context, name, format):
    chunks, pieces = STREAMS[format]
    list(context.resumable_stream(name, chunks))
    *urls, last = [f"{proxy.url}/s/{name}?format={format}&trouble=cut{n}" for n in range(250, 680)]
    results = run(READ_EACH, urls)
    assert {(tuple(got["pieces"]), got["end"]["state"]) for got in results} == {(tuple(pieces), "done")}
    assert results[0]["statuses"] == ["reconnecting", "live"]
    # The cuts have reached the response's end. It is asked alone, since in the crowd it may time out.
    assert run(READ_EACH, [last])[0]["statuses"] == ["live"]


def test_it_goes_on_after_an_error_status_or_a_silence(run, proxy, context, name):
    context.start(name, source := Feeder("a"))
    urls = [f"{proxy.url}/s/{name}?heartbeat=0.2&trouble={each}" for each in ("502", "429", "silent")]
    background(
        lambda: wait_until(lambda: sum(name in each for each in proxy.requests) >= 6, 60) and source.end("b")
    )
    results = run(READ_EACH, urls)
    assert [(got["pieces"], got["statuses"][-2:]) for got in results] == [
        (["a", "b"], ["reconnecting", "live"])
    ] * 3


def test_a_poll_is_no_trouble_and_the_end_comes_with_its_details(run, proxy, context, name):
    context.start(name, source := Feeder("a"), on_end=lambda ending: 1 / 0)
    polled = background(wait_until, lambda: sum(name in each for each in proxy.requests) >= 3, 60)
    polled.add_done_callback(lambda _: source.send(PublicError("Sorry.")))
    end = {"state": "failed", "message": "Sorry.", "saved": False}
    assert run(READ_EACH, [f"{proxy.url}/s/{name}?poll=1"]) == [
        {"pieces": ["a"], "statuses": ["live"], "end": end}
    ]


def test_what_cannot_be_followed_is_a_clear_error(run, proxy, context, name):
    list(context.resumable_stream(name, ["a"]))
    paths = ["/s/unknown", "/readers", f"/s/{name}?format=raw", f"/s/{name}?format=openai"]
    ends = [got["end"] for got in run(READ_EACH, [proxy.url + path for path in paths])]
    assert [status for status, _ in ends] == [404, 200, 200, 200]
    assert ["not an event stream" in message for _, message in ends] == [False, True, True, False]
    assert '"openai"' in ends[3][1]
    assert "query string" in run(READ_EACH, [f"{proxy.url}/s/{name}?trouble=noquery"])[0]["end"][1]


def test_a_cursor_a_reset_a_renewed_token_an_abort_and_a_callback_that_throws(run, proxy, context, name):
    with context.writer(name) as writer:
        writer.write("old")
        stale = context.snapshot(name).cursor
        with context.writer(name, restart=True) as writer:
            writer.write("a")
            fresh = context.snapshot(name).cursor
            writer.write("b")
    code = """async ([url, cursors]) => {
        const got = [], onText = (text) => got.push(text), onReset = () => got.push("reset");
        for (const after of cursors) await follow(url, { after, onText, onReset });
        let tokens = 0;
        await follow(`${url}?trouble=502`, { headers: async () => ({ Authorization: `${++tokens}` }) });
        const abort = new AbortController(), failed = (error) => error.name;
        const aborting = { signal: abort.signal, onText: () => abort.abort() };
        got.push(tokens, await follow(url, aborting).catch(failed));
        return [...got, await follow(url, { onText: () => null.text }).catch(failed)];
    }"""
    expected = ["b", "reset", "a", "b", 2, "AbortError", "TypeError"]
    assert run(code, [f"{proxy.url}/s/{name}", [fresh, stale]]) == expected


@pytest.mark.parametrize(("tabs", "logs"), [(1, 12), (7, 1)])
def test_many_logs_or_tabs_leave_stop_working(tab, proxy, context, name, tabs, logs):
    names, pages = [f"{name}-{n}" for n in range(tabs * logs)], [tab]
    for each in names:
        context.start(each, Feeder("a"))
    for _ in range(tabs - 1):
        pages.append(tab.context.new_page())
        pages[-1].goto(tab.url)
        pages[-1].evaluate(IMPORT)
    for n, page in enumerate(pages):
        page.evaluate(
            """(names) => {
                window.shown = 0;
                const onText = () => shown++;
                window.ends = Promise.all(names.map((name) => follow(`/s/${name}`, { onText })));
            }""",
            names[n * logs : (n + 1) * logs],
        )
        page.wait_for_function(f"shown === {logs}")
    tab.evaluate(
        "(names) => Promise.all(names.map((name) => fetch(`/stop/${name}`, { method: 'POST' })))", names
    )
    assert [end["state"] for page in pages for end in page.evaluate("ends")] == ["cancelled"] * len(names)


def test_the_wait_after_trouble_ends_when_the_network_is_back(tab, context, name):
    list(context.resumable_stream(name, ["a"]))
    tab.route(
        f"**/{name}?*", lambda route: route.fulfill(status=503, headers={"Retry-After": "600"}), times=1
    )
    tab.evaluate(
        """(url) => void follow(url, { onStatus: (status) => (window.last = status) })
            .then((end) => (window.last = end.state))""",
        f"/s/{name}",
    )
    tab.wait_for_function("window.last === 'reconnecting'")
    tab.evaluate("dispatchEvent(new Event('online'))")
    tab.wait_for_function("window.last === 'done'")


def test_a_hidden_page_holds_no_response(tab, proxy, context, name):
    def polls():
        return ["poll=1" in each for each in proxy.requests if name in each]

    def set_hidden(hidden):
        tab.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    context.start(name, Feeder("a"))
    tab.evaluate(
        "(url) => void follow(url, { onStatus: (status) => (document.title += status) })", f"/s/{name}"
    )
    tab.wait_for_function("document.title.endsWith('live')")
    set_hidden(True)
    wait_until(lambda: polls()[:3] == [False, True, True])
    set_hidden(False)
    wait_until(lambda: not polls()[-1])
    assert "reconnecting" not in tab.title()


@pytest.mark.parametrize("page_name", ["README.md", "docs/guide-chat.md"])
def test_the_documented_uses(tab, context, name, page_name):
    list(context.resumable_stream(name, ["a", "b"]))
    tab.route(
        "**/{answers/*,messages/*/stream*}",
        lambda route: route.continue_(url=f"{tab.url[:-7]}{name}?describe=1"),
    )
    code = snippet(page_name, "follow(", "js").replace(
        "import { follow } from", "const { follow } = await import("
    )
    code = code.replace('follow.js";', 'follow.js");')
    shown = tab.evaluate(
        f"""async () => {{
            const output = document.createElement("p"), id = "1", token = "t", show = () => {{}};
            {code}
            return output.textContent;
        }}"""
    )
    assert shown == "ab"


def test_a_renewal_that_fails_and_one_401_are_only_cuts(run, proxy, context, name):
    list(context.resumable_stream(name, ["a"]))
    code = """async (url) => {
        let calls = 0;
        const headers = () => (++calls === 1 ? Promise.reject(new TypeError("fetch failed")) : {});
        const outcome = (trouble, options) =>
            follow(`${url}?trouble=${trouble}`, options).catch((e) => e.status);
        return [await outcome("401", { headers }), calls, await outcome("401&always", { headers }), calls];
    }"""
    assert run(code, f"{proxy.url}/s/{name}") == [{"state": "done"}, 3, 401, 5]


@pytest.mark.parametrize("trouble", ["buffer&always", "unanswered&poll=1"])
def test_a_request_that_shows_nothing_is_given_up_for_a_poll(run, proxy, context, name, trouble):
    context.start(name, source := Feeder("a"))
    polled = background(
        wait_until, lambda: any(name in each and "lastEventId" in each for each in proxy.requests), 25
    )
    polled.add_done_callback(lambda _: source.end("b"))
    [got] = run(READ_EACH, [f"{proxy.url}/s/{name}?trouble={trouble}"])
    assert (polled.result(), got["pieces"], got["statuses"]) == (True, ["a", "b"], ["reconnecting", "live"])


def test_a_request_that_died_while_the_phone_slept_is_given_up_soon_after_it_wakes(tab, proxy, context, name):
    list(context.resumable_stream(name, ["a"]))
    tab.clock.install()
    tab.clock.pause_at("2100-01-01")
    tab.evaluate(
        "(url) => void follow(url).then(() => (window.ended = true))", f"/s/{name}?trouble=unanswered&poll=1"
    )
    wait_until(lambda: any(name in each for each in proxy.requests))
    tab.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    for _ in range(8):
        tab.clock.run_for(250)
    wait_until(lambda: tab.evaluate("window.ended"))


def test_a_cache_that_ignores_the_query_repeats_no_text(run, proxy, context, name):
    context.start(name, Feeder("a"))
    wait_until(lambda: context.info(name).length)
    [got] = run(READ_EACH, [f"{proxy.url}/s/{name}?poll=1&trouble=cache&always"])
    assert (got["pieces"], "cache" in got["end"][1]) == (["a"], True)


@pytest.mark.parametrize(("hidden", "most"), [(False, 70), (True, 15)])
def test_a_poller_of_a_silent_source_slows_down(hidden, most):
    code = """async (hidden) => {
        globalThis.document = Object.assign(new EventTarget(), { hidden });
        const { follow } = await import(`${globalThis.module}//again`), stop = new AbortController();
        let now = 0, requests = 0;
        globalThis.setTimeout = (work, delay) =>
            void ((now += delay) < 60_000 ? setImmediate(work) : stop.abort());
        const body = ": format=json heartbeat=15\\nretry: 250\\n\\n";
        const headers = { "Content-Type": "text/event-stream" };
        globalThis.fetch = async () => (requests++, new Response(body, { headers }));
        return follow("http://127.0.0.1/", { signal: stop.signal }).catch(() => requests);
    }"""
    assert most * 0.7 < with_follow(code, hidden) <= most


def test_without_web_locks_two_windows_leave_stop_working(tab, context, name):
    names = [f"{name}-{n}" for n in range(6)]
    tab.context.add_init_script("delete Navigator.prototype.locks")
    for n, window in enumerate([tab, tab.context.new_page()]):
        window.goto(tab.url)
        window.evaluate(IMPORT)
        window.evaluate("window.shown = 0")
        for each in names[3 * n : 3 * n + 3]:
            context.start(each, Feeder("a"))
            window.evaluate("(name) => void follow(`/s/${name}`, { onText: () => shown++ })", each)
        window.wait_for_function("shown === 3")
    stop = """async (name) =>
        (await fetch(`/stop/${name}`, { method: "POST", signal: AbortSignal.timeout(10_000) })).ok"""
    assert tab.evaluate(stop, names[0])
