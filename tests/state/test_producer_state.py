"""A producer against a model of Redis, with replies lost, repeated and late. No thread or timer runs."""

from types import SimpleNamespace
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from resumable_sync._options import Options
from resumable_sync._process import runtime
from resumable_sync._producing.producer import Producer
from resumable_sync._producing.send_job import Backlogs
from resumable_sync._producing.state import SAVE, SETTLE, End, Event, Saving, Settled
from resumable_sync._redis import batches
from resumable_sync._redis.keys import stream_keys
from resumable_sync._redis.scripts import Unavailable
from resumable_sync._redis.store import Claim, Terms
from resumable_sync._states import Phase

LIVE = (b"running", b"stopping")


class Redis:
    """What append.lua does for one stream, and claim.lua for a restore."""

    def __init__(self):
        self.state, self.log, self.sealed, self.saved = b"running", [], None, b""

    @property
    def head(self):
        return self.log[-1][0] if self.log else b"0-0"

    @property
    def text(self):
        return "".join("".join(batches.chunks_of(*batches.parse(batch)[3:])) for _, batch in self.log)

    def apply(self, run):
        if run[0] == b"restore":
            if self.state == b"unknown":
                self.__init__()
            return b"claimed"
        if self.state not in LIVE:
            return self.state
        _, head, action, value, batch = run
        if action == b"announce":
            return 1
        if head not in (b"", self.head):
            return b"@" + self.head
        if batch:
            self.log.append((value, batch))
            return 1 if self.state == b"running" else self.state
        if action == b"running":
            return self.state
        asked, saved = value.split(b" ")[:2]
        ending = b"cancelled" if self.state == b"stopping" else asked.replace(b"incomplete", b"lost")
        ending = (asked != b"incomplete" and self.sealed) or ending
        if action == b"seal":
            self.sealed = None if ending == b"lost" else ending
            return b"=" + ending
        self.state, self.saved = ending, saved
        return ending


