"""From what the user passed to a client and a listener."""

import inspect
import os
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from redis import ConnectionPool, RedisError

from .._process.services import Services
from .client import Client
from .connection import ServerConnection
from .custom import Publisher, PublisherConnection, Subscriber, SubscriberListener
from .listener import Listener, ServerListener
from .topology import ClusterTopology, SentinelTopology, Topology, driver_of

_SCHEMES = "redis://, rediss://, valkey://, valkeys://, unix:// or memory://"

# For `memory://`: a fakeredis server for each process and URL, and the back ends that have it open.
_memory_servers: dict[tuple[int, str], tuple[Any, set[object]]] = {}


class Backend:
    """Checks its arguments at once, and connects to nothing."""

    def __init__(self, redis: object, publisher: Publisher | None, subscriber: Subscriber | None) -> None:
        self.url_timeout: float | None = None
        self._publisher, self._subscriber = publisher, subscriber
        self._client: Any = redis
        self._pool: Any = None
        self._memory = ""
        if publisher is not None or subscriber is not None:
            _check_custom(redis, publisher, subscriber)
        elif redis is None or issubclass(type(redis), str):
            self._use_url(_url_from_environment() if redis is None else str(redis))
        elif driver_of(redis) or not hasattr(type(redis), "__getattr__"):
            _check_client(redis)  # a proxy, such as FlaskRedis, may have nothing behind it until it is used

    def open(self, services: Services) -> tuple[Client, Listener | None]:
        if (publisher := self._publisher) is not None:
            client = Client(services, None, lambda address: PublisherConnection(services, publisher))
            return client, None if self._subscriber is None else SubscriberListener(
                services, self._subscriber
            )
        topology = self._topology(services.options.io_timeout)
        client = Client(
            services,
            topology,
            lambda address: ServerConnection(topology.driver, partial(topology.make_pool, address)),
        )
        return client, ServerListener(services, client, topology)

    def close(self) -> None:
        _close_memory(self._memory, self)

    def _topology(self, timeout: float) -> Topology:
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        if self._pool:
            own = self._pool.connection_kwargs.get("socket_connect_timeout")
            return Topology(self._pool, timeouts | {"socket_connect_timeout": own or timeout})
        client = _open_memory(self._memory, self) if self._memory else self._client
        _check_client(client)
        if hasattr(client, "nodes_manager"):
            return ClusterTopology(client, timeouts)
        pool = client.connection_pool
        return (
            SentinelTopology(pool, timeouts)
            if hasattr(pool, "sentinel_manager")
            else Topology(pool, timeouts)
        )

    def _use_url(self, url: str) -> None:
        scheme, separator, rest = url.strip().strip("\"'").partition("://")
        url = scheme.lower().replace("valkey", "redis") + separator + rest
        if url.startswith("memory://"):
            _require_fakeredis()
            self._memory = url
            return
        try:
            self._pool = ConnectionPool.from_url(url)
            self._pool.connection_class(**self._pool.connection_kwargs)  # rejects an unknown parameter
            settings = self._pool.connection_kwargs
            self.url_timeout = settings.get("socket_timeout")
            # redis-py takes a database that is no number for database 0.
            if "path" in settings or "db" in settings or not urlsplit(url).path.strip("/"):
                return
        except (ValueError, TypeError, RedisError):
            pass  # raised outside the handler, since the cause may quote the password
        raise ValueError(
            f"redis is not a valid URL: it must start with {_SCHEMES}, have a numeric port and database and"
            " only redis-py's parameters, and percent-encode the password"
        )


def _check_client(client: object) -> None:
    name = type(client).__name__
    inner = getattr(client, "nodes_manager", None) or getattr(client, "connection_pool", None)
    if driver_of(client) and inner is None:
        raise TypeError(f"redis must be a client, not a {name}")
    if not driver_of(inner) or inspect.iscoroutinefunction(getattr(client, "execute_command", None)):
        raise TypeError(
            f"redis must be a URL or a blocking redis-py or valkey-py client, not {name};"
            " another client goes in publisher="
        )


def _url_from_environment() -> str:
    for name in ("REDIS_URL", "KV_URL"):
        if url := os.environ.get(name, "").strip():
            return url
    raise ValueError(
        f"no Redis to use: set REDIS_URL (or KV_URL), or pass redis= a client or a {_SCHEMES} URL"
    )


def _check_custom(redis: object, publisher: object, subscriber: object) -> None:
    if redis is not None:
        raise TypeError("pass either redis= or publisher= with subscriber=, not both")
    if publisher is None:
        raise TypeError("subscriber= needs a publisher=")
    for name, given, methods in (
        ("publisher", publisher, ["eval"]),
        ("subscriber", subscriber, ["subscribe", "unsubscribe"]),
    ):
        if driver := driver_of(given):
            raise TypeError(f"{name} is from {driver.__name__}-py: pass that library's client as redis=")
        for method in methods if given is not None else []:
            function = getattr(given, method, None)
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise TypeError(f"{name} must have a blocking {method}() method")


def _require_fakeredis() -> None:
    if not (find_spec("fakeredis") and find_spec("lupa")):
        raise ImportError("memory:// needs this package's 'memory' extra: pip install 'fakeredis[lua]'")


def _open_memory(url: str, user: object) -> Any:
    import fakeredis

    if not (entry := _memory_servers.get(key := (os.getpid(), url))):
        new = fakeredis.FakeServer()
        # The first connection makes the database, with no lock: two at once could each get their own.
        fakeredis.FakeRedis(server=new).ping()
        entry = _memory_servers.setdefault(key, (new, set()))
    server, users = entry
    users.add(user)
    return fakeredis.FakeRedis(server=server)


def _close_memory(url: str, user: object) -> None:
    if entry := _memory_servers.get(key := (os.getpid(), url)):
        entry[1].discard(user)
        if not entry[1]:
            _memory_servers.pop(key, None)
