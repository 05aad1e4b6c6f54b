"""Which server holds a stream. redis-py works that out, on clients of our own with the user's settings.

The user's pool is never borrowed. Its timeouts and retries can outlast a lease, it may be too small to
spare a connection for a subscriber, and it may predate gevent's patch.
"""

import copy
import math
import random
import time
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from .scripts import Unavailable

Address = tuple[str, int] | None  # None means the only server, when there is no cluster


def driver_of(thing: object) -> Any:
    """The package that a client, pool or connection comes from: `redis`, `valkey` or None."""
    packages = {cls.__module__.partition(".")[0] for cls in type(thing).__mro__}
    return next((import_module(name) for name in ("valkey", "redis") if name in packages), None)


class Topology:
    """A single server that holds every stream. Any thread may call it."""

    is_cluster = False
    poll_interval = math.inf  # seconds between calls of `refresh` while nothing fails

    def __init__(self, pool: Any, timeouts: dict[str, float]) -> None:
        self.driver = driver = driver_of(pool)
        # Sentinel's classes would find the master through the user's own connections.
        kind = next(cls for cls in pool.connection_class.__mro__ if "Sentinel" not in cls.__name__)
        # Maintenance notifications and caches need RESP 3, and would act on the user's pool.
        self._settings = {
            name: value
            for name, value in pool.connection_kwargs.items()
            if name != "connection_pool" and "maint_" not in name and "cache" not in name
        }
        self._settings |= timeouts | {
            "connection_class": kind,
            "protocol": 2,
            "decode_responses": False,
            "health_check_interval": 0,
            "retry_on_timeout": False,
            "retry_on_error": [],
            # A PubSub would reconnect without telling us. With no supported errors, it raises instead.
            "retry": driver.retry.Retry(driver.backoff.NoBackoff(), 0, supported_errors=()),
        }
        if provider := self._settings.get("credential_provider"):
            # A token provider sends each new token only to the last client that it was given to. That must
            # stay the user's client, so ours get only the method that a new connection needs.
            self._settings["credential_provider"] = SimpleNamespace(get_credentials=provider.get_credentials)

    def locate(self, slot: int) -> Address:
        """The server for this slot, from the cached topology. It does no I/O."""
        return None

    def redirect(self, place: str, origin: Address) -> Address:
        raise Unavailable("the server is one of several in a cluster: pass a RedisCluster client")

    def make_pool(self, address: Address) -> Any:
        place = {"host": address[0], "port": address[1]} if address else {}
        return self.driver.ConnectionPool(**self._settings | place)

    def refresh(self, *, doubted: bool) -> bool:
        """Reload the topology, which may raise. Returns whether open connections lead to a wrong server."""
        return False

    def close(self) -> None:
        pass


class SentinelTopology(Topology):
    poll_interval = 0.25  # after a planned failover the old master takes writes, and later drops them

    def __init__(self, pool: Any, timeouts: dict[str, float]) -> None:
        super().__init__(pool, timeouts)
        self._service = pool.service_name
        self._manager = copy.copy(pool.sentinel_manager)
        self._sentinels = [
            _Sentinel(each.connection_pool, timeouts, self._service) for each in self._manager.sentinels
        ]
        self._manager.sentinels = self._sentinels[:]
        self._master: Address = None
        self._asked_at = -math.inf

    def make_pool(self, address: Address) -> Any:
        if not self._master or time.monotonic() > self._asked_at + 4 * self.poll_interval:
            try:
                self.refresh(doubted=False)
            except self.driver.ConnectionError:
                if not self._master:
                    raise
        return super().make_pool(self._master)

    def refresh(self, *, doubted: bool) -> bool:
        # Work on a copy: `discover_master` reorders the list of sentinels, and two threads may call it.
        manager = copy.copy(self._manager)
        first, *others = manager.sentinels
        # After a failure, ask the first sentinel last, since it may be cut off from the others.
        manager.sentinels = [*others, first] if doubted else [first, *others]
        try:
            old, self._master = self._master, manager.discover_master(self._service)
        finally:
            self._manager, self._asked_at = manager, time.monotonic()
        return old not in (None, self._master)

    def close(self) -> None:
        for sentinel in self._sentinels:
            sentinel.client.connection_pool.disconnect()


class _Sentinel:
    """Answers `sentinel_masters` with GET-MASTER-ADDR-BY-NAME, which names a new master sooner."""

    def __init__(self, pool: Any, timeouts: dict[str, float], service: str) -> None:
        topology = Topology(pool, timeouts)
        self.client = topology.driver.Redis(connection_pool=topology.make_pool(None))
        self._service = service

    def sentinel_masters(self) -> dict[str, dict[str, Any]]:
        if not (master := self.client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)):
            return {}
        healthy = {"is_master": True, "is_sdown": False, "is_odown": False, "num-other-sentinels": math.inf}
        return {self._service: {"ip": master[0].decode(), "port": int(master[1]), **healthy}}

    def __repr__(self) -> str:
        return "a sentinel"


class ClusterTopology(Topology):
    is_cluster = True

    def __init__(self, client: Any, timeouts: dict[str, float]) -> None:
        nodes, name = client.get_nodes(), driver_of(client.nodes_manager).__name__
        any_node = getattr(client, f"get_{name}_connection")(nodes[0])  # they differ only in host and port
        super().__init__(any_node.connection_pool, timeouts)
        self._remap = client.nodes_manager.address_remap
        self._seeds = [(node.host, node.port) for node in nodes]
        # Use the user's slot map, without changing it, until the first `refresh`.
        self._nodes = copy.copy(client.nodes_manager)

    def locate(self, slot: int) -> Address:
        holders = self._nodes.slots_cache.get(slot)
        return (holders[0].host, holders[0].port) if holders else self._seeds[0]

    def redirect(self, place: str, origin: Address) -> Address:
        host, _, port = place.rpartition(":")
        address = host or (origin[0] if origin else ""), int(port)  # no host means the one that answered
        return self._remap(address) if self._remap else address

    def refresh(self, *, doubted: bool) -> bool:
        cluster = import_module(f"{self.driver.__name__}.cluster")
        known = [(node.host, node.port) for node in self._nodes.nodes_cache.values()]
        seeds = [cluster.ClusterNode(*address) for address in dict.fromkeys(known + self._seeds)]
        random.shuffle(seeds)  # so that a silent node is not always asked first
        settings = {name: value for name, value in self._settings.items() if name not in ("host", "port")}
        self._nodes = cluster.NodesManager(seeds, from_url=True, address_remap=self._remap, **settings)
        self._nodes.close()
        return False
