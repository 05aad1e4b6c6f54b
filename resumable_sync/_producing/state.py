"""A producer's transitions: what to send to Redis next, and what an answer means. No I/O, clock or lock.

Invariants:

1. One exchange is in flight at most: `next_changes` gives nothing until `answered` or `failed` is called.
2. `stored` is only ever what Redis has said. It falls only if Redis has lost text.
3. Every batch names the head that it expects. So one that arrives twice, or late, changes nothing.
4. After any doubt, a lone renewal asks where the log stands, and sending resumes from there. That one path
   covers a lost reply, an outage, and a failover that lost the tail.
5. `ending` is set once, and the feed takes no text after it. It is sent after all of the text.
6. `outcome` is set once, when nothing more will be sent. It is Redis's word on the ending where there is one.
7. While `holding`, no ending is stored or shown. It is sealed in Redis instead, so that no cancel can
   change it, and becomes the `verdict` that `on_end` is told. If Redis fails, it does not wait for the seal.

    CLAIMING -> SENDING <-> UNSURE -> GIVING_UP -> FORGOTTEN
                   '-> RESTORING -^   (Redis no longer knows the stream)
"""

from enum import Enum, auto
from typing import NamedTuple

from .._feed import Feed, FeedCursor
from .._states import Phase, StreamState
from .._storage import batches
from .._storage.batches import BATCH_CHARACTERS
from .._storage.store import Claim, offsets

_BATCHES_A_TURN = 8
RENEW, RESTORE = b"running", b"restore"
ANY_HEAD = b""


class Change(NamedTuple):
    """The arguments of append.lua, which lists the actions."""

    owner: bytes
    head: bytes
    action: bytes
    value: bytes = b""
    batch: bytes = b""


class LogAt(NamedTuple):
    """The answer to a change that expected another head."""

    head: bytes


class Sealed(NamedTuple):
    """The answer to a seal."""

    ending: Phase


# A number counts the listeners of a change that was made. None says that the keys were overwritten.
Answer = int | Phase | LogAt | Sealed | None


class Mode(Enum):
    CLAIMING = auto()
    SENDING = auto()
    UNSURE = auto()  # where the log stands
    RESTORING = auto()  # Redis has lost the stream, so it is claimed again
    GIVING_UP = auto()  # the log cannot be completed, so readers elsewhere are to be told `lost`
    FORGOTTEN = auto()  # nothing more is sent, and the source runs on for this process's readers


_SILENT_MODES = (Mode.CLAIMING, Mode.FORGOTTEN)
_SENDING = Mode.SENDING  # looking a member up is slow, and this one is needed for each batch


