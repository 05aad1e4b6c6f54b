"""Each private name of another library that docs/internals.md lists, so that a change to one is seen here."""

import inspect
import threading

import sqlalchemy.orm

from resumable_sync._process.runtime import short_lock


def test_threading_has_its_early_exit_hook():
    assert list(inspect.signature(threading._register_atexit).parameters)[:1] == ["func"]


def test_a_lock_tells_whether_the_caller_holds_it():
    with (lock := short_lock()):
        assert lock._is_owned()
    assert not lock._is_owned()


def test_sqlalchemy_marks_its_classes_and_objects():
    class Row(sqlalchemy.orm.declarative_base()):
        __tablename__ = "rows"
        id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)

    assert Row._sa_class_manager
    assert Row()._sa_instance_state.session is None
