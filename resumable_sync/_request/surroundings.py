"""The state that a source inherits from the code that started it. Every way to start a source uses this."""

import contextvars
import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any, Self

from .._process.monitor import logger
from .._process.runtime import Runtime
from .view import Gate, View, current_view, unopened_gates

_FRAMEWORKS = {"flask": "flask.app", "django": "django.db.transaction"}

Scope = Callable[[], AbstractContextManager[object]]
WatchCommit = Callable[[Callable[[], object], Callable[[], object]], None]  # takes on_commit, on_rollback


def framework(name: str) -> Any:
    """Our module for Flask or Django, if the program has imported that. Importing ours wraps its methods."""
    return _our_module(name) if _FRAMEWORKS[name] in sys.modules else None


@cache
def _our_module(name: str) -> Any:
    return import_module(f"{__package__}.{name}")


def watch_frameworks() -> None:
    for name in _FRAMEWORKS:
        framework(name)


def running_view() -> View | None:
    view = current_view.get() or ((flask := framework("flask")) and flask.view_of_request())
    return view if view and not view.over else None


def watch_reader(stream: bytes) -> Callable[[], bool]:
    """Make a function for a reader to call before each wait. It returns whether the source is still held."""
    made_in = running_view()  # a response is read after its view has returned

    def note_wait() -> bool:
        gate = unopened_gates.get(stream)
        return gate is not None and gate.note_reader(running_view() or made_in, waits=True)

    return note_wait


def note_poll(stream: bytes) -> None:
    """A view that polls its own stream would poll for ever, so tell the `Gate` that holds the source."""
    if gate := unopened_gates.get(stream):
        gate.note_reader(running_view(), waits=False)


def note_listing() -> None:
    """As `note_poll`, for all of the view's streams. Outside a request, a listing is no sign of a wait."""
    if view := running_view():
        for gate in list(unopened_gates.values()):
            gate.note_reader(view, waits=False)


def wait_for_withdrawal(stream: bytes) -> None:
    """Wait until a failed start has undone its claim, so that a retried transaction can use the same id."""
    if (gate := unopened_gates.get(stream)) and gate.opened is False:
        gate.wait_until_withdrawn()


def in_transaction() -> bool:
    """Whether the caller is inside a transaction of Django's."""
    return bool((django := framework("django")) and django.open_transactions())


def after_transactions(callback: Callable[[bool], object]) -> None:
    """Call `callback` when all open Django transactions have ended, with whether the last one committed.

    A transaction must be open. After a rollback `callback` is called from a finalizer, and must not wait.
    """
    framework("django").after_transactions(callback)


def has_session_transaction() -> bool:
    """Whether the caller's Flask-SQLAlchemy session is in a transaction, as it is after any query."""
    return bool((flask := framework("flask")) and flask.has_session_transaction())


def keep_session(environ: Any) -> None:
    """Keep the framework from writing back this request's session, unless that has been changed.

    A poll that is answered after a logout would bring the old session back.
    """
    for name in _FRAMEWORKS:
        if module := framework(name):
            module.keep_session(environ)


