"""Spans and metrics for a context's streams. They hold no stream text. Needs the `opentelemetry` extra."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from weakref import WeakKeyDictionary

from opentelemetry import metrics, trace

from ._context import ResumableStreamContext, observe
from ._process.monitor import Report
from ._process.runtime import live_keys

__all__ = ["instrument"]

_NAME = "resumable_sync"
_GAUGES = {
    "producers": "Streams that this process is producing",
    "readers": "Open readers",
    "subscriptions": "Streams that this process follows through Redis",
    "unsent_characters": "Characters produced here and not yet in Redis",
    "saving": "Calls of on_end that are waiting or running",
    "redis_down": "1 while calls to Redis fail",
}
_SECONDS = [0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600]

# None stands for the global provider, which an app may set after it has called `instrument`.
_providers: WeakKeyDictionary[ResumableStreamContext, metrics.MeterProvider | None] = WeakKeyDictionary()
_with_gauges: list[metrics.MeterProvider | None] = []


def instrument(
    context: ResumableStreamContext,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Record a span for each source or writer, and metrics. A second call for a context does nothing.

    The providers default to OpenTelemetry's global ones. Raises `TypeError` unless `context` is a context.
    """
    if not isinstance(context, ResumableStreamContext):
        raise TypeError(f"instrument needs a ResumableStreamContext, not {type(context).__name__}")
    tracer = trace.get_tracer(_NAME, tracer_provider=tracer_provider)
    meter = metrics.get_meter(_NAME, meter_provider=meter_provider)
    endings = meter.create_counter(f"{_NAME}.endings", description="Streams that have ended, by state")
    unsaved = meter.create_counter(f"{_NAME}.unsaved", description="Endings that on_end has not saved")
    histogram = partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_SECONDS)
    duration = histogram(f"{_NAME}.duration", description="From a stream's start to its stored end")
    first_chunk = histogram(
        f"{_NAME}.time_to_first_chunk", description="From a stream's start to its first text"
    )

    def begin(
        stream_id: str,
    ) -> tuple[Callable[[], AbstractContextManager[object]], Callable[[Report], None]]:
        span = tracer.start_span(f"{_NAME}.stream", attributes={f"{_NAME}.stream_id": stream_id})
        began = time.monotonic()

        def end(report: Report) -> None:
            state = {"state": report.state.value}
            endings.add(1, state)
            if report.unsaved:
                unsaved.add(1, state)
                span.set_attribute(f"{_NAME}.saved", False)
            duration.record(time.monotonic() - began, state)
            if report.first_chunk_at:
                first_chunk.record(max(report.first_chunk_at - began, 0))
            span.set_attributes({f"{_NAME}.state": report.state.value, f"{_NAME}.length": report.length})
            if report.error:  # record only the class name, since the message may quote stream text
                span.set_attribute("error.type", report.error)
            if report.state in ("failed", "lost") or report.unsaved:
                span.set_status(trace.StatusCode.ERROR)
            span.end()

        return partial(trace.use_span, span, record_exception=False, set_status_on_exception=False), end

    if not observe(context, begin):
        return
    _providers[context] = meter_provider
    # A meter keeps only the first gauge of a name, so each gauge reports for all of the provider's contexts.
    if not any(_same(meter_provider, each) for each in _with_gauges):
        _with_gauges.append(meter_provider)
        for name, description in _GAUGES.items():
            read = partial(_read, meter_provider, name)
            meter.create_observable_gauge(f"{_NAME}.{name}", [read], description=description)


def _same(one: metrics.MeterProvider | None, other: metrics.MeterProvider | None) -> bool:
    return (one or metrics.get_meter_provider()) is (other or metrics.get_meter_provider())


def _read(provider: metrics.MeterProvider | None, name: str, options: object) -> list[metrics.Observation]:
    contexts = [context for context in live_keys(_providers) if _same(provider, _providers[context])]
    total = sum(getattr(context.stats(), name) for context in contexts)
    return [metrics.Observation(min(total, 1) if name == "redis_down" else total)]
