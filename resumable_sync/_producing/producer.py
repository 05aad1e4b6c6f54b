"""The producing end of one stream: takes chunks into memory, and carries out what `state.step` decides."""

import logging
import time
from collections.abc import Callable, Iterable
from os import getpid
from typing import Literal

from .._errors import LimitExceeded, message_of
from .._process.runtime import TIME_SLICE, short_lock
from .._process.services import Services
from .._redis.client import Client
from .._redis.keys import Keys
from .._redis.store import Claim
from .._states import Phase
from .link import Link
from .local import LocalFeed
from .send_job import Backlogs, SendJob
from .state import (
    END_READERS,
    INTERRUPT,
    OPEN,
    OPEN_WITH_ON_END,
    SAVE,
    SEND,
    SETTLE,
    Effect,
    End,
    Event,
    ProducerState,
    Saving,
    Settled,
    Storing,
    step,
)

_FORK_CHECK_INTERVAL = 50e-6  # `getpid` is too slow to call for each chunk, and a fork takes longer than this
_NOTHING_TO_SAVE = (Phase.UNREACHABLE, Phase.PENDING, Phase.REPLACED)  # withdrawn, or left to another attempt

# Who adds a chunk, which decides how long `add` may block: a source's own thread for as long as it must, a
# writer's caller briefly, and the event loop never.
Caller = Literal["source", "writer", "event loop"]


