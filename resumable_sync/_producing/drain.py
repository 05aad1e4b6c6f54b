"""Opens a source, hands its chunks to its producer, and closes it."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from .._process.monitor import logger
from .._process.services import Services
from .._request.surroundings import Surroundings
from .._states import Phase
from . import event_loop
from .current import CurrentStream, running
from .forms import Source, check_chunks, discard, is_async
from .life import End
from .producer import Producer, plain_chunk
from .replay import Outcome, Replay
from .saves import PendingSave


class Attempt:
    """One run of a source. For the thread that drains it."""

    def __init__(
        self,
        services: Services,
        producer: Producer,
        surroundings: Surroundings,
        stream: CurrentStream,
        replay: Replay | None,
        save: PendingSave | None,
    ) -> None:
        self.producer, self.save = producer, save
        self._runtime = services.runtime
        self._surroundings = surroundings
        self._stream = stream
        self._replay = replay

    def drain(self, make_stream: Source) -> None:
        """Raises what the source raises, and leaves the ending to the caller."""
        token, chunks, source = running.set(self._stream), None, None
        try:
            opened: Any = make_stream() if callable(make_stream) else make_stream
            if is_async(opened):
                event_loop.drain(self._runtime, self.producer, self._add, opened, self._surroundings)
            else:
                check_chunks(source := opened, "returned")
                self._add(chunks := iter(opened))
                if not self._runtime.alive:
                    self._runtime.park()
        finally:
            discard(chunks)
            if source is not chunks:
                discard(source)
            running.reset(token)
        if self._replay:
            self.producer.add(self._apply(self._replay.finish()))
        if self._stream._check_text and not self.producer.life.end:
            self._stream._check_text("".join(self.producer.feed.chunks()))

    def drain_and_end(self, make_stream: Source) -> None:
        """What a source's own thread does."""
        producer, began, failure = self.producer, False, None
        if end := producer.life.end:
            discard(make_stream)
            return self.finish(end)
        running.set(self._stream)  # for the teardown functions too
        try:
            with self._surroundings.entered():
                began = True
                try:
                    self.drain(make_stream)
                except BaseException as error:
                    failure = error
                    # A stop often makes a source raise, so only an error from before a stop is reported.
                    if isinstance(error, Exception) and not producer.interrupted:
                        self._surroundings.report(error)
                    raise
        except BaseException as error:
            if not began:
                failure = error
            elif error is not failure:  # the source had ended, so this does not change the ending
                logger.exception("A teardown function failed after a stream's source")
        self.finish(End(Phase.DONE if failure is None else Phase.FAILED, failure))
        if failure is not None:
            if not producer.interrupted:
                logger.error("Stream %r failed", producer.keys.stream_id, exc_info=failure)
            self._runtime.pass_on_exit(failure)

    def finish(self, end: End) -> None:
        """The source is closed. End the stream, unless it has ended."""
        if self.save:
            self.save.note_source_closed()
        self.producer.finish(end)

    def _add(self, chunks: Iterable[str | None], may_wait: bool = True) -> bool:
        """As `Producer.add`, but what only repeats an earlier attempt's text is left out."""
        if self._replay:
            for chunk in (chunks := iter(chunks)):
                # Adding nothing looks for a stop, and counts against `idle_timeout`.
                if not self.producer.add(("",), may_wait, may_pause=may_wait):
                    return False
                if outcome := self._replay.push(plain_chunk(chunk)):
                    chunks = chain(self._apply(outcome), chunks)
                    break
            else:  # some iterators, such as gevent's queue, block if they are asked again after their end
                return True
        return self.producer.add(chunks, may_wait, may_pause=may_wait)

    def _apply(self, outcome: Outcome) -> list[str]:
        self._replay = None
        if outcome.replaces:
            self.producer.replace_text()
        return outcome.chunks
