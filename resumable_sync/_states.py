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
    REPLACED = "replaced"  # another life has begun
    RECOVERED = "recovered"  # as REPLACED, told only to an owner: another attempt carries on its work
    UNKNOWN = "unknown"
    UNREACHABLE = "unreachable"  # never stored: Redis gave no answer or a claim was withdrawn, so try again

    @property
    def live(self) -> bool:
        """Whether more text can come."""
        return self in (Phase.PENDING, Phase.RUNNING, Phase.STOPPING)

    @property
    def state(self) -> StreamState | None:
        if self in (Phase.UNKNOWN, Phase.DELETED):
            return None
        return StreamState.CANCELLED if self is Phase.STOPPING else StreamState(self.value)

    @property
    def as_ending(self) -> StreamState:
        """A producer's outcome, in public words."""
        if self in (Phase.DELETED, Phase.UNREACHABLE):
            return StreamState.CANCELLED
        return StreamState.LOST if self in (Phase.REPLACED, Phase.RECOVERED) else StreamState(self.value)
