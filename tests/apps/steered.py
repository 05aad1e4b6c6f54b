"""A source that a test in another process steers through a Redis list."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import redis


def note(stream_id, what):
    with redis.Redis.from_url(os.environ["CONTROL_URL"]) as control:
        control.rpush(f"notes:{stream_id}", what)


def source(stream_id, **probes):
    """An order is a chunk, None for the end, or {"do": name} for a chunk that a probe makes."""

    def fail():
        raise RuntimeError("a secret reason")

    probes |= {"fail": fail, "pool": lambda: ThreadPoolExecutor().submit(str, "pooled").result()}
    note(stream_id, "started")
    try:
        with redis.Redis.from_url(os.environ["CONTROL_URL"]) as control:
            while True:
                if popped := control.blpop([f"orders:{stream_id}"], 0.2):
                    if (order := json.loads(popped[1])) is None:
                        return
                    while order == {"do": "tick"}:  # for ever
                        time.sleep(0.05)
                        yield "."
                    yield order if isinstance(order, str) else probes[order["do"]]()
    finally:
        note(stream_id, "closed")


def options(query):
    return {name: query[name] for name in ("format", "heartbeat") if name in query}
