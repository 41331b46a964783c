"""The answer to `/api/status`. It is made in turns, so its figures may be of moments a little apart."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import msgspec

from epp.common.turns import in_turns
from epp.telemetry.admin.decisions import Decisions, summary
from epp.telemetry.admin.status.balances import balances
from epp.telemetry.admin.status.endpoints import Endpoints, endpoint_troubles, row, serving_count, shown
from epp.telemetry.admin.status.failures import recent, request_troubles
from epp.telemetry.admin.status.tiers import cache_tiers
from epp.telemetry.admin.status.waits import classes, percentile, wait_troubles
from epp.telemetry.admin.troubles import Section, Severity, Trouble
from epp.telemetry.metrics.counts import RequestCounts
from epp.telemetry.metrics.pools import split_shares
from routing.model.record import RequestRecord
from routing.router import Router
from routing.scheduling.pool import Pool

SHOWN_DECISIONS = 12
_NOT_READY = Trouble("warning", "The picker is not ready: it is starting, stopping, or a standby replica.")


class _PoolReport(NamedTuple):
    figures: msgspec.Raw  # Encoded in the pool's own turn, since all pools at once would take too long.
    troubles: list[Trouble]
    recent_requests: int


@dataclass(frozen=True)
class Status:
    router: Router
    endpoints: Endpoints
    counts: RequestCounts
    decisions: Decisions
    notes: Mapping[str, Callable[[str], str | None]]
    sections: Mapping[str, Callable[[], Awaitable[Section]]]
    is_ready: Callable[[], bool]

    async def report(self) -> dict[str, Any]:
        now_s = self.router.clock()
        is_ready = self.is_ready()
        pools = [await self._pool(pool) async for pool in in_turns(self.router.pools_in_use())]
        unrouted = recent(self.decisions.sample(None), now_s)
        troubles = [
            *([] if is_ready else [_NOT_READY]),
            *(trouble for pool in pools for trouble in pool.troubles),
            *request_troubles(unrouted, len(unrouted) + sum(pool.recent_requests for pool in pools)),
        ]
        report = {
            "ready": is_ready,
            "clock_s": now_s,
            "troubles": troubles,
            "pools": [pool.figures for pool in pools],
            "refused_before_a_pool": dict(self.counts.refusals_before_a_pool.most_common()),
            "decisions": [summary(record) for record in self.decisions.latest(SHOWN_DECISIONS)],
        }
        async for key, section in in_turns(self.sections.items()):
            report[key], more = await section()
            troubles += more
        order = get_args(Severity)
        troubles.sort(key=lambda trouble: order.index(trouble.severity))
        return report | await balances(self.router.quotas)

    async def _pool(self, pool: Pool) -> _PoolReport:
        sample = self.decisions.sample(pool.name)
        placed = [record for record in sample if record.choice]
        conditions = await self.endpoints.conditions(pool)
        waits = await classes(pool, sample)
        tiers = await cache_tiers(pool, placed)
        counts = self.counts.pools[pool.name]
        picks = counts.picks
        endpoints = [
            row(pool, each, sum(picks.get(each.endpoint, {}).values())) async for each in in_turns(shown(conditions))
        ]
        now_s = self.router.clock()
        serving = serving_count(pool, conditions)
        is_removed = self.router.pools.get(pool.name) is not pool
        oldest = next(iter(pool.queue), None)
        figures = {
            "name": pool.name,
            "removed": is_removed,
            "models": pool.settings.models,
            "algorithm": pool.settings.traffic.algorithm,
            "in_flight": pool.bookings.count,
            "finished": counts.finished,
            "failed": counts.failed,
            "refused": counts.refusals.total(),
            "fell_back": counts.fallbacks.total(),
            "waiting": len(pool.queue),
            "held_by_choice": pool.queue.held_by_choice,
            "longest_wait_s": now_s - oldest.ticket.arrived_at_s if oldest else None,
            **_sampled_figures(placed),
            "split": _split(pool, placed),
            "classes": waits,
            "cache_tiers": tiers,
            "notes": {title: line for title, note in self.notes.items() if (line := note(pool.name))},
            "endpoint_count": len(pool.endpoints),
            "serving_count": serving,
            "endpoints": endpoints,
        }
        lately = recent(sample, now_s)
        troubles = [
            *(() if is_removed else endpoint_troubles(pool, conditions, serving)),
            *request_troubles(lately, len(lately)),
            *wait_troubles(pool, waits),
        ]
        return _PoolReport(msgspec.Raw(msgspec.json.encode(figures)), troubles, len(lately))


def _sampled_figures(placed: Sequence[RequestRecord]) -> dict[str, Any]:
    prompt_bytes = sum(record.prompt_bytes for record in placed)
    return {
        "sampled": len(placed),
        "expected_cached": sum(record.cached_bytes for record in placed) / prompt_bytes if prompt_bytes else None,
        "known_hits": sum(record.hit.is_known for record in placed) / len(placed) if placed else None,
        "median_ttft_s": percentile([ttft_s for record in placed if (ttft_s := record.ttft_s) is not None], 0.5),
    }


def _split(pool: Pool, placed: Sequence[RequestRecord]) -> list[dict[str, Any]]:
    """Requests that were placed under earlier weights say nothing of these."""
    on_side = Counter(record.side for record in placed if record.decided_at_s >= pool.split_since_s)
    total = on_side.total()
    return [
        {"side": side, "share": share, "observed": on_side[side] / total if total else None, "sampled": total}
        for side, share in split_shares(pool).items()
    ]
