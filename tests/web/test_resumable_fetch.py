"""`resumableFetch`, under the AI SDK's and OpenAI's own clients, and the npm package."""

import json
import random
import subprocess
import uuid

import httpx
import pytest
from support.examples import example, let_leases_run_out
from support.http_proxy import http_proxy
from support.model import openai_part
from support.node import STATIC, follow_js, modules, node, with_follow
from support.processes import ROOT, free_port, kill_tree, program
from support.rows import Project
from support.sources import Feeder
from support.waiting import background, wait_until
from support.web import Steering, site

from resumable_sync.http import sse

WORDS = [f"{n}😀 " for n in range(40)]
PARTS = {
    "openai": [*map(openai_part, WORDS), sse("[DONE]")],
    "ai-sdk": [
        sse({"type": "start"}) + sse({"type": "text-start", "id": "t"}),
        *(sse({"type": "text-delta", "id": "t", "delta": word}) for word in WORDS),
        sse({"type": "text-end", "id": "t"}) + sse({"type": "finish"}) + sse("[DONE]"),
    ],
}
READ = """async ([url, init]) => {
    const response = await resumableFetch(url, init), decoder = new TextDecoder();
    let text = "";
    try {
        for await (const bytes of response.body) text += decoder.decode(bytes, { stream: true });
    } catch (error) {
        return [response.status, text, error.name];
    }
    return [response.status, text];
}"""


def test_on_one_sync_worker_the_text_is_exact_through_cuts_and_the_site_is_served(stack, server, tmp_path):
    project, dice = Project(stack, "flask", f"sqlite:///{tmp_path}/", server), random.Random(1)
    web = project.serve("sync")
    proxy = stack.enter_context(http_proxy(web.base_url.port))
    # A POST must at least get its headers, since it is never sent again. A backlog comes in one piece.
    proxy.cut_at = lambda head: dice.choice(
        [dice.randrange(0 if head.startswith(b"GET") else 450, 1500), dice.randrange(1500, 40_000)]
    )
    sources = [(format, Steering(server.client)) for format in PARTS for _ in range(4)]
    urls = [
        [format, f"{proxy.url}/ask?then=respond&format={format}&question={each.id}"]
        for format, each in sources
    ]
    reading = background(lambda: node("resumable.mjs", given=[follow_js(), {"X-Visitor": "one"}, urls]))
    for _, source in sources:
        source.wait_for("started")
    for start in range(0, 8000, 333):  # which splits events anywhere
        for format, source in sources:
            source.send("".join(PARTS[format])[start : start + 333])
        assert web.get("/streams/").status_code == 200
        asked = len(proxy.requests)
        wait_until(lambda asked=asked: len(proxy.requests) > asked + 1)
    for _, source in sources:
        source.send(None)
    assert reading.result(90) == [{"text": "".join(WORDS), "error": None}] * 8
    assert len(project.rows()) == 8


@pytest.fixture(scope="module")
def web(server):
    with site(server, "with_flask", "gevent") as web, http_proxy(web.base_url.port) as web.proxy:
        yield web


@pytest.fixture(params=["chromium", "node"])
def run(request, web):
    if request.param == "node":
        return with_follow
    (page := request.getfixturevalue("page")).goto(f"{web.proxy.url}/s/unknown")
    page.evaluate("async () => void Object.assign(window, await import('/resumable_sync/follow.js'))")
    return page.evaluate


@pytest.fixture
def context(connect):
    return connect(key_prefix="resumable-sync")


@pytest.mark.parametrize("format", ["json", "framed", "anthropic", "ag-ui", "ai-sdk"])
def test_a_get_gives_the_events_of_a_held_response(run, web, context, format):
    context.start(
        name := uuid.uuid4().hex,
        source := Feeder(sse({"type": "one"}), "data: {", '"type": "RUN_ERROR"}\n\n'),
    )
    url = f"{web.proxy.url}/s/{name}?format={format}&poll=1"
    polled = background(wait_until, lambda: sum(name in each for each in web.proxy.requests) >= 4, 60)
    polled.add_done_callback(lambda _: source.send(KeyError()))
    status, text = run(READ, [url, {}])
    assert (status, text) == (200, web.get(url).text.replace(": keep-alive\n", ""))


