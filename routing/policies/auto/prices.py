"""What a placement costs the fleet, in seconds."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import attrgetter

from msgspec import Struct

from routing.kv_cache.views import CacheView
from routing.latency.model import Forecast
from routing.model.request import Ticket
from routing.policies.auto.reuse import ReuseEstimator

COLUMNS = ("cost_s", "wait_s", "prefill_s", "decode_s", "eviction_s", "no_room_s", "cached_tokens", "requests")

PREFILL_WEIGHT = 2  # Those who come next wait for it too.
QUEUED_PREFILL_WEIGHT = 20  # More so if there is a queue, where it also puts the request that much further back.
STALL_WEIGHT = 1 / 16  # And it stalls each running request.
DECODE_WEIGHT = 1 / 8  # A reply that is a little slower matters less than a late one.
EVICTION_WEIGHT = 6  # What is evicted is prefilled again, and evicts more.
HEADROOM = 0.1  # Of a cache, left for what comes next: its conversations' turns, and newcomers that can be prompt.

_CACHED_BYTES = attrgetter("cached_bytes")


class Price(Struct, frozen=True, order=True, gc=False):
    cost_s: float
    tie_break: float  # Idle endpoints all tie. Taking the first would send every new prefix to the same one.
    forecast: Forecast
    eviction_s: float
    evicted_age_s: float  # For how long the newest of the blocks that it would push out has been idle.


class Figures:
    """A row of COLUMNS for each price. Few picks are ever explained, so the rows are made only when they are read."""

    __slots__ = ("_bytes_per_token", "_prices")

    def __init__(self, prices: Sequence[Price], bytes_per_token: float) -> None:
        self._prices = prices
        self._bytes_per_token = bytes_per_token

    def __iter__(self) -> Iterator[Sequence[float]]:
        for each in self._prices:
            forecast = each.forecast
            yield (
                each.cost_s,
                forecast.wait_s,
                forecast.prefill_s,
                forecast.decode_s,
                each.eviction_s,
                forecast.no_room_s,
                forecast.cached_bytes / self._bytes_per_token,
                forecast.requests,
            )


def price(
    ticket: Ticket,
    forecasts: Sequence[Forecast],
    caches: CacheView,
    reuse: ReuseEstimator,
    now_s: float,
    others_wait: bool,
) -> list[Price]:
    """Cheapest first."""
    size_bytes = ticket.request.prompt.size_bytes
    bytes_per_token = caches.bytes_per_token
    holder = max(forecasts, key=_CACHED_BYTES)
    has_sharers = holder.shared_bytes > 0
    others_share = None
    weight = QUEUED_PREFILL_WEIGHT if others_wait else PREFILL_WEIGHT
    cache_of = caches.of
    random = reuse.rng.random
    prices = []
    for forecast in forecasts:
        cost_s = (
            forecast.wait_s
            + (weight + STALL_WEIGHT * forecast.requests) * forecast.prefill_s
            + DECODE_WEIGHT * forecast.decode_s
            + 2 * forecast.no_room_s  # Those behind it wait too.
        )
        if has_sharers and forecast.work > holder.work:
            # A prefix that running requests share will be wanted again, so this one pays only its share of a copy.
            if others_share is None:
                others_share = 1 - 1 / _sharers(ticket, holder, caches)
            # Behind a queue, a copy pays only where there is time to spare. Elsewhere it pushes out another prefix.
            copy_weight = weight if 2 * forecast.requests < holder.requests else PREFILL_WEIGHT
            cost_s -= copy_weight * others_share * (forecast.work - holder.work) * forecast.work_s
        cache = cache_of[forecast.endpoint]
        cache = cache.offload or cache  # What only the GPU evicts is not lost.
        new_bytes = size_bytes - forecast.cached_bytes
        capacity_bytes = cache.capacity_bytes * cache.capacity_scale
        wanted_bytes = new_bytes + HEADROOM * capacity_bytes
        eviction_s = 0.0
        evicted_age_s = inf
        if cache.size + wanted_bytes > capacity_bytes:
            lost_share, evicted_age_s = reuse.victims(cache, wanted_bytes, capacity_bytes, now_s)
            eviction_s = forecast.work_s * lost_share * new_bytes / bytes_per_token
            cost_s += EVICTION_WEIGHT * eviction_s
        prices.append(Price(cost_s, random(), forecast, eviction_s, evicted_age_s))
    prices.sort()
    return prices


def _sharers(ticket: Ticket, holder: Forecast, caches: CacheView) -> int:
    """How many running requests use all that the holder has of the prompt, or else 1."""
    held, _ = caches.of[holder.endpoint].match(ticket.blocks)
    last_block = ticket.blocks[held - 1 : held]
    return sum(attempt.ticket.blocks[held - 1 : held] == last_block for attempt in holder.endpoint.attempts) or 1
