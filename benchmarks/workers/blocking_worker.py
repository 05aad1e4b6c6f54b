"""Producer or follower for resumable_sync, and for the usual hand-made XADD/XREAD recipe."""

import sys

if "-gevent" in sys.argv[1]:
    from gevent import monkey

    monkey.patch_all()

import asyncio
import gc
import itertools
import json
import queue
import random
import select
import threading
import time
from functools import partial

import chunks

SPEC = json.loads(sys.argv[1])

if SPEC["system"].startswith("ours"):
    from resumable_sync import ResumableStreamContext

    context = ResumableStreamContext(SPEC["url"])
    context.has_existing_stream("warm-up")
    follow = context.resume_existing_stream

    create = context.create_new_resumable_stream

elif SPEC["system"] == "floor-storing":
    from storing_floor import StoringFloor

    floor = StoringFloor(SPEC["url"])

    def create(stream_id, make_stream):
        return floor.start(stream_id, make_stream).read_at_end()

elif SPEC["system"].startswith("floor"):

    def create(stream_id, make_stream):
        made = queue.SimpleQueue()
        threading.Thread(target=lambda: made.put(list(make_stream())), daemon=True).start()
        return (chunk for _ in [0] for chunk in made.get())

    def follow(stream_id):
        """Makes its own text, and wakes as often as a busy process's reader does."""
        yield from map(chunks.make, range(SPEC["backlog"]))
        text = [chunks.make(SPEC["backlog"] + n) for n in range(SPEC["chunks"])]
        time.sleep(0.5 + random.random() * 0.045)  # the driver starts its clock half a second from now
        started, given = time.monotonic(), 0
        while given < len(text):
            time.sleep(0.045)
            due = int((time.monotonic() - started) * SPEC["rate"]) if SPEC["rate"] else len(text)
            yield from text[given : (given := due)]

else:
    import redis

    client = redis.Redis.from_url(SPEC["url"], decode_responses=True, max_connections=10_000, protocol=2)
    client.ping()

    def create(stream_id, make_stream):
        def drain():
            for chunk in make_stream():
                client.xadd(stream_id, {"text": chunk})
            client.xadd(stream_id, {"end": ""})

        threading.Thread(target=drain, daemon=True).start()

    def follow(stream_id):
        last = "0"
        while True:
            for _, entries in client.xread({stream_id: last}, block=2000):
                last = entries[-1][0]
                for _, fields in entries:
                    if "end" in fields:
                        return
                    yield fields["text"]


def wait_for_driver():
    select.select([sys.stdin], [], [])
    sys.stdin.readline()


def compute_like_views():
    """A fifth of the time, for 5 to 30 ms. Now and then one long call, like a full collection."""
    for n in itertools.count(1):
        until = time.thread_time() + (work := random.uniform(0.005, 0.03))
        while time.thread_time() < until:
            sum(range(2000))
        if n % 30 == 0:
            sum(range(4_000_000))
        time.sleep(4 * work)


def producer():
    go, reached = threading.Event(), threading.Semaphore(0)
    streams, backlog, rate = SPEC["streams"], SPEC["backlog"], SPEC["rate"]
    # A model's tokens wait in the socket while its source is slow, so this delay counts from their due time.
    from_due_time = "views" in SPEC
    is_async = "async" in SPEC and SPEC["system"].startswith("ours")

    def source(index):
        yield from map(chunks.make, range(backlog))
        reached.release()
        go.wait()
        for n in range(SPEC["chunks"]):
            if rate:
                due = started + (n + index / streams) / rate
                time.sleep(max(0, due - time.monotonic()))
            yield chunks.make(backlog + n, due * 1e9 if from_due_time else None)
        reached.release()

    async def async_source(index):
        reached.release()
        while not go.is_set():
            await asyncio.sleep(0.05)
        for n in range(SPEC["chunks"]):
            await asyncio.sleep(started + (n + index / streams) / rate - time.monotonic())
            yield chunks.make(n)
        reached.release()

    def wait_for_sources():
        for _ in range(streams):
            reached.acquire()
        chunks.say()

    for index in range(streams):
        create(f"s{index}", partial(async_source if is_async else source, index))
    wait_for_sources()
    wait_for_driver()
    started = time.monotonic()
    go.set()
    for _ in range(SPEC.get("views", 0)):
        threading.Thread(target=compute_like_views, daemon=True).start()
    wait_for_sources()


def follower():
    transcripts, samples, reached = [], [], threading.Semaphore(0)

    def read(stream_id):
        pieces, missing = [], SPEC["backlog"] * chunks.SIZE
        transcripts.append(pieces)
        stream = iter(follow(stream_id))
        while missing > 0:
            pieces.append(next(stream))
            missing -= len(pieces[-1])
        reached.release()
        for n, piece in enumerate(stream):
            pieces.append(piece)
            if n % 4 == 1:
                samples.extend((time.monotonic_ns(), piece))
        reached.release()

    ids = [f"s{index}" for index in range(SPEC["streams"])] * SPEC["followers"]
    started = time.monotonic()
    for stream_id in ids:
        threading.Thread(target=read, args=[stream_id], daemon=True).start()
    for _ in ids:
        reached.acquire()
    chunks.say(catch_up_ms=(time.monotonic() - started) * 1e3)
    for _ in ids:
        reached.acquire()
    chunks.say()
    wait_for_driver()
    chunks.say(**chunks.verdict(transcripts, samples, SPEC["backlog"] + SPEC["chunks"]))


def starter():
    """Short streams, each read to its end by its first reader."""
    numbers, right, first_chunks = iter(range(SPEC["streams"])), [], []

    def lane():
        for number in numbers:
            stream = create(f"s{number}", lambda: iter("abc"))
            first = next(stream)
            first_chunks.append(time.monotonic())
            right.append(first + "".join(stream) == "abc")

    lanes = [threading.Thread(target=lane) for _ in range(SPEC["lanes"])]
    chunks.say()
    wait_for_driver()
    started = time.monotonic()
    for thread in lanes:
        thread.start()
    for thread in lanes:
        thread.join()
    chunks.say(right=sum(right), last_first_ms=(max(first_chunks) - started) * 1e3)


gc.collect()  # or the full collection that the imports have made due falls at random into a lap
{"producer": producer, "follower": follower, "starter": starter}[SPEC["role"]]()
wait_for_driver()
