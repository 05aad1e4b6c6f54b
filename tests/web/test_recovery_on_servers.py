"""A rolling deploy and a kill on real gunicorn workers, and a real agent through both."""

import itertools
import json
import signal
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from support.docs import snippet
from support.waiting import background, wait_until
from support.web import read_as_a_browser, site

from resumable_sync.http import sse


@pytest.mark.parametrize(
    ("app", "worker"), [("with_flask", "gevent"), ("with_django", "gthread"), ("with_flask", "sync")]
)
def test_thirty_answers_outlive_a_rolling_deploy_and_a_kill(server, app, worker):
    control, seen = server.client, {uuid.uuid4().hex: [] for _ in range(30)}

    with site(server, app, worker, "--workers", "2", env={"LEASE": "4"}) as web:
        for name in seen:
            web.post(f"/recovering/{name}", headers={"Connection": "close"}).raise_for_status()
        readers = {
            name: background(read_as_a_browser, web, f"/recovering/{name}", seen[name]) for name in seen
        }
        wait_until(lambda: all(any(event.data for event in events) for events in seen.values()), 60)
        old = psutil.Process(web.process.pid).children()
        web.process.send_signal(signal.SIGHUP)
        wait_until(lambda: not any(process.is_running() for process in old), 60)
        wait_until(lambda: all(int(control.get(f"attempt:{name}")) > 1 for name in seen), 60)
        for name, events in seen.items():
            begun = control.lrange(f"begun:{name}", 0, -1)
            assert (len(set(begun)), [each for each in events if each.event == "reset"]) == (len(begun), [])

        attempts = {name: control.get(f"attempt:{name}") for name in seen}
        for process in psutil.Process(web.process.pid).children():
            process.kill()
        wait_until(lambda: all(control.get(f"attempt:{name}") != attempts[name] for name in seen), 60)
        control.mset({f"finish:{name}": 1 for name in seen})
        for name, reader in readers.items():
            result, text = reader.result(60), "".join(control.lrange(f"steps:{name}", 0, -1))
            assert result == (text, {"state": "done"})
            assert control.hget(f"saved:{name}", control.get(f"attempt:{name}")) == f"done {text}"


AGENT = """
import signal, sqlite3
from functools import partial
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from resumable_sync.http import sse

def search():
    "Finds it."
    with open(FOLDER + "/calls", "a") as calls:
        calls.write("called ")
    return "[42]"

llm = ChatOpenAI(model="stand-in", base_url=URL, api_key="x").bind_tools([search])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [llm.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([search])).add_edge(START, "model").add_edge("tools", "model")
saver = SqliteSaver(sqlite3.connect(FOLDER + "/checkpoints", check_same_thread=False))
agent = graph.add_conditional_edges("model", tools_condition).compile(saver)

context, source = connect(lease=2), partial(run_agent, agent, "s", "What is it?", sse if FRAMED else str)
if context.info("s") is None:
    context.start("s", source)
else:
    say(context.recover("s", source))
time.sleep(600)
"""


class Model(BaseHTTPRequestHandler):
    """Asks for the tool, and then answers. One call stops in mid-text, until the test lets it go on."""

    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        call = {"index": 0, "id": "c", "type": "function", "function": {"name": "search", "arguments": "{}"}}
        deltas = [{"role": "assistant", "content": "Let me "}, {"content": "look."}, {"tool_calls": [call]}]
        if request["messages"][-1]["role"] == "tool":
            deltas = [{"role": "assistant", "content": "It is "}, {"content": "42."}]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        stops = next(server.calls) == server.stops_in
        for delta in deltas:
            self.wfile.write(
                sse({"id": uuid.uuid4().hex, "choices": [{"index": 0, "delta": delta}]}).encode()
            )
            if stops:
                server.go.wait()

    def log_message(self, *args):
        pass


@pytest.mark.parametrize(
    ("how", "call", "framed"), [("TERM", 1, False), ("TERM", 1, True), ("KILL", 1, True), ("KILL", 2, False)]
)
def test_a_langgraph_agent_goes_on_from_its_last_step(child, connect, stack, tmp_path, framed, how, call):
    model, context = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Model)), connect()
    model.calls, model.stops_in, model.go = itertools.count(1), call, threading.Event()
    model.handle_error = lambda *_: None  # its client gets killed
    background(model.serve_forever, 0.05)
    stack.callback(lambda: (model.go.set(), model.shutdown()))
    settings = f"URL, FOLDER, FRAMED = 'http://127.0.0.1:{model.server_port}', {str(tmp_path)!r}, {framed}\n"
    code = settings + snippet("docs/guide-recovery.md", "def run_agent") + AGENT
    # The handler says when the signal has been seen, after which the model may go on.
    code = code.replace(
        "time.sleep(600)", "ours = signal.signal(15, lambda *a: say(ours(*a)))\ntime.sleep(600)"
    )

    first, half = child(code), ["Let me ", "It is "][call - 1]
    wait_until(lambda: context.has_existing_stream("s") and half in context.snapshot("s").text, 90)
    first.process.send_signal(getattr(signal, f"SIG{how}"))
    first.hear() if how == "TERM" else first.process.wait()
    model.go.set()
    wait_until(lambda: context.has_existing_stream("s") == "lost")
    cursor = context.snapshot("s").cursor
    assert child(code).hear(90) is True
    wait_until(lambda: context.has_existing_stream("s") == "done", 60)

    text = context.snapshot("s").text
    if framed:
        text = "".join(event.removeprefix("data: ") for event in text.split("\n\n"))
    assert (text, (tmp_path / "calls").read_text()) == ("Let me look.[42]It is 42.", "called ")
    assert next(model.calls) - 1 == (2 if how == "TERM" else 3)
    if how == "TERM" and not framed:
        assert context.snapshot("s", after=cursor).text == "[42]It is 42."