def test_a_text_that_is_replaced_fails_the_body(run, web, context):
    with context.writer(name := uuid.uuid4().hex) as writer:
        writer.write(sse("old"))
        read = background(
            wait_until, lambda: any(name in each and ".11" in each for each in web.proxy.requests), 60
        )
        read.add_done_callback(lambda _: context.run(name, [sse("the new text")]))
        status, text, error = run(READ, [f"{web.proxy.url}/s/{name}?format=openai&poll=1", {}])
    assert (status, text.startswith("data: old\n"), "new" in text, error) == (
        200,
        True,
        False,
        "StreamRestarted",
    )


def test_other_responses_pass_through(run, web, context):
    context.run(name := uuid.uuid4().hex, [sse("a")])
    post, url = {"method": "POST", "body": "{}"}, f"{web.proxy.url}/s/{name}"
    assert run(READ, [f"{url}?format=openai", post]) == [200, web.post(f"/s/{name}?format=openai").text]
    assert run(READ, [f"{url}?format=raw", {}]) == [200, sse("a")]
    assert run(READ, [f"{url}-unknown", {}]) == [404, "There is no such stream.\n"]


def test_it_resumes_on_no_other_origin(web, context):
    context.run(name := uuid.uuid4().hex, [sse("a")])
    url = f"{web.proxy.url}/s/{name}?format=openai&location={web.base_url}/s/{name}"
    assert with_follow(READ, [url, {"method": "POST"}]) == [200, "", "TypeError"]


@pytest.mark.timeout(240)
def test_without_it_the_ai_sdk_resumes_one_exact_message_from_the_start():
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


def test_after_a_kill_the_ai_sdk_example_finishes_the_answer_and_then_has_nothing_to_resume(
    own_server, tmp_path
):
    settings = {"port": free_port(), "REDIS_URL": own_server.url, "INSTANCE_PATH": str(tmp_path)}
    question = json.dumps({"id": "c", "messages": [{"parts": [{"text": "half \ud83d"}]}]})
    with httpx.Client(trust_env=False, timeout=30, headers={"Content-Type": "application/json"}) as client:
        with (
            example("ai_sdk", **settings) as demo,
            client.stream("POST", f"{demo.url}/api/chat", content=question),
        ):
            wait_until(lambda: own_server.client.keys("*:log"))
            kill_tree(demo.process)
        let_leases_run_out(own_server)
        with example("ai_sdk", **settings):
            resumed, again = (client.get(f"{demo.url}/api/chat/c/stream") for _ in "12")
            history = [each["parts"][0]["text"] for each in client.get(f"{demo.url}/api/chat/c").json()]
    assert ('"finish"' in resumed.text, '"error"' in resumed.text, again.status_code) == (True, False, 204)
    assert history == ["half ?", "".join(f"{n}… " for n in range(1, 41))]


def test_the_packed_folder_builds_under_vite_and_strict_tsc(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    tools, npm = modules() / ".bin", program("npm")
    (tmp_path / "package.json").write_text('{"type": "module"}')
    run(npm, "install", "--silent", "--offline", "./" + run(npm, "pack", "--silent", STATIC).strip())
    (tmp_path / "index.html").write_text('<script type="module" src="/main.ts"></script>')
    (tmp_path / "main.ts").write_text("""
        import { follow, resumableFetch, watch } from "resumable-sync";
        import { ResumableStream } from "resumable-sync/element";
        const asFetch: typeof fetch = resumableFetch;
        ResumableStream.render = (text, element) => (element.textContent = text.trim());
        watch("/streams/", { onChange: ([first]) => follow(first.url).then((end) => asFetch(end.state)) });
        // @ts-expect-error
        follow("/", { onText: (text: number) => text });
    """)
    run(tools / "tsc", "main.ts", "--strict", "--noEmit", "--module", "nodenext", "--target", "es2022")
    run(tools / "vite", "build")
    assert "resumable-stream" in next(tmp_path.glob("dist/assets/*.js")).read_text()

    run(ROOT / "scripts/declarations", made := tmp_path / "declarations")
    for name in ("follow.d.ts", "element.d.ts"):
        assert (made / name).read_text() == (STATIC / name).read_text(), "run scripts/declarations"
