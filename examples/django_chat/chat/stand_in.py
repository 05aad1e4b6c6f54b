"""Stands for a language model, so that the demo needs no key."""

import time

from resumable_sync import PublicError


def ask_the_model(history):
    question = history[-1][0]
    if question.lower() == "fail":
        raise PublicError("You asked me to fail.")
    yield f"You asked: {question}\nThat is question {len(history)}. Let me count while you reload:"
    for number in range(1, 41):
        time.sleep(0.1)
        yield f" {number}"
