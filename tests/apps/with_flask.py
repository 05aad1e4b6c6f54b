import contextlib
import os
import signal
import time
from functools import partial

from asgiref.wsgi import WsgiToAsgi
from flask import Flask, current_app, g, request, stream_with_context

from resumable_sync import StreamCancelled
from resumable_sync.flask import ResumableStreams

from . import recovering, steered

app = Flask("the app")
asgi = WsgiToAsgi(app)
app.config.update(RESUMABLE_SYNC_WATCHDOG_INTERVAL="0.2", RESUMABLE_SYNC_LEASE=os.environ.get("LEASE", 2))
streams = ResumableStreams()
streams.init_app(app)
if os.environ.get("CHAIN_SIGTERM"):
    earlier = signal.signal(signal.SIGTERM, lambda *arguments: earlier(*arguments))
if os.environ.get("ASK_AT_IMPORT"):
    streams.context.has_existing_stream("start-up")
if os.environ.get("USE_AT_IMPORT"):
    list(streams.context.resumable_stream(f"import-{os.getpid()}", ["a"]))


def look_around():
    g.resource = "the source's"
    return f"{current_app.name}, {g.user}, {request.args['start']}, {request.get_data(as_text=True)}"


@app.route("/s", defaults={"stream_id": None})
@app.route("/s/<stream_id>", methods=["GET", "POST"])
def stream(stream_id):
    g.user, g.stream_id, g.of_the_view = "a user", stream_id, "the view's"
    time.sleep(float(request.args.get("work", 0)))
    make = partial(steered.source, stream_id, look=look_around)
    sources = {
        None: lambda: None,
        "plain": lambda: make,
        "wrapped": lambda: stream_with_context(make()),
        "decorated": lambda: stream_with_context(lambda: make()),
    }
    headers = {"Connection": "keep-alive", "cache-control": "no-cache", "X-Worker": str(os.getpid())}
    headers |= {"Content-Location": request.args["location"]} if "location" in request.args else {}
    source = sources[request.args.get("start")]()
    return streams.response(stream_id, source, headers=headers, **steered.options(request.args))


@app.post("/counting/<stream_id>")
def counting(stream_id):
    source = (time.sleep(0.1) or f"{n}," for n in range(int(request.args["to"])))
    streams.context.start(stream_id, source, on_end=bool)
    return worker()


@app.route("/recovering/<name>", methods=["GET", "POST"])
def recovered(name):
    if request.method == "POST":
        return str(recovering.start(streams.context, name))
    return streams.response(name, **recovering.options(name))


@app.get("/worker")
def worker():
    return str(os.getpid())


@app.post("/stop/<stream_id>")
def stop(stream_id):
    return str(streams.context.cancel(stream_id))


@app.post("/saving/<stream_id>")
def saving(stream_id):
    seconds = float(request.args["seconds"])

    def source():
        if "after" not in request.args:
            time.sleep(600)
        with contextlib.suppress(StreamCancelled):
            yield from streams.context.resume_existing_stream(request.args["after"])

    streams.context.start(stream_id, source, on_end=lambda ending: time.sleep(seconds))
    return ""


@app.teardown_appcontext
def tear_down(error):
    for name in ("of_the_view", "resource"):
        if name in g and "notes" in app.config:
            app.config["notes"].append(g.pop(name) if name == "resource" else g.get(name))


@app.post("/notes")
def notes():
    assert "user" not in g
    return app.config.setdefault("notes", [])


@app.get("/readers")
def readers():
    return app.json.response(streams.context.stats().readers)
