"""`StreamedMixin` with and without Flask-SQLAlchemy, each app in a process of its own."""

import textwrap

import pytest
from support.docs import snippet
from support.rows import CHECK_RELEASED_TABLE, DATABASES, new_database, released_table

SET_UP = """
    import flask, pytest, uuid, sqlalchemy as sa
    from sqlalchemy import orm
    from resumable_sync.flask import ResumableStreams
    from resumable_sync.sqlalchemy import StreamedMixin

    class Base(orm.DeclarativeBase):
        pass

    class Message(StreamedMixin, Base):
        __tablename__ = "message"
        id = sa.Column(sa.Integer, primary_key=True)

        def stream_source(self):
            return ["a", "b"]

    class ReadsFromAReplica(orm.Session):
        def get_bind(self, mapper=None, clause=None):
            return engine if self._flushing or isinstance(clause, sa.Update | sa.Delete) else replica

    engine, app, streams = sa.create_engine(URL), flask.Flask("test"), ResumableStreams()
    replica = sa.create_engine("sqlite://") if REPLICA else engine
    session = orm.scoped_session(orm.sessionmaker(class_=ReadsFromAReplica))
    app.teardown_appcontext(lambda error: session.remove())
    app.config.update(RESUMABLE_SYNC_KEY_PREFIX=os.environ["PREFIX"], RESUMABLE_SYNC_LEASE=2)
    streams.add_routes("streams", Message, lambda: sa.select(Message).options(orm.noload("*")))
    streams.init_app(app, session=session)

    def stored(model=Message):
        with engine.connect() as connection:
            return [list(row) for row in connection.execute(sa.select(model.stream_state, model.stream_text))]

    def start(row, **limits):
        row.start_stream(**limits)
        stream_id = row.stream_id
        session.commit()
        list(streams.context.resume_existing_stream(stream_id))
        return stream_id
"""


@pytest.fixture
def project(child, tmp_path):
    def project(code, url=None, replica=False):
        given = f"URL, REPLICA = {url or f'sqlite:///{tmp_path}/db'!r}, {replica}"
        return child(given + textwrap.dedent(SET_UP) + textwrap.dedent(code)).hear(90)

    return project


def test_the_documented_app_with_flask_wtf(child, tmp_path):
    code = f"""
os.environ.update(FLASK_SECRET_KEY="test", FLASK_SQLALCHEMY_DATABASE_URI="sqlite:///{tmp_path}/db")
tokens = str.split
{snippet("docs/rows.md", "# app.py")}
import flask_wtf, re
flask_wtf.CSRFProtect(app).exempt(ask)
with app.app_context():
    db.create_all()
client = app.test_client()
with client.session_transaction() as visit:
    visit["user_id"] = 7
page = client.post("/ask", data={{"question": "a b"}}).text
url = re.search('src="(/streams/.*?)"', page)[1]
header, token = re.search('csrf-header="(.*?)" csrf-token="(.*?)"', page).groups()
assert '"done"' in client.get(url).text and app.test_client().get(url).status_code == 403
assert client.get(re.search('module" src="(.*?)"', page)[1]).status_code == 200
from resumable_sync._rows import sweep
stops = [client.post(url + "/stop", headers=each).status_code for each in ({{}}, {{header: token}})]
say([stops, len(sweep._due_at)])
"""
    assert child(code).hear() == [[400, 200], 0]


@pytest.mark.parametrize("database", DATABASES)
def test_alembic_adds_the_columns_to_a_table_with_rows(project, request, database):
    code = """
        from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
        from alembic.migration import MigrationContext
        from alembic.operations import Operations
        from sqlalchemy.dialects import mysql
        old = sa.Table("message", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
        with engine.begin() as connection:
            old.create(connection)
            connection.execute(old.insert(), [{"id": 1}, {"id": 2}])
            op = Operations(migration := MigrationContext.configure(connection))
            upgrade = render_python_code(produce_migrations(migration, Base.metadata).upgrade_ops)
            exec(f"if True:\\n    {upgrade}")
            connection.execute(old.insert(), {"id": 3})  # as an old worker would
            assert compare_metadata(migration, Base.metadata) == []
        start(session.get(Message, 1))
        say(sorted(stored()))
    """
    assert project(code, new_database(request.getfixturevalue(database))) == [
        ["", ""],
        ["", ""],
        ["done", "ab"],
    ]


def test_the_released_table_opens(project, tmp_path):
    code = """
    get = lambda pk: session.get(Message, pk, populate_existing=True)
    follow = lambda row, query: app.test_client().get(f"{row.stream_url}?{query}").text
    recover_streams = lambda: session.commit() or app.test_cli_runner().invoke(args=["recover-streams"])
    """
    assert project(code + CHECK_RELEASED_TABLE, f"sqlite:///{released_table(tmp_path)}") == "opened"


def test_uuid_keys_a_dataclass_several_models_and_a_replica(project):
    code = """
        class Report(StreamedMixin, orm.MappedAsDataclass, Base):
            __tablename__ = "report"
            id: orm.Mapped[uuid.UUID] = orm.mapped_column(primary_key=True)

            def stream_source(self):
                return [str(self.id)]

        streams.add_routes("/reports/", Report, lambda: sa.select(Report))
        Base.metadata.create_all(engine)
        first, second = start(Message(), lane="one"), start(Report(key := uuid.uuid4()), lane="one")
        client = app.test_client()
        listed = {"id": str(key), "state": "done", "url": f"/reports/{second}"}
        assert client.get("/reports/").json == {"streams": [listed]}
        assert str(key) in client.get(f"/reports/{second}").text
        say([stored(), *(client.get(f"/{path}/{first}").status_code for path in ("streams", "reports"))])
    """
    assert project(code, replica=True) == [[["done", "ab"]], 200, 404]


