"""The real OpenAI and Anthropic packages under gunicorn, against a stand-in model."""

import json

import httpx
import pytest
from support.model import model
from support.sources import until_error
from support.web import Steering, site

from resumable_sync import ProducerLost, StreamCancelled, hang_up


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
