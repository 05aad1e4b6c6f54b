"""A back end for the Vercel AI SDK's useChat({resume: true}). Run it with scripts/demo ai_sdk."""

import json
import os
import secrets
import time
from dataclasses import dataclass, field
from functools import partial

from flask import Flask, request, session

from resumable_sync import Ending
from resumable_sync.flask import ResumableStreams
from resumable_sync.http import sse

app = Flask(__name__)
app.config.update(
    SECRET_KEY=os.environ.get("SECRET_KEY") or secrets.token_hex(),
    SESSION_COOKIE_NAME="ai_sdk",
    SESSION_COOKIE_SAMESITE="Lax",
    RESUMABLE_SYNC_URL=os.environ.get("REDIS_URL") or "memory://",
)
streams = ResumableStreams(app)


@dataclass
class Chat:
    active_stream_id: str | None = None
    answers: list[str] = field(default_factory=list)


chats: dict[tuple[str, str], Chat] = {}  # stands for your database, which all workers share


def chat_key(chat_id: str) -> tuple[str, str]:
    """The client chooses a chat's id, so it counts only together with the user."""
    return session.setdefault("user", secrets.token_urlsafe(16)), chat_id


def model(question: str):
    for number in range(1, 41):
        if number == 5 and question == "fail":
            raise RuntimeError("the model broke down, as asked")
        time.sleep(0.1)
        yield f"{number}… "


def ui_message_stream(stream_id: str, question: str):
    yield sse({"type": "start", "messageId": stream_id})
    yield sse({"type": "text-start", "id": "text"})
    for delta in model(question):
        yield sse({"type": "text-delta", "id": "text", "delta": delta})
    yield sse({"type": "text-end", "id": "text"})
    yield sse({"type": "finish"})
    yield sse("[DONE]")


def save(chat: Chat, ending: Ending):
    parts = [json.loads(chunk.removeprefix("data:")) for chunk in ending.chunks if chunk != sse("[DONE]")]
    chat.answers.append("".join(part.get("delta", "") for part in parts))
    if chat.active_stream_id == ending.stream_id:
        chat.active_stream_id = None  # or every page load would replay a message that is saved


@app.post("/api/chat")
def send():
    body = request.get_json()
    question = "".join(piece.get("text", "") for piece in body["messages"][-1]["parts"])
    chat = chats.setdefault(chat_key(body["id"]), Chat())
    stream_id = chat.active_stream_id = secrets.token_urlsafe(16)
    source = ui_message_stream(stream_id, question)
    return streams.response(stream_id, source, format="ai-sdk", on_end=partial(save, chat))


@app.get("/api/chat/<chat_id>/stream")
def resume(chat_id: str):
    return streams.response(chats.get(chat_key(chat_id), Chat()).active_stream_id, format="ai-sdk")


@app.post("/api/chat/<chat_id>/stop")
def stop(chat_id: str):
    """The client names the stream (its message's id), so that a late Stop cannot hit the next answer.

    A stopped message ends with a `data-stopped` part. A client with `sendAutomaticallyWhen` must look for it:
    `!messages.at(-1).parts.some((part) => part.type === "data-stopped") && ...`
    """
    active = chats.get(chat_key(chat_id), Chat()).active_stream_id
    meant = active is not None and active == request.get_json().get("activeStreamId")
    return {"stopped": meant and streams.context.cancel(active)}


if __name__ == "__main__":
    app.run(port=int(os.environ.get("PORT", 8000)))
