"""A chat whose answers survive a reload and, with a real Redis, their server. Run it with scripts/demo."""

import os
from contextlib import suppress

from flask import Flask, redirect, render_template, request
from flask_sqlalchemy import SQLAlchemy
from login import tokens
from model import answer
from sqlalchemy.exc import OperationalError

from resumable_sync import BackendUnavailable, LaneBusy
from resumable_sync.flask import ResumableStreams
from resumable_sync.sqlalchemy import StreamedMixin

app = Flask(__name__, instance_path=os.environ.get("INSTANCE_PATH"))
app.config["RESUMABLE_SYNC_URL"] = os.environ.get("REDIS_URL") or "memory://"  # which suits one process only
app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///answers.sqlite3"  # in the instance folder
db = SQLAlchemy(app)
streams = ResumableStreams(app, session=db.session)


class Message(StreamedMixin, db.Model):
    id = db.Column(db.Integer, primary_key=True)
    chat = db.Column(db.String(64), index=True)  # a visitor's first token
    question = db.Column(db.Text)
    stream_recovers = True  # after a deploy or a kill, ask again

    def stream_source(self):
        earlier = (
            db.select(Message).where(Message.chat == self.chat, Message.id < self.id).order_by(Message.id)
        )
        history = []
        for each in db.session.scalars(earlier):
            history += [("user", each.question), ("assistant", each.stream_text)]
        turns = [*history, ("user", self.question)]
        return answer([{"role": role, "content": text} for role, text in turns if text])


def mine():
    return db.select(Message).where(Message.chat.in_(tokens())).order_by(Message.id)


streams.add_routes("/streams/", Message, mine)


@app.get("/")
def page():
    return render_template("chat.html", turns=db.session.scalars(mine()).all()), {"Cache-Control": "no-store"}


@app.post("/")
def ask():
    question = request.form.get("question", "").strip()
    if not 0 < len(question) <= 2000:
        return "A question needs 1 to 2,000 characters.", 400
    try:
        Message(chat=tokens()[0], question=question).start_stream(lane=tokens()[0])
    except LaneBusy:
        return "Wait for your last answer, or stop it.", 409
    except BackendUnavailable:
        return "The chat could not answer. Try again in a moment.", 503
    db.session.commit()  # the model is asked only once this view has succeeded
    return redirect("/")


with app.app_context(), suppress(OperationalError):  # another worker has just made the table
    db.create_all()

if __name__ == "__main__":
    app.run(port=int(os.environ.get("PORT", 8000)))
