"""Stands in for a language model, so that the demo needs no key. With a real one:

import anthropic

def answer_to(question):
    messages = [{"role": "user", "content": question}]
    with anthropic.Anthropic().messages.stream(model=MODEL, max_tokens=1024, messages=messages) as reply:
        yield from reply.text_stream
"""

import re
import time
from collections.abc import Iterator

ANSWER = """You asked: “{question}” I am only pretending to be a model, but this stream is real. 🙂

I am being written on the server, one word at a time, and I keep going whatever your browser does. \
Reload the page: the text carries on from the very character you had reached. Open a second tab: it \
replays what it missed, then follows live. Cut the connection: nothing is lost and nothing comes twice.

Only Stop stops me, because a closed connection cannot say whether you left or merely reloaded. \
However I end, whether done, failed, cancelled or lost, the page is told which. And this is the last word."""


def answer_to(question: str) -> Iterator[str]:
    for word in re.findall(r"\S+\s*", ANSWER.format(question=question)):
        time.sleep(0.08)
        yield word
