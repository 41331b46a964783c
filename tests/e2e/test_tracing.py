"""Spans as a collector gets them, from `epp gateway` and from `epp serve` behind Envoy."""

import json
import os
import pty
import secrets
import socket
import subprocess
import sys
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle

import pytest

from loadtest.harness.ports import free_port
from tests.support.otlp import receiver, traced_to
from tests.support.processes import EPP, listens, until
from tests.support.stack import gateway, model_servers, pool_of, stack
from tests.support.tools import program

CLIENT_SPAN = "b7ad6b7169203331"
UNSCRAPED = {"metrics": {"enabled": False}}  # So that only an attempt can show that it is dead.
SERVER_KIND = 2
ERROR = 2
SLACK_NS = 10**9  # The picker may be preempted between its readings of two clocks.


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CLIENT_SPAN}-{flags}", "tracestate": "shop=7"}


@pytest.fixture(scope="module")
def collector():
    with receiver() as collector:
        yield collector


@pytest.fixture(scope="module")
def servers():
    with model_servers(4, models=["chat", "narrow", "pair"]) as servers:
        yield servers


@pytest.fixture(scope="module", params=[(gateway, "grpc"), (stack, "http/protobuf")], ids=["gateway", "serve"])
def front(request, collector, servers, tmp_path_factory):
    start, protocol = request.param
    variables = {
        "OTEL_SERVICE_NAME": "front-door",
        "OTEL_EXPORTER_OTLP_INSECURE": "false",  # The endpoint's http:// wins.
        "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=epp-0",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=search,Authorization: Bearer mistyped-secret",
    }
    dead = f"127.0.0.1:{free_port()}"
    folder = tmp_path_factory.mktemp("capture")
    with start(
        pool_of(servers[:1], "chat", models=["chat"]),
        pool_of(servers[1:2], "narrow", models=["narrow"], limits={"maxConcurrentRequests": 1, "maxQueueSize": 1}),
        pool_of(servers[2:], "pair", models=["pair"], traffic={"algorithm": "RoundRobin"}),
        {"name": "dead", "models": ["dead"], "endpoints": [dead], "fallbackTo": [{"pool": "chat"}], **UNSCRAPED},
        {"name": "empty", "models": ["empty"], "endpoints": []},
        dataCapture={"directory": str(folder), "loadBalancer": {"enabled": True}},
        env=collector.environment(protocol, **variables),
    ) as front:
        front.dead = dead
        front.access_log = lambda: "".join(file.read_text() for file in folder.glob("alb/*.jsonl"))
        yield front


def test_a_request_is_one_span_between_the_clients_and_the_engines(front, collector, servers):
    trace_id, headers = new_trace()
    began_ns = time.time_ns()
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    response = front.chat("a private question", headers | {"authorization": "Bearer private"}, model="chat", **usage)
    span = collector.span(trace_id)
    assert (span.parent_id, span.message.kind, span.message.status.code) == (CLIENT_SPAN, SERVER_KIND, 0)
    sent = servers[0].received[-1].headers
    assert (sent["traceparent"], sent["tracestate"]) == (f"00-{trace_id}-{span.id}-01", "shop=7")

    reported = json.loads(response.text.split("data: ")[-2])["usage"]
    assert span.attributes.items() >= {
        ("http.response.status_code", 200),
        ("url.path", "/v1/chat/completions"),
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.request.id", response.headers["x-request-id"]),
        ("gen_ai.request.model", "chat"),
        ("gen_ai.usage.input_tokens", reported["prompt_tokens"]),
        ("gen_ai.usage.output_tokens", 4),
        ("epp.endpoint", servers[0].address),
        ("epp.pick.by", "Auto"),
        ("epp.result", "answered"),
    }
    assert span.attributes["epp.pick.candidates"][0].startswith(f"{servers[0].address}: cost_s=")
    times_ns = [span.message.start_time_unix_nano, span.events["picked"], span.events["first token"]]
    times_ns = [began_ns - SLACK_NS, *times_ns, span.message.end_time_unix_nano, time.time_ns() + SLACK_NS]
    assert times_ns == sorted(times_ns)
    assert b"private" not in span.message.SerializeToString()
    assert b"fox" not in span.message.SerializeToString()  # The reply.


