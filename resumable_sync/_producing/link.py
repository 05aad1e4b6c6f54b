"""A producer's link to Redis: what to send next, and what an answer means. No I/O, clock or lock.

Invariants:

1. One exchange is in flight at most: `has_work` is false until `answered` or `failed` is called.
2. `stored` is only ever what Redis has said. It falls only if Redis has lost text.
3. Every batch names the head that it expects. So one that arrives twice, or late, changes nothing.
4. A renewal also asks where the log stands, and sending resumes from there. That one path covers a lost
   reply, an outage, and a failover that lost the tail.
5. A seal or an ending is sent only after all of the text.

    SENDING <-> RENEWING <-> RESTORING          and from any state to CLOSED
                   '-> GIVING_UP
"""

import json
from enum import Enum, auto

from .._errors import message_of
from .._feed import FeedCursor
from .._redis import batches, scripts
from .._redis.batches import BATCH_CHARACTERS
from .._redis.client import milliseconds
from .._redis.store import Claim, offsets
from .._states import Phase
from .local import LocalFeed
from .state import ProducerState, Storing

_BATCHES_PER_EXCHANGE = 8
_MOST_LOSSES = 8  # a Redis that evicts a stream as it grows would have it sent again for ever
_PHASES = {phase.encode(): phase for phase in Phase}
ANY_HEAD = b""

# The arguments of append.lua, which lists the actions: owner, head, action, value and batch.
Change = tuple[bytes, bytes, bytes, bytes, bytes]


class State(Enum):
    SENDING = auto()
    RENEWING = auto()
    RESTORING = auto()  # it is claimed again, since Redis has lost it or its text is to be replaced
    GIVING_UP = auto()  # the log cannot be completed, so readers elsewhere are to be told `lost`
    CLOSED = auto()  # nothing more is sent; an open source runs on for this process's readers


SENDING, RENEWING, RESTORING, GIVING_UP, CLOSED = State  # as module names, which are quicker to look up


