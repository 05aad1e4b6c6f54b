"""The producing end of one stream: takes chunks into memory, and carries out what its state decides."""

import json
import logging
import time
from collections.abc import Callable, Iterable
from os import getpid
from typing import TYPE_CHECKING, Any

from .._errors import LimitExceeded, message_of
from .._feed import SEGMENT_CHUNKS, WINDOW_SEGMENTS, Feed
from .._runtime import Condition, short_lock
from .._states import Phase, StreamState
from .._storage import scripts
from .._storage.batches import BATCH_CHARACTERS
from .._storage.client import milliseconds
from .._storage.keys import Keys
from .._storage.store import Claim, Terms, new_token
from .state import RENEW, RESTORE, Answer, LogAt, Mode, ProducerState, Sealed
from .surrogates import SurrogateJoiner

if TYPE_CHECKING:
    from .outbox import Outbox

_BACKLOG_SEGMENTS = 2 * WINDOW_SEGMENTS
_CHECK_INTERVAL = 20e-6  # between looks for a fork, which itself takes far longer
_PHASES = {phase.encode(): phase for phase in Phase}
_CHUNK_BYTES = 64  # what Python spends on a str beyond its characters


class Producer:
    """Any thread may call it. Its lock guards `state` and the feed's text, which nobody else changes.

    It is also a job for a sender, whose thread calls `prepare`, `receive` and `fail`.
    """

    route = scripts.Route()

    def __init__(self, outbox: "Outbox", keys: Keys, terms: Terms) -> None:
        services = outbox.services
        self.keys = keys
        self.terms = terms
        self.script = scripts.APPEND
        self.owner = new_token()
        self.feed = Feed(keys, "", keeps_all=terms.has_on_end)
        self.state = ProducerState(self.owner, self.feed)
        self.replaced = False  # an earlier life of the id may have shown text
        self.cause: BaseException | None = None
        self.active = True  # the source has yielded since the outbox last looked
        self.interrupted = False  # it was stopped while its source was running
        self.first_chunk_at = 0.0
        self.visits = 0  # of readers in this process
        self.settled = False  # there is an outcome, and the outbox has let go
        self._message: str | None = None  # of a PublicError
        self._outbox = outbox
        self._services = services
        self._runtime = services.runtime
        self._queued = False  # the outbox knows that there is text to send
        self._flushed = False
        self._room_until = min(self.feed.full_at, services.options.max_stream_size)
        self._when_settled: list[Callable[[], object]] | None = []
        self._when_stopped: list[Callable[[], object]] | None = []
        self._on_verdict: Callable[[Phase], object] | None = None
        self._surrogates = SurrogateJoiner()
        self.state.holding = terms.has_on_end
        self._progress = Condition(services.runtime)
        self._lock = short_lock()

    def add(self, chunks: Iterable[str | None], may_wait: bool = True) -> bool:
        """Add the chunks as they come. Returns False at the first that is refused: the stream has stopped."""
        feed, state = self.feed, self.state
        lock, runtime, surrogates = self._lock, self._runtime, self._surrogates
        for chunk in chunks:
            now = time.monotonic()
            check_due = not 0.0 < now - runtime.checked_at < _CHECK_INTERVAL
            if check_due and getpid() != runtime.pid:
                return False  # before the lock, which a thread of the parent may have held
            self.active = True
            if type(chunk) is not str:
                chunk = _plain(chunk)
            if chunk:
                try:  # `with` costs twice as much. Inside `try`, a signal handler cannot leave the lock held.
                    lock.acquire()  # against `stop`: what a reader here is shown must be sent too
                    if state.ending:
                        return False
                    tail = feed.tail
                    if chunk.isascii() and not surrogates.held:
                        fits = self._append(chunk)
                    else:
                        fits = all(map(self._append, surrogates.push(chunk)))
                finally:
                    try:  # noqa: SIM105 (contextlib.suppress costs more than the rest of this loop)
                        lock.release()
                    except RuntimeError:  # a signal handler raised during the wait for it
                        pass
                if not fits:
                    self.pass_limit(f"max_stream_size is {self._services.options.max_stream_size} characters")
                    return False
                if feed.tail is not tail or feed.end > feed.full_at:
                    self._segment_begun(may_wait)
                if feed.awaited:
                    feed.awaited = False
                    self._outbox.pacer.schedule(feed, feed.woken_at)
                if not self._queued:
                    self._queued, self.first_chunk_at = True, self.first_chunk_at or now
                    self._outbox.schedule(self, soon=state.followed)
            elif state.ending:
                return False
            if check_due:  # last, so that the chunk is passed on before the source computes the next
                runtime.checked_at = now
                runtime.pace(now)
        return True

    def flush(self) -> None:
        if not self._flushed and not self.state.failing_since:  # logging flushes after every line
            self._flushed = True
            self._outbox.schedule(self, soon=True)

    def stop(self, ending: Phase, cause: BaseException | None = None, span: float = 0) -> bool:
        """Take no more text, and have `ending` stored after what there is. The first call wins."""
        details, message = milliseconds(span) if span else b"", message_of(cause)
        if cause is not None:
            stored = "" if message is None else json.dumps(message)
            details = f"{'_'.join(type(cause).__name__.split())} {stored}".encode(errors="replace")
        with self._lock:
            if self.state.ending is None:
                self.cause, self._message = cause, message
            first = self.state.stop(ending, details)
        self._act()
        return first

    def finish(self, ending: Phase, cause: BaseException | None = None, span: float = 0) -> bool:
        """As `stop`, for a source that has ended by itself, and so needs no word of it."""
        with self._lock:
            if self.state.ending is None:
                self._when_stopped = None
                if self._surrogates.held and not self._append(self._surrogates.held):
                    ending, cause = Phase.FAILED, LimitExceeded(self.keys.stream_id, "max_stream_size")
                self._surrogates.held = ""
        return self.stop(ending, cause, span)

    def pass_limit(self, detail: str) -> None:
        if self.stop(Phase.FAILED, error := LimitExceeded(self.keys.stream_id, detail)):
            self._services.monitor.log(logging.ERROR, "Stream %r failed", error.stream_id, error=error)

    def claimed(self, claim: Claim) -> None:
        self.replaced = claim.replaced
        self._change(self.state.claimed, claim)

    def release_end(self, saved: StreamState | None) -> None:
        """`on_end` has returned for `saved`. With None, it has raised or will not be waited for."""
        self._change(self.state.release, saved)
        self._outbox.emptied.notify()

    def show_end(self) -> None:
        """Let readers here see the end before `on_end` has returned, as Redis lets the others."""
        if verdict := self.state.verdict:
            self._end_feed(verdict)

    def unsaved(self, ending: Phase) -> bool:
        if not self.terms.has_on_end or self.state.ending is Phase.UNREACHABLE:
            return False
        return self.state.saved is not ending.as_ending

    def notice(self, phase: Phase) -> None:
        self._change(self.state.notice, phase)

    def give_up(self) -> None:
        """Stop trying to store the end."""
        self._services.monitor.log(
            logging.ERROR, "The end of stream %r could not be stored", self.keys.stream_id
        )
        self._end_feed(self.state.ending or Phase.LOST)
        self._change(self.state.conclude, Phase.LOST)

    def renew(self) -> None:
        with self._lock:
            self.state.renewal_due = True
        self._outbox.client.submit(self, urgent=True)

    def send(self) -> None:
        self.state.text_due = True
        self._outbox.client.submit(self, urgent=self.state.renewal_due)

    pass_on = send  # the pacer's name for it

    def when_settled(self, callback: Callable[[], object]) -> None:
        """`callback` may be called on a shared thread, so it must not block."""
        with self._lock:
            if self._when_settled is not None:
                return self._when_settled.append(callback)
        callback()

    def when_stopped(self, callback: Callable[[], object]) -> None:
        """As `when_settled`. It is never called if the source ends by itself."""
        with self._lock:
            if self._when_stopped is not None:
                return self._when_stopped.append(callback)
        if self.interrupted:
            callback()

    def call_stop_callbacks(self) -> None:
        """Make the source's waits end, though the stream goes on."""
        with self._lock:
            callbacks = self._when_stopped or []
            self._when_stopped = self._when_stopped and []
        for callback in callbacks:
            callback()

    def on_verdict(self, callback: Callable[[Phase], object]) -> None:
        """As `when_settled`, for the one callback that `release_end` must follow."""
        self._on_verdict = callback
        self._act()

    def wait_until_settled(self, timeout: float) -> bool:
        return self._progress.wait_for(lambda: self.settled, timeout)

    def prepare(self) -> scripts.Runs:
        with self._lock:
            self._queued = self._flushed = False
            changes = self.state.next_changes(
                always_publish=self.state.followed or self._outbox.always_publish
            )
        if not changes:
            return changes
        if changes[0].action == RESTORE:
            self.script = scripts.CLAIM
            return [self._outbox.restoring_arguments(self)]
        self.script = scripts.RENEW if changes[0].action == RENEW else scripts.APPEND
        return changes

    def receive(self, answers: list[Any]) -> None:
        state, outbox = self.state, self._outbox
        with self._lock:
            mode, resends, failing = state.mode, state.resends, state.failing_since
            state.answered(list(map(_parse, answers)))
        if state.followed:
            outbox.pacer.chunks += state.chunks_taken
        if failing and not state.failing_since:
            outbox.note_recovery(self)
        if self in outbox.backlogs:
            outbox.note_backlog(self, self._backlog_bytes())
            self._progress.notify()
        if state.resends > resends:
            self._services.monitor.count("repairs")
        if state.mode is not mode and state.mode is Mode.FORGOTTEN:
            message = "Redis has lost or refused stream %r; only this process can still read it"
            self._services.monitor.log(logging.ERROR, message, self.keys.stream_id)
        self._act()
        if state.stored < self.feed.end and not self._queued:
            self._queued = True
            outbox.schedule(self, soon=state.followed)

    def fail(self, error: scripts.Unavailable) -> None:
        with self._lock:
            self.state.failed(time.monotonic())
        if self.state.failing_since:
            self._queued = True  # the outbox tries again in its own time
            self._outbox.note_failure(self, error)
        self._act(may_send=False)

    def _change(self, transition: Callable[[Any], object], event: object) -> None:
        with self._lock:
            transition(event)
        self._act()

    def _act(self, *, may_send: bool = True) -> None:
        """Do what the state now calls for. It is safe to call at any time, and from several threads."""
        state = self.state
        if state.in_a_hurry and may_send:
            self.send()
        if not state.ending or state.mode is Mode.CLAIMING:
            return
        with self._lock:
            verdict, ending = state.verdict, state.ending_for_readers
            stop_callbacks, self._when_stopped = self._when_stopped, None
            self.interrupted |= stop_callbacks is not None
            on_verdict = self._on_verdict if verdict else None
            if on_verdict:
                self._on_verdict = None
            settling = ending and state.outcome and not state.holding
            callbacks = self._when_settled if settling else None
            if settling:
                self._when_settled = None
        for callback in stop_callbacks or ():
            callback()
        if state.holding and verdict:  # from now, so that a slow Redis does not use up the time of `on_end`
            self._outbox.note_holding(self)
        if on_verdict and verdict and state.ending is not Phase.UNREACHABLE:
            on_verdict(verdict)
        if callbacks is not None:
            self._outbox.remove(self)  # first, so that a reader who has seen the end finds it in `stats`
        if ending and (callbacks is not None or not settling):  # else another thread is settling it
            self._end_feed(ending)
        if callbacks is not None:
            self.settled = True
            for callback in callbacks:
                callback()
        self._progress.notify()

    def _end_feed(self, ending: Phase) -> None:
        cause, message = (self.cause, self._message) if ending is Phase.FAILED else (None, None)
        self.feed.finish(ending, cause=cause, message=message, unsaved=self.unsaved(ending))

    def _append(self, chunk: str) -> bool:
        """Returns False if the text would be too long. The caller holds the lock."""
        feed = self.feed
        end = feed.end + len(chunk)
        if (end > self._room_until or len(feed.tail) >= SEGMENT_CHUNKS) and not self._make_room(end):
            return False
        feed.end = end  # in this order, a signal handler that raises cannot come between the two
        feed.tail.append(chunk)
        return True

    def _make_room(self, end: int) -> bool:
        """Returns False if the text would be too long."""
        feed, state, limit = self.feed, self.state, self._services.options.max_stream_size
        if end > limit:
            return False
        if not feed.tail:
            self._room_until = min(feed.full_at, limit)
            return True
        if state.mode is Mode.FORGOTTEN:  # the log cannot serve a slow reader, so keep what fits
            feed.start_segment(needed_from=end if self._outbox.short_of_memory(self) else 0)
        else:
            feed.start_segment(needed_from=state.stored)
        self._room_until = min(feed.full_at, limit)
        return True

    def _segment_begun(self, may_wait: bool) -> None:
        self.feed.wake()
        self._outbox.note_backlog(self, self._backlog_bytes())
        if not self.state.failing_since:
            self.send()
        while may_wait and not self._progress.wait_for(self.has_room, 0.25):
            pass

    def has_room(self) -> bool:
        state, segments = self.state, self.feed.segments
        if state.ending or state.mode is Mode.FORGOTTEN or not self._runtime.alive:
            return True
        if self._outbox.short_of_memory(self):
            return False
        crowded = segments[-1][0] - state.stored > _BACKLOG_SEGMENTS * BATCH_CHARACTERS or (
            len(segments) > _BACKLOG_SEGMENTS and segments[-_BACKLOG_SEGMENTS][0] > state.stored
        )
        return not crowded or bool(state.failing_since)

    def _backlog_bytes(self) -> int:
        """An estimate of the memory that the unsent, full segments take."""
        total, segments = 0, self.feed.segments
        end = segments[-1][0]
        for start, chunks in reversed(segments[:-1]):
            if end <= self.state.stored:
                break
            if isinstance(chunks, bytes):
                total += len(chunks)
            else:
                total += (end - start) * (1 if chunks[-1].isascii() else 3) + len(chunks) * _CHUNK_BYTES
            end = start
        return total


def _parse(answer: bytes | int) -> Answer:
    if isinstance(answer, int):
        return answer
    if phase := _PHASES.get(answer):
        return phase
    if answer.startswith(b"@"):
        return LogAt(answer[1:])
    if answer.startswith(b"="):
        return Sealed(_PHASES[answer[1:]])
    return None  # keys that something else has overwritten are no longer this stream's


def _plain(chunk: object) -> str:
    """Readers here must get what Redis would give them, whatever a subclass does when it is formatted."""
    if chunk is None:
        return ""
    if not isinstance(chunk, str):
        advice = (
            "; make one with json.dumps or resumable_sync.http.sse" if isinstance(chunk, dict | list) else ""
        )
        raise TypeError(f"a chunk must be a str, not {type(chunk).__name__}{advice}")
    return str.__str__(chunk)
