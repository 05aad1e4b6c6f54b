"""A source that runs inside a framework's surroundings, once its request is out of the way."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from .._monitor import logger
from .._producing.source import Source, check_source, discard, opened
from .._runtime import current
from ._body import Body
from ._response import StreamResponse

KEPT_BODY_BYTES = 2**20  # a request body up to this size is read ahead, for a source that asks too late
_LONGEST_WAIT = 10  # for a response that is neither sent, closed nor collected


class HostedSource:
    def __init__(self, source: Source, surroundings: Callable[[], AbstractContextManager[object]]) -> None:
        check_source(source)
        self._source: Source | None = source
        self._surroundings = surroundings
        self._released = False
        self._bell = current().bell()

    def release(self) -> None:
        """Let the source start."""
        self._released = True
        self._bell.ring()

    def release_with(self, response: StreamResponse) -> None:
        """Start when the server first reads or closes the response, or when middleware drops it."""
        if isinstance(response.body, Body):
            response.body.on_handover.append(weakref.finalize(response.body, self.release))

    def __iter__(self) -> Iterator[str]:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not self._released and time.monotonic() < deadline:
            self._bell.wait_until(deadline)
        self._bell.close()
        if not self._released:
            logger.warning("A source starts late, because its response was neither read nor closed")
        with self._surroundings():
            source, self._source = self._source, None
            with opened(() if source is None else source) as chunks:
                yield from chunks

    def close(self) -> None:
        source, self._source = self._source, None
        discard(source)
