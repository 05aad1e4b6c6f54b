"""The public methods."""

import time
from functools import partial
from typing import Self, Unpack

from . import _runtime
from ._engine import Engine
from ._errors import BackendUnavailable, LimitExceeded, StreamCancelled, StreamExists, StreamNotFound
from ._errors import ResumableStreamError as Error
from ._following.positions import Position, Utf16Offset, position_of
from ._following.reader import StreamReader
from ._following.track import Track
from ._monitor import Stats
from ._options import OptionArguments, Options, Seconds, StreamId, checked_id, seconds
from ._producing.producer import Producer
from ._producing.source import Source, check_source, discard
from ._producing.writer import StreamWriter
from ._states import Phase, StreamState
from ._storage.backends import Backend
from ._storage.custom import Publisher, Subscriber
from ._storage.keys import Keys, stream_keys
from ._storage.store import ClaimMode, new_token
from ._surroundings import Surroundings


class ResumableStreamContext:
    """Starts, follows and stops streams. Make one for each process, at import time if you like.

    `redis` is a URL or a client; left out, it is `REDIS_URL`, else `KV_URL`. Making a context does no I/O
    and starts no thread.
    """

    def __init__(
        self,
        redis: object = None,
        *,
        publisher: Publisher | None = None,
        subscriber: Subscriber | None = None,
        **options: Unpack[OptionArguments],
    ) -> None:
        self._options = Options.parse(options)
        self._backend = Backend(redis, publisher, subscriber)
        self._engines: dict[_runtime.Runtime, Engine] = {}

    def resumable_stream(
        self, stream_id: StreamId, make_stream: Source, skip_characters: int | Utf16Offset = 0
    ) -> StreamReader:
        """Start the stream if its id is unknown; else follow or replay it, and leave `make_stream` unrun."""
        return self._start_or_follow(stream_id, make_stream, skip_characters)

    def _start_or_follow(
        self,
        stream_id: StreamId,
        make_stream: Source,
        skip_characters: int | Utf16Offset = 0,
        *,
        after_view: bool = False,
    ) -> StreamReader:
        keys, position = self._keys(stream_id), position_of(skip_characters)
        check_source(make_stream)
        engine = self._engine()
        try:
            reader = self._follow(keys, position) if position.past_start else None
            if reader is None and engine.local_producer(keys.stream_id):  # which needs no Redis
                reader = self._follow_instead(keys, None)
            while reader is None:
                surroundings, began = Surroundings(), time.monotonic()
                try:
                    claimed = engine.outbox.claim(keys, "new", may_idle=False)
                except (LimitExceeded, BackendUnavailable) as refusal:
                    # A full process or a full Redis can still follow. A silent Redis is not asked twice.
                    if time.monotonic() - began >= self._options.io_timeout:
                        raise
                    engine.outbox.withdrawals.send_one(keys.stream_id)
                    reader = self._follow_instead(keys, refusal)
                else:
                    if isinstance(claimed, Producer):
                        if after_view:
                            surroundings.wait_for_view(partial(self._withdraw, claimed))
                        return self._start(claimed, make_stream, surroundings)
                    reader = self._follow_instead(keys, None)
        except Error as error:
            _discard_unless_retried(make_stream, error)
            raise
        discard(make_stream)
        return reader

    def create_new_resumable_stream(self, stream_id: StreamId, make_stream: Source) -> StreamReader:
        """Start the stream. A reserved id is claimed, and a failed or lost one restarts."""
        keys = self._keys(stream_id)
        check_source(make_stream)
        surroundings = Surroundings()
        claimed = self._engine().outbox.claim(keys, "create", may_idle=False)
        if isinstance(claimed, Phase):
            discard(make_stream)
            raise _refusal(keys.stream_id, claimed)
        return self._start(claimed, make_stream, surroundings)

    def resume_existing_stream(
        self, stream_id: StreamId, skip_characters: int | Utf16Offset = 0, *, after: str | None = None
    ) -> StreamReader:
        """Follow or replay the stream, from an offset or from a reader's `cursor`."""
        return self._follow(self._keys(stream_id), position_of(skip_characters, after))

    def has_existing_stream(self, stream_id: StreamId) -> StreamState | None:
        """The stream's state, or None if its id is unknown."""
        keys = self._keys(stream_id)
        return self._engine().store.status(keys).phase.state

    def cancel(self, stream_id: StreamId) -> bool:
        """Stop the stream, from any process. Returns whether there was something to stop."""
        keys, engine = self._keys(stream_id), self._engine()
        producer = engine.local_producer(keys.stream_id)
        try:
            stopped = engine.store.cancel(keys)
        except BackendUnavailable:
            if producer is None:
                raise
            stopped = False
        # A producer here can be stopped even when Redis is down or has forgotten it.
        return bool(producer and producer.stop(Phase.CANCELLED)) or stopped

    def reserve(self, stream_id: StreamId, timeout: Seconds = 3600) -> None:
        """Make an unknown id `PENDING`, so that readers wait up to `timeout` seconds for its producer."""
        keys, span = self._keys(stream_id), seconds("timeout", timeout)
        claim = self._engine().store.claim(keys, "reserve", new_token(), b"", span)
        if isinstance(claim, Phase):
            raise StreamExists(keys.stream_id, f"it is {claim.state}")

    def writer(self, stream_id: StreamId, *, restart: bool = False) -> StreamWriter:
        """Claim the stream for code that pushes text. `restart` takes over, and replaces the text."""
        return self._writer(stream_id, "takeover" if restart else "write")

    def delete(self, stream_id: StreamId) -> None:
        """Stop the stream, and erase its text and outcome."""
        keys, engine = self._keys(stream_id), self._engine()
        shipment = engine.outbox.latest.get(keys.stream_id)
        engine.store.delete(keys)
        if shipment:
            shipment.notice(Phase.DELETED)  # Redis does not tell a producer that it has forgotten
            shipment.producer.wait_until_settled(self._options.io_timeout)

    def stats(self) -> Stats:
        """This process's gauges and counters."""
        engine = self._engines.get(_runtime.current())
        return engine.stats() if engine else Stats()

    def close(self, timeout: Seconds | None = None) -> None:
        """Wait for producers, end the rest as `LOST`, and release threads and connections."""
        patience = self._options.shutdown_timeout if timeout is None else seconds("timeout", timeout, least=0)
        deadline = time.monotonic() + patience
        for runtime, engine in list(self._engines.items()):
            if runtime.alive:
                engine.close(deadline - time.monotonic())
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _keys(self, stream_id: StreamId) -> Keys:
        return stream_keys(self._options.key_prefix, checked_id(stream_id))

    def _engine(self) -> Engine:
        runtime = _runtime.current()
        runtime.check_thread()
        # Callers may race to make one; it has no thread or connection yet, so the loser's just goes.
        return self._engines.get(runtime) or self._engines.setdefault(
            runtime, Engine(runtime, self._backend, self._options)
        )

    def _fail_reservation(self, stream_id: StreamId, timed_out: bool) -> None:
        self._engine().store.claim(
            self._keys(stream_id), "time out" if timed_out else "fail", new_token(), b"", 0
        )

    def _withdraw(self, producer: Producer) -> None:
        producer.stop(Phase.UNREACHABLE)
        producer.wait_until_settled(self._options.io_timeout)

    def _start(self, producer: Producer, make_stream: Source, surroundings: Surroundings) -> StreamReader:
        engine, feed = self._engine(), producer.feed
        producer.gate = surroundings.gate
        reader = StreamReader(Track(engine, feed.keys, Position(), feed))
        engine.run(producer, make_stream, surroundings)
        engine.announce(producer)
        return reader

    def _writer(self, stream_id: StreamId, mode: ClaimMode) -> StreamWriter:
        keys, engine = self._keys(stream_id), self._engine()
        claimed = engine.outbox.claim(keys, mode, may_idle=True)
        if isinstance(claimed, Phase):
            raise _refusal(keys.stream_id, claimed)
        writer = StreamWriter(engine.setting, claimed)
        engine.announce(claimed)
        return writer

    def _follow(self, keys: Keys, position: Position) -> StreamReader:
        return StreamReader(Track(self._engine(), keys, position))

    def _follow_instead(self, keys: Keys, refusal: Error | None) -> StreamReader | None:
        """Follow an id that seemed taken. None means that it was deleted since, and can be claimed."""
        try:
            return self._follow(keys, Position())
        except StreamNotFound:
            if refusal:
                raise refusal from None
            return None


def _discard_unless_retried(make_stream: Source, error: Error) -> None:
    # A retry with a closed generator would store an empty answer as done.
    if not isinstance(error, BackendUnavailable | LimitExceeded):
        discard(make_stream)


def _refusal(stream_id: str, phase: Phase) -> Error:
    if phase.state in (StreamState.CANCELLED, None):  # None: deleted
        return StreamCancelled(stream_id)
    return StreamExists(stream_id, f"it is {phase.state}")
