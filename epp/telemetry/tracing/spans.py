"""A request's record as a span. The record holds no prompt, reply or header, so neither can the span."""

from collections.abc import Iterator
from itertools import islice

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from epp.dataplane.bodies.apis import Api, api_of
from epp.telemetry.admin.decisions import state_of
from epp.telemetry.admin.explanation import left_out
from epp.telemetry.admin.words import number
from routing.model.outcome import Outcome
from routing.model.placement import Choice
from routing.model.record import RequestRecord
from routing.model.request import Trace

SPAN_NAME = "gateway.request"  # The Go EPP's.
SHOWN_CANDIDATES = 2  # The choice and its closest rival.
_OPERATIONS = {
    Api.CHAT: "chat",
    Api.MESSAGES: "chat",
    Api.RESPONSES: "chat",
    Api.COMPLETIONS: "text_completion",
    Api.EMBEDDINGS: "embeddings",
}
_UNSET = Status()

Attributes = dict[str, str | bool | int | float | list[str] | None]  # None: unknown, and left out.


def span_of(
    resource: Resource, scope: InstrumentationScope, record: RequestRecord, trace: Trace, clock_to_unix_s: float
) -> ReadableSpan:
    def unix_ns(at_s: float) -> int:
        return int((at_s + clock_to_unix_s) * 1e9)

    outcome = record.outcome or Outcome()
    attributes = _request(record) | _placement(record) | _result(record, outcome)
    return ReadableSpan(
        SPAN_NAME,
        context=SpanContext(trace.trace_id, trace.span_id, is_remote=False, trace_flags=TraceFlags(trace.flags)),
        parent=SpanContext(trace.trace_id, trace.parent_id, is_remote=True) if trace.parent_id else None,
        kind=SpanKind.SERVER,
        start_time=unix_ns(trace.began_at_s),
        end_time=unix_ns(record.ended_at_s or record.decided_at_s),
        attributes={name: value for name, value in attributes.items() if value is not None},
        events=[Event(name, timestamp=unix_ns(at_s)) for name, at_s in _moments(record)],
        # By the HTTP conventions a 4xx is the client's error, not a server span's.
        status=Status(StatusCode.ERROR) if (outcome.status or 0) >= 500 else _UNSET,
        resource=resource,
        instrumentation_scope=scope,
    )


def _request(record: RequestRecord) -> Attributes:
    return {
        "http.request.method": record.method,
        "url.path": record.path,
        "client.address": record.source_address,
        "gen_ai.operation.name": _OPERATIONS.get(api_of(record.path.rstrip("/"))),
        "gen_ai.request.id": record.id,
        "gen_ai.request.model": (record.passed[0].model if record.passed else record.model) or None,
        "gen_ai.request.stream": record.streamed or None,
        "target_model": record.target_model or None,  # This name and the next are the Go EPP's.
        "request_prio": record.priority,
        "epp.tenant": record.tenant,
    }


def _placement(record: RequestRecord) -> Attributes:
    attributes: Attributes = {
        "epp.pool": record.pool,
        "epp.side": record.side,
        "epp.wait.seconds": record.waited_s if record.waited_for else None,
        "epp.wait.reason": record.waited_for,
        "epp.pick.left_out": list(left_out(record)) or None,
        "epp.fell_back_from": [f"{passed.pool}: {passed.reason}" for passed in record.passed] or None,
        "epp.attempts": [f"{name}: {status or 'no answer'}" for name, status in _attempts(record)] or None,
    }
    if not (record.choice and record.endpoint):
        return attributes
    return attributes | {
        "epp.pick.by": record.choice.by,
        "epp.pick.candidates": _candidates(record.choice),
        "epp.pick.expected_ttft_seconds": record.choice.expected_ttft_s,
        "epp.endpoint": record.endpoint.name,
        "epp.prefill_endpoint": record.prefill_on.name if record.prefill_on else None,
    }


def _attempts(record: RequestRecord) -> Iterator[tuple[str, int | None]]:
    """Each endpoint that was tried, in any pool, and its status."""
    for passed in record.passed:
        yield from ((failure.endpoint, failure.status) for failure in passed.failures)
    yield from zip((endpoint.name for endpoint in record.failed_on), record.failed_with, strict=True)
    if record.endpoint and record.outcome:
        yield record.endpoint.name, record.outcome.status


def _candidates(choice: Choice) -> list[str]:
    lines = [endpoint.name for endpoint in choice.ranked[:SHOWN_CANDIDATES]]
    for rank, figures in enumerate(islice(choice.figures, len(lines))):
        pairs = zip(choice.columns, figures, strict=False)
        lines[rank] += ": " + " ".join([f"{column}={number(figure)}" for column, figure in pairs])
    return lines


def _result(record: RequestRecord, outcome: Outcome) -> Attributes:
    error = str(outcome.status) if (outcome.status or 0) >= 400 else None
    return {
        "http.response.status_code": outcome.status,
        "error.type": record.refusal.reason.code if record.refusal else error,
        "epp.result": state_of(record),
        "gen_ai.response.time_to_first_chunk": record.ttft_s,
        "gen_ai.usage.input_tokens": outcome.usage.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": outcome.usage.cached_tokens,
        "gen_ai.usage.output_tokens": outcome.usage.output_tokens,
    }


def _moments(record: RequestRecord) -> Iterator[tuple[str, float]]:
    if record.waited_for:
        yield "queued", record.arrived_at_s
    if record.choice:
        yield "picked", record.decided_at_s
    if record.first_token_at_s is not None:
        yield "first token", record.first_token_at_s
