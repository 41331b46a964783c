"""Which `OTEL_*` variables turn tracing on, and which requests are sampled."""

import time

import pytest

from epp.cli.otel_variables import tracing_from
from epp.config.options import Tracing
from epp.telemetry.tracing.tracer import open_tracer
from loadtest.harness.ports import free_port

COLLECTOR = f"http://127.0.0.1:{free_port()}"  # Nothing here sends to it.
NAMED = {"OTEL_EXPORTER_OTLP_ENDPOINT": COLLECTOR}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"OTEL_SERVICE_NAME": "epp", "OTEL_EXPORTER_OTLP_ENDPOINT": " "}, None),
        (NAMED | {"OTEL_SDK_DISABLED": "True"}, None),
        (NAMED | {"OTEL_TRACES_EXPORTER": "none"}, None),
        (NAMED, Tracing()),
        (NAMED | {"OTEL_TRACES_EXPORTER": "console, otlp"}, Tracing()),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": COLLECTOR}, Tracing()),
        (NAMED | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}, Tracing("http/protobuf")),
        (NAMED | {"OTEL_BSP_MAX_QUEUE_SIZE": "10"}, Tracing(max_queued_spans=10, max_batch_spans=10)),
    ],
)
def test_tracing_is_on_only_where_a_collector_is_named(variables, expected, caplog):
    assert (tracing_from(variables), caplog.text) == (expected, "")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "no collector is named"),
        (NAMED | {"OTEL_TRACES_EXPORTER": "zipkin"}, "only otlp"),
        (NAMED | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "Use grpc or http/protobuf"),
    ],
)
def test_a_variable_that_cannot_be_followed_is_named_and_leaves_tracing_off(variables, cause, caplog):
    assert tracing_from(variables) is None
    assert cause in caplog.text


@pytest.mark.parametrize("written", ["5s", "0", "9" * 5000], ids=["a unit", "zero", "huge"])
def test_a_number_that_cannot_be_used_is_named_and_ignored_as_the_specification_asks(written, caplog):
    assert tracing_from(NAMED | {"OTEL_BSP_SCHEDULE_DELAY": written}) == Tracing()
    assert "OTEL_BSP_SCHEDULE_DELAY is" in caplog.text


def test_a_variable_that_the_sdk_refuses_leaves_tracing_off(monkeypatch, caplog):
    for name, value in (NAMED | {"OTEL_EXPORTER_OTLP_COMPRESSION": "zip"}).items():
        monkeypatch.setenv(name, value)
    assert open_tracer(Tracing(), time.monotonic) is None
    assert "Tracing is off" in caplog.text
    assert "OTEL_EXPORTER_OTLP_COMPRESSION" in caplog.text


@pytest.mark.parametrize(("sampler", "follows_client"), [("parentbased_traceidratio", True), ("traceidratio", False)])
def test_the_sampler_is_the_one_that_the_variables_name(monkeypatch, sampler, follows_client):
    for name, value in (NAMED | {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": "0.25"}).items():
        monkeypatch.setenv(name, value)
    tracer = open_tracer(Tracing(), time.monotonic)
    assert sum(tracer.begin({}).sampled for _ in range(4000)) == pytest.approx(1000, abs=200)
    assert tracer.begin({"traceparent": f"00-{'f' * 32}-{'1' * 16}-01"}).sampled == follows_client


@pytest.mark.parametrize(
    ("name", "value"),
    [("COMPRESSION", "none"), ("TRACES_COMPRESSION", "None"), ("COMPRESSION", "")],
)
def test_values_that_the_specification_allows_leave_tracing_on(monkeypatch, name, value):
    for each in (NAMED | {f"OTEL_EXPORTER_OTLP_{name}": value}).items():
        monkeypatch.setenv(*each)
    assert open_tracer(Tracing(), time.monotonic)


def test_a_clients_long_traceparent_is_not_logged(monkeypatch, caplog):
    monkeypatch.setenv(*next(iter(NAMED.items())))
    assert open_tracer(Tracing(), time.monotonic).begin({"traceparent": "0" * 1000}).parent_id is None
    assert "traceparent" not in caplog.text
