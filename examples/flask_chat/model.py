"""The model. With MODEL set (and OPENAI_API_KEY), a real one; else a stand-in, so the demo needs no key."""

import os
import re
import time
from collections.abc import Iterator

from resumable_sync import PublicError, hanging_up

ANSWER = """You asked: “{question}” I am only pretending to be a model, but this stream is real. 🙂

I am being written on the server, one word at a time, and I keep going whatever your browser does. \
Reload the page: the text carries on from the very character you had reached. Open a second tab: it \
replays what it missed, then follows live. Cut the connection: nothing is lost and nothing comes twice.

Only Stop stops me, because a closed connection cannot say whether you left or merely reloaded. \
However I end, whether done, failed, cancelled or lost, the page is told which. And this is the last word."""


def answer(messages: list[dict]) -> Iterator[str | None]:
    return ask_openai(messages) if os.environ.get("MODEL") else pretend(messages[-1]["content"])


def ask_openai(messages: list[dict]) -> Iterator[str | None]:
    import openai

    finished = None
    try:
        reply = openai.OpenAI().chat.completions.create(
            model=os.environ["MODEL"], messages=messages, stream=True
        )
        with reply, hanging_up(reply):  # Stop ends the bill, even in a silence
            for choice in (choice for part in reply for choice in part.choices):
                finished = finished or choice.finish_reason
                yield choice.delta.content
    except openai.RateLimitError as error:
        raise PublicError("The model is busy.") from error
    if not finished:
        raise PublicError("The model broke off.")


def pretend(question: str) -> Iterator[str]:
    if question.lower() == "fail":
        raise PublicError("You asked me to fail.")
    for word in re.findall(r"\S+\s*", ANSWER.format(question=question)):
        time.sleep(0.08)
        yield word
