"""A receiver of spans, on OTLP's own service definition, that a test can read.

with receiver() as collector, gateway(pool, env=collector.environment()) as front:
    span = collector.span(trace_id)
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.processes import until


def traced_to(port, protocol="grpc", **variables):
    """The environment of a process that sends its spans at once to this port."""
    own = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "no_proxy": "127.0.0.1",
    }
    return os.environ | own | variables


def _plain(value):
    kind = value.WhichOneof("value")
    return [_plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


class Span:
    def __init__(self, resource, message):
        self.message = message
        self.name = message.name
        self.trace_id = message.trace_id.hex()
        self.id = message.span_id.hex()
        self.parent_id = message.parent_span_id.hex()
        self.attributes = {pair.key: _plain(pair.value) for pair in message.attributes}
        self.resource = {pair.key: _plain(pair.value) for pair in resource.attributes}
        self.events = {event.name: event.time_unix_nano for event in message.events}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.ports = {}  # By protocol.
        self.spans = []
        self.headers = {}  # Of the last export.

    def environment(self, protocol="grpc", **variables):
        return traced_to(self.ports[protocol], protocol, **variables)

    def span(self, trace_id, name="gateway.request"):
        [span] = until(lambda: [span for span in self.spans if (span.trace_id, span.name) == (trace_id, name)])
        return span

    def take(self, export, headers):
        self.headers = {name.lower(): value for name, value in headers}
        for source in export.resource_spans:
            self.spans += [Span(source.resource, span) for scope in source.scope_spans for span in scope.spans]

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def receiver():
    collector = Receiver()

    class OverHttp(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.take(trace_service_pb2.ExportTraceServiceRequest.FromString(body), self.headers.items())
            self.send_response(200)
            self.end_headers()

    with ThreadPoolExecutor(1) as thread, ThreadingHTTPServer(("127.0.0.1", 0), OverHttp) as over_http:
        over_grpc = grpc.server(thread)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, over_grpc)
        collector.ports = {"grpc": over_grpc.add_insecure_port("127.0.0.1:0"), "http/protobuf": over_http.server_port}
        over_grpc.start()
        threading.Thread(target=over_http.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            over_grpc.stop(0).wait()
            over_http.shutdown()
