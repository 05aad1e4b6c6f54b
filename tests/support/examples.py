import contextlib
import re
import sys
import tempfile
from types import SimpleNamespace

from playwright.sync_api import expect

from .processes import ROOT, free_port, running

EXAMPLES = ROOT / "examples"


@contextlib.contextmanager
def example(name, port=None, **env):
    """As scripts/demo runs it, with no REDIS_URL unless one is given."""
    port = port or free_port()
    with tempfile.TemporaryDirectory() as folder:
        env = {"PORT": str(port), "REDIS_URL": "", "INSTANCE_PATH": folder, "MODEL": "", **env}
        with running([sys.executable, EXAMPLES / name / "app.py"], port=port, env=env) as process:
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", process=process)


def wait_for_more(page):
    length = len(page.text_content("resumable-stream"))
    page.wait_for_function(f"document.querySelector('resumable-stream').textContent.length > {length + 10}")


def ending(page):
    """The state and text of the page's last answer, once that has ended."""
    answer = page.locator("resumable-stream").last
    expect(answer).to_have_attribute("state", re.compile("done|failed|cancelled|lost"))
    return answer.get_attribute("state"), answer.text_content()


def let_leases_run_out(server):
    for key in server.client.keys("*:state"):
        server.client.hset(key, "deadline", 1)
