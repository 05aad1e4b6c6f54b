"""Which server holds a slot."""

import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing
from operator import itemgetter
from typing import Any

from .transport import RETRY_DELAY, Trouble
from .wire import Address, Command, Dialer


class Router:
    """One server holds them all."""

    sharded = False

    def address(self, slot: int) -> Address:
        return None

    def doubt(self, suspect: Address = None) -> None:
        """Note that an answer of `address` may have been wrong, and which server failed, if one did."""

    def redirect(self, place: str, origin: Address) -> Address:
        raise Trouble("the server is part of a cluster: pass a RedisCluster client")


class _AskingRouter(Router):
    """Keeps the answer of one of several informants until there is reason to doubt it."""

    def __init__(self, informants: list[tuple[Dialer, Address]], question: Command) -> None:
        self._informants = informants
        self._question = question
        self._ranges: list[tuple[int, Address]] = []  # first slot, and server
        self._doubted = False
        self._asked_at = 0.0

    def address(self, slot: int) -> Address:
        if not self._ranges or (self._doubted and time.monotonic() > self._asked_at + RETRY_DELAY):
            self._ask()
        ranges = self._ranges
        return ranges[bisect_right(ranges, slot, key=itemgetter(0)) - 1][1]

    def doubt(self, suspect: Address = None) -> None:
        self._doubted = True
        self._informants = sorted(self._informants, key=lambda informant: informant[1] == suspect)

    def _ask(self) -> None:
        """If the first informant fails, the next call asks the next: a call's time stays bounded."""
        self._doubted, self._asked_at = False, time.monotonic()
        (dialer, address), *others = self._informants
        try:
            with closing(dialer.dial(address)) as wire:
                wire.send([self._question])
                [answer] = wire.receive_all(1)
            if isinstance(answer, Exception) or not answer:
                raise Trouble(answer or f"no server is known: {' '.join(self._question)} gave nothing")
        except Trouble:
            self._doubted, self._informants = True, [*others, (dialer, address)]
            if not self._ranges:
                raise
        else:
            self._learn(answer, dialer, address)

    def _learn(self, answer: Any, dialer: Dialer, origin: Address) -> None:
        raise NotImplementedError


class SentinelRouter(_AskingRouter):
    def __init__(self, sentinels: list[Dialer], service: str, forced_host: str | None) -> None:
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        super().__init__([(sentinel, None) for sentinel in sentinels], question)
        self._forced_host = forced_host

    def _learn(self, answer: Any, dialer: Dialer, origin: Address) -> None:
        ranges: list[tuple[int, Address]] = [(0, (self._forced_host or answer[0].decode(), int(answer[1])))]
        if ranges == self._ranges:  # the doubted answer again: this one may be cut off, so ask another next
            self._informants = [*self._informants[1:], self._informants[0]]
        self._ranges = ranges


class ClusterRouter(_AskingRouter):
    sharded = True

    def __init__(
        self,
        dialer: Dialer,
        seeds: list[tuple[str, int]],
        remap: Callable[[tuple[str, int]], tuple[str, int]] | None,
    ) -> None:
        super().__init__([(dialer, seed) for seed in seeds], ("CLUSTER", "SLOTS"))
        self._remap = remap or (lambda address: address)

    def redirect(self, place: str, origin: Address) -> Address:
        host, _, port = place.rpartition(":")
        return self._locate(host, int(port), origin)

    def _locate(self, host: str, port: int, origin: Address) -> Address:
        # An empty host means the one that answered.
        return self._remap((host or (origin[0] if origin else ""), port))

    def _learn(self, answer: Any, dialer: Dialer, origin: Address) -> None:
        holders = {
            first: [self._locate((host or b"").decode(), port, origin) for host, port, *_ in servers]
            for first, _, *servers in answer
        }
        self._ranges = sorted((first, servers[0]) for first, servers in holders.items())
        nodes = dict.fromkeys([origin, *(node for servers in holders.values() for node in servers)])
        self._informants = [(dialer, node) for node in nodes]
