"""A back end for the Vercel AI SDK's useChat({resume: true}). Run it with scripts/demo ai_sdk."""

import json
import os
import secrets
import time
from pathlib import Path

from flask import Flask, request, session
from flask_sqlalchemy import SQLAlchemy

from resumable_sync import BackendUnavailable, LaneBusy
from resumable_sync.flask import ResumableStreams
from resumable_sync.http import sse
from resumable_sync.sqlalchemy import StreamedMixin

app = Flask(__name__, instance_path=os.environ.get("INSTANCE_PATH"))
app.config.update(
    SESSION_COOKIE_NAME="ai_sdk",
    SESSION_COOKIE_SAMESITE="Lax",
    SQLALCHEMY_DATABASE_URI="sqlite:///chats.sqlite3",  # in the instance folder
    RESUMABLE_SYNC_URL=os.environ.get("REDIS_URL") or "memory://",
)
db = SQLAlchemy(app)
streams = ResumableStreams(app, session=db.session)
if not (key := Path(app.instance_path, "secret_key")).exists():  # kept, so that a restart loses no chat
    key.write_text(secrets.token_hex())
app.secret_key = key.read_text()


def model(question: str):
    for number in range(1, 41):
        if number == 5 and question == "fail":
            raise RuntimeError("the model broke down, as asked")
        time.sleep(0.1)
        yield f"{number}… "


class Message(StreamedMixin, db.Model):
    id = db.Column(db.Integer, primary_key=True)
    visitor = db.Column(db.String(32), index=True)  # stands for your user
    chat = db.Column(db.Text)  # the client chooses this id, so it counts only together with the visitor
    question = db.Column(db.Text)
    stream_format = "ai-sdk"
    stream_recovers = True  # after a deploy or a kill, ask again

    def stream_source(self):
        yield sse({"type": "start", "messageId": self.stream_id})  # so that the client can name it to Stop
        yield sse({"type": "text-start", "id": "text"})
        for delta in model(self.question):
            yield sse({"type": "text-delta", "id": "text", "delta": delta})
        yield sse({"type": "text-end", "id": "text"})
        yield sse({"type": "finish"})
        yield sse("[DONE]")

    def as_ui_messages(self) -> list[dict]:
        """An unfinished answer is left out, since the client resumes it."""
        parts = [json.loads(each.data) for each in self.stream_events if each.data != "[DONE]"]
        turns = [(f"question-{self.id}", "user", self.question)]
        if self.stream_state != "running":
            turns.append((self.stream_id, "assistant", "".join(part.get("delta", "") for part in parts)))
        return [
            {"id": id, "role": role, "parts": [{"type": "text", "text": text}]} for id, role, text in turns
        ]


def mine():
    return db.select(Message).filter_by(visitor=session.get("visitor", ""))


streams.add_routes("/streams/", Message, mine)


@app.post("/api/chat")
def send():
    body, visitor = request.get_json(), session.setdefault("visitor", secrets.token_hex(16))
    typed = "".join(piece.get("text", "") for piece in body["messages"][-1]["parts"])
    # JSON can hold half an emoji, which no database takes.
    chat, question = (text.encode(errors="replace").decode() for text in (body["id"], typed))
    message = Message(visitor=visitor, chat=chat, question=question)
    try:
        message.start_stream(lane=f"{visitor}:{chat}")
    except LaneBusy:
        return "Wait for your last answer, or stop it.", 409
    except BackendUnavailable:
        return "The chat could not answer. Try again in a moment.", 503
    db.session.commit()
    return message.stream_response()


@app.get("/api/chat/<chat_id>")
def history(chat_id: str):
    messages = db.session.scalars(mine().filter_by(chat=chat_id).order_by(Message.id))
    return [each for message in messages for each in message.as_ui_messages()]


@app.get("/api/chat/<chat_id>/stream")
def resume(chat_id: str):
    running = db.session.scalar(mine().filter_by(chat=chat_id, stream_state="running"))
    return running.stream_response() if running else ("", 204)


with app.app_context():
    db.create_all()

if __name__ == "__main__":
    app.run(port=int(os.environ.get("PORT", 8000)))
