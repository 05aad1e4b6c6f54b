"""The agents guide on the real packages, PostgreSQL and a stand-in model."""

import pytest
from support.agent_model import agent_model
from support.django_project import django_project
from support.docs import snippet
from support.rows import new_database

GUIDE = "docs/guide-agents.md"
RECIPES = ["import pydantic_ai", "import agents", "import ChatOpenAI", "import litellm"]
PATCHING = {"threads": "", "gevent": "from gevent import monkey; monkey.patch_all()\n"}
NO_CONNECTION_IS_LEFT = """
from support.waiting import wait_until
count = "select count(*) from pg_stat_activity where datname = current_database()"
wait_until(lambda: connection.cursor().execute(count).fetchone() == (1,))
"""
ASK_EACH = """
import re, time, urllib.request
from chat import models
from django.template import Context, Template
from resumable_sync.http import parse_sse
from support.waiting import wait_until

seen = lambda: json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"]))
tag = Template("{% load resumable_sync %}{% stream row %}")
page = lambda row: re.search(">(.*?)</resumable-stream>", tag.render(Context({"row": row})))[1]

def ask(question):
    before = seen()
    (row := Message(question=question)).start_stream()
    if question == "silent":
        wait_until(lambda: page(row) == "Users: 1", 60)
        stopped_at = time.time()
        row.stop_stream()
        assert wait_until(lambda: seen()["hang_ups"][len(before["hang_ups"]):])[0] - stopped_at < 5
    live = parse_sse(Client().get(row.stream_url).getvalue().decode())[:-1]
    row.refresh_from_db()
    assert (live, page(row)) == (row.stream_events, "Users: 1"), (live, row.stream_state)
    assert live[0] == ("tool", '{"name":"count_users"}')
    return [row.stream_state, row.tokens, seen()["calls"] - before["calls"]]

User.objects.create()
outcomes, sys.stdout = [], sys.stderr  # the packages print
for recipe in RECIPES:
    exec(recipe, vars(models))
    if "agents" in vars(models):
        models.agents.set_default_openai_api("chat_completions")
    outcomes.append([ask(question) for question in ("whole", "silent", "cut")])
sys.stdout = sys.__stdout__
"""


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("mode", PATCHING)
def test_each_recipe_streams_stops_and_records_its_usage(child, tmp_path, postgres, stack, mode):
    settings = {
        "OPENAI_BASE_URL": stack.enter_context(agent_model()).url,
        "OPENAI_API_KEY": "none",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    recipes = [snippet(GUIDE, each) for each in RECIPES]
    code = f"os.environ.update({settings})\nRECIPES = {recipes}{ASK_EACH}{NO_CONNECTION_IS_LEFT}say(outcomes)"
    models, url = snippet(GUIDE, "chat/models.py"), new_database(postgres)
    outcomes = django_project(child, tmp_path, models, code, url=url, first=PATCHING[mode])
    assert outcomes == [[["done", 20, 2], ["cancelled", 10, 2], ["failed", 10, 2]]] * 4


@pytest.mark.parametrize("mode", PATCHING)
def test_a_tool_can_query_in_each_pool_and_leaves_no_connection(child, tmp_path, postgres, mode):
    code = f"""
import anyio, asyncio
from asgiref.sync import sync_to_async
from chat import models
from concurrent.futures import ThreadPoolExecutor
{snippet(GUIDE, "@in_own_thread")}
pool = ThreadPoolExecutor()

async def answer(message):
    yield str(await asyncio.to_thread(count_users))
    yield str(await sync_to_async(count_users)())
    yield str(await sync_to_async(count_users, thread_sensitive=False)())
    yield str(await anyio.to_thread.run_sync(count_users))
    yield str(await asyncio.get_running_loop().run_in_executor(pool, count_staff))
    with pytest.raises(ZeroDivisionError):
        await asyncio.to_thread(lambda: count_users() / 0)

models.answer = answer
User.objects.create()
(row := Message()).start_stream()
outcome = finish(row)
{NO_CONNECTION_IS_LEFT}
say(outcome)
"""
    models, url = snippet(GUIDE, "chat/models.py"), new_database(postgres)
    assert django_project(child, tmp_path, models, code, url=url, first=PATCHING[mode]) == ["done", "11110"]


def test_an_adapters_error_event_fails_the_row(child, tmp_path):
    models = """
    from pydantic_ai import Agent
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    class Message(StreamedModel):
        breaks = models.BooleanField()
        stream_format = "ai-sdk"

        def stream_source(self):
            async def model(*_):
                yield "half"
                yield str(1 / (not self.breaks))

            asked = b'''{"id": "c", "trigger": "submit-message",
                "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "?"}]}]}'''
            agent = Agent(FunctionModel(stream_function=model))
            adapter = VercelAIAdapter(agent, VercelAIAdapter.build_run_input(asked))
            return adapter.encode_stream(adapter.run_stream())
    """
    code = """
        for breaks in (False, True):
            (row := Message(breaks=breaks)).start_stream()
            assert b"half" in Client().get(row.stream_url).getvalue()
        say(list(Message.objects.values_list("stream_state", flat=True)))
    """
    assert django_project(child, tmp_path, models, code) == ["done", "failed"]
