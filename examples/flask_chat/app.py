"""A chat whose answers survive a reload and, with a real Redis, their server. Run it with scripts/demo."""

import os
import secrets
from contextlib import suppress
from functools import partial
from itertools import takewhile

from database import Message, db, set_up
from flask import Flask, abort, render_template, request
from login import tokens
from model import answer

from resumable_sync import (
    BackendUnavailable,
    Ending,
    LimitExceeded,
    PublicError,
    StreamExpired,
    StreamNotFound,
)
from resumable_sync.flask import ResumableStreams

app = Flask(__name__, instance_path=os.environ.get("INSTANCE_PATH"))
app.config["RESUMABLE_SYNC_URL"] = os.environ.get("REDIS_URL") or "memory://"  # which suits one process only
set_up(app)
streams = ResumableStreams(app)


@app.post("/messages")
def ask():
    question = str(request.get_json().get("question", "")).strip()[:2000]
    if not question:
        return {"problem": "Type a question first."}, 400
    message = Message(id=secrets.token_urlsafe(16), user=tokens()[0], question=question)
    db.session.add(message)
    streams.context.start(message.id, source_of(message), on_end=save)
    db.session.commit()  # the model is asked only once this view has succeeded
    return message.as_json(), 201


def source_of(message: Message):
    return partial(answer, history(until=message))


def save(ending: Ending):
    """Runs however an attempt ends, before the page hears of that. A later attempt's save must stay."""
    newest = (
        ending.attempt - 1 if ending.state == "lost" else ending.attempt
    )  # the latest that this may overwrite
    row = db.update(Message).where(Message.id == ending.stream_id, Message.attempt <= newest)
    problem = ending.error.message if isinstance(ending.error, PublicError) else None
    db.session.execute(
        row.values(answer=ending.text, state=ending.state, problem=problem, attempt=ending.attempt)
    )
    db.session.commit()


@app.get("/messages/<message_id>/stream")
def follow(message_id: str):
    """If the answer's worker has died, this one takes it up."""
    return streams.response(message_id, format="json", recover=source_of(own(message_id)), on_end=save)


@app.post("/messages/<message_id>/stop")
def stop(message_id: str):
    return {"stopped": streams.context.cancel(own(message_id).id)}


@app.get("/messages/<message_id>")
def one(message_id: str):
    return so_far(own(message_id))


@app.get("/messages")
def messages():
    return [so_far(message) for message in chat()]


@app.get("/")
def page():
    return render_template("chat.html", messages=messages()), {"Cache-Control": "no-store"}  # for Back


def so_far(message: Message) -> dict:
    """An answer that is running, or was lost and may be recovered, has its text in Redis."""
    if message.state in ("running", "lost"):
        with suppress(BackendUnavailable, StreamNotFound, StreamExpired):
            now = streams.context.snapshot(message.id)
            return {**message.as_json(), "answer": now.text, "cursor": now.cursor, "state": "running"}
    return message.as_json()


@app.errorhandler(BackendUnavailable)
@app.errorhandler(LimitExceeded)
def unavailable(error):
    return {"problem": "The chat cannot do that just now. Try again in a moment."}, 503


def own(message_id: str) -> Message:
    message = db.session.get(Message, message_id)
    return message if message and message.user in tokens() else abort(404)


def chat() -> list[Message]:
    theirs = db.select(Message).where(Message.user.in_(tokens()))
    return list(db.session.scalars(theirs.order_by(Message.asked_at)))


def history(until: Message) -> list[dict]:
    earlier = takewhile(lambda each: each is not until, chat())
    turns = [turn for each in earlier for turn in [("user", each.question), ("assistant", each.answer)]]
    return [{"role": role, "content": text} for role, text in [*turns, ("user", until.question)] if text]


if __name__ == "__main__":
    app.run(port=int(os.environ.get("PORT", 8000)))
