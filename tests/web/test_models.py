"""The real OpenAI and Anthropic packages under gunicorn, against a stand-in model."""

import gc
import json
import threading
import weakref
from functools import partial

import anthropic
import httpx
import openai
import pytest
import requests
import urllib3
from support.model import model
from support.sources import until_error
from support.web import Steering, site

from resumable_sync import ProducerLost, StreamCancelled, hang_up, hanging_up


@pytest.mark.parametrize("worker", ["gevent", "gthread"])
def test_a_stop_or_a_deploy_hangs_up_on_a_silent_model_and_saves_once(server, connect, stack, worker):
    stand_in, context = (
        stack.enter_context(model()),
        connect(key_prefix="resumable-sync", watchdog_interval=600),
    )
    web = stack.enter_context(
        site(server, "with_models", worker, "--graceful-timeout", "3", env={"MODEL_URL": stand_in.url})
    )

    def ask(client, query=""):
        source = Steering(server.client)
        web.post(path := f"/{client}/{source.id}", params=query)
        return source, path, context.resume_existing_stream(source.id)

    source, path, reader = ask("openai", "stop=1")  # before the source began
    assert until_error(reader, StreamCancelled)[0] == []
    assert list(map(json.loads, source.notes())) == [["cancelled", "", path]]

    for client, state in [
        *((each, "cancelled") for each in ("openai", "anthropic", "async_openai")),
        ("openai", "lost"),
    ]:
        source, path, reader = ask(client)
        assert next(reader) == "Hello"
        context.cancel(source.id) if state == "cancelled" else web.process.terminate()
        until_error(reader, StreamCancelled if state == "cancelled" else ProducerLost)
        assert list(map(json.loads, source.notes())) == [[state, "Hello", path]]
        assert stand_in.hang_ups.get(timeout=5)


def test_hang_up_leaves_a_finished_replys_connection_to_its_next_user(upstash):
    with httpx.Client(headers={"Upstash-Encoding": "base64"}, trust_env=False) as client:
        finished = client.post(upstash.url, json=["PING"])
        hang_up(finished)
        assert (
            client.post(upstash.url, json=["PING"]).extensions["network_stream"]
            is finished.extensions["network_stream"]
        )
    with pytest.raises(TypeError, match="httpx"):
        hang_up("a reply")


ASKED = {"model": "silent", "messages": [{"role": "user", "content": "?"}]}
WAYS = {
    "requests": lambda llm: requests.post(f"{llm.base_url}/chat", json=ASKED, stream=True),
    "urllib3": lambda llm: urllib3.request("POST", f"{llm.base_url}/chat", json=ASKED, preload_content=False),
    "chat": lambda llm: llm.chat.completions.create(stream=True, **ASKED),
    "chat helper": lambda llm: llm.chat.completions.stream(**ASKED),
    "chat streaming": lambda llm: llm.chat.completions.with_streaming_response.create(stream=True, **ASKED),
    "responses": lambda llm: llm.responses.create(model="silent", stream=True),
    "responses helper": lambda llm: llm.responses.stream(model="silent", input="?"),
    "responses streaming": lambda llm: llm.responses.with_streaming_response.create(
        model="silent", stream=True
    ),
    "messages": lambda llm: llm.messages.create(max_tokens=9, stream=True, **ASKED),
    "messages helper": lambda llm: llm.messages.stream(max_tokens=9, **ASKED),
    "messages beta helper": lambda llm: llm.beta.messages.stream(max_tokens=9, **ASKED),
    "messages streaming": lambda llm: llm.messages.with_streaming_response.create(
        max_tokens=9, stream=True, **ASKED
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_hang_up_works_for_each_way_of_streaming(connect, stack, way):
    def source():
        with WAYS[way](client(base_url=stand_in.url, api_key="none")) as reply, hanging_up(reply):
            yield "asked"
            test_is_over.wait()  # so that nothing but `hang_up` can close the connection

    stand_in, context, test_is_over = stack.enter_context(model()), connect(), threading.Event()
    client = anthropic.Anthropic if way.startswith("messages") else openai.OpenAI
    stack.callback(test_is_over.set)
    assert next(context.resumable_stream("s", source)) == "asked"
    context.cancel("s")
    assert stand_in.hang_ups.get(timeout=10)


@pytest.mark.parametrize(("version", "named"), [(b"HTTP/2", "HTTP/2"), (b"HTTP/1.1", "transport")])
def test_hang_up_refuses_a_reply_that_has_no_connection_of_its_own(version, named):
    with pytest.raises(ValueError, match=named):
        hang_up(httpx.Response(200, content=iter([b"a"]), extensions={"http_version": version}))


def test_hang_up_leaves_a_finished_requests_connection_to_its_next_user(upstash):
    pool = urllib3.connection_from_url(upstash.url)
    for _ in "12":
        hang_up(pool.request("POST", "/", json=["PING"], headers={"Upstash-Encoding": "base64"}))
    assert (pool.num_connections, pool.pool.queue[-1].is_connected) == (1, True)


def test_hanging_up_checks_a_reply_at_once_and_forgets_it_afterwards(connect):
    def source():
        with pytest.raises(TypeError, match="not str"), hanging_up("a reply"):
            pass
        with hanging_up(httpx.Response(200)) as reply:
            kept = weakref.ref(reply)
        del reply
        gc.collect()
        yield str(kept())

    assert list(connect().resumable_stream("s", source)) == ["None"]


def test_a_stop_callback_that_was_removed_is_not_called(connect):
    context, called, last = connect(), [], threading.Event()
    with context.writer("s") as writer:
        remove = writer.on_stop(partial(called.append, "removed"))
        writer.on_stop(last.set)
        remove()
        remove()
        context.cancel("s")
        assert (last.wait(10), called) == (True, [])
