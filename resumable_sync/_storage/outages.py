"""Which servers have just failed, so that not every caller has to wait one out to learn it."""

import time
from contextlib import closing

from .routing import Router
from .transport import Setting, Trouble
from .wire import Address, Dialer


class Outages:
    def __init__(self, setting: Setting, dialer: Dialer, router: Router) -> None:
        self._setting = setting
        self._dialer = dialer
        self._router = router
        self._failures: dict[Address, tuple[float, Trouble]] = {}
        self._probing: set[Address] = set()

    def record(self, address: Address, trouble: Trouble) -> None:
        self._failures[address] = time.monotonic(), trouble

    def since(self, address: Address, began: float) -> Trouble | None:
        """Callers who queued while a server failed share that verdict."""
        failure = self._failures.get(address)
        return failure[1] if failure and failure[0] > began else None

    def avoid(self, address: Address) -> Trouble | None:
        """For a thread that serves a whole cluster: a failed node is left to a probe until it answers."""
        trouble = self.since(address, 0) if self._router.sharded else None
        if trouble and address not in self._probing:
            self._probing.add(address)
            try:
                self._setting.crew.spawn("probe", lambda: self._probe(address))
            except RuntimeError:  # out of threads
                self._probe(address)
        return trouble

    def _probe(self, address: Address) -> None:
        try:
            with closing(self._dialer.dial(address)) as wire:
                wire.send([("PING",)])
                wire.receive_all(1)
            self._failures.pop(address, None)
        except Trouble:
            self._router.doubt(address)
        finally:
            self._probing.discard(address)
