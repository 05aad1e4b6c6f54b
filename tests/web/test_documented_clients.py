"""The clients that docs/http.md shows, in a real browser."""

import contextlib

import httpx
import pytest
from support.docs import snippet
from support.web import Steering, site


def test_event_source_stops_by_itself_after_the_end(page, server):
    (source := Steering(server.client)).send("a", None)
    with site(server, "with_flask") as web:
        page.goto(f"{web.base_url}/s/unknown")
        page.evaluate("(url) => void (window.source = new EventSource(url))", f"/s/{source.id}?start=plain")
        page.wait_for_function("source.readyState === EventSource.CLOSED")  # though nobody called close()
    assert source.notes() == ["started", "closed"]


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
