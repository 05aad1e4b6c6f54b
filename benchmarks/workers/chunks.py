"""The text that every Python worker sends and checks. npm_worker.mjs has its twin."""

import json
import time

SIZE = 64


def make(number, made_ns=None):
    return 'data: {"t":%19d,"n":%9d,"delta":"tokens"}\n\n' % (made_ns or time.monotonic_ns(), number)  # noqa: UP031


def say(**message):
    print(json.dumps(message), flush=True)


def verdict(transcripts, samples, count):
    def right(pieces):
        text = "".join(pieces)
        numbers = (int(text[at + 35 : at + 44]) for at in range(0, len(text), SIZE))
        return len(text) == count * SIZE and list(numbers) == list(range(count))

    # The list is flat: a tuple for each sample would set off collections, whose pauses would count as delay.
    pairs = zip(samples[::2], samples[1::2], strict=True)
    delays = [(heard - int(piece[11:30])) / 1e6 for heard, piece in pairs if piece]
    return {"wrong": sum(not right(pieces) for pieces in transcripts), "delays_ms": delays}
