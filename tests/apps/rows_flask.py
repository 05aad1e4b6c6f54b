import os

from flask import Flask, abort, g, has_request_context, render_template_string, request
from flask_sqlalchemy import SQLAlchemy

from resumable_sync import LaneBusy
from resumable_sync.flask import ResumableStreams
from resumable_sync.sqlalchemy import StreamedMixin

from . import rows_common as common
from . import steered

app, celery = Flask(__name__), common.celery
app.config.update({f"RESUMABLE_SYNC_{name}": value for name, value in common.OPTIONS.items()})
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"]
pool = {"pool_size": int(os.environ.get("POOL", 30)), "max_overflow": 0, "pool_timeout": 10}
app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"pool_pre_ping": True, **pool}
db = SQLAlchemy(app)
streams = ResumableStreams(app, session=db.session)


class Chat(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    visitor = db.Column(db.String(50))
    messages = db.relationship("Message", back_populates="chat", cascade="all, delete-orphan")


class Message(StreamedMixin, db.Model):
    id = db.Column(db.Integer, primary_key=True)
    chat_id = db.Column(db.ForeignKey(Chat.id))
    chat = db.relationship(Chat, back_populates="messages")
    question = db.Column(db.String(100))
    recovers = db.Column(db.Boolean)
    format = db.Column(db.String(20))
    endings = db.Column(db.String(100), default="")

    stream_recovers = property(lambda self: self.recovers)
    stream_format = property(lambda self: self.format)

    def stream_source(self):
        assert self.chat.visitor  # a query
        return common.source(self.question, look_around)

    def stream_ended(self, ending):
        assert self in db.session
        self.endings += f"{ending.state}:{look_around()};"
        db.session.flush()
        if "ended raises" in self.question:
            raise KeyError


def look_around():
    return "a request" if has_request_context() or "visitor" in g else "nothing"


@app.before_request
def log_in():
    g.visitor = request.headers.get("X-Visitor")


def mine():
    return db.select(Message).join(Chat).where(Chat.visitor == (g.visitor or abort(403)))


streams.add_routes("/streams", Message, mine, lambda: mine().where(~Message.question.endswith("shared")))


def begin(message, *, commits_early=False):
    query = request.args
    start = message.reserve_stream if "queue" in query else message.start_stream
    try:
        try:
            start(**common.limits(query))
        except LaneBusy as busy:
            if "interrupt" not in query:
                raise
            busy.row.stop_stream()
            start(**common.limits(query))
    except tuple(common.STATUSES) as error:
        holder = getattr(getattr(error, "row", None), "id", None)
        body = {"holder": holder, "usable": db.session.scalar(db.select(Chat.id).limit(1)) is not None}
        db.session.commit()
        return body, common.STATUSES[type(error)]
    body = {"id": message.id, "url": message.stream_url, "pid": os.getpid()}
    if commits_early:
        db.session.commit()
    if query.get("then") == "raise":
        raise KeyError
    db.session.rollback() if query.get("then") == "roll back" else db.session.commit()
    if query.get("queue"):
        job.delay(body["id"])
    if query.get("then") == "respond":
        return message.stream_response()
    return body, 400 if query.get("then") == "400" else 201


@app.post("/ask")
@app.post("/ask-without-transaction")
def ask():
    query = request.args
    db.session.add(chat := Chat(visitor=g.visitor))
    fields = {"recovers": "recovers" in query, "format": query.get("format", "json")}
    return begin(
        Message(chat=chat, question=query["question"], **fields), commits_early=request.path != "/ask"
    )


@app.post("/messages/<int:pk>/<action>")
def change(pk, action):
    message = db.session.get(Message, pk)
    if "wait" in request.args:
        db.session.expunge(message)
        db.session.commit()
        common.wait_for_the_test(request.args["wait"])
        message = db.session.merge(message) if action == "save" else db.session.add(message) or message
    if action == "again":
        return begin(message)
    if action == "page":
        return render_template_string("{{ stream(message) }}", message=message)
    if action == "edit":
        message.stream_text = request.args["text"]
    elif action == "stop":
        message.stop_stream()
    elif action.startswith("delete"):
        db.session.delete(message if action == "delete" else message.chat)
    db.session.commit()
    return ""


pages = []


@app.post("/echo")
def keep_page():
    pages.append(request.get_data())
    return str(len(pages) - 1)


@app.get("/echo/<int:number>")
def page(number):
    return pages[number]


@app.get("/note/<name>/<what>")
def note(name, what):
    return steered.note(name, what) or ""


@app.get("/plain/<stream_id>")
def plain(stream_id):
    return streams.response(stream_id, format="json")


@celery.task(**common.TASK)
def job(self, pk):
    with app.app_context():
        db.session.get(Message, pk).run_stream(append=True, will_retry=self.request.retries < 1)


if __name__ == "__main__":
    with app.app_context():
        db.create_all()
