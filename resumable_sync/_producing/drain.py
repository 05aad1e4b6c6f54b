"""What a source's own thread does: opens the source in its surroundings, drains it, and closes it."""

from typing import Any

from .._process.monitor import logger
from .._process.services import Services
from .._request.surroundings import Surroundings
from .._states import Phase
from . import event_loop
from .current import CurrentStream, running
from .forms import Source, check_chunks, discard, is_async
from .life import End
from .producer import Producer


def drain(services: Services, producer: Producer, make_stream: Source, surroundings: Surroundings) -> None:
    if producer.life.end:
        return discard(make_stream)
    running.set(CurrentStream(services, producer, surroundings))
    began, failure = False, None
    try:
        with surroundings.entered():
            began = True
            try:
                _add_all(services, producer, make_stream, surroundings)
            except BaseException as error:
                failure = error
                # A stop often makes a source raise, so only an error from before a stop is reported.
                if isinstance(error, Exception) and not producer.life.end:
                    surroundings.report(error)
                raise
    except BaseException as error:
        if not began:
            failure = error
        elif error is not failure:  # the source had ended, so this does not change the ending
            logger.exception("A teardown function failed after a stream's source")
    if producer.finish(End(Phase.DONE if failure is None else Phase.FAILED, failure)) and failure is not None:
        logger.error("Stream %r failed", producer.keys.stream_id, exc_info=failure)
    if failure is not None:
        services.runtime.pass_on_exit(failure)


def _add_all(services: Services, producer: Producer, make_stream: Source, surroundings: Surroundings) -> None:
    source: Any = make_stream() if callable(make_stream) else make_stream
    if is_async(source):
        return event_loop.drain(services.runtime, producer, source, surroundings)
    chunks = source
    try:
        check_chunks(source, "returned")
        producer.add(chunks := iter(source))
        if not services.runtime.alive:
            services.runtime.park()
    finally:
        discard(chunks)
        if chunks is not source:
            discard(source)
