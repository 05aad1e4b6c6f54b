"""A reader's decisions against a model of the log, with messages and answers lost, repeated and late."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from resumable_sync import StreamFailed, StreamRestarted
from resumable_sync._following.positions import Position
from resumable_sync._following.remote import RemoteFeed
from resumable_sync._following.state import ReaderState, Step
from resumable_sync._redis import batches
from resumable_sync._redis.keys import stream_keys
from resumable_sync._redis.store import Page, Status
from resumable_sync._states import Phase


class Machine(RuleBasedStateMachine):
    @initialize(skip=st.integers(0, 6))
    def attach(self, skip):
        self.text_id, self.phase, self.log, self.text, self.continued = "one", Phase.RUNNING, [], "", False
        self.messages, self.statuses, self.got, self.skip, self.ended = [], [], "", skip, False
        self.feed = RemoteFeed(stream_keys("p", "s"), "one", 0, 0)
        self.state = ReaderState("s", Position("one", skip))
        self.state.attach(self.page(skip, 1))
        self.state.use(self.feed)

    def page(self, offset, size):
        found = [batch for batch in self.log if batches.parse(batch)[2] > offset][:size]
        return Page(self.phase, self.text_id, len(self.text), batches=found)

    @precondition(lambda self: self.phase is Phase.RUNNING and self.text_id == "one")
    @rule(
        chunks=st.lists(st.sampled_from(["a", "b😀", "\x1fcd"]), min_size=1, max_size=3), part=st.booleans()
    )
    def store(self, chunks, part):
        chunks = chunks[:1] if part or self.continued else chunks
        self.log.append(batches.encode("one", len(self.text), chunks, part)[0])
        self.messages.append(batches.parse(self.log[-1])[1:])
        self.text, self.continued = self.text + "".join(chunks), part

    @precondition(lambda self: self.phase is Phase.RUNNING and self.text_id == "one" and not self.continued)
    @rule(ending=st.sampled_from([Phase.DONE, Phase.FAILED, Phase.REPLACED]))
    def end(self, ending):
        self.messages.append((len(self.text), len(self.text), batches.ENDING, ending.value))
        if ending is Phase.REPLACED:
            self.text_id, self.log = "two", [batches.encode("two", 0, ["X" * 99])[0]]
        else:
            self.phase = ending

    @precondition(lambda self: self.messages)
    @rule(back=st.integers(1, 4))
    def a_message_arrives(self, back):
        self.feed.take_message(*self.messages[-min(back, len(self.messages))])

    @rule(back=st.integers(1, 3))
    def a_status_arrives(self, back):
        self.statuses.append(Status(self.phase, self.text_id, len(self.text)))
        self.feed.take_status(self.statuses[-min(back, len(self.statuses))])

    @precondition(lambda self: not self.ended)
    @rule(page_size=st.integers(0, 3))
    def read(self, page_size):
        step = self.state.next()
        if isinstance(step, list):
            self.got += "".join(step)
            assert self.text[self.skip :].startswith(self.got)
            assert self.state.offset == self.skip + len(self.got)
        elif step is Step.READ_LOG and page_size:  # else its reply is lost
            assert self.state.log_read(self.page(self.state.fetched, page_size))
        elif step is Step.ATTACH:
            assert self.text_id == "two"
            self.ended = self.state.attach_again(self.page(self.state.position.offset, 1))
            assert self.ended == (not (self.got or self.skip))
        elif step is Step.END:
            self.ended, error = True, type(self.state.error())
            if self.text_id == "two":
                assert error is StreamRestarted
            else:
                assert self.got == self.text[self.skip :]
                assert error is {Phase.DONE: type(None), Phase.FAILED: StreamFailed}[self.phase]

    def teardown(self):
        """One answer to the watchdog is enough to bring the reader to its end."""
        if hasattr(self, "state"):
            if self.phase is Phase.RUNNING and self.text_id == "one":
                self.store(["z"], False)
                self.end(Phase.DONE)
            self.a_status_arrives(1)
            for _ in range(200):
                if not self.ended:
                    self.read(2)
            assert self.ended


TestMachine = Machine.TestCase
TestMachine.settings = settings(derandomize=True, database=None, deadline=None, max_examples=300)
