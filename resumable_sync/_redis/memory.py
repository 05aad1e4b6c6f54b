"""`memory://`: a fakeredis server for each process and URL, kept while a context has it open."""

import os
from importlib.util import find_spec
from typing import Any

_servers: dict[tuple[int, str], tuple[Any, set[object]]] = {}


def require_fakeredis() -> None:
    if not (find_spec("fakeredis") and find_spec("lupa")):
        raise ImportError("memory:// needs this package's 'memory' extra: pip install 'fakeredis[lua]'")


def open_memory(url: str, user: object) -> Any:
    import fakeredis

    if not (entry := _servers.get(key := (os.getpid(), url))):
        new = fakeredis.FakeServer()
        # The first connection makes the database, with no lock: two at once could each get their own.
        fakeredis.FakeRedis(server=new).ping()
        entry = _servers.setdefault(key, (new, set()))
    server, users = entry
    users.add(user)
    return fakeredis.FakeRedis(server=server)


def close_memory(url: str, user: object) -> None:
    if entry := _servers.get(key := (os.getpid(), url)):
        entry[1].discard(user)
        if not entry[1]:
            _servers.pop(key, None)
