"""Runs every Python snippet in the docs, a page to a process, and then uses what the page made."""

import re

import pytest
from support.docs import snippets
from support.processes import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
FLASK = """
client = app.test_client()
assert "data: there" in client.get("/answers/a?q=hi+there").text
"""
BEFORE = {
    "docs/celery.md": "os.environ.update(CELERY_CONFIG_MODULE='apps.eager')",
    "docs/django.md": """
import django
from django.conf import settings
settings.configure(INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"])
django.setup()
""",
}
AFTER = {
    "README.md": FLASK,
    "docs/api.md": "assert context.stats().done == 2",
    "docs/flask.md": FLASK + 'assert client.post("/answers/a/stop").json == {"stopped": False}',
    "docs/celery.md": 'assert "Account 7" in "".join(context.resume_existing_stream(stream_id))',
    "docs/http.md": """
body = application({"PATH_INFO": "/a"}, lambda status, headers: None)
assert b"data: Hello" in b"".join(body)
""",
    "docs/backends.md": """
handler({"id": "a", "question": "hi"}, None)
assert context.has_existing_stream("a") == "done"
""",
    "docs/django.md": """
from django.test import RequestFactory, override_settings
with override_settings(RESUMABLE_SYNC={**RESUMABLE_SYNC, "URL": os.environ["REDIS_URL"]}):
    request = RequestFactory().get("/?q=hi")
    assert b"data: hi" in b"".join(answer(request, "a"))
    assert json.loads(stop(request, "a").content) == {"stopped": False}
""",
}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)])
def test_snippets(page, child, own_server):
    setting = """
os.environ.update(UPSTASH_REDIS_REST_URL="http://127.0.0.1", UPSTASH_REDIS_REST_TOKEN="unused")
tokens = str.split
report_to, sys.stdout = sys.stdout, sys.stderr
"""
    code = [
        setting,
        BEFORE.get(page, ""),
        *snippets(page),
        AFTER[page],
        "print('true', file=report_to, flush=True)",
    ]
    assert child("\n".join(code), url=own_server.url).hear()


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
