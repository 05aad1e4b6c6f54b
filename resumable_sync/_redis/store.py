"""The stored streams: one method for each script."""

import json
import os
import random
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

from redis.crc import key_slot

from .._errors import BackendUnavailable, StreamCancelled, StreamSuperseded
from .._process.runtime import Wakeup
from .._process.services import Services
from .._process.threads import on_shared_thread
from .._states import Phase
from . import batches, scripts
from .client import Client, milliseconds
from .keys import Keys
from .scripts import Route, Runs, Script, Unavailable

ClaimMode = Literal[
    "reserve",
    "queue",
    "requeue",
    "new",
    "create",
    "write",
    "takeover",
    "deliver",
    "recover",
    "save",
    "fail",
    "time out",
]

_MOVING_SLOT_DELAY = 0.05
_random = random.Random()  # not the module's own, which users may seed


class Terms(NamedTuple):
    """What a producer asks for beyond the claim itself."""

    append: bool = False
    has_on_end: bool = False
    unwatched_timeout: float | None = None
    idle_timeout: float | None = None
    recovers_source: bool = False
    has_inbox: bool = True
    retry_for: float = 0  # if its queue will try again: how long readers are to wait for that


class Claim(NamedTuple):
    owner: bytes
    text_id: str
    replaced: bool  # readers may have seen an earlier text of this stream
    followed: bool
    head: bytes  # of the text that was kept
    terms: Terms
    place: tuple[bytes, ...]  # the arguments that say where its producer is
    tries: str  # see recovery.lua
    ending: Phase | None = None  # for a recovery that only saves
    message: str | None = None  # of that ending

    @property
    def attempt(self) -> int:
        return int(self.tries.partition(",")[0] or 1)

    @property
    def is_a_task(self) -> bool:
        return self.tries.endswith(",task")

    def to_restore(self) -> tuple[bytes, ...]:
        """The arguments that claim this text id with an empty log: after Redis lost it, or to replace it."""
        flags = b"e" * self.terms.has_on_end + b"r" * self.replaced
        return b"restore", self.owner, self.text_id.encode(), *self.place, flags, self.tries.encode()

    def for_new_text(self) -> "Claim":
        """With another owner too, so that this producer stops if a failover brings the old text back."""
        return self._replace(owner=self.owner + b"+", text_id=new_token(), replaced=True, head=b"0-0")


class Status(NamedTuple):
    phase: Phase
    text_id: str
    length: int
    unwatched_timeout: float = 0
    message: str | None = None
    unsubscribed: bool = False  # the server that answered has no subscriber for it
    unsaved: bool = False  # it has an `on_end` that has not returned
    stalled: bool = False  # Redis is refusing the producer's writes
    lost_for: float = 0  # the seconds since it was lost; infinite if it was a reservation that ran out


class Page(NamedTuple):
    phase: Phase
    text_id: str
    length: int = 0
    units: int = 0  # the length in UTF-16 units
    replaced: bool = False
    has_text: bool = True
    first_end_units: int = 0  # where the first batch ends, in UTF-16 units
    batches: Sequence[bytes] = ()
    message: str | None = None
    kept: bytes = b""  # `<text id>:<head>` for each earlier text that this continues; `*` for bare offsets
    unsaved: bool = False  # it has an `on_end` that has not returned
    replaying: bool = False  # a recovery has yet to add to this text, and may replace it

    def continues(self, text_id: str | None, offset: int, units: int) -> bool:
        """Whether a position that was counted in `text_id`, or in an unnamed text, holds in this text."""
        if text_id == self.text_id or (text_id is None and not self.replaced):
            return True
        heads = dict(entry.split(b":") for entry in self.kept.split())
        characters, kept_units = offsets(heads.get((text_id or "*").encode(), b"0-0"))
        return offset + units <= characters if offset else units <= kept_units


def new_token() -> str:
    """Unique, but no secret. `os.urandom` would make this thread queue for the interpreter's lock again."""
    # A fork or a machine's snapshot copies the generator, so the process and the time are mixed in.
    return f"{(_random.getrandbits(48) ^ hash((os.getpid(), time.time_ns()))) % 2**48:012x}"


def public_message(stored: bytes | str) -> str | None:
    return json.loads(stored) if stored else None


