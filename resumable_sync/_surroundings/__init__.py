"""What a source takes along from the code that started it. Every way to start a source comes through here."""

import contextvars
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Protocol

from .._monitor import logger
from .gate import Gate

# A framework is looked at only if the program has imported it.
_FRAMEWORKS = {"flask.globals": "flask", "django.db.transaction": "django"}


class Framework(Protocol):
    """One framework's part of the surroundings. It is made in the caller's thread."""

    def hold(self, gate: Gate) -> bool:
        """Arrange for the gate to be opened or refused when the view is over. False if there is no view."""

    def entered(self) -> AbstractContextManager[object]:
        """Set the current thread up for a source, and tear that down afterwards."""

    def report(self, error: Exception) -> None:
        """Send an exception where the framework sends its own. Called while it is being handled."""


class Surroundings:
    """The caller's context variables and framework state. Made by the caller, and used from any thread."""

    def __init__(self) -> None:
        self.gate: Gate | None = None
        self._variables = contextvars.copy_context()
        found = [
            import_module(f"{__name__}.{name}").capture()
            for module, name in _FRAMEWORKS.items()
            if module in sys.modules
        ]
        self._frameworks: list[Framework] = [framework for framework in found if framework]

    def wait_for_view(self, on_refusal: Callable[[], object]) -> None:
        """Keep `run` from beginning until the current view, if there is one, has succeeded."""
        if self._frameworks:
            gate = Gate(on_refusal)
            if any(framework.hold(gate) for framework in self._frameworks):
                self.gate = gate

    def run(self, work: Callable[[], object]) -> bool:
        """Run `work` under a copy of the context variables. Returns False, without it, if the view failed."""
        if self.gate and not self.gate.wait():
            return False
        self._variables.copy().run(work)
        return True

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for framework in self._frameworks:
                stack.enter_context(framework.entered())
            yield

    def report(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            try:
                for framework in self._frameworks:
                    framework.report(error)
            except Exception:
                logger.exception("A receiver of got_request_exception failed")
