"""One connection of our own, opened by the user's client library with the user's settings.

The user's pool is never borrowed. Its timeouts and retries can outlast a lease, it may be too small to
lend a subscriber, and it may predate gevent's patch. Once open, the socket is read with hiredis directly:
that is several times cheaper for each message, and the same for redis-py and valkey-py.
"""

import socket
import ssl
from collections.abc import Sequence
from typing import Any

import hiredis

from .transport import Trouble

Address = tuple[str, int] | None  # None is the server that the client's own settings name
Command = tuple[Any, ...]

_READ_SIZE = 64 * 1024


class Dialer:
    def __init__(self, pool: Any, driver_error: type[Exception], timeout: float) -> None:
        # Sentinel's classes would find the master through the user's connections; the router does that.
        self._connection_class = next(
            c for c in pool.connection_class.__mro__ if "Sentinel" not in c.__name__
        )
        self._driver_error = driver_error
        # Maintenance notifications need RESP 3, and would act on the user's pool.
        self._settings = {name: v for name, v in pool.connection_kwargs.items() if "maint_" not in name}
        self._settings.pop("connection_pool", None)
        self._settings |= {
            "protocol": 2,
            "retry": None,
            "retry_on_error": [],
            "retry_on_timeout": False,
            "health_check_interval": 0,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
        }

    def dial(self, address: Address) -> "Wire":
        place = {"host": address[0], "port": address[1]} if address else {}
        connection = self._connection_class(**self._settings | place)
        try:
            connection.connect()
        except (self._driver_error, OSError) as error:
            raise Trouble(error) from None
        return Wire(connection)


class Wire:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.socket: socket.socket = connection._sock
        self._parser = hiredis.Reader()

    def send(self, commands: Sequence[Command]) -> None:
        try:
            for command in commands:
                self.socket.sendall(hiredis.pack_command(command))
        except OSError as error:
            raise Trouble(error) from None

    def receive(self) -> list[Any]:
        """Read once, and return the replies that are now whole. An error reply is a `hiredis.ReplyError`."""
        try:
            if not (data := self.socket.recv(_READ_SIZE)):
                raise Trouble("Redis closed the connection")
            self._parser.feed(data)
            replies = []
            while (reply := self._parser.gets()) is not False:
                replies.append(reply)
            return replies
        except (OSError, hiredis.ProtocolError) as error:
            raise Trouble(error) from None

    def receive_all(self, count: int) -> list[Any]:
        replies: list[Any] = []
        while len(replies) < count:
            replies += self.receive()
        return replies

    def listen(self) -> list[Any]:
        """As `receive`, for a socket that is readable: under TLS that need not mean there is data."""
        if not isinstance(self.socket, ssl.SSLSocket):
            return self.receive()
        timeout = self.socket.gettimeout()
        self.socket.settimeout(0)
        try:
            return self.receive()
        except Trouble as trouble:
            if isinstance(trouble.__context__, ssl.SSLWantReadError):
                return []
            raise
        finally:
            self.socket.settimeout(timeout)

    def close(self) -> None:
        self._connection.disconnect()
