"""What `epp status` and the live page show."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from epp.discovery.scrape.scraper import Scraper
from epp.kv_events.reader import KvEventsReader
from epp.telemetry.admin.decisions import Decisions, summary
from epp.telemetry.metrics.counts import RequestCounts
from epp.telemetry.metrics.pools import split_shares
from epp.upstream.access import AccessProblems
from routing.model.endpoint import Endpoint
from routing.model.record import RequestRecord
from routing.router import Router
from routing.scheduling.pool import Pool

MAX_ENDPOINTS = 200  # Of one pool. The troubled and the busiest are kept.
SHOWN_DECISIONS = 12
SAMPLED_DECISIONS = 500  # Cache hits, latency and the split's shares are of this many, the last to end.


@dataclass(frozen=True)
class Status:
    router: Router
    scraper: Scraper
    kv_events: KvEventsReader
    access: AccessProblems
    counts: RequestCounts
    decisions: Decisions
    notes: Mapping[str, Callable[[str], str | None]]
    is_ready: Callable[[], bool]

    def report(self) -> dict[str, Any]:
        now_s = self.router.clock()
        sampled = self.decisions.latest(SAMPLED_DECISIONS)
        return {
            "ready": self.is_ready(),
            "clock_s": now_s,
            "pools": [self._pool(pool, sampled, now_s) for pool in self.router.pools_in_use()],
            "decisions": [summary(record) for record in sampled[:SHOWN_DECISIONS]],
        }

    def _pool(self, pool: Pool, sampled: list[RequestRecord], now_s: float) -> dict[str, Any]:
        pool.health.review()
        recent = [d for d in sampled if d.pool == pool.name and d.choice]
        ttfts_s = sorted(d.ttft_s for d in recent if d.ttft_s is not None)
        prompt_bytes, on_side = sum(d.prompt_bytes for d in recent), Counter(d.side for d in recent)
        counts, oldest = self.counts.pools[pool.name], next(iter(pool.queue), None)
        shown = heapq.nlargest(
            MAX_ENDPOINTS,
            [*pool.endpoints.values(), *pool.members.departed()],
            key=lambda e: (e.health.ejected or _out_of_service(pool, e) is not None, len(e.attempts)),
        )
        return {
            "name": pool.name,
            "removed": self.router.pools.get(pool.name) is not pool,
            "models": pool.settings.models,
            "algorithm": pool.settings.traffic.algorithm,
            "in_flight": pool.bookings.count,
            "finished": counts.finished,
            "refused": counts.refusals.total(),
            "fell_back": counts.fallbacks.total(),
            "waiting": len(pool.queue),
            "held_by_choice": pool.queue.held_by_choice,
            "longest_wait_s": now_s - oldest.ticket.arrived_at_s if oldest else None,
            "expected_cached": sum(d.cached_bytes for d in recent) / prompt_bytes if prompt_bytes else None,
            "known_hits": sum(d.hit.is_known for d in recent) / len(recent) if recent else None,
            "median_ttft_s": ttfts_s[len(ttfts_s) // 2] if ttfts_s else None,
            "split": [
                {"side": side, "share": share, "observed": on_side[side] / len(recent) if recent else None}
                for side, share in split_shares(pool).items()
            ],
            "notes": {title: line for title, note in self.notes.items() if (line := note(pool.name))},
            "endpoint_count": len(pool.endpoints),
            "endpoints": [self._endpoint(pool, e, now_s) for e in sorted(shown, key=lambda e: (len(e.name), e.name))],
        }

    def _endpoint(self, pool: Pool, endpoint: Endpoint, now_s: float) -> dict[str, Any]:
        load, split = endpoint.fresh_load(now_s), pool.members.split
        offload = pool.cache.of[endpoint].offload if endpoint in pool.members else None
        bytes_per_token = pool.cache.bytes_per_token
        access = self.access.of(endpoint) if endpoint.health.reachable else None
        return {
            "name": endpoint.name,
            "address": endpoint.address,
            "rank": endpoint.rank,
            "side": split and endpoint.spec.labels.get(split.label),
            "health": (access and access.health) or _health(pool, endpoint, self.scraper.scrapes(endpoint), now_s),
            "out_of_service": _out_of_service(pool, endpoint),
            "scrape_problem": self.scraper.problem_of(endpoint),
            "access_problem": access and access.detail,
            "picks": sum(self.counts.pools[pool.name].picks.get(endpoint, {}).values()),
            "in_flight": len(endpoint.attempts),
            "running": load and load.running_requests,
            "queued": load and load.queued_requests,
            "kv_cache_used": load and load.kv_cache_used_fraction,
            "cache_is_known": pool.cache.events.is_heard(endpoint),
            "kv_events_problem": self.kv_events.problem_of(endpoint),
            "offload_tokens": offload and round(offload.capacity_bytes * offload.capacity_scale / bytes_per_token),
            "cache_hits": load and load.hit_rate,
        }


def _out_of_service(pool: Pool, endpoint: Endpoint) -> str | None:
    if endpoint not in pool.members:
        return "removed"
    if endpoint in pool.members.drained:
        return "draining" if endpoint.attempts else "drained"
    return None


def _health(pool: Pool, endpoint: Endpoint, is_scraped: bool, now_s: float) -> str:
    if not endpoint.health.reachable:
        return "unreachable"
    if endpoint.health.no_such_rank:
        return "no such rank"
    if endpoint.health.asleep:
        return "asleep"
    if endpoint.health.stalled:
        return "stalled"
    if endpoint.health.ejected:
        return "failing"
    if endpoint.health.kv_cache_stuck:
        return "KV cache full"
    if endpoint.health.is_busy(now_s):
        return "busy"
    if is_scraped and not endpoint.fresh_load(now_s):
        return "no metrics"
    return "warming up" if now_s < endpoint.joined_at_s + pool.settings.warm_up else "healthy"