class Producer:
    """Any thread may call it. Its lock guards `state`, `link` and the feed's text."""

    def __init__(
        self,
        services: Services,
        client: Client,
        backlogs: Backlogs,
        keys: Keys,
        claim: Claim,
        earlier: list[str],
    ) -> None:
        self.keys, self.claim = keys, claim
        self.state: ProducerState = OPEN_WITH_ON_END if claim.terms.has_on_end else OPEN
        self.feed = LocalFeed(keys, claim, services.options.max_stream_size, earlier)
        self.link = Link(claim, self.feed)
        self.yielded_at = time.monotonic()
        self._lock = short_lock()
        self.job = SendJob(services, client, backlogs, self.link, self._lock, self)
        self._services = services
        self._found: LocalFeed | None = None  # an earlier attempt's text, once this one has replaced it
        self._callbacks: dict[Effect, list[Callable[[], object]]] = {INTERRUPT: [], SAVE: [], SETTLE: []}

    @property
    def interrupted(self) -> bool:
        """Whether it was stopped while its source was running."""
        return INTERRUPT not in self._callbacks

    @property
    def unsaved(self) -> bool:
        """Whether it has an `on_end` that has not returned for its present ending."""
        state = self.state
        if not self.claim.terms.has_on_end or not state.end or state.end.phase in _NOTHING_TO_SAVE:
            return False
        return not isinstance(state, Storing | Settled) or state.saved is not state.end.phase.as_ending

    @property
    def is_locked_by_caller(self) -> bool:
        """True in a finalizer or a signal handler that has interrupted a change to this producer."""
        return self._lock._is_owned()  # type: ignore[attr-defined,no-any-return]

    def add(self, chunks: Iterable[str | None], caller: Caller) -> bool:
        """Add the chunks as they come. Returns False at the first that is refused: the stream has stopped."""
        feed, job, lock, runtime = self.feed, self.job, self._lock, self._services.runtime
        for chunk in chunks:
            self.yielded_at = now = time.monotonic()
            if not 0.0 < now - runtime.checked_at < _FORK_CHECK_INTERVAL:
                if getpid() != runtime.pid:
                    return False  # after a fork the lock may be held for ever, so return before taking it
                runtime.checked_at = now
            if type(chunk) is not str:
                chunk = plain_chunk(chunk)
            try:  # `with` costs twice as much. Inside `try`, a signal handler cannot leave the lock held.
                lock.acquire()  # `stop` takes it too, so whatever a reader here is shown is also sent
                if self.state.end:
                    return False
                tail = feed.tail
                fits = not chunk or feed.add(chunk)
            finally:
                try:  # noqa: SIM105 (contextlib.suppress costs more than the rest of this loop)
                    lock.release()
                except RuntimeError:  # a signal handler raised during the wait for it
                    pass
            if not fits:
                self.fail_at_limit(f"max_stream_size is {self._services.options.max_stream_size} characters")
                return False
            if chunk and feed.awaited:
                feed.awaited = False
                self._services.pacer.wake(feed.wake, feed.woken_at, is_local=True)
            if chunk and not job.is_arranged:
                job.send_soon(awaited=self.link.followed)
            if feed.tail is not tail:
                feed.wake()
                job.segment_filled(feed)
                if caller != "event loop":
                    job.wait_for_room(patiently=caller == "source")
            if abs(now - runtime.paced_at) >= TIME_SLICE:  # last, so that the chunk is passed on first
                self._services.throttle.after_chunk(self, now, may_pause=caller == "source")
        return True

    def replace_text(self) -> None:
        """Begin an empty text, with a new text id. Only the thread that adds may call it."""
        with self._lock:
            if self.state.end:
                return
            self._found = old = self._begin_text([])
        self._drop(old)
        self.job.advance()

    def finish(self, end: End) -> bool:
        """The source has ended by itself. Returns False if the stream had ended before."""
        return self.handle(Event.FINISHED, end)

    def stop(self, phase: Phase, cause: BaseException | None = None) -> bool:
        """Take no more text, and interrupt the source. Returns False if the stream had ended before."""
        return self.handle(Event.STOPPED, End(phase, cause))

    def stop_at_shutdown(self) -> bool:
        retry_for = self.claim.terms.retry_for
        return self.handle(Event.STOPPED, End(Phase.PENDING if retry_for else Phase.LOST, None, retry_for))

    def fail_at_limit(self, detail: str) -> None:
        if self.stop(Phase.FAILED, error := LimitExceeded(self.keys.stream_id, detail)):
            self._services.monitor.log(logging.ERROR, "Stream %r failed", error.stream_id, error=error)

    def notice(self, phase: Phase) -> None:
        """Act on a notice that a follower came, or that the stream was cancelled, deleted or taken over."""
        if phase is Phase.STOPPING:
            self.stop(Phase.CANCELLED)
            return
        with self._lock:
            self.link.note_follower() if phase is Phase.RUNNING else self.link.close(phase)
        self.job.advance()

    def give_up(self) -> None:
        """Stop trying to store the end."""
        self._services.monitor.log(
            logging.ERROR, "The end of stream %r could not be stored", self.keys.stream_id
        )
        self.handle(Event.REDIS_FAILED)
        self.notice(Phase.LOST)

    def handle(self, event: Event, detail: object = None) -> bool:
        """Take one step in the state, and do what that calls for. Returns whether the state has changed."""
        with self._lock:
            old = self.state
            # A chunk may be waiting for a character's second half. It is added under the lock that ends the
            # stream, or a racing write could leave another one waiting.
            if event is Event.FINISHED and not old.end:
                self.feed.add_held()
            state, effects = step(old, event, detail, time.monotonic())
            self.state = state
            shorter = self._put_back_found(state.end) if self._found and state.end else None
            callbacks: list[Callable[[], object]] = []
            for effect in effects:
                callbacks += self._callbacks.pop(effect, ())
            if SEND in effects:
                self.link.mark_due()
            if SETTLE in effects:
                self.link.close(None)
                for unused in self._callbacks.values():
                    unused.clear()  # they would keep this object in a reference cycle
        if shorter:
            self._drop(shorter)
        if SETTLE in effects:
            self.job.close()
        for callback in callbacks:
            callback()
        if END_READERS in effects and (end := state.end):
            self.feed.finish(end.phase, cause=end.cause, message=message_of(end.cause), unsaved=self.unsaved)
        if SEND in effects:
            self.job.advance()
        self.job.changed.notify()
        return state is not old

    def call_on(self, effect: Effect, callback: Callable[[], object]) -> None:
        """Have `callback` called at that effect, or now if it is past. It must not block."""
        with self._lock:
            if effect in self._callbacks:
                return self._callbacks[effect].append(callback)
        callback()

    def remove_stop_callback(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if callback in (waiting := self._callbacks.get(INTERRUPT, [])):
                waiting.remove(callback)

    def call_stop_callbacks(self) -> None:
        """Run the `on_stop` callbacks without stopping the stream, as a task's time limit needs."""
        with self._lock:
            waiting = self._callbacks.get(INTERRUPT, [])
            callbacks, waiting[:] = waiting[:], []
        for callback in callbacks:
            callback()

    def wait_until_settled(self, timeout: float) -> bool:
        return self.job.changed.wait_for(
            lambda: isinstance(self.state, Settled) and self.feed.ending, timeout
        )

    def wait_until_sealed(self, timeout: float) -> bool:
        return self.job.changed.wait_for(lambda: isinstance(self.state, Saving | Settled), timeout)

    def _begin_text(self, chunks: list[str]) -> LocalFeed:
        """Needs the lock. Returns the old feed, for `_drop`."""
        old, self.claim = self.feed, self.claim.for_new_text()
        self.feed = LocalFeed(self.keys, self.claim, self._services.options.max_stream_size, chunks)
        self.link.replace_text(self.claim, self.feed)
        return old

    def _put_back_found(self, end: End) -> LocalFeed | None:
        """Needs the lock. An attempt that fails or is lost with less than it found leaves what it found."""
        found, self._found = self._found, None
        if found and end.phase in (Phase.FAILED, Phase.LOST) and self.feed.end < found.end:
            return self._begin_text(found.chunks())
        return None

    def _drop(self, feed: LocalFeed) -> None:
        self.job.update_backlog()
        feed.finish(Phase.REPLACED)


def plain_chunk(chunk: object) -> str:
    """Readers here must get what Redis would give them, whatever a subclass does when it is formatted."""
    if chunk is None:
        return ""
    if not isinstance(chunk, str):
        advice = (
            "; make one with json.dumps or resumable_sync.http.sse" if isinstance(chunk, dict | list) else ""
        )
        raise TypeError(f"a chunk must be a str, not {type(chunk).__name__}{advice}")
    return str.__str__(chunk)
