"""Which server holds a slot."""

import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing
from operator import itemgetter

from .transport import RETRY_DELAY, Trouble
from .wire import Address, Dialer


class Router:
    """One server holds them all. Sentinel's connections find the master by themselves."""

    sharded = False

    def address(self, slot: int) -> Address:
        return None

    def doubt(self) -> None:
        """Note that an answer of `address` may have been wrong."""

    def redirect(self, place: str, origin: Address) -> Address:
        raise Trouble("the server is part of a cluster: pass a RedisCluster client")


class ClusterRouter(Router):
    sharded = True

    def __init__(
        self,
        dialer: Dialer,
        seeds: list[tuple[str, int]],
        remap: Callable[[tuple[str, int]], tuple[str, int]] | None,
    ) -> None:
        self._dialer = dialer
        self._nodes = seeds
        self._remap = remap or (lambda address: address)
        self._ranges: list[tuple[int, Address]] = []
        self._doubted = False
        self._asked_at = 0.0

    def address(self, slot: int) -> Address:
        if not self._ranges or (self._doubted and time.monotonic() > self._asked_at + RETRY_DELAY):
            self._refresh()
        ranges = self._ranges
        return ranges[bisect_right(ranges, slot, key=itemgetter(0)) - 1][1]

    def doubt(self) -> None:
        self._doubted = True

    def redirect(self, place: str, origin: Address) -> Address:
        host, _, port = place.rpartition(":")
        return self._locate(host, int(port), origin)

    def _locate(self, host: str, port: int, origin: Address) -> tuple[str, int]:
        # An empty host means the one that answered.
        return self._remap((host or (origin[0] if origin else ""), port))

    def _refresh(self) -> None:
        """Ask one node. If it fails, the next call asks the next: a call's time stays bounded."""
        self._doubted, self._asked_at = False, time.monotonic()
        nodes = self._nodes
        try:
            with closing(self._dialer.dial(nodes[0])) as wire:
                wire.send([("CLUSTER", "SLOTS")])
                [table] = wire.receive_all(1)
            if isinstance(table, Exception) or not table:
                raise Trouble(table or "the cluster serves no slots")
        except Trouble:
            self._doubted, self._nodes = True, [*nodes[1:], nodes[0]]
            if not self._ranges:
                raise
            return
        holders = {
            first: [self._locate((host or b"").decode(), port, nodes[0]) for host, port, *_ in servers]
            for first, _, *servers in table
        }
        self._ranges = sorted((first, servers[0]) for first, servers in holders.items())
        self._nodes = list(dict.fromkeys([nodes[0], *(node for each in holders.values() for node in each)]))
