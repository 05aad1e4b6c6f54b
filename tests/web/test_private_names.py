"""Each private name of another library that docs/internals.md lists, so that a change to one is seen here."""

import inspect
import threading

import sqlalchemy.orm


def test_threading_has_its_early_exit_hook():
    assert list(inspect.signature(threading._register_atexit).parameters)[:1] == ["func"]


def test_sqlalchemy_marks_its_classes_and_objects():
    class Row(sqlalchemy.orm.declarative_base()):
        __tablename__ = "rows"
        id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)

    assert Row._sa_class_manager
    assert Row()._sa_instance_state.session is None
