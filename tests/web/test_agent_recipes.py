"""The guides' recipes for blocking clients and approvals, with the real packages and a stand-in model."""

from functools import partial
from types import SimpleNamespace

import ollama
import openai
import pytest
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from support.docs import snippet
from support.model import model
from support.waiting import wait_until

from resumable_sync import current_stream
from resumable_sync.http import respond

GIVEN = {"messages": [("user", "?")]}


@pytest.fixture
def recipes(connect):
    names = {
        "partial": partial,
        "current_stream": current_stream,
        "streams": SimpleNamespace(context=connect()),
    }
    exec(snippet("docs/guide-agents.md", "def hang_up_at_stop"), names)
    exec(snippet("docs/guide-recovery.md", "def approve"), names)
    return SimpleNamespace(**names)


def agent_of(*nodes):
    graph = StateGraph(MessagesState).add_sequence([(str(n), node) for n, node in enumerate(nodes)])
    return graph.add_edge(START, "0").compile(InMemorySaver())


def test_a_stop_hangs_up_on_a_nodes_silent_model_and_no_later_node_runs(recipes, stack):
    def source():
        try:
            yield from recipes.run_until_approval(agent, "chat", GIVEN)
        finally:
            ran.append("the source's end")

    stand_in, context, ran = stack.enter_context(model()), recipes.streams.context, []
    client = openai.DefaultHttpxClient(event_hooks=recipes.hooks)
    llm = ChatOpenAI(model="silent", base_url=stand_in.url, api_key="x", http_client=client)
    agent = agent_of(lambda state: {"messages": [llm.invoke(state["messages"])]}, ran.append)
    context.start("s", source)
    wait_until(lambda: "Hello" in context.snapshot("s").text, 60)
    context.cancel("s")
    assert stand_in.hang_ups.get(timeout=10)
    assert wait_until(lambda: ran) == ["the source's end"]


def test_an_approval_ends_one_stream_and_starts_another_once(recipes):
    def pay(state):
        verdicts.append(interrupt("Pay?"))
        return {"messages": [AIMessage("Paid.")]}

    context, verdicts, agent = recipes.streams.context, [], agent_of(pay)
    context.start("s", partial(recipes.run_until_approval, agent, "chat", GIVEN))
    body = b"".join(respond(context, {}, "s", format="framed").body).decode()
    approval_id = body.split('event: approval\ndata: {"id":"')[1].partition('"')[0]
    assert (verdicts, context.has_existing_stream("s")) == ([], "done")
    [stream_id] = {recipes.approve(agent, "chat", approval_id, verdict) for verdict in ("yes", "yes again")}
    assert (list(context.resume_existing_stream(stream_id)), verdicts) == (["data: Paid.\n\n"], ["yes"])


def test_a_stop_hangs_up_on_ollama(recipes, stack):
    stand_in, context = stack.enter_context(model()), recipes.streams.context
    client = ollama.Client(stand_in.url, event_hooks=recipes.hooks)
    source = (part.message.content for part in client.chat("silent", stream=True))
    assert next(context.resumable_stream("s", source)) == "Hello"
    context.cancel("s")
    assert stand_in.hang_ups.get(timeout=10)


@pytest.mark.slow
def test_a_stop_hangs_up_on_litellms_blocking_streams(child, stack):
    stand_in = stack.enter_context(model())
    code = f"""
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
import httpx, litellm
{snippet("docs/guide-agents.md", "def hang_up_at_stop")}
asked = dict(messages=[dict(role="user", content="?")], api_base="{stand_in.url}", api_key="x", stream=True)

def through_openai():
    with hanging_up(litellm.completion("openai/silent", **asked)) as reply:
        yield from (part.choices[0].delta.content for part in reply)

def through_the_hook():
    client = litellm.HTTPHandler(client=httpx.Client(event_hooks=hooks))
    reply = litellm.completion("anthropic/silent", client=client, **asked)
    yield from (part.choices[0].delta.content for part in reply)

context, sys.stdout = connect(), sys.stderr
for source in (through_openai, through_the_hook):
    assert next(context.resumable_stream(source.__name__, source)) == "Hello"
    context.cancel(source.__name__)
print("true", file=sys.__stdout__, flush=True)
hear()
"""
    assert child(code).hear(90)
    assert [stand_in.hang_ups.get(timeout=10) for _ in "12"]
