"""The trouble that recent requests have met."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from epp.telemetry.admin.troubles import Severity, Trouble
from epp.telemetry.admin.words import listed
from routing.model.outcome import Reason
from routing.model.record import RequestRecord

RECENT_S = 30.0  # For how long a request that failed counts as trouble.


class _Cause(NamedTuple):
    words: str
    is_the_fleets: bool  # Otherwise the client may have caused it.


def recent(sample: Sequence[RequestRecord], now_s: float) -> list[RequestRecord]:
    return [record for record in sample if (record.ended_at_s or now_s) >= now_s - RECENT_S]


def is_over_allowance(record: RequestRecord) -> bool:
    return record.refusal is not None and record.refusal.reason in (Reason.QUOTA_EXCEEDED, Reason.BUDGET_EXCEEDED)


def request_troubles(records: Sequence[RequestRecord], among: int) -> Iterator[Trouble]:
    """One for each cause. `records` are of one pool, or of none. They are counted out of `among` requests."""
    by_cause = defaultdict[_Cause, list[RequestRecord]](list)
    for record in records:
        if cause := _cause_of(record):
            by_cause[cause].append(record)
    failed = sum(len(alike) for cause, alike in by_cause.items() if cause.is_the_fleets)
    severity: Severity = "critical" if 2 * failed > among else "warning"
    for cause, alike in by_cause.items():
        latest = alike[-1]
        detail = f" {latest.refusal.message}" if latest.refusal else ""
        if is_over_allowance(latest):
            detail = f" Tenants: {listed({record.tenant: None for record in alike})}."
        text = f"{len(alike):,} of {among:,} recent request{'s' * (among > 1)} {cause.words}.{detail}"
        yield Trouble(severity if cause.is_the_fleets else "notice", text, latest.pool, latest.id or None)


def _cause_of(record: RequestRecord) -> _Cause | None:
    status = record.outcome.status if record.outcome else None
    if status is None:
        return _Cause("ended with no answer", False)
    if status < 400:
        return None
    is_the_fleets = status >= 500 or status == 429
    if refusal := record.refusal:
        return _Cause(f"got {status} {refusal.reason.code}", is_the_fleets and not is_over_allowance(record))
    return _Cause(f"failed with {status}", is_the_fleets)
