"""`on_end`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from .._feed import Chunks, unpacked
from .._request.surroundings import Surroundings
from .._states import StreamState
from .current import call_as
from .life import Event, Saving
from .producer import Producer
from .surrogates import storable


@dataclass(frozen=True)
class Ending:
    """How a stream ended, for `on_end`. `error` is the exception of a failed one, and else None.

    `attempt` counts from 1. Of two endings of a stream, keep the one with the higher attempt, and at the
    same attempt the one that is not `LOST`. `text_id` names the text, as cursors do.
    """

    stream_id: str
    state: StreamState
    error: BaseException | None
    attempt: int
    _segments: list[Chunks] = field(repr=False)  # logs hold no stream text
    text_id: str = ""
    _replaced: bool = field(default=False, repr=False)  # the stream has had another text

    @cached_property
    def chunks(self) -> list[str]:
        """The chunks, exactly as readers got them."""
        return [chunk for segment in self._segments for chunk in unpacked(segment)]

    @cached_property
    def text(self) -> str:
        """The chunks, joined. A lone surrogate or a NUL, which databases refuse, is replaced with U+FFFD."""
        return storable("".join("".join(unpacked(segment)) for segment in self._segments))


def call_on_end(on_end: Callable[[Ending], object], producer: Producer, surroundings: Surroundings) -> None:
    """Runs in a thread of its own, since the source may still be blocked."""
    life, saved = producer.life, None
    if not isinstance(life, Saving):  # it was given up at shutdown, while it waited for its turn
        return
    try:
        segments = [chunks for _, chunks in producer.feed.segments]
        ending = Ending(
            producer.keys.stream_id,
            life.end.phase.as_ending,
            life.end.cause,
            producer.claim.attempt,
            segments,
            producer.feed.life,
            producer.feed.replaced,
        )
        name = f"on_end of stream {ending.stream_id!r}"
        saved = ending.state if surroundings.call(name, partial(call_as, None, on_end, ending)) else None
    finally:
        producer.handle(Event.SAVE_ENDED, saved)
