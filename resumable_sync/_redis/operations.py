"""Calls for operators: describe one stream, list all streams, and check that Redis is usable."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from .._errors import BackendUnavailable
from .._process.runtime import Condition
from .._process.services import Services
from .._states import Phase, StreamState
from . import batches, scripts
from .keys import Keys, inbox_channel, sentinel_pattern, stream_id_of, stream_keys
from .listener import Listener
from .store import Request, Store, new_token, offsets, public_message


@dataclass(frozen=True, slots=True)
class StreamInfo:
    """What Redis knows of a stream. A field is None if the release that stored it did not record it.

    `length` counts stored characters. `producer` is `host:pid`. `error` is the class name of the exception
    that failed it, and `message` that of a `PublicError`. `saved` is True once `on_end` has returned for
    this state, and False if it raised, was cut short or died with its process. It is None if there is no
    `on_end`, or while the call is still to come or running.
    """

    stream_id: str
    state: StreamState
    length: int
    started_at: datetime | None
    ended_at: datetime | None
    producer: str | None
    error: str | None
    message: str | None
    saved: bool | None = None


class Operations:
    """Any thread may call it."""

    def __init__(self, services: Services, store: Store, listener: Listener | None) -> None:
        self._services = services
        self._prefix = services.options.key_prefix
        self._store = store
        self._listener = listener

    def info(self, keys: Keys) -> StreamInfo | None:
        return _info(keys, self._store.call(scripts.STATUS, keys, b"info"))

    def list_streams(self, prefix: str) -> Iterator[StreamInfo]:
        pattern = sentinel_pattern(self._prefix, prefix)
        for on_server in self._keys_on_each_server():
            cursor = b"0"
            while True:
                cursor, *names = self._store.call(scripts.SERVER, on_server, b"scan", cursor, pattern)
                page = [stream_keys(self._prefix, stream_id_of(name)) for name in dict.fromkeys(names)]
                for keys, answer in zip(
                    page, self._store.call_each(scripts.STATUS, page, b"info"), strict=True
                ):
                    if not answer.startswith(b"!") and (info := _info(keys, answer)):
                        yield info
                if cursor == b"0":
                    break

    def evicting_policies(self) -> set[str]:
        """The `maxmemory-policy` of each server that evicts keys when it is full, if it permits INFO."""
        policies = set()
        for keys in self._keys_on_each_server():
            [text] = self._store.call(scripts.SERVER, keys, b"memory")
            policies.update(re.findall(r"maxmemory_policy:(?!noeviction)([\w-]+)", text.decode()))
        return policies

    def check(self) -> None:
        """Claim, write, read, cancel and delete a test stream, under keys that no listing finds."""
        store, owner = self._store, new_token()
        # These ids are spread over the slots, so this fails if a plain URL leads to one node of a cluster.
        store.call_each(
            scripts.STATUS, [*self._keys_on_each_server(), *map(self._trial_keys, "abcd")], b"look"
        )
        keys = self._trial_keys(owner)
        listening = _Listening(self._services)
        try:
            if self._listener:
                self._listener.add(keys.log, listening)
                listening.wait(lambda: listening.subscribed, "SUBSCRIBE was refused or got no answer")
            claim = store.claim(
                keys, "new", owner, inbox_channel(self._prefix, owner), self._services.options.lease
            )
            assert not isinstance(claim, Phase)
            batch = batches.encode(claim.text_id, 0, ["x"])[0]

            def text_arrives() -> bool:  # a user's own subscriber does not say when it is ready
                store.call(scripts.APPEND, keys, owner.encode(), b"1-1", b"announce", batch, b"")
                return listening.changed.wait_for(lambda: listening.heard, 0.1)

            store.call(scripts.APPEND, keys, owner.encode(), b"0-0", b"publish", b"1-1", batch)
            if list(store.read(keys, 0).batches) != [batch]:
                raise BackendUnavailable("", "what was stored could not be read back")
            if self._listener and not listening.heard and not any(text_arrives() for _ in range(20)):
                raise BackendUnavailable("", "a published message did not arrive")
            store.cancel(keys)
            store.call(scripts.DELETE, keys, b"without a marker")
        except BackendUnavailable as error:
            store.client.submit(Request(scripts.DELETE, keys, (b"without a marker",), lambda answer: None))
            raise BackendUnavailable("", error.args[1]) from None
        finally:
            if self._listener:
                self._listener.remove(keys.log)

    def _trial_keys(self, name: str) -> Keys:
        keys = stream_keys(self._prefix, name)
        return keys._replace(stream_id="", sentinel=keys.sentinel + b":check", log=keys.log + b":check:log")

    def _keys_on_each_server(self) -> list[Keys]:
        """One set of keys for each server. A script is sent to the server that holds its keys."""
        server_of = self._servers_by_slot()
        count, found = len({*server_of.values()}), {}
        for name in itertools.count():
            keys = self._trial_keys(str(name))
            if keys.slot in server_of:
                found[server_of[keys.slot]] = keys
            if len(found) == count:
                break
        return list(found.values())

    def _servers_by_slot(self) -> dict[int, object]:
        client, keys = self._store.client, self._trial_keys("0")
        if client.is_cluster:
            return {slot: client.locate(slot) for slot in range(16384)}
        # A user's own client, or one address, may have a cluster behind it.
        [nodes] = self._store.call(scripts.SERVER, keys, b"nodes")
        known: dict[int, object] = {}
        for fields in map(bytes.split, nodes.splitlines()):
            for slots in fields[8:]:  # a number or a range; in brackets, one that is being moved
                if not slots.startswith(b"["):
                    first, _, last = slots.partition(b"-")
                    known |= dict.fromkeys(range(int(first), int(last or first) + 1), fields[0])
        return known or {keys.slot: None}


class _Listening:
    def __init__(self, services: Services) -> None:
        self.subscribed = self.heard = False
        self.changed = Condition(services.runtime)
        self._patience = 2 * services.options.io_timeout

    def on_message(self, message: bytes) -> None:
        self.heard = True
        self.changed.notify()

    def on_subscribed(self, channel: bytes) -> None:
        self.subscribed = True
        self.changed.notify()

    def wait(self, condition: Callable[[], bool], failure: str) -> None:
        if not self.changed.wait_for(condition, self._patience):
            raise BackendUnavailable("", failure)


def _info(keys: Keys, answer: bytes) -> StreamInfo | None:
    phase, head, started, ended, producer, error, message, saved = answer.decode().split("\t")
    if not (state := Phase(phase).state):
        return None
    times = (datetime.fromtimestamp(int(ms) / 1000, UTC) if ms else None for ms in (started, ended))
    length, public = offsets(head.encode())[0], public_message(message)
    details = producer or None, error or None, public, saved == "1" if saved else None
    return StreamInfo(keys.stream_id, state, length, next(times), next(times), *details)
