"""The names of keys and channels."""

from typing import NamedTuple
from urllib.parse import quote

from redis.crc import key_slot


class Keys(NamedTuple):
    stream_id: str
    sentinel: bytes
    log: bytes  # also the name of the stream's channel
    slot: int


def stream_keys(prefix: str, stream_id: str) -> Keys:
    # Quoted, an id can neither close the hash tag nor spell another stream's key.
    stem = f"{prefix}:{{{quote(stream_id, safe='', errors='surrogatepass')}}}".encode()
    return Keys(stream_id, stem + b":state", stem + b":log", key_slot(stem))


def inbox_channel(prefix: str, token: str) -> bytes:
    """Where one process hears of followers, cancels and takeovers of all its producers."""
    return f"{prefix}:inbox:{token}".encode()
