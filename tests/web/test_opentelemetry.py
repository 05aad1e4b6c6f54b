import httpx
import prometheus_client
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.sources import Feeder, until_error
from support.waiting import wait_until

from resumable_sync import StreamFailed
from resumable_sync.opentelemetry import instrument


def test_spans_nest_and_metrics_reach_prometheus_without_any_text(connect, stack):
    context, spans, tracers = connect(), InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    tracer, meters = tracers.get_tracer("test"), MeterProvider([PrometheusMetricReader()])
    stack.callback(meters.shutdown)
    for _ in range(2):
        instrument(context, tracer_provider=tracers, meter_provider=meters)

    def source():
        with tracer.start_as_current_span("model"):
            yield "private"
        raise KeyError("private")

    with tracer.start_as_current_span("view"):
        until_error(context.resumable_stream("s", source, on_end=lambda ending: 1 / 0), StreamFailed)
    wait_until(lambda: len(spans.get_finished_spans()) == 3)
    view, stream, model = sorted(spans.get_finished_spans(), key=lambda span: span.start_time)
    assert (stream.parent, model.parent) == (view.context, stream.context)
    assert (stream.attributes["error.type"], stream.status.is_ok) == ("KeyError", False)

    context.start("running", Feeder())
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    stack.callback(server.shutdown)
    page = httpx.get(f"http://127.0.0.1:{server.server_port}", trust_env=False).text
    values = {line.split("{")[0].split()[0]: line.split()[-1] for line in page.splitlines()}
    for name in (
        "endings_total",
        "unsaved_total",
        "duration_seconds_count",
        "time_to_first_chunk_seconds_count",
        "producers",
    ):
        assert values[f"resumable_sync_{name}"] == "1.0"
    assert "private" not in page + stream.to_json()


def test_nothing_else_imports_opentelemetry(child):
    code = """
        import resumable_sync.__main__, resumable_sync.http
        list(connect().resumable_stream("s", ["a"]))
        say([name for name in sys.modules if name.startswith("resumable_sync.opent")])
    """
    assert child(code).hear() == []


def test_gauges_cover_every_context_and_a_closed_one_is_not_down(child):
    code = """
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from resumable_sync.opentelemetry import instrument

        def gauges():
            [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
            found = {metric.name.partition(".")[2]: metric.data.data_points[0] for metric in scope.metrics}
            return [found["producers"].value, found["redis_down"].value]

        working = [connect(shutdown_timeout=0) for _ in "abc"]
        broken = [ResumableStreamContext("unix:///nowhere") for _ in "ab"]
        instrument(working[0])  # before there is a provider
        metrics.set_meter_provider(provider := MeterProvider([reader := InMemoryMetricReader()]))
        instrument(working[1], meter_provider=provider)
        for context in [working[2], *broken]:
            instrument(context)
        for n, context in enumerate(working):
            context.start(str(n), lambda: time.sleep(600))
        for context in broken:
            try:
                context.info("s")
            except BackendUnavailable:
                pass
        say(gauges())
        for context in [working[0], *broken]:
            context.close(0)
        say(gauges())
    """
    script = child(code)
    assert [script.hear(), script.hear()] == [[3, 1], [2, 0]]
