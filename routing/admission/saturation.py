"""How full a pool is, by the Go EPP's detectors. 1 is full."""

from math import inf
from typing import TYPE_CHECKING

from routing.model.endpoint import Endpoint

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool


def saturation(pool: "Pool") -> float:
    if not (endpoints := pool.placement.in_service):
        return 1.0
    if not pool.settings.queue.flow_control:
        # Requests that the policy holds would otherwise stand in the engines' queues. Under flow control they cannot
        # count, or they would shut the gate on themselves.
        return _of(pool, endpoints, pool.queue.held_by_choice / len(endpoints))
    return max(_of(pool, stage) for stage in (endpoints, pool.prefillers.in_service()) if stage)


def is_saturated(pool: "Pool") -> bool:
    return saturation(pool) >= pool.settings.queue.saturation.threshold


def _of(pool: "Pool", endpoints: list[Endpoint], held_for_each: float = 0) -> float:
    limits, now_s = pool.settings.queue.saturation, pool.clock()
    if limits.concurrent_requests or limits.concurrent_tokens:
        requests = sum(len(endpoint.reservations) for endpoint in endpoints)
        tokens = sum(endpoint.pending_bytes for endpoint in endpoints) / pool.bytes_per_token
        fullest = max(requests / (limits.concurrent_requests or inf), tokens / (limits.concurrent_tokens or inf))
        return fullest / len(endpoints)
    # Endpoints with no fresh scrape are left out: a metrics outage must not stop traffic.
    fullness = [
        max(
            (load.queued_requests + len(endpoint.unscraped_reservations) + held_for_each) / limits.queue_depth,
            (load.kv_cache_used_fraction or 0) / limits.kv_cache_use,
        )
        for endpoint in endpoints
        if (load := endpoint.fresh_load(now_s))
    ]
    return sum(fullness) / len(fullness) if fullness else 0.0
