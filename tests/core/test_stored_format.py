"""Format 1, spelled out. What one release stored, every later one must read."""

import pytest

from resumable_sync import BackendUnavailable, Utf16Offset

SENTINEL = {
    "v": "1",
    "state": "done",
    "life": "0123456789ab",
    "replaced": "0",
    "head": "8-9",
    "deadline": "0",
}
LOG = {
    "3-4": "0123456789ab 0 3 p a😀\x1fb",
    "5-6": "0123456789ab 3 5 e \\x1f\x1f\\ud800",
    "6-7": "0123456789ab 5 6 P c",
    "7-8": "0123456789ab 6 7 E \\n",
    "8-9": "0123456789ab 7 8 p d",
}


@pytest.fixture
def stem(server, prefix):
    stem = f"{prefix}:{{chat%2F1}}"
    server.client.hset(f"{stem}:state", mapping=SENTINEL)
    for entry_id, batch in LOG.items():
        server.client.xadd(f"{stem}:log", {"b": batch}, id=entry_id)
    return stem


def test_format_1_opens(connect, stem):
    context, chunks = connect(), ["a😀", "b", "\x1f", "\ud800", "c\nd"]
    assert list(context.resume_existing_stream("chat/1")) == chunks
    assert list(context.resume_existing_stream("chat/1", Utf16Offset(4))) == chunks[2:]
    assert list(context.resume_existing_stream("chat/1", after="0123456789ab.2")) == chunks[1:]


def test_a_later_format_is_refused_and_left_alone(connect, server, stem):
    server.client.hset(f"{stem}:state", "v", "2")
    with pytest.raises(BackendUnavailable, match="format 2"):
        connect().resumable_stream("chat/1", ["new"])
    assert server.client.xlen(f"{stem}:log") == len(LOG)