class Link:
    def __init__(self, claim: Claim, feed: LocalFeed) -> None:
        self.state = SENDING
        self.outcome: Phase | None = None  # once closed: the stream's phase in Redis, if that is known
        self.stored, self._units = offsets(claim.head)  # in characters, and in UTF-16 units
        self.followed, self.polled = claim.followed, False  # by subscribers; by pollers alone
        self.failing_since = 0.0  # when writes began to fail, or 0; a renewal does not reset it
        self.losses = 0  # how often Redis had lost text
        self._claim, self.feed, self._head = claim, feed, claim.head
        self._due = False  # text or an ending is to be sent as soon as the link is free
        self._in_flight: scripts.Runs = ()
        self._cursor = FeedCursor(feed)
        self._long_chunk, self._long_at = "", 0
        self._follower_came = False  # during an exchange, whose answer may still report no subscriber
        self._published = True  # the last batch was published, and not only stored

    @property
    def has_work(self) -> bool:
        return not self._in_flight and self.state is not CLOSED and (self._due or self.state is not SENDING)

    def mark_due(self) -> None:
        self._due = True

    def mark_renewal_due(self) -> None:
        if self.state is SENDING:
            self.state = RENEWING

    def note_follower(self) -> None:
        self._follower_came = self._due = True

    def replace_text(self, claim: Claim, feed: LocalFeed) -> None:
        self._claim, self.feed, self._head, self._cursor = claim, feed, claim.head, FeedCursor(feed)
        self.stored, self._units, self._long_chunk, self._due = 0, 0, "", True
        if self.state is not CLOSED:
            self.state = RESTORING

    def drop_unsent(self) -> None:
        """Only once it is closed: let the feed forget what will never be sent."""
        self.stored = self.feed.end

    def close(self, outcome: Phase | None) -> None:
        self.state, self.outcome, self.failing_since = CLOSED, self.outcome or outcome, 0.0

    def next_changes(
        self, producer: ProducerState, *, always_publish: bool
    ) -> tuple[scripts.Script, scripts.Runs, int]:
        """The script, the arguments for each run of it, and how many chunks they hold. Needs `has_work`."""
        script, owner, chunks = scripts.APPEND, self._claim.owner, 0
        if self.state is SENDING:
            self._in_flight, chunks = self._text_and_ending(producer, always_publish)
        elif self.state is RENEWING:
            script, self._in_flight = (
                scripts.RENEW,
                [(owner, self._head, b"running", self._report(producer), b"")],
            )
        elif self.state is RESTORING:
            script, self._in_flight = scripts.CLAIM, [self._claim.to_restore()]
        else:
            self._in_flight = [(owner, ANY_HEAD, b"end", b"incomplete   ", b"")]  # with three empty fields
        return script, self._in_flight, chunks

    def answered(self, answers: list[bytes | int]) -> Phase | None:
        """Returns the ending that Redis has sealed, or STOPPING if it tells of a cancel."""
        changes, self._in_flight, news = self._in_flight, (), None
        if self.state is CLOSED:
            return None
        if self.state is RESTORING:
            # A renewal will tell whether that worked. Any other answer is about text that has been replaced.
            self.state = RENEWING if changes[0] == self._claim.to_restore() else RESTORING
            return None
        for (_, _, action, value, batch), answer in zip(changes, answers, strict=True):
            if isinstance(answer, int):  # it was done, and this many subscribers heard of it
                if batch:
                    self.followed, self.polled = answer > 0, answer < 0
            elif answer == b"stopping" or answer.startswith(b"="):
                news = _PHASES[answer.removeprefix(b"=")]
            elif answer != b"running":
                self._refused(action, answer)
                break
            if action == b"running":
                self._resume_from(self._head)
                break
            # An announcement succeeds even if Redis refuses writes, so it ends a failure only if sent alone.
            if action != b"announce" or len(changes) == 1:
                self.failing_since = 0.0
            if action != b"seal":
                self._published = action != b"store"
            if batch:
                self._head, (self.stored, self._units) = value, offsets(value)
        return news

    def failed(self, now: float) -> None:
        """The exchange may or may not have happened."""
        if self._in_flight and self.state is not CLOSED:
            self.failing_since = self.failing_since or now
            self._published = False
            self.note_follower()  # a follower's notice may have been lost as well
            self.mark_renewal_due()
        self._in_flight = ()

    def _report(self, producer: ProducerState) -> bytes:
        """What a renewal tells Redis: whether writes are stuck, and whether to look for readers."""
        stuck = self.failing_since and (self.stored < self.feed.end or isinstance(producer, Storing))
        watched = self.feed.wakeups or self.failing_since or producer.end
        needs_readers = self._claim.terms.unwatched_timeout and not self._claim.ending  # a save needs none
        readers = b"" if not needs_readers else b"w" if watched else b"u"
        return b"s" * bool(stuck) + readers

    def _text_and_ending(self, producer: ProducerState, always_publish: bool) -> tuple[list[Change], int]:
        changes: list[Change] = []
        feed, owner, head, count = self.feed, self._claim.owner, self._head, 0
        offset, units = self.stored, self._units
        self.followed, self._follower_came = self.followed or self._follower_came, False
        if self.followed and not self._published:  # it may have missed text that was only stored
            changes.append((owner, head, b"announce", batches.announcement(feed.text_id, offset), b""))
        action = b"publish" if self.followed or always_publish else b"store"
        while offset < feed.end and len(changes) < _BATCHES_PER_EXCHANGE:
            chunks, continued = self._next_chunks(offset)
            batch, offset, added = batches.encode(feed.text_id, offset, chunks, continued)
            units, count = units + added, count + len(chunks)
            changes.append((owner, head, action, head := b"%d-%d" % (offset, units), batch))
        self._due = offset < feed.end
        if not self._due and producer.end:
            end, saved = producer.end, producer.saved if isinstance(producer, Storing) else None
            if end.phase is Phase.PENDING:
                changes.append((owner, head, b"pending", milliseconds(end.pending_for), b""))
            else:
                value = f"{end.phase} {saved or ''} {_described(end.cause)}".encode(errors="replace")
                changes.append(
                    (owner, head, b"end" if isinstance(producer, Storing) else b"seal", value, b"")
                )
        return changes, count

    def _next_chunks(self, offset: int) -> tuple[list[str], bool]:
        """The chunks of one batch, and whether the next batch continues the last of them."""
        if not self._long_chunk:
            chunks = self._cursor.take(offset)
            if len(chunks[0]) <= BATCH_CHARACTERS:
                return chunks, False
            [self._long_chunk], self._long_at = chunks, 0  # a chunk this long is alone in its segment
        part = self._long_chunk[self._long_at : self._long_at + BATCH_CHARACTERS]
        self._long_at += BATCH_CHARACTERS
        if self._long_at >= len(self._long_chunk):
            self._long_chunk = ""
        return [part], bool(self._long_chunk)

    def _refused(self, action: bytes, answer: bytes) -> None:
        if answer.startswith(b"@") and action == b"running":
            self._resume_from(answer[1:])
        elif answer.startswith(b"@"):  # later changes of this exchange may have moved the log, so ask again
            self.state, self._due = RENEWING, True
        elif answer == b"unknown" and self.losses < _MOST_LOSSES:
            self.state, self._due, self.losses = RESTORING, True, self.losses + 1
        elif answer == b"unknown" or (answer == b"lost" and self.state is GIVING_UP):
            self.close(None)
        else:
            self.close(_PHASES.get(answer))  # None if something else has overwritten the keys

    def _resume_from(self, head: bytes) -> None:
        offset, self._units = offsets(head)
        self.losses += offset < self.stored
        if head != self._head:  # a batch whose answer was lost may have been only stored
            self._due, self._published = True, False
        self._head, self.stored, self._long_chunk = head, offset, ""
        self.state = GIVING_UP if offset < self.feed.oldest or self.losses > _MOST_LOSSES else SENDING


def _described(error: BaseException | None) -> str:
    """Its class, and what readers may be told of it."""
    if error is None:
        return " "
    message = message_of(error)
    return f"{'_'.join(type(error).__name__.split())} {'' if message is None else json.dumps(message)}"
