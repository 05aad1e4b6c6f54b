"""The browser's side: how often it polls, what `resumableFetch` costs, and how smoothly the element draws."""

import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files

from resumable_sync import ResumableStreamContext

from .harness import WORKERS, compare
from .race import PEERS, install_peers
from .web import path, site

FOLLOW_JS = files("resumable_sync") / "static/resumable_sync/follow.js"
PARAGRAPH = "Some **bold** words, some `code` and [a link](https://example.com).\n\n- one\n- two\n\n"
PAGE = """<resumable-stream src="/poll/s?format=json" state="running"></resumable-stream>
<script type="module">
  import { ResumableStream } from "/resumable_sync/element.js";
  if (WITH_MARKDOWN) {
    const markdown = (await import("/markdown-it.js")).default().disable("image");
    ResumableStream.render = (text, element) => (element.innerHTML = markdown.render(text));
  }
  let last = performance.now();
  window.gaps = [];
  const frame = (now) => (gaps.push(now - last), (last = now), requestAnimationFrame(frame));
  requestAnimationFrame(frame);
</script>"""


def node(task, port, url_path):
    command = ["node", WORKERS / "js_client.mjs", FOLLOW_JS, task, f"http://127.0.0.1:{port}{url_path}"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def quiet_pollers(options):
    """It takes a minute, so there is one lap, and both pollers run at once."""
    with (
        site("flask", "sync") as (port, url, _),
        ResumableStreamContext(url) as context,
        context.writer("s"),
        ThreadPoolExecutor() as pool,
    ):
        laps = {task: pool.submit(node, task, port, "/poll/s").result for task in ("visible", "hidden")}
        return compare("a minute of polling a silent source", laps, 1)


def fetch_lap(kind, task, chunks, gap):
    with site("flask", kind) as (port, _, _):
        return node(task, port, path("ours", "ai-sdk", chunks, gap, "ID"))


def resumable_fetch(options):
    sizes = {"chat": (25, 0.02), "20,000": (20_000, 0)}
    clients = {"fetch": ("gevent", "fetch"), "held": ("gevent", "resumable"), "polled": ("sync", "resumable")}
    laps = {
        f"{size}, {name}": partial(fetch_lap, *client, *sizes[size])
        for size in sizes
        for name, client in clients.items()
    }
    return compare("resumableFetch, held and polled, against a plain fetch", laps, options.laps)


def element_lap(browser, with_markdown, characters=200_000, seconds=5):
    [bundle] = PEERS.glob("node_modules/markdown-it/dist/**/markdown-it.esm.min.mjs")
    with site("flask") as (port, url, _), ResumableStreamContext(url) as context, browser.new_page() as page:
        html = PAGE.replace("WITH_MARKDOWN", json.dumps(with_markdown))
        page.route("**/page", lambda route: route.fulfill(content_type="text/html", body=html))
        page.route(
            "**/markdown-it.js", lambda route: route.fulfill(content_type="text/javascript", path=bundle)
        )
        with context.writer("s") as writer:
            page.goto(f"http://127.0.0.1:{port}/page")
            page.wait_for_function("window.gaps")
            for _ in range(seconds * 50):
                writer.write(PARAGRAPH * (characters // len(PARAGRAPH) // seconds // 50 + 1))
                time.sleep(0.02)
        ended = time.monotonic()
        page.wait_for_selector("[state=done]")
        late, gaps = time.monotonic() - ended, sorted(page.evaluate("gaps"))
        if page.evaluate("document.querySelector('resumable-stream').text") != context.snapshot("s").text:
            raise RuntimeError("the element has a wrong text")
    return {
        "p50_gap_ms": gaps[len(gaps) // 2],
        "p95_gap_ms": gaps[len(gaps) * 95 // 100],
        "worst_gap_ms": gaps[-1],
        "end_late_ms": late * 1e3,
    }


def element(options):
    from playwright.sync_api import sync_playwright

    install_peers()
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        laps = {
            name: partial(element_lap, browser, name == "markdown", **options.changes)
            for name in ("plain", "markdown")
        }
        return compare("the time between frames while the element draws a long answer", laps, options.laps)
