"""Takes jobs to the right server, and follows it through redirects and failovers."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._process.services import Services
from .._process.threads import Worker
from .scripts import APPEND, CLAIM, Command, Connection, Job, Retry, Runs, Unavailable
from .sender import Sender
from .topology import Address, Topology

_MOST_TRIES = 8
_JUST_BACK = 2
_RECONNECT_INTERVAL = 1
_MISSING_INTERVAL = 60
_REFRESH_INTERVAL = 0.2


class Client:
    """Has two senders for each server, so that large reads delay nothing else. Any thread may call it."""

    def __init__(
        self, services: Services, topology: Topology | None, connect: Callable[[Address], Connection]
    ) -> None:
        """Without a topology, the connections lead to a user's own publisher."""
        self.on_published: Callable[[bytes], None] = lambda lines: None  # see `published` in common.lua
        self.is_cluster = self.by_slot = bool(topology and topology.is_cluster)
        self.must_poll = bool(topology and topology.poll_interval < math.inf)
        self.generation = 0  # incrementing this makes the senders and the listener reconnect
        self.failed_at = -math.inf  # when a connection last broke
        options = services.options
        self.first_args = [
            b"SPUBLISH" if self.is_cluster else b"PUBLISH",
            *map(milliseconds, (options.lease, options.retention, options.sentinel_ttl)),
            b"probe" if topology and not self.is_cluster else b"",
        ]
        self._services = services
        self._topology = topology
        self._connect = connect
        self._senders: dict[tuple[Address, bool], Sender] = {}
        self._reconnected_at = self._refreshed_at = self._missed_at = -math.inf
        self._doubted = False
        self._server_may_differ = False  # a sender may have reconnected to another server than the listener's
        self._refresher = Worker(services.shared_threads, "topology", self._refresh)

    @property
    def counts_listeners(self) -> bool:
        """Whether PUBLISH's count includes all subscribers. It may not for a cluster behind one address."""
        return self._topology is not None and self.by_slot == self.is_cluster

    @property
    def just_back(self) -> bool:
        """Whether a connection broke a moment ago. Live producers may have yet to renew or restore."""
        return time.monotonic() < self.failed_at + _JUST_BACK

    def locate(self, slot: int) -> Address:
        return self._topology.locate(slot) if self.is_cluster and self._topology else None

    def submit(self, job: Job, *, urgent: bool = True) -> None:
        address = self.locate(job.keys.slot) if self.is_cluster else None
        self._sender(address, job.script.bulky).submit(job, urgent)

    def note_missing_subscription(self, generation: int) -> None:
        """Redis counts no subscriber on one of our channels, so the listener may be on an old primary.

        Some hosts count subscribers wrongly, so reconnect at most once a minute.
        """
        now = time.monotonic()
        if (
            generation == self.generation
            and self.counts_listeners
            and now > self._missed_at + _MISSING_INTERVAL
        ):
            self._missed_at, self._server_may_differ = now, not self._reconnect()

    def close(self) -> None:
        for sender in list(self._senders.values()):
            sender.close()
        self._doubted = False
        if self._topology:
            self._topology.close()

    # Only senders and the listener call the methods below.

    def accept(self, command: Command, reply: list[Any], address: Address) -> list[Any] | Unavailable:
        """Act on the two values that common.lua appends to every reply, and return the rest."""
        published, from_replica = reply.pop(), reply.pop()
        self._server_may_differ |= bool(from_replica)
        if from_replica and not command.route.tries:  # reconnect and retry once, and then accept a replica
            return Unavailable("READONLY the server is a replica")
        if self._server_may_differ and not from_replica and self._reconnect():
            self._server_may_differ = False
        if published:
            self.on_published(published)
        monitor = self._services.monitor
        if monitor.redis_down:
            monitor.working(address)
            if command.script is APPEND or command.script is CLAIM:
                monitor.working((address, "writes"))
        return reply

    def handle_refusal(self, job: Job, runs: Runs, error: Unavailable, origin: Address) -> None:
        """Redis refused the job. Send it again if that can help, and otherwise fail it."""
        code, address, tries = error.code, origin, job.route.tries
        try:
            if code in ("MOVED", "ASK") and self._topology:
                address = self._topology.redirect(str(error).split(" ")[2], origin)
                if code == "MOVED":
                    self.request_topology_refresh()
            elif "READONLY" in str(error) and not tries:  # another server may have taken its address
                self._server_may_differ = not self.is_cluster
                self._reconnect()
            elif code != "TRYAGAIN" and "slot" in str(error).lower() and not self.is_cluster and not tries:
                self.by_slot = True  # this address leads to a cluster, so use one slot for each script
            else:
                raise error
            if tries == _MOST_TRIES:
                raise Unavailable("TRYAGAIN the stream's slot is moving")
        except Unavailable as failure:
            # A moving slot, or a key that another program wrote, affects one stream and is not an outage.
            if failure.code not in ("TRYAGAIN", "WRONGTYPE", "FORMAT"):
                self.note_failure(origin, failure)
            job.fail(failure.with_traceback(None))
        else:
            self._sender(address, job.script.bulky).submit(Retry(job, runs, asking=code == "ASK"), True)

    def note_failure(self, address: Address, error: Unavailable) -> None:
        # A Redis that is full or read-only still serves reads, and those must not count as the outage's end.
        only_writes = error.code == "OOM" or "READONLY" in str(error)
        self._services.monitor.failing((address, "writes") if only_writes else address, error)
        self.note_broken_connection()

    def note_broken_connection(self, *, of_sender: bool = False) -> None:
        self._server_may_differ |= of_sender and not self.is_cluster
        self.failed_at = time.monotonic()
        self.request_topology_refresh()

    def note_idle(self, address: Address) -> None:
        if self.is_cluster:  # the node may have left the cluster, so stop reporting it as down
            self._services.monitor.idle(address)
            self._services.monitor.idle((address, "writes"))

    def request_topology_refresh(self) -> None:
        if self.is_cluster or self.must_poll:
            self._doubted = True
            self._refresher.wake()

    def poll_topology(self, now: float) -> None:
        if self.must_poll and self._topology and now > self._refreshed_at + self._topology.poll_interval:
            self._refresher.wake()

    def _sender(self, address: Address, bulky: bool) -> Sender:
        # Two threads may both make a sender. It has no thread or socket yet, so the spare is safely dropped.
        return self._senders.get((address, bulky)) or self._senders.setdefault(
            (address, bulky), Sender(self._services, self, address, self._connect(address))
        )

    def _reconnect(self) -> bool:
        """Reopen all connections: a demoted primary keeps them, but its address may lead to the new one."""
        now = time.monotonic()
        if now < self._reconnected_at + _RECONNECT_INTERVAL:
            return False
        self._reconnected_at = now
        self.generation += 1
        self.note_broken_connection()
        return True

    def _refresh(self) -> float | None:
        assert self._topology
        if time.monotonic() < self._refreshed_at + _REFRESH_INTERVAL:
            return self._refreshed_at + _REFRESH_INTERVAL if self._doubted else None
        doubted, self._doubted = self._doubted, False
        with suppress(Exception):  # keep the old topology; commands that fail on it are reported
            if self._topology.refresh(doubted=doubted):
                self.generation += 1
                self.failed_at = time.monotonic()
        self._refreshed_at = time.monotonic()
        return None


def milliseconds(seconds: float) -> bytes:
    return b"%d" % math.ceil(seconds * 1000)
