"""A request's record in words, for `epp explain` and the page alike."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

from epp.telemetry.admin.decisions import summary
from epp.telemetry.admin.reasons import meaning_of, sentence
from epp.telemetry.admin.words import listed, number, percent, seconds
from routing.model.hit import Source
from routing.model.record import RequestRecord
from routing.model.views import EndpointView

MAX_CANDIDATES = 32

Fact = tuple[str, str]


def explanation(record: RequestRecord, now_s: float) -> dict[str, Any]:
    choice = record.choice
    brief = summary(record)
    rows = islice(zip_longest(choice.ranked, choice.figures, fillvalue=()), MAX_CANDIDATES) if choice else ()
    return brief | {
        "sentence": sentence(record),
        "facts": [*_request_facts(record, brief, now_s), *_placement_facts(record, brief)],
        "columns": ["Candidates, best first", *(choice.columns if choice else ())],
        "key": [(column, meaning_of(column, choice.by)) for column in choice.columns] if choice else [],
        "candidates": [[endpoint.name, *map(number, figures)] for endpoint, figures in rows if endpoint],
    }


def _request_facts(record: RequestRecord, brief: Mapping[str, Any], now_s: float) -> Iterator[Fact]:
    result = f"{brief['state']} with {brief['status']}" if brief["status"] else brief["state"]
    if record.choice and record.outcome:
        result += f" after {seconds(record.duration_s)}"
    yield "Result", f"{result}, {brief['refusal']}" if record.refusal else result
    yield "Arrived", f"{seconds(now_s - record.arrived_at_s)} ago, with a prompt of {record.prompt_bytes:,} bytes"
    if record.trace:
        yield "Trace", record.trace.id + ("" if record.trace.sampled else ", not sampled")
    rewritten = f", sent as {record.target_model}" if record.target_model != record.model else ""
    yield "Model", (record.model or "none named") + rewritten
    yield "Tenant", f"{record.tenant}, priority {record.priority}"
    for passed in record.passed:
        failures = "".join(f"; {each.endpoint} gave {each.status or 'no answer'}" for each in passed.failures)
        yield "Fell back", f"from pool {passed.pool} and model {passed.model or 'none'}: {passed.reason}{failures}"
    if record.pool:
        yield "Pool", record.pool
    if record.side is not None:
        yield "Side", record.side + (", since its own side could not serve" if record.side_was_empty else "")
    yield "Waited", f"{seconds(record.waited_s)}, for {record.waited_for}" if record.waited_for else "no"
    if standing := record.standing:
        yield "In line", f"number {standing.place} of {standing.waiting}, now waiting for {standing.waits_for}"
        expected_s = standing.expected_wait_s
        yield "Expected", "not known yet" if expected_s is None else f"to start in {seconds(expected_s)}"


def _placement_facts(record: RequestRecord, brief: Mapping[str, Any]) -> Iterator[Fact]:
    choice = record.choice
    for who_and_why in left_out(record):
        yield "Left out", who_and_why
    if not choice or not record.endpoint:
        return
    yield "Chosen", f"{choice.ranked[0].name}, by {choice.by}"
    for endpoint, status in zip(record.failed_on, record.failed_with, strict=True):
        yield "Failed on", f"{endpoint.name}, with {status or 'no answer'}"
    if record.endpoint is not choice.ranked[0]:
        yield "Served by", f"{record.endpoint.name}, which the proxy used instead"
    if record.encode_on:
        yield "Encode on", _names(record.encode_on)
    if record.prefill_on:
        yield "Prefill on", record.prefill_on.name
    yield "First token", f"predicted {seconds(choice.expected_ttft_s)}, observed {seconds(brief['ttft_s'])}"
    basis = "known from KV events" if record.hit.is_known else "estimated"
    yield "Cache hit", f"predicted {percent(brief['expected_cached'])} ({basis}), observed {percent(brief['cached'])}"
    for source, size_bytes in record.hit.loads.items():
        origin = record.pull_from.name if source is Source.PEER and record.pull_from else source.value
        yield "Loaded", f"{percent(size_bytes / record.prompt_bytes)} of the prompt, from {origin}"
    if cost := record.cost:
        input_tokens = _tokens(cost.input_tokens, cost.estimated_input_tokens)
        yield "Tokens", f"input {input_tokens}, output {_tokens(cost.output_tokens, cost.estimated_output_tokens)}"


def _tokens(reported: int, estimated: int) -> str:
    return f"{estimated:,} (estimated)" if estimated else f"{reported:,}"


def left_out(record: RequestRecord) -> Iterator[str]:
    """Each reason for which endpoints were no candidates, with their names."""
    for step in (*record.narrowed, *(record.choice.narrowed if record.choice else ())):
        remaining = set(step.after)
        if endpoints := [endpoint for endpoint in step.before if endpoint not in remaining]:
            yield f"{step.why}: {_names(endpoints)}"


def _names(endpoints: Sequence[EndpointView]) -> str:
    return listed([endpoint.name for endpoint in endpoints])
