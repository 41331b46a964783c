"""Gives each request a place in its client's trace, and queues the records of those that are sampled.

That is all that the event loop does. Spans are made from the records on the sender's thread.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanKind, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from epp.config.options import Tracing
from epp.telemetry.metrics.page import Metrics
from epp.telemetry.tracing.sender import Sender
from epp.telemetry.tracing.spans import SPAN_NAME, span_of
from routing.model.observers import RequestObserver
from routing.model.record import RequestRecord
from routing.model.request import SAMPLED, Trace

PACKAGE = "inference-picker"
FLUSH_TIMEOUT_S = 3.0

log = logging.getLogger(__name__)


class Tracer(RequestObserver):
    def __init__(self, settings: Tracing, exporter: SpanExporter, clock: Callable[[], float]) -> None:
        self._clock = clock
        own = {SERVICE_NAME: PACKAGE, SERVICE_VERSION: version(PACKAGE)}
        resource = Resource.create(own).merge(OTELResourceDetector().detect())  # The variables win.
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._sampler = provider.sampler
        self._ids = provider.id_generator
        self._propagator = TraceContextTextMapPropagator()
        self._span_of = partial(span_of, resource, InstrumentationScope(PACKAGE, own[SERVICE_VERSION]))
        self._sender = Sender(settings, exporter)

    def publish(self, metrics: Metrics) -> None:
        metrics.counter(
            "epp_spans_total",
            "Spans of sampled requests, by what became of them.",
            lambda: {(result,): count for result, count in self._sender.results.items()},
            labels=("result",),
        )

    def begin(self, headers: Mapping[str, str]) -> Trace:
        # `tracestate` is not parsed: it goes on to the engine as it came.
        context = self._propagator.extract({"traceparent": headers["traceparent"]} if "traceparent" in headers else {})
        parent = get_current_span(context).get_span_context()
        if parent.is_valid:
            trace_id = parent.trace_id
            flags = parent.trace_flags & TraceFlags.RANDOM_TRACE_ID
        else:
            trace_id = self._ids.generate_trace_id()
            flags = 0
        if (
            self._sampler.should_sample(context, trace_id, SPAN_NAME, SpanKind.SERVER).decision
            is Decision.RECORD_AND_SAMPLE
        ):
            flags |= SAMPLED
        return Trace(trace_id, self._ids.generate_span_id(), flags, parent.span_id or None, self._clock())

    def ended(self, record: RequestRecord) -> None:
        if record.trace and record.trace.sampled:
            self._sender.put(partial(self._span_of, record, record.trace, time.time() - self._clock()))

    async def run(self) -> None:
        self._sender.start()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(self._sender.close, FLUSH_TIMEOUT_S)


def open_tracer(settings: Tracing, clock: Callable[[], float]) -> Tracer | None:
    """None if the SDK cannot use its variables. Requests are served all the same."""
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    logging.getLogger(TraceContextTextMapPropagator.__module__).setLevel(logging.ERROR)  # It warns of clients' headers.
    # By the specification an empty variable is an unset one, which the gRPC exporter does not know.
    for name in [name for name, value in os.environ.items() if name.startswith("OTEL_") and not value.strip()]:
        del os.environ[name]
    try:
        tracer = Tracer(settings, _exporter(settings.protocol), clock)
    except Exception as cause:  # The SDK raises many kinds, its own among them.
        named = ", ".join(sorted(name for name in os.environ if name.startswith("OTEL_")))
        log.error("Tracing is off: %s. Check %s", cause, named)
        return None
    log.info("Sending spans by OTLP over %s", settings.protocol)
    return tracer


def _without_the_header(line: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot parse, which is most often the collector's key."""
    line.msg = "Ignoring an entry of OTEL_EXPORTER_OTLP_HEADERS. Write each as name=value"
    line.args = ()
    return True


def _exporter(protocol: str) -> SpanExporter:
    """Each brings a large library with it, so only one is imported."""
    if protocol == "grpc":
        from grpc import Compression
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # Left to itself, it would refuse the compression `none`, and let `INSECURE` overrule `http://`.
        return over_grpc.OTLPSpanExporter(
            insecure=_otlp_variable("ENDPOINT").startswith("http://") or None,
            compression=Compression.NoCompression if _otlp_variable("COMPRESSION") == "none" else None,
        )
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _otlp_variable(setting: str) -> str:
    either = f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"
    return next(filter(None, map(os.environ.get, either)), "").strip().lower()
