"""A chat whose answers survive a reload. Run it with scripts/demo."""

import os
import secrets
from functools import partial

from database import Message, db, set_up
from flask import Flask, abort, render_template, request, session
from model import answer

from resumable_sync import BackendUnavailable, Ending, LimitExceeded, StreamExpired, StreamNotFound
from resumable_sync.flask import ResumableStreams

app = Flask(__name__, instance_path=os.environ.get("INSTANCE_PATH"))
app.config.update(
    SESSION_COOKIE_NAME="flask_chat",
    SESSION_COOKIE_SAMESITE="Lax",
    RESUMABLE_SYNC_URL=os.environ.get("REDIS_URL") or "memory://",  # memory:// suits one process only
)
set_up(app)
streams = ResumableStreams(app)


@app.post("/messages")
def ask():
    question = str(request.get_json().get("question", "")).strip()[:2000]
    if not question:
        return {"problem": "Type a question first."}, 400
    message = Message(id=secrets.token_urlsafe(16), user=user(), question=question)
    db.session.add(message)
    streams.context.start(message.id, partial(answer, history()), on_end=save)
    db.session.commit()  # the model is asked only once this view has succeeded
    return message.as_json(), 201


def save(ending: Ending):
    """Runs once however the answer ends, and before the page hears of the end."""
    message = db.session.get_one(Message, ending.stream_id)
    message.answer, message.state = ending.text, ending.state
    db.session.commit()


@app.get("/messages/<message_id>/stream")
def follow(message_id: str):
    return streams.response(own(message_id), format="json")


@app.post("/messages/<message_id>/stop")
def stop(message_id: str):
    return {"stopped": streams.context.cancel(own(message_id))}


@app.get("/messages/<message_id>")
def one(message_id: str):
    return so_far(db.session.get_one(Message, own(message_id)))


@app.get("/")
def page():
    return render_template("chat.html", messages=[so_far(message) for message in chat()])


def so_far(message: Message) -> dict:
    """A running answer's text is in Redis. So is that of one whose worker was killed before it could save."""
    if message.state != "running":
        return message.as_json()
    try:
        snapshot = streams.context.snapshot(message.id)
    except BackendUnavailable:
        return message.as_json()
    except (StreamNotFound, StreamExpired):
        text = ""
    else:
        if snapshot.state != "lost":
            return {**message.as_json(), "answer": snapshot.text, "cursor": snapshot.cursor}
        text = snapshot.text
    unsaved = db.update(Message).filter_by(id=message.id, state="running")  # `save` may have run meanwhile
    db.session.execute(unsaved.values(answer=text, state="lost"))
    db.session.commit()
    return message.as_json()


@app.errorhandler(BackendUnavailable)
@app.errorhandler(LimitExceeded)
def unavailable(error):
    return {"problem": "The chat cannot do that just now. Try again in a moment."}, 503


def user() -> str:
    """Stands for your login."""
    return session.setdefault("user", secrets.token_urlsafe(16))


def own(message_id: str) -> str:
    message = db.session.get(Message, message_id)
    return message_id if message and message.user == user() else abort(404)


def chat() -> list[Message]:
    return list(db.session.scalars(db.select(Message).filter_by(user=user()).order_by(Message.asked_at)))


def history() -> list[dict]:
    turns = [[("user", each.question), ("assistant", each.answer)] for each in chat()]
    return [{"role": role, "content": text} for turn in turns for role, text in turn if text]


if __name__ == "__main__":
    app.run(port=int(os.environ.get("PORT", 8000)))
