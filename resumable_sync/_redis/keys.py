"""The names of keys and channels."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from redis.crc import key_slot


class Keys(NamedTuple):
    stream_id: str
    sentinel: bytes
    log: bytes  # also the name of the stream's channel
    slot: int


def stream_keys(prefix: str, stream_id: str) -> Keys:
    # Quoted, an id can neither close the hash tag nor spell another stream's key.
    stem = f"{prefix}:{{{_quoted(stream_id)}}}".encode()
    return Keys(stream_id, stem + b":state", stem + b":log", key_slot(stem))


def sentinel_pattern(prefix: str, start_of_id: str) -> bytes:
    return (re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + ":{" + _quoted(start_of_id) + "*}:state").encode()


def stream_id_of(sentinel: bytes) -> str:
    quoted = sentinel.partition(b"{")[2].removesuffix(b"}:state")
    return unquote_to_bytes(quoted).decode(errors="surrogatepass")


def _quoted(stream_id: str) -> str:
    return quote(stream_id, safe="", errors="surrogatepass")


def inbox_channel(prefix: str, token: str) -> bytes:
    """Where one process hears of followers, cancels and takeovers of all its producers."""
    return f"{prefix}:inbox:{token}".encode()
