"""The pacer's rule, on a clock and a scheduler that the test drives."""

import heapq
import itertools
from types import SimpleNamespace

import pytest

from resumable_sync._process import pacer


class Stream:
    def __init__(self, process):
        self.process, self.waiting, self.delays, self.batches = process, [], [], 0
        self.passed_at = 0.0

    def pass_on(self):
        self.delays += [self.process.now - made for made in self.waiting]
        self.process.pacer.count(len(self.waiting))
        self.process.ticks[self.process.now] = self.process.ticks.get(self.process.now, 0) + 1
        self.waiting, self.batches, self.passed_at = [], self.batches + 1, self.process.now


class Process:
    def __init__(self, monkeypatch, on_threads=False):
        self.sources = SimpleNamespace(count=0, runtime=SimpleNamespace(parallel=on_threads))
        self.throttle = SimpleNamespace(is_pausing=False)
        self.now, self.due, self.ticks, self.order = 1000.0, [], {}, itertools.count()
        monkeypatch.setattr(pacer, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.pacer = pacer.Pacer(self, self.sources, self.throttle)

    def call_at(self, when, task):
        heapq.heappush(self.due, (when, next(self.order), task))

    def pass_time(self, until):
        while self.due and self.due[0][0] <= until:
            self.now, _, task = heapq.heappop(self.due)
            task()
        self.now = until

    def chat(self, count, seconds, rate=50, feeds=False):
        streams, began, self.ticks = [Stream(self) for _ in range(count)], self.now, {}
        self.sources.count = count
        for n in range(int(seconds * rate * count)):
            self.pass_time(began + n / rate / count)
            (stream := streams[n % count]).waiting.append(self.now)
            if len(stream.waiting) == 1 and feeds:
                self.pacer.wake(stream.pass_on, stream.passed_at, is_local=True)
            elif len(stream.waiting) == 1:
                self.pacer.send(stream.pass_on)
        return streams


@pytest.fixture
def process(monkeypatch):
    return Process(monkeypatch)


def longest_delay(streams):
    return max(delay for stream in streams for delay in stream.delays)


def test_a_quiet_process_passes_text_on_at_once(process):
    assert longest_delay(process.chat(10, 1)) == 0


@pytest.mark.parametrize(("count", "rate"), [(200, 50), (1000, 50), (100, 300)])
def test_a_busy_process_gathers_text_for_a_bounded_time_in_bounded_ticks(process, count, rate):
    process.chat(count, 0.3, rate)
    streams = process.chat(count, 1, rate)
    assert 0.03 < longest_delay(streams) < 0.05
    assert sum(stream.batches for stream in streams) < count * rate / 2
    assert max(process.ticks.values()) <= 300


def test_a_few_hundred_producers_share_one_round_trip(process):
    process.chat(200, 0.3)
    process.chat(200, 1)
    assert len(process.ticks) < 30


@pytest.mark.parametrize("count", [100, 200, 1000])
def test_readers_are_not_woken_early_for_the_sake_of_another_stream(process, count):
    process.chat(count, 0.3, feeds=True)
    streams = process.chat(count, 2, feeds=True)
    assert longest_delay(streams) < 0.05
    assert sum(len(stream.delays) for stream in streams) > 2.8 * sum(stream.batches for stream in streams)


def test_a_crowd_waits_longer_but_not_for_ever(process):
    assert 0.05 < longest_delay(process.chat(5000, 1, rate=20)) < 0.251


def test_nothing_is_left_waiting_and_the_process_becomes_quiet_again(process):
    streams = process.chat(300, 0.5)
    assert any(stream.waiting for stream in streams)
    process.pass_time(process.now + 2)
    assert not any(stream.waiting for stream in streams)
    assert longest_delay(process.chat(10, 1)) == 0


def test_text_that_comes_seldom_does_not_wait_in_a_busy_process(process):
    process.chat(300, 0.5)
    seldom, often = Stream(process), Stream(process)
    process.pacer.wake(seldom.pass_on, process.now - 0.04, is_local=False)
    process.pacer.wake(often.pass_on, process.now - 0.01, is_local=False)
    assert (seldom.batches, often.batches) == (1, 0)


def test_a_surge_is_batched_before_its_first_window_is_over(process):
    streams = process.chat(900, 0.09)
    assert sum(stream.batches for stream in streams) < 2500


def test_hundreds_of_threads_wait_longer_unless_they_are_late_as_it_is(monkeypatch):
    process = Process(monkeypatch, on_threads=True)
    process.chat(500, 0.5)
    assert 0.07 < longest_delay(process.chat(500, 1)) < 0.091
    process.throttle.is_pausing = True
    process.chat(500, 0.5)
    assert longest_delay(process.chat(500, 1)) < 0.05


@pytest.mark.parametrize(("sources", "turns"), [(0, 1), (100, 1), (900, 8)])
def test_work_that_can_wait_shares_one_round_trip_unless_there_is_a_crowd(process, sources, turns):
    process.sources.count = sources
    times = {process.pacer.next_turn(1001.25, 4, slot) for slot in range(120)}
    assert len(times) == turns
    assert 1001.25 < min(times) <= max(times) <= 1005.25
