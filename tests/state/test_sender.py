"""What shares a round trip, on a connection that the test holds up."""

import queue
from contextvars import copy_context

from support.waiting import wait_until

from resumable_sync._context import engine_of
from resumable_sync._options import Options
from resumable_sync._process import runtime
from resumable_sync._process.services import Services
from resumable_sync._redis import sender
from resumable_sync._redis.client import Client
from resumable_sync._redis.keys import stream_keys
from resumable_sync._redis.scripts import APPEND, CLAIM
from resumable_sync._redis.store import Request


class Connection:
    def __init__(self):
        self.rounds, self.turns = queue.Queue(), queue.Queue()

    def execute(self, commands):
        self.rounds.put({command.script: command.size for command in commands})
        self.turns.get()
        return [[*[b"ok"] * command.size, 0, b""] for command in commands]

    def close(self):
        pass


def test_a_crowd_of_claims_goes_in_several_rounds_and_holds_up_no_text(monkeypatch, stack):
    monkeypatch.setattr(sender, "_NEAR", 600)
    connection, answers = Connection(), queue.Queue()
    client = Client(Services(runtime.current(), Options()), None, lambda address: connection)
    stack.callback(client.close)

    def submit(script, urgent):
        client.submit(Request(script, stream_keys("p", "s"), (b"",), answers.put), urgent=urgent)

    submit(CLAIM, True)
    assert connection.rounds.get(timeout=10) == {CLAIM: 1}
    for _ in range(100):
        submit(CLAIM, True)
    submit(APPEND, False)
    for _ in range(10):
        connection.turns.put(None)
    assert connection.rounds.get(timeout=10) == {CLAIM: 16, APPEND: 1}
    assert [answers.get(timeout=10) for _ in range(102)] == [b"ok"] * 102


def test_a_thread_that_inherits_a_senders_variables_is_not_refused(connect):
    """As every new thread does on a free-threaded build."""
    context, variables = connect(), []
    engine_of(context).store.follow(engine_of(context).keys("s"), lambda _: variables.append(copy_context()))
    assert wait_until(lambda: variables)[0].run(context.has_existing_stream, "s") is None
