"""Drops a model's connection, so that a stop ends the bill."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from .current import current_stream

Reply = TypeVar("Reply")

# Where a response is kept: by the SDKs' streams and helpers, by requests, and by LiteLLM's stream.
_ATTRIBUTES = ("response", "http_response", "_response", "raw", "completion_stream")


def hang_up(reply: Any) -> None:
    """Drop the connection of a streaming reply, also while another thread is blocked on it.

    `reply` is a response of httpx, requests or urllib3, or a stream of OpenAI's or Anthropic's client. Their
    own `close()` neither wakes that thread nor tells the server. Raises `TypeError` for any other object,
    and `ValueError` for a reply that has no connection of its own, as over HTTP/2.
    """
    _hang_up_of(reply)()


@contextmanager
def hanging_up(reply: Reply) -> Iterator[Reply]:
    """Call `hang_up(reply)` if the current stream stops inside this block. It checks `reply` at once."""
    remove = current_stream().on_stop(_hang_up_of(reply))
    try:
        yield reply
    finally:
        remove()


def _hang_up_of(reply: object) -> Callable[[], None]:
    for response in _parts_of(reply, depth=2):
        if hasattr(response, "extensions"):
            return partial(_drop_httpx, response, None if response.is_closed else _socket_of(response))
        if hasattr(response, "isclosed"):
            return partial(_drop_urllib3, response)
    raise TypeError(
        "hang_up needs a response of httpx, requests or urllib3, or the stream that an SDK's `with ... as`"
        f" gives, not {type(reply).__name__}"
    )


def _parts_of(reply: object, depth: int) -> Iterator[Any]:
    yield reply
    for name in _ATTRIBUTES if depth and reply is not None else ():
        yield from _parts_of(getattr(reply, name, None), depth - 1)


def _socket_of(response: Any) -> Any:
    if response.http_version == "HTTP/2":
        raise ValueError("hang_up cannot drop an HTTP/2 connection, which other requests share")
    network_stream = response.extensions.get("network_stream")
    if not (connection := network_stream and network_stream.get_extra_info("socket")):
        raise ValueError("hang_up cannot reach this reply's socket; it needs httpx's own transport")
    return connection


def _drop_httpx(response: Any, connection: Any) -> None:
    if not response.is_closed:  # else its connection is back in the pool, and another request may be on it
        with suppress(OSError):  # it has just been closed
            connection.shutdown(socket.SHUT_RDWR)


def _drop_urllib3(response: Any) -> None:
    """Its own `shutdown()` does not tell the server."""
    with (
        suppress(OSError, ValueError, AttributeError),  # each can mean that it has been closed
        socket.fromfd(response.fileno(), socket.AF_INET, socket.SOCK_STREAM) as connection,
    ):
        if not response.isclosed():  # checked after the copy, since a closed descriptor's number is reused
            connection.shutdown(socket.SHUT_RDWR)
