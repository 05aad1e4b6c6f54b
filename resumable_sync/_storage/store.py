"""The stored streams: one method for each script."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from redis.crc import key_slot

from .._errors import BackendUnavailable
from .._services import Services
from .._states import Phase
from . import scripts
from .client import Client, milliseconds
from .keys import Keys
from .scripts import Script, Unavailable

ClaimMode = Literal["reserve", "new", "create", "write", "takeover", "deliver", "fail", "time out"]

_MOVING_SLOT_DELAY = 0.05


class Claim(NamedTuple):
    life: str
    replaced: bool
    followed: bool


class Status(NamedTuple):
    phase: Phase
    life: str
    length: int


class Page(NamedTuple):
    phase: Phase
    life: str
    length: int = 0
    units: int = 0  # the length in UTF-16 units
    replaced: bool = False
    has_text: bool = True
    first_end_units: int = 0  # where the first batch ends, in UTF-16 units
    batches: Sequence[bytes] = ()


def new_token() -> str:
    return secrets.token_hex(6)


def offsets(head: bytes) -> tuple[int, int]:
    """A log id as characters and UTF-16 units."""
    characters, units = head.split(b"-")
    return int(characters), int(units)


class Request:
    """A job that runs a script once, and passes its answer or an `Unavailable` to `done`."""

    __slots__ = ("done", "keys", "runs", "script")

    def __init__(
        self, script: Script, keys: Keys, args: tuple[bytes, ...], done: Callable[[Any], object]
    ) -> None:
        self.script, self.keys, self.done = script, keys, done
        self.runs: Sequence[tuple[bytes, ...]] = (args,)

    def prepare(self) -> Sequence[tuple[bytes, ...]]:
        return self.runs

    def receive(self, answers: list[Any]) -> None:
        self.done(answers[0])

    def fail(self, error: Unavailable) -> None:
        self.done(error)


class Store:
    """Any thread may call it. A method that returns an answer blocks, and raises `BackendUnavailable`."""

    def __init__(self, services: Services, client: Client) -> None:
        # What a script has published is passed on here too, so that this process need not wait to hear it.
        self.tell_readers: Callable[[bytes], None] = lambda message: None
        self.tell_owner: Callable[[bytes], None] = lambda message: None
        self.client = client
        self._runtime = services.runtime
        self._timeout = services.options.io_timeout
        client.on_published = self._pass_on

    def claim(self, keys: Keys, mode: ClaimMode, owner: str, inbox: bytes, span: float) -> Claim | Phase:
        """Returns the phase that stands in the way, if one does."""
        args = (mode.encode(), owner.encode(), new_token().encode(), inbox, milliseconds(span))
        verdict, *rest = self.call(scripts.CLAIM, keys, *args).decode().split(" ")
        if verdict != "claimed":
            return Phase(verdict)
        life, replaced, listeners = rest
        return Claim(life, replaced == "1", listeners != "0")

    def read(self, keys: Keys, offset: int, *, utf16: bool = False) -> Page:
        unit = b"utf16" if utf16 else b"characters"
        phase, life, replaced, head, has_text, first, *batches = self.call(
            scripts.READ, keys, b"%d" % offset, unit
        )
        facts = *offsets(head), replaced == b"1", bool(has_text), offsets(first)[1]
        return Page(Phase(phase.decode()), life.decode(), *facts, batches)

    def status(self, keys: Keys) -> Status:
        return _status(self.call(scripts.STATUS, keys, b"look"))

    def follow(self, keys: Keys, done: Callable[[Status | Unavailable], object]) -> None:
        """Pass the stream's status to `done`, on a sender's thread. Its producer learns of a follower."""

        def parse(answer: bytes | Unavailable) -> None:
            if isinstance(answer, Unavailable):
                done(answer)
            else:
                done(Status(Phase.UNKNOWN, "", 0) if answer.startswith(b"!") else _status(answer))

        self.client.submit(Request(scripts.STATUS, keys, (b"follow",), parse))

    def cancel(self, keys: Keys) -> bool:
        return bool(self.call(scripts.CANCEL, keys, new_token().encode())[0])

    def delete(self, keys: Keys) -> None:
        self.call(scripts.DELETE, keys, b"")

    def call(self, script: Script, keys: Keys, *args: bytes) -> Any:
        began = time.monotonic()
        while True:
            answer = self._wait_for_answer(script, keys, args)
            if type(answer) is bytes and answer.startswith(b"!"):  # see `each_stream` in common.lua
                answer = Unavailable(answer[1:].decode())
            if not isinstance(answer, Unavailable):
                return answer
            if answer.code != "TRYAGAIN" or time.monotonic() > began + self._timeout:
                raise BackendUnavailable(keys.stream_id, str(answer))
            time.sleep(_MOVING_SLOT_DELAY)

    def _wait_for_answer(self, script: Script, keys: Keys, args: tuple[bytes, ...]) -> Any:
        answers: list[Any] = []
        wakeup = self._runtime.wakeup()

        def done(answer: Any) -> None:
            answers.append(answer)
            wakeup.set()

        # The sender's own timeouts come sooner, unless its queue is long or a name or a credential is slow.
        patience = max(5 * self._timeout, 5)
        request, deadline = Request(script, keys, args, done), time.monotonic() + patience
        try:
            self.client.submit(request)
            while not answers:
                if time.monotonic() >= deadline or not self._runtime.alive:
                    return Unavailable(f"no answer came in {patience:g} seconds")
                wakeup.wait_until(deadline)
            return answers[0]
        finally:
            request.runs = ()  # if it has not been sent, it never will be
            wakeup.close()

    def _pass_on(self, published: bytes) -> None:
        for line in published.split(b"\n"):
            audience, message, inbox = line.split(b"\t")
            (self.tell_readers if audience == b"readers" else self.tell_owner)(message)
            if inbox:  # a failure is left to the owner's next renewal, which finds the same out
                keys = Keys("", inbox, inbox, key_slot(inbox))
                self.client.submit(Request(scripts.NOTIFY, keys, (message,), lambda answer: None))


def _status(answer: bytes) -> Status:
    phase, life, head = answer.split(b" ")
    return Status(Phase(phase.decode()), life.decode(), offsets(head)[0])
