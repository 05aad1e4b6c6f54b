"""The guide's recipes for LangGraph, with the real packages and a stand-in model."""

from functools import partial
from types import SimpleNamespace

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
    for containing in ("def hang_up_at_stop", "def approve"):
        exec(snippet("docs/guide-recovery.md", containing), names)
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
    llm = ChatOpenAI(model="silent", base_url=stand_in.url, api_key="x", http_client=recipes.http_client)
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
