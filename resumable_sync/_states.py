"""The states of a stream, in public and in detail."""

from enum import StrEnum


class StreamState(StrEnum):
    """What `has_existing_stream` knows of a stream."""

    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"


class Phase(StrEnum):
    """The words that the scripts use. They tell apart what `StreamState` need not."""

    PENDING = "pending"
    RUNNING = "running"
    STOPPING = "stopping"  # cancelled; the producer has yet to store what its own readers saw
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"
    DELETED = "deleted"
    REPLACED = "replaced"  # another text has taken its place
    RECOVERED = "recovered"  # told only to an owner or a claim: another attempt carries on the work
    UNKNOWN = "unknown"
    UNREACHABLE = "unreachable"  # never stored: Redis gave no answer or a claim was withdrawn, so try again

    @property
    def live(self) -> bool:
        """Whether more text can come."""
        return self in _LIVE

    @property
    def state(self) -> StreamState | None:
        """None if the id is free."""
        return None if self in _FREE else _STATES[self]

    @property
    def as_ending(self) -> StreamState:
        """A producer's outcome, in public words."""
        return _STATES[self]


_LIVE = {Phase.PENDING, Phase.RUNNING, Phase.STOPPING}
_FREE = {Phase.UNKNOWN, Phase.DELETED}
_STATES: dict[str, StreamState] = {state: state for state in StreamState}
_STATES |= dict.fromkeys([Phase.STOPPING, Phase.DELETED, Phase.UNREACHABLE], StreamState.CANCELLED)
_STATES |= dict.fromkeys([Phase.REPLACED, Phase.RECOVERED, Phase.UNKNOWN], StreamState.LOST)
