"""Runs scripts on real servers: pipelined, over a few connections, in bounded time."""

import queue
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .outages import Outages
from .routing import Router
from .transport import Call, Reply, Setting, Trouble
from .wire import Address, Command, Dialer, Wire

CONNECTIONS = 6  # to each server, besides the outbox's and the listener's
_HOPS = 40  # redirects and waits for a slot on the move


class _Attempt:
    """One call, on its way to an answer."""

    __slots__ = ("address", "asking", "call", "failures", "loading", "result")

    def __init__(self, call: Call) -> None:
        self.call = call
        self.address: Address = None  # where a redirect points
        self.asking = self.loading = False
        self.failures = 0
        self.result: Reply | Trouble | None = None

    def commands(self) -> list[Command]:
        script, _, keys, args = self.call
        name = ("EVAL", script.source) if self.loading else ("EVALSHA", script.sha)
        command = (*name, len(keys), *keys, *args)
        return [("ASKING",), command] if self.asking else [command]


class ServerCommands:
    tracks_followers = True

    def __init__(self, setting: Setting, dialer: Dialer, router: Router, outages: Outages) -> None:
        self.sharded = router.sharded
        self._setting = setting
        self._dialer = dialer
        self._router = router
        self._idle: defaultdict[Address, list[Wire]] = defaultdict(list)
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, at a fraction of the cost
        for _ in range(CONNECTIONS):
            self._turns.put(None)
        self._outages = outages
        self._closings = 0

    def run(self, calls: Sequence[Call], *, reserved: bool = False) -> list[Reply | Trouble]:
        if reserved:
            return self._run(calls, None)
        began = time.monotonic()
        self._turns.get()
        try:
            return self._run(calls, began)
        finally:
            self._turns.put(None)

    def close(self) -> None:
        self._closings += 1
        for address in list(self._idle):
            self._hang_up(address)

    def _run(self, calls: Sequence[Call], began: float | None) -> list[Reply | Trouble]:
        waiting = attempts = [_Attempt(call) for call in calls]
        for hop in range(_HOPS):
            if hop > 2:
                time.sleep(0.025)
            for address, group in self._route(waiting, began).items():
                self._exchange(address, group)
            if not (waiting := [attempt for attempt in waiting if attempt.result is None]):
                break
        return [Trouble("the stream's slot is moving") if a.result is None else a.result for a in attempts]

    def _route(self, attempts: list[_Attempt], began: float | None) -> dict[Address, list[_Attempt]]:
        groups: dict[Address, list[_Attempt]] = {}
        for attempt in attempts:
            try:
                address = attempt.address or self._router.address(attempt.call.slot)
            except Trouble as trouble:
                self._fail(None, attempts, trouble)
                return {}
            if (
                outage := self._outages.avoid(address)
                if began is None
                else self._outages.since(address, began)
            ):
                attempt.result = outage
            else:
                groups.setdefault(address, []).append(attempt)
        return groups

    def _exchange(self, address: Address, attempts: list[_Attempt]) -> None:
        commands = [command for attempt in attempts for command in attempt.commands()]
        wire, healthy, closings = None, False, self._closings
        try:
            wire = self._borrow(address)
            wire.send(commands)
            replies = iter(wire.receive_all(len(commands)))
            healthy = True
        except Trouble as trouble:
            self._fail(address, attempts, trouble)
            return
        finally:  # also when a signal or a kill lands here: the replies would go to the next caller
            if wire and healthy and closings == self._closings:
                self._idle[address].append(wire)
            elif wire:
                wire.close()
        for attempt in attempts:
            if attempt.asking:
                next(replies)
            self._answer(address, attempt, next(replies))

    def _answer(self, address: Address, attempt: _Attempt, reply: Any) -> None:
        if not isinstance(reply, Exception):
            attempt.result = reply
            return
        code, *words = str(reply).split(" ")
        if code == "NOSCRIPT":
            attempt.loading = True
        elif code in ("MOVED", "ASK"):
            self._router.doubt()
            try:
                attempt.address, attempt.asking = self._router.redirect(words[1], address), code == "ASK"
            except Trouble as trouble:
                attempt.result = trouble
        elif code == "TRYAGAIN":
            attempt.address, attempt.asking = None, False
        elif code == "CLUSTERDOWN" or "READONLY" in str(reply):  # another server may have taken over
            self._fail(address, [attempt], Trouble(reply))
        else:
            attempt.result = Trouble(reply)

    def _fail(self, address: Address, attempts: list[_Attempt], trouble: Trouble) -> None:
        """A call gets a second try, on a new connection: an idle one may have died unseen."""
        self._hang_up(address)
        self._router.doubt(address)
        for attempt in attempts:
            attempt.address, attempt.asking = None, False
            attempt.failures += 1
            if attempt.failures == 2:
                attempt.result = trouble
                self._outages.record(address, trouble)

    def _borrow(self, address: Address) -> Wire:
        if not self._setting.runtime.alive:
            raise Trouble("the connection belongs to the parent process")
        try:
            return self._idle[address].pop()
        except IndexError:
            return self._dialer.dial(address)

    def _hang_up(self, address: Address) -> None:
        wires = self._idle[address]
        try:
            while True:
                wires.pop().close()
        except IndexError:
            pass
