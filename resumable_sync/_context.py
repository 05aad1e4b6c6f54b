"""The public methods."""

import time
from collections.abc import Iterator
from typing import Self, Unpack

from ._engine import Engine
from ._following.positions import Utf16Offset, last_lines_of, position_of
from ._following.reader import StreamReader
from ._following.stored import Snapshot
from ._options import OptionArguments, Options, Seconds, StreamId, seconds
from ._process import shutdown
from ._process.monitor import Observer, Stats
from ._process.runtime import Runtime, current
from ._producing.forms import Source, StreamOptionArguments, StreamOptions
from ._producing.writer import StreamWriter
from ._redis.backends import Backend
from ._redis.custom import Publisher, Subscriber
from ._redis.operations import StreamInfo
from ._request.surroundings import Surroundings, note_listing, note_poll, watch_frameworks
from ._states import StreamState

_RETRY_TIMEOUT = 3600  # for which readers wait for the next try of `run`


class ResumableStreamContext:
    """Starts, follows and stops streams. Make one and share it, at import time if you like.

    `redis` is a URL or a client; left out, it is `REDIS_URL`, else `KV_URL`. Making a context does no I/O
    and starts no thread. Here and in every method, a wrong argument raises `TypeError` or `ValueError`.
    Every method but `stats` and `close` raises `BackendUnavailable` if Redis cannot be reached or refuses.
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
        self._engines: dict[Runtime, Engine] = {}
        self._observers: list[Observer] = []
        watch_frameworks()  # they may have been imported after this package

    def start(
        self, stream_id: StreamId, make_stream: Source, **stream_options: Unpack[StreamOptionArguments]
    ) -> None:
        """Start the stream in the background. This is the call for a POST.

        `make_stream` is an iterable or async iterable of `str`, or a function that returns one. In a Flask or
        Django request it begins once the view has returned and committed, and never if the view fails.
        `on_end` is called once with an `Ending`, before any reader sees the end. `unwatched_timeout` cancels
        the stream once nobody has read it for that many seconds.

        Raises `StreamExists` if the id is running or done, `StreamCancelled` if it was cancelled, and
        `LimitExceeded` at `max_producers`. A reserved id can be started, and a failed or lost one restarts.
        """
        engine, options = engine_of(self), StreamOptions.parse(stream_options)
        engine.create(engine.keys(stream_id), make_stream, options, after_view=True)
        shutdown.warn_if_in_a_job()

    def recover(
        self,
        stream_id: StreamId,
        make_stream: Source | None = None,
        **stream_options: Unpack[StreamOptionArguments],
    ) -> bool:
        """Finish what a dead process has left. Returns whether this call has taken that on.

        A lost stream's source runs again, as under `start`, and must yield its whole text. Otherwise `on_end`
        is called if the stream has not been saved. A live, saved or unknown stream is left alone.
        """
        engine, options = engine_of(self), StreamOptions.parse(stream_options)
        return engine.recover(engine.keys(stream_id), make_stream, options)

    def run(
        self,
        stream_id: StreamId,
        make_stream: Source,
        *,
        append: bool = False,
        will_retry: bool = False,
        **stream_options: Unpack[StreamOptionArguments],
    ) -> StreamState:
        """Drain the source in this thread, for a task queue. Returns the state, once it is stored and saved.

        A stream that is done or cancelled is not run. With `append`, an earlier try's text is kept.
        The source's exception is raised again; with `will_retry` the stream then goes back to `PENDING`.
        """
        engine, options = engine_of(self), StreamOptions.parse(stream_options)
        keys, retry_for = engine.keys(stream_id), _RETRY_TIMEOUT if will_retry else 0
        return engine.run(keys, make_stream, options, Surroundings(), append=append, retry_for=retry_for)

    def create_new_resumable_stream(
        self, stream_id: StreamId, make_stream: Source, **stream_options: Unpack[StreamOptionArguments]
    ) -> StreamReader:
        """As `start`, with the same errors, but the source begins at once and you get a reader of it."""
        engine, options = engine_of(self), StreamOptions.parse(stream_options)
        producer = engine.create(engine.keys(stream_id), make_stream, options, after_view=False)
        return StreamReader(engine.follow_own(producer))

    def resumable_stream(
        self,
        stream_id: StreamId,
        make_stream: Source,
        skip_characters: int | Utf16Offset = 0,
        **stream_options: Unpack[StreamOptionArguments],
    ) -> StreamReader:
        """Start the stream if its id is unknown; else follow or replay it, and leave `make_stream` unrun.

        With `skip_characters` it never starts one. Raises what `resume_existing_stream` raises, and
        `LimitExceeded` at `max_producers`.
        """
        engine, options = engine_of(self), StreamOptions.parse(stream_options)
        keys, position = engine.keys(stream_id), position_of(skip_characters)
        return StreamReader(engine.start_or_follow(keys, make_stream, options, position, after_view=False))

    def resume_existing_stream(
        self,
        stream_id: StreamId,
        skip_characters: int | Utf16Offset = 0,
        *,
        after: str | None = None,
        last_lines: int | None = None,
    ) -> StreamReader:
        """Follow or replay the stream: whole, from an offset, `after` a cursor, or from its `last_lines`.

        Raises `StreamNotFound` for an unknown id, `StreamExpired` if its text is gone, and `StreamRestarted`
        if the position is in a text that has been replaced.
        """
        engine, position = engine_of(self), position_of(skip_characters, after)
        lines = last_lines_of(last_lines, other_position=position.past_start or after is not None)
        return StreamReader(engine.follow(engine.keys(stream_id), position, lines))

    def snapshot(
        self, stream_id: StreamId, *, after: str | None = None, last_lines: int | None = None
    ) -> Snapshot:
        """The text that the stream has now, in any state, without waiting for more.

        Takes a position and raises as `resume_existing_stream` does.
        """
        engine, lines = engine_of(self), last_lines_of(last_lines, other_position=after is not None)
        return engine.snapshot(engine.keys(stream_id), position_of(0, after), lines)

    def has_existing_stream(self, stream_id: StreamId) -> StreamState | None:
        """The stream's state, or None if its id is unknown."""
        engine = engine_of(self)
        note_poll((keys := engine.keys(stream_id)).sentinel)
        return engine.store.status(keys).phase.state

    def cancel(self, stream_id: StreamId, *, wait: bool = False) -> bool:
        """Stop the stream from any process, and keep its text. Returns whether it was still going.

        With `wait`, it returns when a reader would see the end, which is after `on_end`.
        """
        engine = engine_of(self)
        return engine.cancel(engine.keys(stream_id), wait=wait)

    def reserve(self, stream_id: StreamId, timeout: Seconds = 3600) -> None:
        """Make an unknown id `PENDING`, so that readers wait up to `timeout` seconds for its producer.

        Raises `StreamExists` if the id is known.
        """
        engine = engine_of(self)
        engine.reserve(engine.keys(stream_id), seconds("timeout", timeout))

    def writer(self, stream_id: StreamId, *, restart: bool = False, append: bool = False) -> StreamWriter:
        """Start the stream for code that pushes text. Use the writer in a `with` block.

        An id that has had a producer raises `StreamExists`, unless `restart` takes it over and replaces its
        text, or `append` takes it over and keeps its text. A done one always raises `StreamExists`, and a
        cancelled one `StreamCancelled`. Raises `LimitExceeded` at `max_producers`.
        """
        if restart and append:
            raise ValueError("pass either restart or append, not both")
        engine = engine_of(self)
        return engine.writer(
            engine.keys(stream_id), "takeover" if restart or append else "write", append=append
        )

    def delete(self, stream_id: StreamId) -> None:
        """Stop the stream, and erase its text and outcome. An unknown id is no error."""
        engine = engine_of(self)
        engine.delete(engine.keys(stream_id))

    def info(self, stream_id: StreamId) -> StreamInfo | None:
        """The stream's state, length, times, producer and error; or None if its id is unknown."""
        engine = engine_of(self)
        note_poll((keys := engine.keys(stream_id)).sentinel)
        return engine.operations.info(keys)

    def list_streams(self, prefix: str = "") -> Iterator[StreamInfo]:
        """Yield each known stream whose id starts with `prefix`, in no order, a page at a time.

        As with Redis's SCAN, one may come twice if many keys vanish meanwhile.
        """
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a str, not {type(prefix).__name__}")
        note_listing()
        return engine_of(self).operations.list_streams(prefix)

    def check(self) -> None:
        """Try once all that streams need from Redis. Raises `BackendUnavailable` with the cause."""
        engine_of(self).operations.check()

    def stats(self) -> Stats:
        """This process's gauges and counters."""
        engine = self._engines.get(current())
        return engine.stats() if engine else Stats()

    def close(self, timeout: Seconds | None = None) -> None:
        """Wait for running streams, end the rest as `LOST`, and release threads and connections.

        `timeout` defaults to `shutdown_timeout`. The context can be used again afterwards.
        """
        patience = self._options.shutdown_timeout if timeout is None else seconds("timeout", timeout, least=0)
        deadline = time.monotonic() + patience
        for runtime, engine in dict(self._engines).items():
            if runtime.alive:
                engine.close(deadline - time.monotonic())
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def engine_of(context: ResumableStreamContext) -> Engine:
    """The context's working parts in this process."""
    runtime = current()
    runtime.check_thread()
    # Callers may race to make one; it has no thread or connection yet, so the loser's just goes.
    return context._engines.get(runtime) or context._engines.setdefault(
        runtime, Engine(runtime, context._backend, context._options, context._observers)
    )


def observe(context: ResumableStreamContext, observer: Observer) -> bool:
    """Have `observer` told of each stream that the context produces. False if it has one already."""
    if context._observers:
        return False
    context._observers.append(observer)
    return True
