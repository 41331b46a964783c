"""Who waits in the picker, by class. A class is a priority, and goes by the names of the objectives that give it."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from math import ceil
from typing import Any

from epp.common.turns import in_turns
from epp.telemetry.admin.status.failures import is_over_allowance
from epp.telemetry.admin.troubles import Trouble
from epp.telemetry.admin.words import seconds
from routing.model.record import RequestRecord
from routing.scheduling.pool import Pool

MAX_CLASSES = 20  # Shown of one pool.
LONG_WAIT_S = 5.0  # Auto's usual holds are far shorter.


@dataclass(slots=True)
class _Class:
    waiting: int = 0
    longest_wait_s: float | None = None
    waits_for: str | None = None  # What the one that has waited longest was first held for.
    waits_s: list[float] = field(default_factory=list)  # Of those that have ended, with 0 for no wait.
    refused: int = 0


async def classes(pool: Pool, sample: Sequence[RequestRecord]) -> list[dict[str, Any]]:
    """The highest priority first. Of too many, those with the fewest requests are cut."""
    now_s = pool.clock()
    found = defaultdict[int, _Class](_Class)
    for record in filterfalse(is_over_allowance, sample):  # Those are refused before they are given a priority.
        each = found[record.priority]
        each.waits_s.append(record.waited_s if record.waited_for else 0.0)
        each.refused += record.refusal is not None
    async for submission in in_turns(pool.queue):
        each = found[submission.ticket.priority]
        each.waiting += 1
        waited_s = now_s - submission.ticket.arrived_at_s
        if each.longest_wait_s is None or waited_s > each.longest_wait_s:
            each.longest_wait_s = waited_s
            each.waits_for = submission.waited_for
    kept = heapq.nlargest(MAX_CLASSES, found, key=lambda key: (found[key].waiting, len(found[key].waits_s)))
    return [_row(pool, priority, found[priority]) for priority in sorted(kept, reverse=True)]


def wait_troubles(pool: Pool, rows: Sequence[Mapping[str, Any]]) -> Iterator[Trouble]:
    longest = max(rows, key=lambda row: row["longest_wait_s"] or 0, default=None)
    if longest and (longest["longest_wait_s"] or 0) >= LONG_WAIT_S:
        wait = f"{seconds(longest['longest_wait_s'])} for {longest['waits_for']}"
        yield Trouble("warning", f"{len(pool.queue):,} waiting in the picker. The oldest has waited {wait}.", pool.name)


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[ceil(share * len(values)) - 1] if values else None


def _row(pool: Pool, priority: int, each: _Class) -> dict[str, Any]:
    settings = pool.settings
    return {
        "priority": priority,
        "objectives": [name for name in settings.objectives if settings.objective(name).priority == priority],
        "waiting": each.waiting,
        "longest_wait_s": each.longest_wait_s,
        "waits_for": each.waits_for,
        "sampled": len(each.waits_s),
        "median_wait_s": percentile(each.waits_s, 0.5),
        "p95_wait_s": percentile(each.waits_s, 0.95),
        "refused": each.refused,
    }
