"""Drops a model's connection, so that a stop ends the bill."""

import socket
from contextlib import suppress
from typing import Any

# Where the SDKs keep it: their streams, their raw and streaming responses, and OpenAI's `.stream()` helpers.
_ATTRIBUTES = ("response", "http_response", "_response")


def hang_up(reply: Any) -> None:
    """Drop the connection of a streaming reply, also while another thread is blocked on it.

    `reply` is an httpx response, or a stream of OpenAI's or Anthropic's client. Their own `close()` neither
    wakes that thread nor tells the server. Use it as `on_stop(partial(hang_up, reply))`. Raises `TypeError`
    for any other object, and `ValueError` for a reply that has no connection of its own, as over HTTP/2.
    """
    found = (reply, *(getattr(reply, name, None) for name in _ATTRIBUTES))
    response: Any = next((each for each in found if hasattr(each, "extensions")), None)
    if response is None:
        raise TypeError(
            "hang_up needs an httpx response, or the stream that an SDK's `with ... as` gives,"
            f" not {type(reply).__name__}"
        )
    if response.is_closed:  # its connection is back in the pool, and another request may be on it
        return
    if response.http_version == "HTTP/2":
        raise ValueError("hang_up cannot drop an HTTP/2 connection, which other requests share")
    network_stream = response.extensions.get("network_stream")
    if not (connection := network_stream and network_stream.get_extra_info("socket")):
        raise ValueError("hang_up cannot reach this reply's socket; it needs httpx's own transport")
    with suppress(OSError):  # it has just been closed
        connection.shutdown(socket.SHUT_RDWR)
