"""`info`, `list_streams` and `check`, on every back end."""

import os
import socket
from datetime import UTC, datetime, timedelta

import pytest

from resumable_sync import BackendUnavailable, Stats


def test_info(here, there):
    assert there.info("s") is None
    with here.writer("s") as writer:
        running = there.info("s")
        writer.write("a😀")
    done = there.info("s")
    assert (running.state, running.ended_at, running.producer) == (
        "running",
        None,
        f"{socket.gethostname()}:{os.getpid()}",
    )
    assert (done.stream_id, done.state, done.length, done.error, done.message) == ("s", "done", 2, None, None)
    assert running.started_at == done.started_at <= done.ended_at
    assert abs(datetime.now(UTC) - done.ended_at) < timedelta(seconds=60)


def test_a_prefix_is_only_text(make_context, prefix):
    context = make_context(key_prefix=f"{prefix}[*?\\")
    ids = ["a", "ab", "a*", "a[b]", "a%41", "aA", "{a}", "é\ud800", "deleted"]
    for stream_id in ids:
        context.reserve(stream_id)
    context.delete(ids.pop())
    for start in ("", "a", "a*", "a[", "a%", "{", "é", "nothing"):
        found = sorted(info.stream_id for info in context.list_streams(start))
        assert found == sorted(stream_id for stream_id in ids if stream_id.startswith(start))


def test_a_long_list_comes_a_page_at_a_time(connect, own_server, prefix):
    fill = "for n = 1, 20000 do redis.call('HSET', ARGV[1] .. n .. '}:state', 'v', 1, 'state', 'done') end"
    own_server.client.eval(fill, 0, f"{prefix}:{{")
    streams = connect(own_server.url).list_streams()
    next(streams)
    assert own_server.client.info("commandstats")["cmdstat_hmget"]["calls"] < 1500
    assert len({info.stream_id for info in streams}) == 19_999


def test_check_leaves_nothing(here):
    here.check()
    assert (list(here.list_streams()), here.stats()) == ([], Stats())


@pytest.mark.parametrize("command", ["xadd", "xrange", "publish", "subscribe", "evalsha", "time"])
def test_check_names_what_is_forbidden(connect, own_server, command):
    context = connect(own_server.url, lease=2)
    context.check()
    assert own_server.client.keys() == []
    own_server.client.execute_command("ACL SETUSER default", f"-{command}")
    with pytest.raises(BackendUnavailable, match=r"(?i)subscribe|noperm|can't run"):
        context.check()
