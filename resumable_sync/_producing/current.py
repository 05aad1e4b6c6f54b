"""A source's view of its own stream."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from .._options import blocking_function
from .._process import shutdown
from .._process.services import Services
from .._request.surroundings import Surroundings
from .._states import Phase
from .producer import Producer
from .state import INTERRUPT, End


class CurrentStream:
    """What `current_stream()` returns. Any thread may use it."""

    def __init__(
        self,
        services: Services,
        producer: Producer,
        surroundings: Surroundings | None,
        read_earlier: Callable[[], str] = str,
    ) -> None:
        self._read_earlier = read_earlier
        self._earlier_text: str | None = None
        self._threads = services.user_threads
        self._producer = producer
        self._surroundings = surroundings
        self._check_text: Callable[[str], None] | None = None  # raises if the source's whole text is broken

    @property
    def id(self) -> str:
        """The stream's id."""
        return self._producer.keys.stream_id

    @property
    def stopped(self) -> bool:
        """Whether a cancel, a delete, a takeover, a limit or a shutdown has stopped the stream."""
        return self._producer.interrupted

    @property
    def attempt(self) -> int:
        """1, and one more for each recovery, retry or new start."""
        return self._producer.claim.attempt

    @property
    def earlier_text(self) -> str:
        """The text that earlier attempts have left, or `""`."""
        if self._earlier_text is None:  # on Python 3.11, `cached_property` has one lock for all instances
            self._earlier_text = self._read_earlier()
        return self._earlier_text

    @property
    def draining(self) -> bool:
        """Whether this process has been told to stop."""
        return shutdown.stopping()

    def hand_over(self) -> None:
        """End this attempt as `LOST`, with its text stored, for another process to recover.

        Raises `RuntimeError` in a task, whose queue retries it, and if the stream has ended already.
        """
        if self._producer.claim.is_a_task:
            raise RuntimeError("hand_over() does not work in a task: have its queue retry it")
        if not self._producer.finish(End(Phase.LOST)):
            why = "has been stopped" if self.stopped else "has ended or been handed over already"
            raise RuntimeError(f"stream {self.id!r} cannot be handed over: it {why}")

    def on_stop(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Have `callback` called once, from another thread or greenlet, if the stream is stopped.

        If it has been stopped already, `callback` is called now. It is not called if the source ends by
        itself. What it raises is logged. Raises `TypeError` unless it is a blocking function.
        Returns a function that removes the callback.
        """
        surroundings = self._surroundings or Surroundings()
        checked = blocking_function("on_stop's callback", callback)
        call = partial(surroundings.call, "on_stop", partial(call_as, self, checked))
        if self.stopped:
            call(enter=False)
            return lambda: None
        self._producer.call_on(INTERRUPT, spawn := partial(self._threads.spawn_soon, call))
        return partial(self._producer.remove_stop_callback, spawn)


running: ContextVar[CurrentStream | None] = ContextVar("resumable_sync.stream")


def call_as(stream: CurrentStream | None, callback: Callable[..., object], *args: object) -> object:
    """Call `callback` with `current_stream()` set to `stream`, and not to the caller's own."""
    token = running.set(stream)
    try:
        return callback(*args)
    finally:
        running.reset(token)


def current_stream() -> CurrentStream:
    """The stream that the calling source or streaming task produces. Raises `RuntimeError` anywhere else."""
    if stream := running.get(None):
        return stream
    raise RuntimeError("current_stream() works only inside a source or a streaming task")
