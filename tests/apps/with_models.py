import json
import os
from functools import partial

import anthropic
import openai
from flask import Flask, request

from resumable_sync import current_stream, hang_up
from resumable_sync.flask import ResumableStreams

from . import steered

app = Flask(__name__)
app.config["RESUMABLE_SYNC_LEASE"] = 600  # so that only a message can bring a stop in time
streams = ResumableStreams(app)
WHERE = {"base_url": os.environ["MODEL_URL"], "api_key": "none", "max_retries": 0}
ASK = {"model": "silent", "messages": [], "max_tokens": 9}


def with_openai():
    with openai.OpenAI(**WHERE).chat.completions.create(**ASK, stream=True) as reply:
        current_stream().on_stop(partial(hang_up, reply))
        for part in reply:
            yield part.choices[0].delta.content


def with_anthropic():
    with anthropic.Anthropic(**WHERE).messages.stream(**ASK) as reply:
        current_stream().on_stop(partial(hang_up, reply))
        yield from reply.text_stream


async def with_async_openai():
    async with await openai.AsyncOpenAI(**WHERE).chat.completions.create(**ASK, stream=True) as reply:
        async for part in reply:
            yield part.choices[0].delta.content


def save(ending):
    steered.note(ending.stream_id, json.dumps([ending.state, ending.text, request.path]))


@app.post("/<client>/<stream_id>")
def ask(client, stream_id):
    streams.context.start(stream_id, globals()[f"with_{client}"], on_end=save)
    if "stop" in request.args:
        streams.context.cancel(stream_id)
    return "", 201
