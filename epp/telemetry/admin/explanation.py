"""A decision in words, for `epp explain` and the page alike."""

from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import Any

from epp.telemetry.admin.decisions import Decision
from epp.telemetry.admin.words import number, percent, seconds

MAX_CANDIDATES = 32
MAX_NAMED = 8  # Of the endpoints left out for one reason.


def explanation(decision: Decision, now_s: float) -> dict[str, Any]:
    choice = decision.choice
    rows = zip_longest(choice.ranked[:MAX_CANDIDATES], choice.figures[:MAX_CANDIDATES], fillvalue=()) if choice else ()
    return decision.summary() | {
        "facts": list(_facts(decision, now_s)),
        "columns": ["Candidates, best first", *(choice.columns if choice else ())],
        "candidates": [[endpoint.name, *map(number, figures)] for endpoint, figures in rows if endpoint],
    }


def _facts(decision: Decision, now_s: float) -> Iterator[tuple[str, str]]:
    d = decision
    result = f"{d.state} with {d.outcome.status}" if d.outcome and d.outcome.status else d.state
    took = f" after {seconds(d.released_at_s - d.arrived_at_s)}" if d.released_at_s is not None else ""
    yield "Result", f"{result}{took}{f', {d.refusal}' if d.refusal else ''}"
    yield "Arrived", f"{seconds(now_s - d.arrived_at_s)} ago, with a prompt of {d.prompt_bytes:,} bytes"
    yield "Model", (d.model or "none named") + (f", sent as {d.target_model}" if d.target_model != d.model else "")
    yield "Tenant", f"{d.tenant}, priority {d.priority}"
    if d.pool:
        yield "Pool", d.pool
    if d.side is not None:
        yield "Side", d.side + (", since its own side could not serve" if d.side_was_empty else "")
    yield "Waited", f"{seconds(d.decided_at_s - d.arrived_at_s)}, for {d.waited_for}" if d.waited_for else "no"
    for (_, before), (why, after) in pairwise(d.narrowed):
        remaining = set(after)
        if names := [endpoint.name for endpoint in before if endpoint not in remaining]:
            more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
            yield "Left out", f"{why}: {', '.join(names[:MAX_NAMED])}{more}"
    if d.choice and d.endpoint:
        yield "Chosen", f"{d.choice.ranked[0].name}, by {d.choice.by}"
        if d.endpoint is not d.choice.ranked[0]:
            yield "Served by", f"{d.endpoint.name}, which the proxy used instead"
        if d.prefill_on:
            yield "Prefill on", d.prefill_on.name
        yield "First token", f"predicted {seconds(d.choice.expected_ttft_s)}, observed {seconds(d.ttft_s)}"
        yield "Cache hit", f"predicted {percent(d.expected_cached)}, observed {percent(d.cached)}"