class ProducerState:
    def __init__(self, owner: str, feed: Feed) -> None:
        self.mode = Mode.CLAIMING
        self.stored = 0
        self.followed = False
        self.ending: Phase | None = None
        self.outcome: Phase | None = None
        self.holding = False  # readers are to wait for `on_end`
        self.saved: StreamState | None = None  # what `on_end` was told, once it has returned
        self.failing_since = 0.0  # since when no text has got through
        self.renewal_due = False
        self.text_due = False  # so a renewal that takes the text's turn must be followed by it
        self.resends = 0  # how often Redis had lost text
        self.chunks_taken = 0  # for the last exchange
        self._owner = owner.encode()
        self._feed = feed
        self._head = b"0-0"
        self._units = 0
        self._details = b""  # that go with the ending
        self._sealed: Phase | None = None
        self._in_flight: list[Change] = []
        self._cursor = FeedCursor(feed)
        self._long_chunk, self._long_at = "", 0
        self._greeted = False  # a follower has come since the last exchange began
        self._unpublished = False  # the last batch was only stored
        self._more = False  # the last exchange left work that is not waiting for its time

    @property
    def in_a_hurry(self) -> bool:
        """Whether the next exchange should begin at once."""
        work = (
            self._more
            or self._greeted
            or self.renewal_due
            or (self.ending and not (self.holding and self._sealed))
        )
        return bool(work) and not (self._in_flight or self.outcome or self.mode in _SILENT_MODES)

    @property
    def verdict(self) -> Phase | None:
        """The ending, once it is as sure as it can be. It does not wait for a Redis that is down."""
        return self.outcome or self._sealed or (self.ending if self.failing_since else None)

    @property
    def ending_for_readers(self) -> Phase | None:
        if self.holding and self.outcome not in (Phase.DELETED, Phase.REPLACED):
            return None
        return self.outcome or (self.verdict if self.failing_since else None)

    def claimed(self, claim: Claim) -> None:
        self._feed.life, self.followed, self.mode = claim.life, claim.followed, Mode.SENDING
        self._head, (self.stored, self._units) = claim.head, offsets(claim.head)
        if self.stored:
            self._feed.skip_to(self.stored)

    def release(self, saved: StreamState | None) -> None:
        if self.holding:
            self.holding, self.saved = False, saved

    def stop(self, ending: Phase, details: bytes = b"") -> bool:
        """Have `ending` stored after the text that there is. Returns whether this is the first ending."""
        first = self.ending is None
        if first:
            self.ending, self._details = ending, details
            self.holding &= ending is not Phase.UNREACHABLE  # a withdrawn claim has no ending to tell
        if self.mode is Mode.FORGOTTEN:
            self.outcome = self.outcome or self.ending
        return first

    def notice(self, phase: Phase) -> None:
        """Take word from another caller's script."""
        if phase is Phase.RUNNING:
            self._greeted = True
        elif phase is Phase.STOPPING:
            self.stop(Phase.CANCELLED)
        else:
            self.conclude(phase)

    def conclude(self, outcome: Phase) -> None:
        """Send nothing more."""
        self.ending, self.outcome = self.ending or outcome, self.outcome or outcome

    def next_changes(self, *, always_publish: bool) -> list[Change]:
        if self._in_flight or self.outcome or self.mode in _SILENT_MODES:
            return []
        self.chunks_taken = 0
        if self.mode is _SENDING and not self.renewal_due:
            changes, self.text_due = self._text_and_ending(always_publish), False
        elif self.mode is Mode.GIVING_UP:
            changes = [Change(self._owner, ANY_HEAD, b"end", b"lost   ")]
        elif self.mode is Mode.RESTORING:
            changes = [Change(self._owner, ANY_HEAD, RESTORE)]
        else:
            stalled = b"%s:%s" % (self._feed.life.encode(), self._head) if self.failing_since else b""
            changes = [Change(self._owner, self._head, RENEW, stalled)]
            self._more |= self.text_due and self.stored < self._feed.end
        self._in_flight, self.renewal_due = changes, False
        return changes

    def answered(self, answers: list[Answer]) -> None:
        changes, self._in_flight = self._in_flight, []
        if changes[0].action == RESTORE:  # whether or not that worked, a renewal will tell
            self.mode, self._more = Mode.UNSURE, True
            return
        for change, answer in zip(changes, answers, strict=True):
            if isinstance(answer, int):
                self._made(change, answer)
                continue
            if answer is Phase.STOPPING:
                self.stop(Phase.CANCELLED)
            if answer is Phase.RUNNING or answer is Phase.STOPPING:
                self._made(change, answer)
                continue
            if isinstance(answer, Sealed):
                self._sealed, self.failing_since = answer.ending, 0.0
            elif not isinstance(answer, LogAt):
                self._ended_in_redis(answer)
            elif change.action == RENEW:
                self._resume_from(answer.head)
            else:  # the changes behind this one may have moved the log since
                self.mode, self._more = Mode.UNSURE, True
            return

    def failed(self, now: float) -> None:
        changes, self._in_flight = self._in_flight, []
        if not changes:
            return
        self.failing_since = self.failing_since or now
        if self.mode is Mode.SENDING:
            self.mode = Mode.UNSURE

    def _text_and_ending(self, always_publish: bool) -> list[Change]:
        changes: list[Change] = []
        feed, ending = self._feed, self.ending
        head, offset, units = self._head, self.stored, self._units
        if self._greeted:
            self._greeted, self.followed = False, True
        if self._unpublished and self.followed:  # text may have been stored just after the follower looked
            changes.append(Change(self._owner, head, b"announce", batches.announcement(feed.life, offset)))
        action = b"publish" if self.followed or always_publish else b"store"
        while offset < feed.end and len(changes) < _BATCHES_A_TURN:
            chunks, continued = self._next_chunks(offset)
            batch, offset, added = batches.encode(feed.life, offset, chunks, continued)
            units += added
            changes.append(Change(self._owner, head, action, head := b"%d-%d" % (offset, units), batch))
            self.chunks_taken += len(chunks)
        self._more = offset < feed.end
        if ending and not self._more and not (self.holding and self._sealed):
            changes.append(Change(self._owner, head, *self._last_action(self._sealed or ending)))
        return changes

    def _last_action(self, ending: Phase) -> tuple[bytes, bytes]:
        if ending in (Phase.PENDING, Phase.UNREACHABLE):
            return ending.encode(), self._details
        value = f"{ending} {self.saved or ''} ".encode() + (self._details or b" ")
        return b"seal" if self.holding else b"end", value

    def _next_chunks(self, offset: int) -> tuple[list[str], bool]:
        """The chunks of one batch, and whether the next batch continues the last of them."""
        if not self._long_chunk:
            chunks = self._cursor.take(offset)
            if len(chunks[0]) <= BATCH_CHARACTERS:
                return chunks, False
            [self._long_chunk], self._long_at = chunks, 0  # it has a segment to itself
        part = self._long_chunk[self._long_at : self._long_at + BATCH_CHARACTERS]
        self._long_at += BATCH_CHARACTERS
        if self._long_at >= len(self._long_chunk):
            self._long_chunk = ""
        return [part], bool(self._long_chunk)

    def _made(self, change: Change, answer: int | Phase) -> None:
        if change.batch:
            self._head, self._unpublished = change.value, change.action == b"store"
            self.stored, self._units = offsets(change.value)
            self.failing_since = 0.0
            if isinstance(answer, int):
                self.followed = answer > 0
        elif change.action != RENEW:
            self._unpublished = False
        elif self.mode is Mode.UNSURE:
            self._resume_from(self._head)

    def _resume_from(self, head: bytes) -> None:
        offset, self._units = offsets(head)
        self.resends += offset < self.stored
        if offset > self.stored or (offset == self._feed.end and not self.ending):
            self.failing_since = 0.0
        self.ending, self._sealed = self._sealed or self.ending, None  # Redis may have lost the seal too
        self._head, self.stored = head, offset
        self._cursor, self._long_chunk = FeedCursor(self._feed), ""
        self._more = self._unpublished = True  # a batch whose answer was lost may have been only stored
        self.mode = Mode.GIVING_UP if offset < self._feed.oldest else Mode.SENDING

    def _ended_in_redis(self, phase: Phase | None) -> None:
        if phase is Phase.UNKNOWN and self.ending is not Phase.UNREACHABLE:
            self.mode, self._more = Mode.RESTORING, True
        elif phase is None or phase is Phase.UNKNOWN or (phase is Phase.LOST and self.mode is Mode.GIVING_UP):
            self.mode, self.failing_since = Mode.FORGOTTEN, 0.0
            self.outcome = self.outcome or self.ending
        else:
            self.conclude(phase)
