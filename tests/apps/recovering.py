"""An answer in steps with checkpoints, under Flask and Django. It goes on until the test lets it finish."""

import os
import time
from functools import partial

import redis

from resumable_sync import current_stream

control = redis.Redis.from_url(os.environ["CONTROL_URL"], decode_responses=True)


def answer(name):
    stream, steps = current_stream(), control.lrange(f"steps:{name}", 0, -1)
    control.set(f"attempt:{name}", stream.attempt)
    yield from steps
    while not control.exists(f"finish:{name}"):
        control.rpush(f"begun:{name}", number := len(steps))
        yield f"{number}@{stream.attempt}"
        time.sleep(0.1)
        yield ";"
        steps.append(f"{number}@{stream.attempt};")
        control.rpush(f"steps:{name}", steps[-1])
        if stream.draining:
            return stream.hand_over()


def save(ending):
    control.hset(f"saved:{ending.stream_id}", ending.attempt, f"{ending.state} {ending.text}")


def start(context, name):
    context.start(name, partial(answer, name), on_end=save)


def options(name):
    return {"recover": partial(answer, name), "on_end": save}
