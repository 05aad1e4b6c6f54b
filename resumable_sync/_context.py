"""The public methods."""

import time
from typing import Self, Unpack

from . import _runtime
from ._engine import Engine
from ._following.positions import Utf16Offset, position_of
from ._following.reader import StreamReader
from ._monitor import Stats
from ._options import OptionArguments, Options, Seconds, StreamId, seconds
from ._producing.source import Source
from ._producing.writer import StreamWriter
from ._states import StreamState
from ._storage.backends import Backend
from ._storage.custom import Publisher, Subscriber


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
        self._backend = Backend(redis, publisher, subscriber)
        self._options = Options.parse(options, url_timeout=self._backend.url_timeout)
        self._engines: dict[_runtime.Runtime, Engine] = {}

    def resumable_stream(
        self, stream_id: StreamId, make_stream: Source, skip_characters: int | Utf16Offset = 0
    ) -> StreamReader:
        """Start the stream if its id is unknown; else follow or replay it, and leave `make_stream` unrun."""
        engine, position = engine_of(self), position_of(skip_characters)
        return StreamReader(
            engine.start_or_follow(engine.keys(stream_id), make_stream, position, after_view=False)
        )

    def create_new_resumable_stream(self, stream_id: StreamId, make_stream: Source) -> StreamReader:
        """Start the stream. A reserved id is claimed, and a failed or lost one restarts."""
        engine = engine_of(self)
        return StreamReader(engine.create(engine.keys(stream_id), make_stream, after_view=False))

    def resume_existing_stream(
        self, stream_id: StreamId, skip_characters: int | Utf16Offset = 0, *, after: str | None = None
    ) -> StreamReader:
        """Follow or replay the stream, from an offset or from a reader's `cursor`."""
        engine = engine_of(self)
        return StreamReader(engine.follow(engine.keys(stream_id), position_of(skip_characters, after)))

    def has_existing_stream(self, stream_id: StreamId) -> StreamState | None:
        """The stream's state, or None if its id is unknown."""
        engine = engine_of(self)
        return engine.store.status(engine.keys(stream_id)).phase.state

    def cancel(self, stream_id: StreamId) -> bool:
        """Stop the stream, from any process. Returns whether there was something to stop."""
        engine = engine_of(self)
        return engine.cancel(engine.keys(stream_id))

    def reserve(self, stream_id: StreamId, timeout: Seconds = 3600) -> None:
        """Make an unknown id `PENDING`, so that readers wait up to `timeout` seconds for its producer."""
        engine = engine_of(self)
        engine.reserve(engine.keys(stream_id), seconds("timeout", timeout))

    def writer(self, stream_id: StreamId, *, restart: bool = False) -> StreamWriter:
        """Claim the stream for code that pushes text. `restart` takes over, and replaces the text."""
        engine = engine_of(self)
        return engine.writer(engine.keys(stream_id), "takeover" if restart else "write")

    def delete(self, stream_id: StreamId) -> None:
        """Stop the stream, and erase its text and outcome."""
        engine = engine_of(self)
        engine.delete(engine.keys(stream_id))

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


def engine_of(context: ResumableStreamContext) -> Engine:
    """The context's working parts in this process."""
    runtime = _runtime.current()
    runtime.check_thread()
    # Callers may race to make one; it has no thread or connection yet, so the loser's just goes.
    return context._engines.get(runtime) or context._engines.setdefault(
        runtime, Engine(runtime, context._backend, context._options)
    )
