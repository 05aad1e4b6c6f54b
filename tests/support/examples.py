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


def wait_for_more(page, selector=".answer"):
    length = len(page.text_content(selector))
    page.wait_for_function(f"document.querySelector('{selector}').textContent.length > {length + 30}")


def ending(page, selector=".answer"):
    state = page.locator(".state, #state").first
    expect(state).to_have_text(re.compile("done|failed|cancelled|lost|gone"))
    return state.text_content(), page.text_content(selector)