def test_the_standard_variables_name_the_service_and_set_headers(front, collector):
    trace_id, headers = new_trace()
    front.chat(headers=headers, model="chat")
    assert collector.span(trace_id).resource.items() >= {("service.name", "front-door"), ("k8s.pod.name", "epp-0")}
    assert collector.headers["x-team"] == "search"
    assert "OTEL_EXPORTER_OTLP_HEADERS" in front.picker.output
    assert "mistyped-secret" not in front.picker.output


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-junk", "tracestate": "shop=7"}])
def test_a_request_with_no_valid_parent_begins_a_trace(front, collector, servers, headers):
    front.chat(headers=headers, model="chat")
    sent = servers[0].received[-1].headers
    _, trace_id, span_id, _ = sent["traceparent"].split("-")
    span = collector.span(trace_id)
    assert (span.id, span.parent_id, sent.get("tracestate")) == (span_id, "", None)


def test_a_trace_that_the_client_does_not_sample_is_passed_on_but_not_exported(front, collector, servers):
    unsampled_id, headers = new_trace("00")
    front.chat(headers=headers, model="chat")
    assert servers[0].received[-1].headers["traceparent"].split("-")[1::2] == [unsampled_id, "00"]
    until(lambda: front.admin("explain", id=unsampled_id)["state"] == "answered")
    later_id, headers = new_trace()
    front.chat(headers=headers, model="chat")
    collector.span(later_id)
    assert unsampled_id not in [span.trace_id for span in collector.spans]


def test_the_access_log_and_explain_know_the_trace(front):
    trace_id, headers = new_trace()
    request_id = front.chat(headers=headers, model="chat").headers["x-request-id"]
    command = [*EPP, "explain", trace_id, "--admin-port", str(front.admin_port)]
    lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert ["Request", request_id] in lines
    assert ["Trace", trace_id] in lines
    [line] = until(lambda: [line for line in front.access_log().splitlines() if request_id in line])
    assert json.loads(line)["traceId"] == trace_id


def test_a_wait_is_explained(front, collector, servers):
    trace_id, headers = new_trace()
    servers[1].fail("hang")
    with ThreadPoolExecutor() as threads:
        threads.submit(front.chat, model="narrow")
        until(lambda: servers[1].open_requests)
        threads.submit(front.chat, headers=headers, model="narrow")
        until(lambda: front.metric("llm_d_epp_flow_control_queue_size"))
        servers[1].fail(None)
    span = collector.span(trace_id)
    assert span.attributes["epp.wait.reason"] == "an endpoint below maxConcurrentRequests"
    waited_s = (span.events["picked"] - span.events["queued"]) / 1e9
    assert 0 < span.attributes["epp.wait.seconds"] == pytest.approx(waited_s, abs=1e-5)


def test_each_attempt_is_listed(front, collector, servers):
    busy, working = servers[2:]
    busy.received.clear()
    busy.fail("rate_limited")
    until(lambda: front.chat(model="pair").is_success and busy.received)
    busy.fail(None)
    span = collector.span(busy.received[0].headers["traceparent"].split("-")[1])
    assert span.attributes["epp.attempts"] == [f"{busy.address}: 429", f"{working.address}: 200"]


def test_a_request_that_falls_back_is_still_one_span(front, collector, servers):
    front.chat(model="dead").raise_for_status()
    _, trace_id, span_id, _ = servers[0].received[-1].headers["traceparent"].split("-")
    span = collector.span(trace_id)
    assert (span.id, span.parent_id, span.attributes["gen_ai.request.model"]) == (span_id, "", "dead")
    assert span.attributes["epp.fell_back_from"] == ["dead: servers_failed"]
    assert span.attributes["epp.attempts"] == [f"{front.dead}: no answer", f"{servers[0].address}: 200"]