class Machine(RuleBasedStateMachine):
    @initialize(has_on_end=st.booleans())
    def claim(self, has_on_end):
        self.redis, self.text, self.in_flight, self.old_requests = Redis(), "", [], []
        self.told, self.settled, self.queued, self.troubled = [], [], False, False
        services = mock.Mock(runtime=runtime.current(), options=Options())
        client = SimpleNamespace(counts_listeners=True, submit=self.submit)
        claim = Claim(b"owner", "life", False, True, b"0-0", Terms(has_on_end=has_on_end), (), "")
        self.producer = producer = Producer(services, client, Backlogs(), stream_keys("p", "s"), claim, [])
        producer.call_on(SAVE, lambda: self.told.append(producer.state.end.phase))
        producer.call_on(SETTLE, lambda: self.settled.append(producer.state))

    def submit(self, job, urgent):
        self.queued = True

    @rule(chunk=st.sampled_from(["a", "😀\x1f", "bc", "long" * 20_000]))
    def produce(self, chunk):
        if self.producer.add([chunk], "event loop"):
            self.text += chunk

    @precondition(lambda self: len(self.text) > 5)
    @rule(ending=st.sampled_from([Phase.DONE, Phase.FAILED, Phase.LOST]))
    def end(self, ending):
        self.producer.stop(ending) if ending is Phase.LOST else self.producer.finish(End(ending))

    @precondition(lambda self: isinstance(self.producer.state, Saving))
    @rule(how=st.sampled_from(["returns", "raises", "is overdue"]))
    def on_end(self, how):
        if how == "is overdue":
            self.producer.handle(Event.SAVE_OVERDUE)
            self.troubled = True
        else:
            self.producer.handle(Event.SAVE_ENDED, self.told[0].as_ending if how == "returns" else None)

    @rule(timer=st.sampled_from(["send", "renew"]))
    def a_timer_fires(self, timer):
        getattr(self.producer.job, timer)()

    @precondition(lambda self: self.queued)
    @rule()
    def the_sender_takes_it(self):
        self.queued = False
        if runs := self.producer.job.prepare():
            assert not self.in_flight
            self.in_flight = runs
            self.old_requests.append(runs)

    @precondition(lambda self: self.in_flight)
    @rule(times=st.integers(1, 2))
    def answer(self, times):
        for _ in range(times):
            answers = [self.redis.apply(run) for run in self.in_flight]
        self.in_flight = []
        self.producer.job.receive(answers)

    @precondition(lambda self: self.in_flight)
    @rule(applied=st.integers(0, 9))
    def lose_the_reply(self, applied):
        for run in self.in_flight[:applied]:
            self.redis.apply(run)
        self.in_flight, self.troubled = [], True
        self.producer.job.fail(Unavailable("no answer"))

    @precondition(lambda self: self.old_requests)
    @rule(data=st.data())
    def an_old_request_arrives(self, data):
        for run in self.old_requests[data.draw(st.integers(0, len(self.old_requests) - 1))]:
            self.redis.apply(run)

    @precondition(lambda self: self.redis.state == b"running")
    @rule(kept=st.integers(0, 12))
    def a_failover_loses_the_tail(self, kept):
        del self.redis.log[kept:]
        self.redis.sealed, self.troubled = None, True

    @precondition(lambda self: self.redis.state == b"running" and len(self.text) > 50)
    @rule(state=st.sampled_from([b"stopping", b"replaced", b"deleted", b"unknown"]), heard=st.booleans())
    def another_caller_steps_in(self, state, heard):
        if state == b"stopping" and self.redis.sealed:
            return
        self.redis.state = state
        self.troubled |= state != b"stopping"
        if heard and state != b"unknown":
            self.producer.notice(Phase(state.decode()))

    @invariant()
    def the_log_is_a_prefix_and_is_whole_once_it_is_sealed_or_has_ended_cleanly(self):
        assert self.text.startswith(self.redis.text)
        if self.redis.state in (b"done", b"failed") or self.redis.sealed:
            assert self.redis.text == self.text

    @invariant()
    def it_settles_once_and_as_redis_says(self):
        state = self.producer.state
        assert self.settled == ([state] if isinstance(state, Settled) else [])
        if self.settled and self.producer.link.outcome:
            assert state.end.phase.encode() == self.redis.state

    @invariant()
    def on_end_is_called_once_and_before_anybody_sees_the_end(self):
        has_on_end, saving = self.producer.claim.terms.has_on_end, isinstance(self.producer.state, Saving)
        assert len(self.told) <= has_on_end
        if has_on_end and not self.troubled and (self.producer.feed.ending or self.redis.state not in LIVE):
            assert self.told and not saving
            assert self.told[0] is Phase.LOST or self.told[0].encode() == self.redis.state

    @invariant()
    def redis_says_saved_only_for_what_on_end_was_told(self):
        assert not self.redis.saved or self.redis.saved.decode() == self.told[0].as_ending

    def teardown(self):
        """With Redis well again, one retry is all that it needs to settle."""
        if not hasattr(self, "producer"):
            return
        self.producer.finish(End(Phase.DONE))
        if self.producer.link.failing_since:
            self.producer.job.renew()
        for _ in range(100):
            if self.in_flight:
                self.answer(1)
            elif self.queued:
                self.the_sender_takes_it()
            elif isinstance(self.producer.state, Saving):
                self.on_end("returns")
        assert (len(self.settled), len(self.told)) == (1, self.producer.claim.terms.has_on_end)
        assert self.producer.feed.ending
        self.the_log_is_a_prefix_and_is_whole_once_it_is_sealed_or_has_ended_cleanly()


TestMachine = Machine.TestCase
TestMachine.settings = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def test_text_whose_turn_a_renewal_took_follows_at_once():
    machine = Machine()
    machine.claim(False)
    machine.produce("a")
    machine.producer.job.renew()
    for _ in range(2):
        assert machine.queued
        machine.the_sender_takes_it()
        machine.answer(1)
    assert machine.redis.text == "a"