@pytest.mark.parametrize("database", DATABASES)
def test_only_a_commit_of_the_outermost_transaction_starts_a_source(project, request, database):
    code = """
        Base.metadata.create_all(engine)
        session.add(old := Message())
        session.commit()
        old.start_stream(lane="a")  # on a row that needs no write of its own
        session.rollback()
        inner = session.begin_nested()
        Message().start_stream(lane="a")
        inner.rollback()
        Message().start_stream(lane="a")
        session.close()
        before = stored()
        Message().start_stream(lane="a")
        pytest.raises(LaneBusy, (refused := Message()).start_stream, lane="a")
        session.commit()
        streams.context.close()
        start(refused, lane="a")
        say([before, sorted(stored()), len(list(streams.context.list_streams()))])
    """
    url = new_database(request.getfixturevalue(database))
    assert project(code, url) == [[["", ""]], [["", ""], ["done", "ab"], ["done", "ab"]], 2]


@pytest.mark.parametrize("commits", [False, True])
def test_a_delete_statement_erases_the_text_once_it_commits(project, commits):
    code = f"""
        Base.metadata.create_all(engine)
        ids = [start(Message()) for _ in "12"]
        session.execute(sa.delete(Message).where(Message.id == 1))
        session.commit() if {commits} else session.rollback()
        say(list(map(streams.context.has_existing_stream, ids)))
    """
    assert project(code) == [None if commits else "done", "done"]


def test_bad_set_up_gets_a_clear_error(project):
    code = """
        Base.metadata.create_all(engine)
        with pytest.raises(TypeError, match="scoped_session"):
            ResumableStreams(flask.Flask("other"), session=session())
        with pytest.raises(RuntimeError, match="session=db.session"):
            ResumableStreams(other := flask.Flask("other")).add_routes("/", Message, list)
        with other.app_context(), pytest.raises(RuntimeError, match="session=db.session"):
            Message().start_stream()
        with orm.Session(engine) as own, pytest.raises(ValueError, match="another session"):
            own.add(row := Message())
            row.start_stream()
        say(stored())
    """
    assert project(code) == []


def test_the_models_own_queries_go_to_the_rows_tenant(project, tmp_path):
    code = f"""
        tenant = sa.create_engine("sqlite:///{tmp_path}/tenant")
        ReadsFromAReplica.get_bind = lambda *args, **kwargs: flask.g.get("engine", engine)
        count = lambda: str(session.scalar(sa.select(sa.func.count(Message.id))))
        Message.stream_source, ended = lambda self: [count()], []
        Message.stream_ended = lambda self, ending: ended.append(count())
        for each in (engine, tenant):
            Base.metadata.create_all(each)
        with app.app_context():
            flask.g.engine = tenant
            start(Message())
            (row := Message()).reserve_stream()
            session.commit()
            row.run_stream()
            say([session.scalars(sa.select(Message.stream_text)).all(), ended])
    """
    assert project(code) == [["1", "2"], ["1", "2"]]


def test_a_refused_start_takes_back_what_is_new_and_nothing_else(project):
    code = """
        class File(Base):
            __tablename__ = "file"
            id = sa.Column(sa.Integer, primary_key=True)
            name = sa.Column(sa.Text)
            message_id = sa.Column(sa.ForeignKey("message.id"))

        Message.files = orm.relationship(File, cascade="all")
        same_id = orm.foreign(File.id) == Message.id
        Message.shown = orm.relationship(File, primaryjoin=same_id, viewonly=True)
        Base.metadata.create_all(engine)
        session.add(old := File(name="old"))
        session.commit()
        for file in (File(name="new"), old):
            row = Message(files=[file])
            pytest.raises(LimitExceeded, row.start_stream, owner="a", limit=0)
            session.commit()
        Message.upload_id = sa.Column(sa.Integer)
        joined = orm.foreign(Message.upload_id) == File.id
        Message.upload = orm.relationship(File, primaryjoin=joined, cascade="all")
        session.execute(sa.update(File).values(name="old"))
        session.execute(sa.text("alter table message add column upload_id integer"))
        pytest.raises(LimitExceeded, Message(upload_id=old.id).start_stream, owner="a", limit=0)
        again = Message(files=[File(name="again")])
        pytest.raises(LimitExceeded, again.start_stream, owner="a", limit=0)
        start(again)
        say([session.scalars(sa.select(File.name)).all(), stored()])
    """
    assert project(code) == [["old", "again"], [["", ""], ["", ""], ["done", "ab"]]]


def test_the_save_stands_though_the_commit_refuses_what_stream_ended_wrote(project, postgres):
    code = """
        key = sa.ForeignKey("message.id", deferrable=True, initially="DEFERRED")
        notes = sa.Table("note", Base.metadata, sa.Column("message_id", key))
        Message.stream_ended = lambda self, ending: session.execute(notes.insert(), {"message_id": 404})
        Base.metadata.create_all(engine)
        start(Message())
        say(stored())
    """
    assert project(code, new_database(postgres)) == [["done", "ab"]]


def test_a_stop_that_is_not_committed_is_logged(project):
    code = """
        import logging
        logging.getLogger("resumable_sync").addFilter(lambda record: said.append(record.getMessage()))
        Base.metadata.create_all(engine)
        (row := Message()).reserve_stream()
        session.commit()
        said = []
        row.stop_stream()
        session.remove()
        say(["was not committed" in each for each in said])
    """
    assert project(code) == [True]