def offsets(head: bytes) -> tuple[int, int]:
    """A log id as characters and UTF-16 units."""
    characters, units = head.split(b"-")
    return int(characters), int(units)


_NO_TERMS = Terms()


class Request:
    """A job that runs a script once, and passes its answer or an `Unavailable` to `done`."""

    route = Route()

    def __init__(
        self, script: Script, keys: Keys, args: tuple[bytes, ...], done: Callable[[Any], object]
    ) -> None:
        self.script, self.keys, self._done = script, keys, done
        self.answer: Any = None
        self._runs: Runs = (args,)

    def prepare(self) -> Runs:
        return self._runs

    def receive(self, answers: list[Any]) -> None:
        self.answer = answers[0]
        self._done(self.answer)

    def fail(self, error: Unavailable) -> None:
        self.receive([error])

    def again(self) -> Self:
        self.answer = None
        return self

    def cancel(self) -> None:
        """If it has not been sent, it never will be."""
        self._runs = ()


class Store:
    """Any thread may call it. A method that returns an answer blocks, and raises `BackendUnavailable`."""

    def __init__(self, services: Services, client: Client) -> None:
        # What a script has published is passed on here too, so that this process need not wait to hear it.
        self.tell_readers: Callable[[bytes], None] = lambda message: None
        self.tell_owner: Callable[[bytes], None] = lambda message: None
        self.client = client
        self._runtime = services.runtime
        self._process = f"{socket.gethostname()}:{os.getpid()}".encode(errors="replace")
        self._timeout = services.options.io_timeout
        # The sender's own timeouts come sooner, unless its queue is long or a name or a credential is slow.
        self._patience = max(5 * self._timeout, 5)
        client.on_published = self._pass_on

    def claim(
        self, keys: Keys, mode: ClaimMode, owner: str, inbox: bytes, span: float, terms: Terms = _NO_TERMS
    ) -> Claim | Phase:
        """Returns the phase that stands in the way, if one does."""
        flags = b"a" * terms.append + b"e" * terms.has_on_end + b"s" * terms.recovers_source
        watch = milliseconds(terms.unwatched_timeout) if terms.unwatched_timeout else b""
        token, place = owner.encode(), (inbox, milliseconds(span), watch, self._process * bool(inbox))
        answer = self.call(
            scripts.CLAIM, keys, mode.encode(), token, new_token().encode(), *place, flags, b""
        )
        verdict, *rest = answer.decode().split(" ", 7)
        if verdict != "claimed":
            return Phase(verdict)
        text_id, replaced, listeners, head, tries, ending, message = rest
        claim = Claim(token, text_id, replaced == "1", listeners != "0", head.encode(), terms, place, tries)
        return claim._replace(ending=Phase(ending), message=public_message(message)) if ending else claim

    def read_chunks(self, keys: Keys, text_id: str, length: int) -> list[str]:
        """The start of that text. Raises `StreamCancelled` or `StreamSuperseded` if it has gone."""
        chunks, offset = list[str](), 0
        parts: list[str] = []  # of a long chunk
        while offset < length:
            before, page = offset, self.read(keys, offset)
            if page.phase is Phase.DELETED:
                raise StreamCancelled(keys.stream_id, "it was deleted")
            if page.text_id != text_id and page.phase is not Phase.UNKNOWN:
                raise StreamSuperseded(keys.stream_id)
            for _, start, end, kind, body in map(batches.parse, page.batches):
                if start == offset < length:
                    first, *others = batches.chunks_of(kind, body)
                    offset = end
                    parts.append(first)
                    if kind in batches.WHOLE or end == length:
                        chunks += ["".join(parts), *others]
                        parts = []
            if offset == before:
                raise BackendUnavailable(keys.stream_id, "Redis lost its text while that was read")
        return chunks

    def read(self, keys: Keys, offset: int, *, utf16: bool = False, poll: bool = False) -> Page:
        unit = b"utf16" if utf16 else b"characters"
        answer = self.call(scripts.READ, keys, b"%d" % offset, unit, b"poll" * poll)
        phase, text_id, replaced, head, has_text, first, message, kept, unsaved, replaying, *found = answer
        facts = *offsets(head), replaced == b"1", bool(has_text), offsets(first)[1]
        details = public_message(message), kept, bool(unsaved), bool(replaying)
        return Page(Phase(phase.decode()), text_id.decode(), *facts, found, *details)

    def status(self, keys: Keys) -> Status:
        return _status(self.call(scripts.STATUS, keys, b"look"))

    def statuses(self, streams: list[Keys]) -> list[Status | None]:
        """None for a stream whose keys this release cannot read."""
        answers = self.call_each(scripts.STATUS, streams, b"look")
        return [None if answer.startswith(b"!") else _status(answer) for answer in answers]

    def missed(self, keys: Keys, patience: float) -> Phase:
        """For a stream that should exist. UNREACHABLE until it has been unknown for `patience` seconds."""
        return Phase(self.call(scripts.STATUS, keys, milliseconds(patience)).decode())

    def follow(self, keys: Keys, done: Callable[[Status | Unavailable], object]) -> None:
        """Pass the stream's status to `done`, on a sender's thread. Its producer learns of a follower."""

        def parse(answer: bytes | Unavailable) -> None:
            if isinstance(answer, Unavailable):
                done(answer)
            else:
                done(Status(Phase.UNKNOWN, "", 0) if answer.startswith(b"!") else _status(answer))

        self.client.submit(Request(scripts.STATUS, keys, (b"follow",), parse))

    def cancel(self, keys: Keys) -> tuple[bool, str]:
        """Whether there was something to stop, and the stream's text id."""
        stopped, text_id = self.call(scripts.CANCEL, keys, new_token().encode())
        return bool(stopped), text_id.decode()

    def delete(self, keys: Keys) -> None:
        self.call(scripts.DELETE, keys, b"")

    def delete_soon(self, keys: Keys) -> None:
        self.client.submit(Request(scripts.DELETE, keys, (b"",), lambda answer: None))

    def call(self, script: Script, keys: Keys, *args: bytes) -> Any:
        answer = self._wait_for(*self._submit(script, keys, args), time.monotonic())
        if type(answer) is bytes and answer.startswith(b"!"):  # see `each_stream` in common.lua
            raise BackendUnavailable(keys.stream_id, answer[1:].decode())
        return answer

    def call_each(self, script: Script, streams: list[Keys], *args: bytes) -> list[Any]:
        began, calls = time.monotonic(), [self._submit(script, keys, args) for keys in streams]
        return [self._wait_for(*call, began) for call in calls]

    def _submit(self, script: Script, keys: Keys, args: tuple[bytes, ...]) -> tuple[Request, Wakeup]:
        if on_shared_thread():
            raise BackendUnavailable(
                keys.stream_id, "a finalizer on one of the library's threads cannot wait"
            )
        wakeup = self._runtime.wakeup()
        self.client.submit(request := Request(script, keys, args, lambda answer: wakeup.set()))
        return request, wakeup

    def _wait_for(self, request: Request, wakeup: Wakeup, began: float) -> Any:
        try:
            while (answer := request.answer) is None or isinstance(answer, Unavailable):
                now, stream_id = time.monotonic(), request.keys.stream_id
                if answer is None:
                    if now >= began + self._patience or not self._runtime.alive:
                        raise BackendUnavailable(stream_id, f"no answer came in {self._patience:g} seconds")
                    wakeup.wait_until(began + self._patience)
                elif answer.code == "TRYAGAIN" and now < began + self._timeout:
                    time.sleep(_MOVING_SLOT_DELAY)
                    self.client.submit(request.again())
                else:
                    raise BackendUnavailable(stream_id, str(answer))
            return answer
        finally:
            request.cancel()
            wakeup.close()

    def _pass_on(self, published: bytes) -> None:
        for line in published.split(b"\n"):
            audience, message, inbox = line.split(b"\t")
            (self.tell_readers if audience == b"readers" else self.tell_owner)(message)
            if inbox:  # the script could not publish it; if this fails too, the next renewal tells the owner
                keys = Keys("", inbox, inbox, key_slot(inbox))
                self.client.submit(Request(scripts.NOTIFY, keys, (message,), lambda answer: None))


def _status(answer: bytes) -> Status:
    phase, text_id, head, nobody, watch, unsaved, stalled, lost_for, message = answer.split(b" ", 8)
    return Status(
        Phase(phase.decode()),
        text_id.decode(),
        offsets(head)[0],
        int(watch or 0) / 1000,
        public_message(message),
        bool(nobody),
        bool(unsaved),
        bool(stalled),
        float(lost_for or 0) / 1000,
    )
