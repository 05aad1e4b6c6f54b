"""`on_end`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from .._producing.producer import Producer
from .._states import Phase, StreamState
from .._surroundings import Surroundings
from .current import call_as


@dataclass(frozen=True)
class Ending:
    """How a stream ended, for `on_end`. `error` is the exception of a failed one, and else None."""

    stream_id: str
    state: StreamState
    error: BaseException | None
    chunks: list[str] = field(repr=False)  # logs hold no stream text

    @cached_property
    def text(self) -> str:
        """The chunks, joined."""
        return "".join(self.chunks)


def call_on_end(
    on_end: Callable[[Ending], object], producer: Producer, surroundings: Surroundings, verdict: Phase
) -> None:
    """Runs in a thread of its own, since the source may still be blocked."""
    try:
        error = producer.cause if verdict is Phase.FAILED else None
        ending = Ending(producer.keys.stream_id, verdict.as_ending, error, producer.take_history())
        surroundings.call("on_end", partial(call_as, None, on_end, ending))
    finally:
        producer.release_end()
