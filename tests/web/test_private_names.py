"""Each private name of another library that docs/internals.md lists, so that a change to one is seen here."""

import inspect
import threading

import flask
import sqlalchemy.orm


def test_threading_has_its_early_exit_hook():
    assert list(inspect.signature(threading._register_atexit).parameters)[:1] == ["func"]


def test_flask_marks_a_request_that_is_over_and_keeps_the_two_contexts_apart():
    app = flask.Flask("test")
    with app.test_request_context("/path") as context:
        with app.app_context():
            assert flask.request.path == "/path"
        assert context.request.environ["werkzeug.request"]
        assert context._cv_tokens
    assert not context._cv_tokens
    assert context.request.environ["werkzeug.request"] is None


def test_sqlalchemy_marks_its_classes_and_objects():
    class Row(sqlalchemy.orm.declarative_base()):
        __tablename__ = "rows"
        id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)

    assert Row._sa_class_manager
    assert Row()._sa_instance_state.session is None
