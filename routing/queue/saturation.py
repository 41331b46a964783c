"""How full a pool is, by the Go EPP's detectors. 1 is full."""

from collections.abc import Sequence
from math import inf

from routing.config.pool import Queue, Saturation
from routing.model.views import EndpointView


def saturation(
    queue: Queue,
    answering: Sequence[EndpointView],
    prefillers: Sequence[EndpointView],
    held_requests: int,
    bytes_per_token: float,
    now_s: float,
) -> float:
    if not answering:
        return 1.0
    limits = queue.saturation
    stages = [answering, prefillers] if queue.flow_control and prefillers else [answering]
    if limits.concurrent_requests or limits.concurrent_tokens:
        return max(_by_attempts(limits, stage, bytes_per_token) for stage in stages)
    # Requests that the policy holds would otherwise stand in the engines' queues, so they count as queued. Under flow
    # control they must not, or they would keep the pool saturated and never be let go.
    held_for_each = 0 if queue.flow_control else held_requests / len(answering)
    return max(by_scrapes(limits, stage, held_for_each, now_s) for stage in stages)


def _by_attempts(limits: Saturation, endpoints: Sequence[EndpointView], bytes_per_token: float) -> float:
    requests = sum(len(endpoint.attempts) for endpoint in endpoints)
    tokens = sum(endpoint.pending_bytes for endpoint in endpoints) / bytes_per_token
    fullest = max(requests / (limits.concurrent_requests or inf), tokens / (limits.concurrent_tokens or inf))
    return fullest / sum(not endpoint.rank_index for endpoint in endpoints)  # The limits are a whole server's.


def by_scrapes(limits: Saturation, endpoints: Sequence[EndpointView], held_for_each: float, now_s: float) -> float:
    """Endpoints with no fresh scrape are left out: a metrics outage must not stop traffic."""
    fullness = [
        max(
            (load.queued_requests + len(endpoint.unscraped_attempts) + held_for_each) / limits.queue_depth,
            (load.kv_cache_used_fraction or 0) / limits.kv_cache_use,
        )
        for endpoint in endpoints
        if (load := endpoint.fresh_load(now_s))
    ]
    return sum(fullness) / len(fullness) if fullness else 0.0
