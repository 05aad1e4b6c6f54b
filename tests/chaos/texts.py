"""What each attempt at a stream says. Every chunk names its attempt, so a transcript can be judged alone."""

import random


def text_of(attempt):
    """The attempt's chunks, and whether its source fails after them."""
    dice = random.Random(attempt)
    chunks = []
    for n in range(dice.choice([1, 3, 10, 30, 60])):
        size = 40_000 if dice.random() < 0.002 else dice.randrange(4)
        chunks.append(f"{attempt}:{n:02}:" + dice.choice(["x", "x", "😀", "\x1f", "\udc00", "\r\n"]) * size)
    return chunks, dice.random() < 0.1


def recovered_text(stream_id, variant):
    """A recovered attempt repeats the variant that is stored, or yields another. All begin alike."""
    return [f"{stream_id}:", *(f"{variant}.{n}," for n in range(random.Random(variant).choice([2, 10, 30])))]
