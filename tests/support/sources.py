import queue
import threading

import pytest


class Feeder:
    """A `make_stream` whose source blocks until the test gives it something."""

    def __init__(self, *chunks):
        self._queue = queue.Queue()
        self.calls = 0
        self.started = threading.Event()
        self.closed = threading.Event()
        self.send(*chunks)

    def __call__(self):
        self.calls += 1
        return self._run()

    def _run(self):
        self.started.set()
        try:
            while (item := self._queue.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item
        finally:
            self.closed.set()

    def send(self, *items):
        for item in items:
            self._queue.put(item)

    def end(self, *items):
        self.send(*items, None)


forbidden_runs = []  # a fixture fails the test for these: an exception would stay in the source's thread


def never():
    forbidden_runs.append(threading.current_thread().name)
    return []


def take(reader, count):
    return [next(reader) for _ in range(count)]


def until_error(reader, kind):
    """The chunks before an error of exactly this kind, and the error."""
    chunks = []
    with pytest.raises(kind) as caught:
        for chunk in reader:
            chunks.append(chunk)
    assert caught.type is kind
    return chunks, caught.value