@pytest.mark.parametrize(
    ("model", "error", "status"), [("other", "model_not_found", 0), ("empty", "no_endpoints", ERROR)]
)
def test_a_refusal_has_a_span_with_its_code(front, collector, model, error, status):
    trace_id, headers = new_trace()
    front.chat(headers=headers, model=model)
    span = collector.span(trace_id)
    assert (span.attributes["error.type"], span.message.status.code) == (error, status)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_never_answers_costs_no_request_and_cannot_keep_the_picker_alive(servers, protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        limits = {"OTEL_BSP_MAX_QUEUE_SIZE": "2", "OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
        with stack(pool_of(servers[:1]), env=traced_to(silent.getsockname()[1], protocol, **limits)) as front:
            assert [front.chat(model="chat").status_code for _ in range(10)] == [200] * 10
            until(lambda: front.metric("epp_spans_total", result="queue_full") >= 6)
            front.picker.terminate()
            assert front.picker.wait(60) == 0


def test_a_clean_stop_sends_what_is_queued(collector, servers):
    trace_id, headers = new_trace()
    with stack(pool_of(servers[:1]), env=collector.environment(OTEL_BSP_SCHEDULE_DELAY="3600000")) as front:
        front.chat(headers=headers, model="chat")
        front.picker.terminate()
        assert collector.span(trace_id).resource["service.name"] == "inference-picker"


@pytest.mark.parametrize(("start", "flags"), [(stack, ["--tracing=false"]), (gateway, ["--no-tracing"]), (stack, [])])
def test_with_tracing_off_nothing_is_imported_and_the_clients_trace_passes(collector, servers, start, flags):
    _, headers = new_trace()
    env = (collector.environment() if flags else os.environ) | {"PYTHONPROFILEIMPORTTIME": "1"}
    with start(pool_of(servers[:1]), flags=flags, env=env) as front:
        front.chat(headers=headers, model="chat")
        assert servers[0].received[-1].headers.items() >= headers.items()
        assert "epp.picker" in front.picker.output
        assert "opentelemetry" not in front.picker.output


@contextmanager
def trace_viewer(grpc_port, http_port):
    """otel-tui, which is the OpenTelemetry Collector with a screen. Yields a function that gives all it has drawn."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (60, 300))
    flags = ["--host=127.0.0.1", f"--grpc={grpc_port}", f"--http={http_port}", "--disable-internal-metrics"]
    on_its_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", on_its_terminal, program("otel-tui"), *flags]
    viewer = subprocess.Popen(command, stdin=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    drawn = bytearray()
    widths = cycle([299, 300])

    def read():
        with suppress(OSError):
            while piece := os.read(screen, 2**16):
                drawn.extend(piece)

    def redrawn():
        termios.tcsetwinsize(screen, (60, next(widths)))  # Otherwise it writes only the letters that changed.
        time.sleep(0.2)
        return drawn.decode(errors="replace")

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        until(lambda: listens(grpc_port) and listens(http_port))
        yield redrawn
    finally:
        viewer.kill()
        viewer.wait()
        reader.join()
        os.close(screen)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_the_opentelemetry_collector_takes_a_span_and_shows_it(servers, protocol):
    ports = {"grpc": free_port(), "http/protobuf": free_port()}
    with (
        trace_viewer(*ports.values()) as drawn,
        gateway(pool_of(servers[:1]), env=traced_to(ports[protocol], protocol)) as front,
    ):
        front.chat(model="chat")
        until(lambda: front.metric("epp_spans_total", result="exported") == 1)
        until(lambda: all(word in drawn() for word in ("inference-picker", "gateway.request")))
