"""The producer's transitions against a model of append.lua, with replies lost, repeated and late."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from resumable_sync._feed import Feed
from resumable_sync._producing.state import LogAt, Mode, ProducerState, Sealed
from resumable_sync._states import Phase
from resumable_sync._storage import batches
from resumable_sync._storage.keys import stream_keys
from resumable_sync._storage.store import Claim


class Redis:
    def __init__(self):
        self.phase, self.log = Phase.RUNNING, []

    @property
    def head(self):
        return self.log[-1][0] if self.log else b"0-0"

    @property
    def text(self):
        return "".join("".join(batches.chunks_of(*batches.parse(batch)[3:])) for _, batch in self.log)

    def apply(self, change):
        if change.action == b"restore":
            if self.phase is Phase.UNKNOWN:
                self.phase, self.log = Phase.RUNNING, []
            return None
        if self.phase not in (Phase.RUNNING, Phase.STOPPING):
            return self.phase
        if change.action == b"announce":
            return 1
        if change.head not in (b"", self.head):
            return LogAt(self.head)
        if change.batch:
            self.log.append((change.value, change.batch))
            return Phase.STOPPING if self.phase is Phase.STOPPING else 1
        if change.action != b"running":
            self.phase = (
                Phase.CANCELLED if self.phase is Phase.STOPPING else Phase(change.value.decode().split()[0])
            )
        return self.phase


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.feed, self.redis = Feed(stream_keys("p", "s"), ""), Redis()
        self.state = ProducerState("owner", self.feed)
        self.state.claimed(Claim("life", False, True))
        self.text, self.now, self.in_flight, self.old_requests, self.outcome = "", 1, [], [], None

    @precondition(lambda self: not self.state.ending)
    @rule(chunk=st.sampled_from(["a", "😀\x1f", "bc", "long" * 20_000]), new_segment=st.booleans())
    def produce(self, chunk, new_segment):
        if self.feed.tail and (new_segment or self.feed.end + len(chunk) > self.feed.full_at):
            self.feed.start_segment(needed_from=self.state.stored)
        self.feed.tail.append(chunk)
        self.feed.end += len(chunk)
        self.text += chunk

    @precondition(lambda self: len(self.text) > 5)
    @rule(ending=st.sampled_from([Phase.DONE, Phase.FAILED]))
    def stop(self, ending):
        self.state.stop(ending)

    @rule(renew=st.booleans())
    def send(self, renew):
        self.state.renewal_due |= renew
        changes = self.state.next_changes(always_publish=False)
        assert not (changes and self.in_flight)
        self.in_flight = self.in_flight or changes
        self.old_requests += [changes] if changes else []

    @precondition(lambda self: self.in_flight)
    @rule(times=st.integers(1, 2))
    def answer(self, times):
        for _ in range(times):
            answers = [self.redis.apply(change) for change in self.in_flight]
        self.in_flight = []
        self.state.answered(answers)

    @precondition(lambda self: self.in_flight)
    @rule(applied=st.integers(0, 9), later=st.sampled_from([1, 20]))
    def lose_the_reply(self, applied, later):
        for change in self.in_flight[:applied]:
            self.redis.apply(change)
        self.in_flight, self.now = [], self.now + later
        self.state.failed(self.now)

    @precondition(lambda self: self.old_requests)
    @rule(data=st.data())
    def an_old_request_arrives(self, data):
        for change in self.old_requests[data.draw(st.integers(0, len(self.old_requests) - 1))]:
            self.redis.apply(change)

    @precondition(lambda self: self.redis.phase is Phase.RUNNING)
    @rule(kept=st.integers(0, 12))
    def a_failover_loses_the_tail(self, kept):
        del self.redis.log[kept:]

    @precondition(lambda self: self.redis.phase is Phase.RUNNING and len(self.text) > 50)
    @rule(
        phase=st.sampled_from([Phase.STOPPING, Phase.REPLACED, Phase.DELETED, Phase.UNKNOWN]),
        heard=st.booleans(),
    )
    def another_caller_steps_in(self, phase, heard):
        self.redis.phase = phase
        if heard and phase is not Phase.UNKNOWN:
            self.state.notice(phase)

    @invariant()
    def the_log_is_a_prefix_and_is_whole_at_a_clean_end(self):
        assert self.text.startswith(self.redis.text)
        if self.redis.phase in (Phase.DONE, Phase.FAILED):
            assert self.redis.text == self.text

    @invariant()
    def the_outcome_is_set_once_and_is_what_redis_says(self):
        assert self.outcome in (None, self.state.outcome)
        self.outcome = self.state.outcome
        if self.outcome and self.state.mode is not Mode.FORGOTTEN:
            assert self.outcome is self.redis.phase

    def teardown(self):
        """With Redis well again, it comes to an outcome by its own hurry."""
        self.state.stop(Phase.DONE)
        for _ in range(60):
            if self.in_flight:
                self.answer(1)
            if self.state.in_a_hurry:
                self.send(False)
        assert self.state.outcome
        self.the_log_is_a_prefix_and_is_whole_at_a_clean_end()


TestMachine = Machine.TestCase
TestMachine.settings = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def test_text_whose_turn_a_renewal_took_follows_at_once():
    machine = Machine()
    machine.produce("a", False)
    machine.state.text_due = True
    machine.send(renew=True)
    machine.answer(1)
    assert machine.state.in_a_hurry


def test_the_sealed_ending_is_stored_even_if_a_failover_lost_the_seal():
    state = Machine().state
    state.holding = True
    state.stop(Phase.DONE)
    state.next_changes(always_publish=False)
    state.answered([Sealed(Phase.CANCELLED)])
    assert (state.verdict, state.ending_for_readers, state.in_a_hurry) == (Phase.CANCELLED, None, False)
    state.release(None)
    assert [change.value.split() for change in state.next_changes(always_publish=False)] == [[b"cancelled"]]
