"""A pool's cache tiers, as the picker models them: their sizes, and how much of recent prompts each one held."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from epp.common.turns import in_turns
from routing.model.hit import Source
from routing.model.record import RequestRecord
from routing.scheduling.pool import Pool

GPU = "GPU"


async def cache_tiers(pool: Pool, placed: Sequence[RequestRecord]) -> list[dict[str, Any]]:
    """The fastest first. A peer is a source of hits, and has no size of its own."""
    endpoints = Counter[str]()
    size_bytes = Counter[str]()
    held_bytes = Counter[str]()
    async for endpoint, on_gpu in in_turns(pool.cache.of.items()):
        below = {source.value: cache for source, cache in pool.cache.tiers_below_gpu(endpoint).items()}
        for tier, cache in ({GPU: on_gpu} | below).items():
            capacity_bytes = int(cache.capacity_bytes * cache.capacity_scale)
            endpoints[tier] += 1
            size_bytes[tier] += capacity_bytes
            held_bytes[tier] += min(cache.size, capacity_bytes)
    hit_bytes = Counter({GPU: sum(record.hit.cached_bytes for record in placed)})
    for record in placed:
        for source, loaded_bytes in record.hit.loads.items():
            hit_bytes[source.value] += loaded_bytes
    prompt_bytes = sum(record.prompt_bytes for record in placed)
    return [
        {
            "tier": tier,
            "endpoints": endpoints[tier] or None,
            "size_tokens": round(size_bytes[tier] / pool.cache.bytes_per_token) or None,
            "filled": held_bytes[tier] / size_bytes[tier] if size_bytes[tier] else None,
            "expected_cached": hit_bytes[tier] / prompt_bytes if prompt_bytes else None,
        }
        for tier in (GPU, *(source.value for source in Source))
        if endpoints[tier] or hit_bytes[tier]
    ]
