"""The same source behind a resumable view and a plain one, for Flask and Django under gunicorn."""

import json
import time
from functools import partial

BY_HAND = {"events": "data: {}\n\n".format, "json": lambda token: f"data: {json.dumps(token)}\n\n"}


def source(query):
    count, gap, framed = int(query["chunks"]), float(query["gap"]), query["format"] in ("framed", "ai-sdk")
    for n in range(count):
        yield f'data: {{"type":"text-delta","id":"0","delta":"<{n}>"}}\n\n' if framed else f"<{n}>"
        time.sleep(gap)


def plain(query):
    frame = BY_HAND.get(query["format"])
    return map(frame, source(query)) if frame else source(query)


# Each imports only its own framework, as a real app does. A source takes along the state of all that are in.
def flask_app():
    import flask

    from resumable_sync.flask import ResumableStreams

    app = flask.Flask(__name__)
    streams = ResumableStreams(app)

    @app.get("/<view>/<stream_id>")
    def answer(view, stream_id):
        query = flask.request.args
        if view == "plain":
            return flask.Response(plain(query), mimetype="text/event-stream")
        return streams.response(stream_id, partial(source, query), format=query["format"])

    return app


def django_app():
    from django import conf, http, urls
    from django.core.wsgi import get_wsgi_application

    from resumable_sync.django import stream_response

    def answer(request, view, stream_id):
        query = request.GET
        if view == "plain":
            return http.StreamingHttpResponse(plain(query), content_type="text/event-stream")
        return stream_response(request, stream_id, partial(source, query), format=query["format"])

    conf.settings.configure(ROOT_URLCONF=(urls.path("<view>/<stream_id>", answer),), ALLOWED_HOSTS=["*"])
    return get_wsgi_application()
