"""The chat's messages, in SQLite."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Mapped, mapped_column

db = SQLAlchemy()


class Message(db.Model):
    id: Mapped[str] = mapped_column(primary_key=True)  # also its stream's id
    user: Mapped[str] = mapped_column(index=True)
    asked_at: Mapped[float] = mapped_column(default=time.time)
    question: Mapped[str]
    answer: Mapped[str] = mapped_column(default="")
    state: Mapped[str] = mapped_column(default="running")
    attempt: Mapped[int] = mapped_column(default=0)  # the one whose answer this is

    def as_json(self) -> dict:
        return {"id": self.id, "question": self.question, "answer": self.answer, "state": self.state}


def set_up(app: Flask) -> None:
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///messages.sqlite3"  # in the instance folder
    db.init_app(app)
    with app.app_context(), suppress(OperationalError):  # another worker has just made the table
        db.create_all()
    key = Path(app.instance_path, "secret_key")  # kept, so that a restart logs nobody out
    if not key.exists():
        key.touch(0o600)
        key.write_text(secrets.token_hex())
    app.secret_key = os.environ.get("SECRET_KEY") or key.read_text()  # several workers need SECRET_KEY
