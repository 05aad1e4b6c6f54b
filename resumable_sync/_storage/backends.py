"""From what the user passed to a way of running scripts and hearing channels."""

import inspect
import os
from importlib import import_module
from typing import Any

from redis import ConnectionPool, RedisError

from . import fake
from .commands import ServerCommands
from .custom import CustomChannels, CustomCommands, Publisher, Subscriber
from .listener import ServerChannels
from .outages import Outages
from .routing import ClusterRouter, Router, SentinelRouter
from .transport import Channels, Commands, Ears, Setting
from .wire import Dialer

_SCHEMES = "redis://, rediss://, unix:// or memory://"


class Backend:
    """Checks its arguments at once, and connects to nothing."""

    def __init__(self, redis: object, publisher: Publisher | None, subscriber: Subscriber | None) -> None:
        self._publisher, self._subscriber = publisher, subscriber
        self._client: Any = None
        self._pool: Any = None
        self._memory = ""
        if publisher is not None or subscriber is not None:
            _check_custom(redis, publisher, subscriber)
        elif redis is None or isinstance(redis, str):
            self._use_url(_url_from_environment() if redis is None else redis)
        elif _driver(redis) and not inspect.iscoroutinefunction(getattr(redis, "execute_command", None)):
            if not hasattr(redis, "connection_pool") and not hasattr(redis, "nodes_manager"):
                raise TypeError(f"redis must be a client, not a {type(redis).__name__}")
            self._client = redis
        else:
            raise TypeError(
                f"redis must be a URL or a blocking redis-py or valkey-py client, not {type(redis).__name__};"
                " another client goes in publisher="
            )

    def open(self, setting: Setting, ears: Ears) -> tuple[Commands, Channels | None]:
        publisher, subscriber = self._publisher, self._subscriber
        client = fake.open_memory(self._memory, self) if self._memory else self._client
        if "fakeredis" in _packages(client):
            publisher = subscriber = fake.FakeClient(setting, client)
        if publisher is not None:
            channels = None if subscriber is None else CustomChannels(setting, ears, subscriber)
            return CustomCommands(setting, publisher), channels

        dialer, router = _route(client, self._pool, setting.options.io_timeout)
        parts = dialer, router, Outages(setting, dialer, router)
        return ServerCommands(setting, *parts), ServerChannels(setting, ears, *parts)

    def close(self) -> None:
        fake.close_memory(self._memory, self)

    def _use_url(self, url: str) -> None:
        scheme, separator, rest = url.strip().strip("\"'").partition("://")
        url = scheme.lower() + separator + rest
        if url.startswith("memory://"):
            fake.require_fakeredis()
            self._memory = url
            return
        try:
            self._pool = ConnectionPool.from_url(url)
            self._pool.connection_class(**self._pool.connection_kwargs)  # rejects an unknown parameter
            return
        except (ValueError, TypeError):
            pass  # raised outside the handler, since the cause may quote the password
        raise ValueError(
            f"redis is not a valid URL: it must start with {_SCHEMES}, have a numeric port and only"
            " redis-py's parameters, and percent-encode the password"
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
        if _driver(given):
            raise TypeError(f"{name} is from {_driver(given)}-py: pass that library's client as redis=")
        for method in methods if given is not None else []:
            function = getattr(given, method, None)
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise TypeError(f"{name} must have a blocking {method}() method")


def _packages(client: object) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(client).__mro__}


def _driver(client: object) -> str | None:
    return next((name for name in ("valkey", "redis") if name in _packages(client)), None)


def _route(client: Any, pool: Any, timeout: float) -> tuple[Dialer, Router]:
    driver = _driver(client)
    error = import_module("valkey").ValkeyError if driver == "valkey" else RedisError
    if hasattr(client, "nodes_manager"):
        nodes = client.get_nodes()
        any_node = getattr(client, f"get_{driver}_connection")(nodes[0])  # they differ only in host and port
        dialer = Dialer(any_node.connection_pool, error, timeout)
        seeds = [(node.host, node.port) for node in nodes]
        return dialer, ClusterRouter(dialer, seeds, client.nodes_manager.address_remap)
    pool = pool or client.connection_pool
    router = Router()
    if manager := getattr(pool, "sentinel_manager", None):
        sentinels = [Dialer(each.connection_pool, error, timeout) for each in manager.sentinels]
        router = SentinelRouter(sentinels, pool.service_name, getattr(manager, "_force_master_ip", None))
    return Dialer(pool, error, timeout), router
