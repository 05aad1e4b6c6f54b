"""The chat's messages, in SQLite."""

import time
from contextlib import suppress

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
    problem: Mapped[str | None]  # a PublicError's sentence
    attempt: Mapped[int] = mapped_column(default=0)  # the one whose answer this is

    def as_json(self) -> dict:
        return {name: getattr(self, name) for name in ("id", "question", "answer", "state", "problem")}


def set_up(app: Flask) -> None:
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///chat.sqlite3"  # in the instance folder
    db.init_app(app)
    with app.app_context(), suppress(OperationalError):  # another worker has just made the table
        db.create_all()
