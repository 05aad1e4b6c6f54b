"""The same source behind a resumable view and a plain one, for Flask and Django under gunicorn."""

import json
import os
import sys
import time
import uuid
from functools import cache, partial

import redis
from storing_floor import StoringFloor

from resumable_sync import current_stream

BY_HAND = {"events": "data: {}\n\n".format, "json": lambda token: f"data: {json.dumps(token)}\n\n"}

client = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)


def counting(query):
    count, gap, framed = int(query["chunks"]), float(query["gap"]), query["format"] in ("framed", "ai-sdk")
    for n in range(count):
        yield f'data: {{"type":"text-delta","id":"0","delta":"<{n}>"}}\n\n' if framed else f"<{n}>"
        if gap:  # on a thread, even a sleep of 0 takes 50 microseconds
            time.sleep(gap)


def asking(query):
    messages = [{"role": "user", "content": f"{query['chunks']} {query['gap']}"}]
    with llm.chat.completions.create(model="m", messages=messages, stream=True) as reply:
        for part in reply:
            yield part.choices[0].delta.content


def stamped(query):
    """Says when each chunk was made, and hands over at a deploy."""
    stream = current_stream()
    yield stream.earlier_text
    for n in range(stream.earlier_text.count("<"), int(query["chunks"])):
        time.sleep(float(query["gap"]))
        yield f"<{n}>{time.monotonic():.4f};"
        if n % 10 == 0 and stream.draining:
            return stream.hand_over()


source = counting
if "MODEL_URL" in os.environ:
    import openai

    source, llm = asking, openai.OpenAI(base_url=os.environ["MODEL_URL"], api_key="none")


def plain(query):
    frame = BY_HAND.get(query["format"])
    return map(frame, source(query)) if frame else source(query)


@cache
def storing_floor():
    return StoringFloor(os.environ["REDIS_URL"])


def floor(query):
    """Stores the text, gives each event an id, and writes about as often as we do in a busy process."""
    stream = storing_floor().start(uuid.uuid4().hex, partial(source, query))
    interval = 0.055 if "gunicorn.workers.ggevent" in sys.modules else 0.086
    given, offset, running = 0, 0, True
    while running:
        time.sleep(interval)
        running = stream.running.locked()
        chunks = stream.chunks[given:]
        given += len(chunks)
        yield "".join([f"data: {chunk}\nid: {(offset := offset + len(chunk))}\n\n" for chunk in chunks])


STREAMED_BY_HAND = {"plain": plain, "floor": floor}


def polled_by_hand(stream_id):
    return {"chunks": [fields["text"] for _, fields in client.xrange(stream_id)]}


def arguments(view, query):
    if view == "poll":
        return {}
    if view == "stamped":
        return {"make_stream": partial(stamped, query), "recover": partial(stamped, query)}
    return {"make_stream": partial(source, query), "format": query["format"]}


# Each imports only its own framework, as a real app does. A source takes along the state of all that are in.
def flask_app():
    import flask

    from resumable_sync.flask import ResumableStreams

    app = flask.Flask(__name__)
    streams = ResumableStreams(app)

    @app.get("/<view>/<stream_id>")
    def answer(view, stream_id):
        query = flask.request.args
        if view in STREAMED_BY_HAND:
            return flask.Response(STREAMED_BY_HAND[view](query), mimetype="text/event-stream")
        if view == "plain-poll":
            return polled_by_hand(stream_id)
        return streams.response(stream_id, **arguments(view, query))

    return app


def django_app():
    from django import conf, http, urls
    from django.core.wsgi import get_wsgi_application

    from resumable_sync.django import stream_response

    def answer(request, view, stream_id):
        query = request.GET
        if view in STREAMED_BY_HAND:
            return http.StreamingHttpResponse(STREAMED_BY_HAND[view](query), content_type="text/event-stream")
        if view == "plain-poll":
            return http.JsonResponse(polled_by_hand(stream_id))
        return stream_response(request, stream_id, **arguments(view, query))

    conf.settings.configure(ROOT_URLCONF=(urls.path("<view>/<stream_id>", answer),), ALLOWED_HOSTS=["*"])
    return get_wsgi_application()
