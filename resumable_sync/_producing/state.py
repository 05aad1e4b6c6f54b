"""A producer's state: its states, and what takes it from one to the next. No I/O, clock or lock.

Open -> Sealing -> Saving -> Storing -> Settled     with an `on_end`
Open ----------------------> Storing -> Settled     without one
"""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from .._states import Phase, StreamState


class End(NamedTuple):
    phase: Phase
    cause: BaseException | None = None  # of a failure
    pending_for: float = 0  # for PENDING: how long readers are to wait for the next producer


@dataclass(frozen=True, slots=True)
class Open:
    """The source runs. Only in this state is text taken."""

    has_on_end: bool
    end: None = None


@dataclass(frozen=True, slots=True)
class Sealing:
    """Redis is asked to fix the ending, so that no cancel can change it once `on_end` has been told."""

    end: End


@dataclass(frozen=True, slots=True)
class Saving:
    """`on_end` waits for its turn, or runs. Readers wait for it."""

    end: End
    since: float


@dataclass(frozen=True, slots=True)
class Storing:
    """The ending is on its way to Redis, after all of the text."""

    end: End
    saved: StreamState | None = None  # what `on_end` was told, if it returned


@dataclass(frozen=True, slots=True)
class Settled:
    """Nothing more is sent or called."""

    end: End
    saved: StreamState | None = None


ProducerState = Open | Sealing | Saving | Storing | Settled

OPEN, OPEN_WITH_ON_END = Open(has_on_end=False), Open(has_on_end=True)  # shared, since each chunk reads one


class Event(Enum):
    FINISHED = auto()  # the source ended by itself; comes with an End
    STOPPED = auto()  # by a cancel, a limit or a shutdown; comes with an End
    WITHDRAWN = auto()  # the source will never run
    SEALED = auto()  # comes with Redis's Phase
    CLOSED = auto()  # the link has closed; comes with the stream's Phase in Redis, or None if that is lost
    REDIS_FAILED = auto()
    SAVE_OVERDUE = auto()
    SAVE_ENDED = auto()  # comes with what `on_end` was told, if it returned


class Effect(IntEnum):
    SEND = auto()  # the rest of the text, and then the seal or the ending
    INTERRUPT = auto()  # the source, through its `on_stop` callbacks
    SAVE = auto()
    SETTLE = auto()
    END_READERS = auto()  # those in this process; Redis tells the others


SEND, INTERRUPT, SAVE, SETTLE, END_READERS = Effect  # as module names, which are quicker to look up


def step(
    state: ProducerState, event: Event, detail: object, now: float
) -> tuple[ProducerState, tuple[Effect, ...]]:
    """The next state, and what must be done on the way. An event that has no case here changes nothing."""
    match state, event, detail:
        case Open(), Event.FINISHED | Event.STOPPED, End() as end:
            # One that is left for a retry has no ending to save.
            ending = Sealing(end) if state.has_on_end and end.phase is not Phase.PENDING else Storing(end)
            return ending, (SEND,) if event is Event.FINISHED else (SEND, INTERRUPT)
        case Storing(end, saved), Event.CLOSED, Phase() | None as phase:
            return Settled(_as_decided(end, phase), saved), (SETTLE, END_READERS)
        case Open(), Event.WITHDRAWN, _:
            return Settled(End(Phase.UNREACHABLE)), (SETTLE,)

        case Sealing() | Saving(), Event.CLOSED, Phase.RECOVERED:  # the next attempt will save instead
            return Settled(End(Phase.REPLACED)), (SETTLE, END_READERS)
        case Sealing(end), Event.CLOSED, Phase() as phase:  # deleted or taken over, so readers need not wait
            return Saving(_as_decided(end, phase), now), (SAVE, END_READERS)
        case Sealing(end), Event.SEALED | Event.CLOSED | Event.REDIS_FAILED, Phase() | None as phase:
            return Saving(_as_decided(end, phase), now), (SAVE,)  # if Redis is down, there is no seal
        case Sealing(end) | Saving(end), Event.SAVE_ENDED, StreamState() | None as saved:
            return Storing(end, saved), (SEND,)
        case Saving(end, since), Event.SEALED, Phase() as phase:
            return Saving(_as_decided(end, phase), since), ()
        case Saving(end, since), Event.CLOSED, Phase() as phase:
            return Saving(_as_decided(end, phase), since), (END_READERS,)

        case (Saving(), Event.SAVE_OVERDUE, _) | (Storing(), Event.REDIS_FAILED, _):
            return state, (END_READERS,)
    return state, ()


def _as_decided(end: End, phase: Phase | None) -> End:
    """The ending that Redis has stored wins, since a cancel may have reached it first."""
    if phase is Phase.RECOVERED:  # also if the source was stopped with that: readers know only REPLACED
        return End(Phase.REPLACED)
    return end if phase is None or phase is end.phase else End(phase)
