"""What a source takes along from the code that started it. Every way to start a source comes through here."""

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from .._monitor import logger
from .gate import Gate

# A framework is looked at only if the program has imported it.
_FRAMEWORKS = {"flask.globals": "flask", "django.db.transaction": "django"}


@cache
def _module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def prepare() -> None:
    """Called as a context is made, so that Django's views are watched from the first request on."""
    if "django.core.handlers.base" in sys.modules:
        _module("django_views")


class Framework(Protocol):
    """One framework's part of the surroundings. It is made in the caller's thread."""

    def hold(self, gate: Gate) -> bool:
        """Arrange for the gate to be opened or refused when the view is over. False if there is no view."""

    def entered(self) -> AbstractContextManager[object]:
        """Set the current thread up for a source, and tear that down afterwards."""

    def run_on_loop(
        self, loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> bool:
        """Run async work to its end, and return True, if the framework has a way of its own to do that."""

    def report(self, error: Exception) -> None:
        """Send an exception where the framework sends its own. Called while it is being handled."""


class Surroundings:
    """The caller's context variables and framework state. Made by the caller, and used from any thread."""

    def __init__(self) -> None:
        self.gate: Gate | None = None
        self.scopes: list[Callable[[], AbstractContextManager[object]]] = []  # more to enter, such as a span
        self._variables = contextvars.copy_context()
        found = [_module(name).capture() for module, name in _FRAMEWORKS.items() if module in sys.modules]
        self._frameworks: list[Framework] = [framework for framework in found if framework]

    def wait_for_view(self, stream: bytes, on_refusal: Callable[[], object]) -> None:
        """Keep `run` from beginning until the current view, if there is one, has succeeded."""
        if self._frameworks:
            gate = Gate(stream, on_refusal)
            if any(framework.hold(gate) for framework in self._frameworks):
                self.gate = gate

    def run(self, work: Callable[[], object]) -> bool:
        """Run `work` under a copy of the context variables. Returns False, without it, if the view failed."""
        if self.gate and not self.gate.wait():
            return False
        self._variables.copy().run(work)
        return True

    def entered(self) -> AbstractContextManager[object]:
        return self._entered() if self._frameworks or self.scopes else nullcontext()

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for framework in self._frameworks:
                stack.enter_context(framework.entered())
            for scope in self.scopes:
                stack.enter_context(scope())
            yield

    def call(self, name: str, callback: Callable[[], object], *, enter: bool = True) -> bool:
        """Call a user's callback as a source is run, and report what it raises. True if it returned."""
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
                succeeded = True  # only now: some apps commit in a teardown function
            except Exception:
                logger.exception("%s failed", name)

        self.run(work) if enter else work()
        return succeeded

    def run_on_loop(
        self, loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> bool:
        return any(framework.run_on_loop(loop, work) for framework in self._frameworks)

    def report(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            try:
                for framework in self._frameworks:
                    framework.report(error)
            except Exception:
                logger.exception("A receiver of got_request_exception failed")
