"""A chat whose answers survive a reload. Run it with scripts/demo."""

import os
import secrets
from functools import partial

from flask import Flask, abort, render_template, request, session
from model import answer_to

from resumable_sync.flask import ResumableStreams

app = Flask(__name__)
app.config.update(
    SECRET_KEY=os.environ.get("SECRET_KEY") or secrets.token_hex(),  # several workers need the same one
    SESSION_COOKIE_SAMESITE="Lax",
    RESUMABLE_SYNC_URL=os.environ.get("REDIS_URL") or "memory://",  # memory:// suits one process only
)
app.logger.setLevel("INFO")
streams = ResumableStreams(app)


def generate(stream_id: str, question: str):
    app.logger.info("Answering %s", stream_id)
    yield from answer_to(question)
    # Save the answer here: this line runs even if the browser has gone.


def require_owner(stream_id: str) -> None:
    if session.get("turn", {}).get("id") != stream_id:
        abort(404)


@app.get("/")
def page():
    return render_template("chat.html", turn=session.get("turn"))


@app.post("/answers")
def ask():
    question = str(request.get_json().get("question", "")).strip()[:300] or abort(400)
    stream_id = secrets.token_urlsafe(16)
    streams.context.create_new_resumable_stream(stream_id, partial(generate, stream_id, question)).close()
    session["turn"] = {"id": stream_id, "question": question}
    return session["turn"], 201


@app.get("/answers/<stream_id>")
def follow(stream_id: str):
    require_owner(stream_id)
    return streams.response(stream_id, format="json")


@app.post("/answers/<stream_id>/stop")
def stop(stream_id: str):
    require_owner(stream_id)
    return {"stopped": streams.context.cancel(stream_id)}


if __name__ == "__main__":
    app.run(port=int(os.environ.get("PORT", 8000)))