class Surroundings:
    """The caller's context variables and framework state. Made by the caller, and used from any thread."""

    def __init__(self, frameworks: tuple[Any, Any] | None = None) -> None:
        """Only `without_request` passes `frameworks`: the Flask and Django state to use, not the caller's."""
        self.gate: Gate | None = None
        flask, django = framework("flask"), framework("django")
        self._view = view = running_view() if flask or django else None
        self._flask, self._django = frameworks or (flask and flask.capture(view), django and django.capture())
        self._frameworks = list(filter(None, (self._flask, self._django)))
        self._scopes: tuple[Scope, ...] = ()
        self._watch_commit: WatchCommit | None = None
        self._if_only_committed: Callable[[], object] | None = None
        self._variables = contextvars.Context() if frameworks else contextvars.copy_context()
        if view and not frameworks:
            # A stream that the source starts must not wait for this view, but has the same request.
            self._variables.run(current_view.set, View(view.request, over=True))

    @classmethod
    def without_request(cls, flask_app: Any = None) -> Self:
        """Capture only the app, or Django and its tenant: any user's request may recover a row's source."""
        if flask_app:
            return cls((framework("flask").capture_app(flask_app), None))
        return cls((None, framework("django").capture(with_request=False)))

    def wait_for_commit(self, watch: WatchCommit, if_only_committed: Callable[[], object]) -> None:
        """Make the source wait for this commit too. The callback runs if it commits but the view fails."""
        self._watch_commit, self._if_only_committed = watch, if_only_committed

    def add_scope(self, scope: Scope) -> None:
        """Add a context manager, such as a tracing span, for the source and its callbacks to run in."""
        self._scopes += (scope,)

    def wait_for_view(self, runtime: Runtime, stream: bytes) -> None:
        """Keep `run` from beginning until the caller's view and transactions, if any, have succeeded."""
        transactions = self._django.transactions() if self._django else 0
        if self._view or transactions or self._watch_commit:
            needs_commit = self._watch_commit is not None
            self.gate = gate = Gate(runtime, stream, self._view, transactions, needs_commit=needs_commit)
            if self._watch_commit:
                self._watch_commit(partial(gate.note_commit, True), partial(gate.note_commit, False))
            if self._django:
                self._django.watch_transactions(gate)
            if self._view:
                self._view.hold(gate, self._flask and self._flask.copy_g_again)

    def note_refused(self, timeout: float) -> None:
        """The view has failed. Its transaction may yet commit, and is awaited for `timeout` seconds."""
        if self._if_only_committed and self.gate and self.gate.wait_for_commit(timeout):
            ungated = copy.copy(self)
            ungated.gate = None
            ungated.call("Saving a row whose view has failed", self._if_only_committed)

    def note_withdrawn(self) -> None:
        if self.gate:
            self.gate.note_withdrawn()

    def run(self, work: Callable[[], object]) -> bool:
        """Run `work` under a copy of the context variables. If the view failed, skip it and return False."""
        if self.gate and not self.gate.wait():
            return False
        self._variables.copy().run(work)
        return True

    def entered(self) -> AbstractContextManager[object]:
        """Set the current thread up for a source or a callback, and tear that down afterwards."""
        if not (self._frameworks or self._scopes):
            return nullcontext()
        with ExitStack() as stack:
            for scope in (*(each.entered for each in self._frameworks), *self._scopes):
                stack.enter_context(scope())
            return stack.pop_all()

    @property
    def pool_scope(self) -> Scope | None:
        """The context manager that a thread pool's worker enters while it works for the source."""
        return self._django.own_connections if self._django else None

    def call(self, name: str, callback: Callable[[], object], *, enter: bool = True) -> bool:
        """Call a user's callback in these surroundings, and report what it raises. True if it returned."""
        succeeded = False

        def work() -> None:
            nonlocal succeeded
            try:
                with self.entered() if enter else nullcontext():
                    try:
                        if inspect.iscoroutine(result := callback()):
                            result.close()
                            raise TypeError(f"{name} is async; it must be a plain function")
                    except Exception as error:
                        self.report(error)
                        raise
                succeeded = True  # set after the teardown, since some apps commit there
            except BaseException as error:
                logger.exception("%s failed", name)
                if not isinstance(error, Exception):  # such as Ctrl-C, or gevent's `Timeout`
                    raise

        self.run(work) if enter else work()
        return succeeded

    def run_on_loop(self, loop: object, work: object) -> bool:
        """Run async work to its end, and return True, if the framework has a way of its own to do that."""
        return bool(self._django and self._django.run_on_loop(loop, work))

    def report(self, error: Exception) -> None:
        """Send an exception where the framework sends its own. Call this while it is being handled."""
        try:
            for each in self._frameworks:
                each.report(error)
        except Exception:
            logger.exception("A receiver of got_request_exception failed")
