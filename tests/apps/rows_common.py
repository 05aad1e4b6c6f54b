"""What the two apps with streamed rows share. Their routes behave alike, so one set of cases tests both."""

import os
import time

import redis
from celery import Celery

from resumable_sync import (
    BackendUnavailable,
    LaneBusy,
    LimitExceeded,
    PublicError,
    StreamExists,
    current_stream,
)
from resumable_sync._rows import sweep

from . import steered

sweep._INTERVAL = float(os.environ.get("SWEEP_INTERVAL", sweep._INTERVAL))
OPTIONS = {"LEASE": os.environ.get("LEASE", 15), "SHUTDOWN_TIMEOUT": 0.5, "WATCHDOG_INTERVAL": 0.3}
STATUSES = {LaneBusy: 409, StreamExists: 412, LimitExceeded: 429, BackendUnavailable: 503}
celery = Celery(broker=os.environ["CONTROL_URL"])
celery.conf.update(task_default_queue=os.environ.get("QUEUE"), worker_lost_wait=0.5)
TASK = {"bind": True, "acks_late": True, "reject_on_worker_lost": True, "max_retries": 1}
TASK |= {"autoretry_for": [RuntimeError], "default_retry_delay": 0}


def limits(query):
    return {name: query[name] for name in ("lane", "owner", "limit", "timeout") if name in query}


def source(question, look_around):
    """A question that begins with `count` needs no steering: each attempt yields its own forty words."""

    def refuse():
        raise PublicError("The model is \0 busy.")

    if question.startswith("count"):
        return counting(f"{os.getpid()}x{current_stream().attempt}x{os.urandom(2).hex()}")
    return steered.source(question, look=look_around, refuse=refuse, pid=lambda: str(os.getpid()))


def counting(name):
    for n in range(40):
        yield f"{name}:{n} "
        time.sleep(0.04)


def wait_for_the_test(name):
    steered.note(name, "waiting")
    with redis.Redis.from_url(os.environ["CONTROL_URL"], socket_timeout=60) as control:
        control.blpop([f"orders:{name}"], 50)
