"""What a source's own thread does: opens the source in its surroundings, drains it, and closes it."""

from functools import partial
from typing import Any

from .._monitor import logger
from .._producing.producer import Producer
from .._services import Services
from .._states import Phase
from .._surroundings import Surroundings
from . import event_loop
from .current import CurrentStream, running
from .forms import Source, check_chunks, discard, is_async


def drain(services: Services, producer: Producer, make_stream: Source, surroundings: Surroundings) -> None:
    if not surroundings.run(partial(_drain_and_end, services, producer, make_stream, surroundings)):
        discard(make_stream)


def _drain_and_end(
    services: Services, producer: Producer, make_stream: Source, surroundings: Surroundings
) -> None:
    if producer.state.ending:
        return discard(make_stream)
    running.set(CurrentStream(services, producer, surroundings))
    ended, failure = False, None
    try:
        with surroundings.entered():
            try:
                _add_all(services, producer, make_stream, surroundings)
            except BaseException as error:
                failure = error
                if not producer.state.ending:  # after a stop, it is most likely the stop's own doing
                    surroundings.report(error)
                raise
            finally:
                ended = True
    except BaseException as error:
        if not ended:
            failure = error
        elif error is not failure:  # the text is whole all the same
            logger.exception("A teardown function failed after a stream's source")
    if failure is None:
        producer.finish(Phase.DONE)
        return
    if producer.finish(Phase.FAILED, failure):
        logger.error("Stream %r failed", producer.keys.stream_id, exc_info=failure)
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
