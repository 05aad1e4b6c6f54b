"""The same source behind a resumable view and a plain one, for Flask and Django under gunicorn."""

import json
import time
from functools import partial

import django.conf
import django.core.wsgi
import django.http
import django.urls
import flask

from resumable_sync.django import stream_response
from resumable_sync.flask import ResumableStreams

BY_HAND = {"events": "data: {}\n\n".format, "json": lambda token: f"data: {json.dumps(token)}\n\n"}


def source(query):
    count, gap, framed = int(query["chunks"]), float(query["gap"]), query["format"] in ("framed", "ai-sdk")
    for n in range(count):
        yield f'data: {{"type":"text-delta","id":"0","delta":"<{n}>"}}\n\n' if framed else f"<{n}>"
        time.sleep(gap)


def plain(query):
    frame = BY_HAND.get(query["format"])
    return map(frame, source(query)) if frame else source(query)


flask_app = flask.Flask(__name__)
streams = ResumableStreams(flask_app)


@flask_app.get("/<view>/<stream_id>")
def flask_view(view, stream_id):
    query = flask.request.args
    if view == "plain":
        return flask.Response(plain(query), mimetype="text/event-stream")
    return streams.response(stream_id, partial(source, query), format=query["format"])


def django_view(request, view, stream_id):
    query = request.GET
    if view == "plain":
        return django.http.StreamingHttpResponse(plain(query), content_type="text/event-stream")
    return stream_response(request, stream_id, partial(source, query), format=query["format"])


django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
urlpatterns = [django.urls.path("<view>/<stream_id>", django_view)]
django_app = django.core.wsgi.get_wsgi_application()
