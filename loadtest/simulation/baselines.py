"""Other routers' default policies, by their published formulas, to measure ours against.

Each uses the product's prefix index, sized to the engine's cache. The real routers' indexes remember more than the
cache holds, which under overload can do better, so they also run with an index four times that size.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from loadtest.simulation.gateway import Strategy
from loadtest.workloads.prompts import BYTES_PER_TOKEN
from routing.config.pool import PoolSettings, Queue, Saturation
from routing.config.schema import Duration, Quantity
from routing.model.endpoint import Endpoint, Load
from routing.model.prompt import bytes_in
from routing.model.reservation import Choice, Reservation, Ticket
from routing.policies.interface import LeastRequest, Policy, RoundRobin, cheapest_first
from routing.scheduling.pool import Pool

_NEVER_SCRAPED = Load(0, 0)
_GO_EPP_SCRAPE_S = 0.05
_MIN_MATCH = 0.3  # Of both versions of `cache_aware`.


class _Formula(Policy):
    """Sends each request at once to the endpoint of lowest cost."""

    shortlists = False

    def __init__(self, pool: Pool, index_stretch: float = 1) -> None:
        super().__init__(pool)
        self._index_stretch = index_stretch

    def booked(self, reservation: Reservation) -> None:
        self.pool.index.caches[reservation.endpoint].stretch = self._index_stretch

    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice:
        figures: list[tuple[float, ...]] = [(cost,) for cost in self.costs(ticket, candidates)]
        return cheapest_first(self.pool, candidates, type(self).__name__, ("cost",), figures)

    def costs(self, ticket: Ticket, candidates: list[Endpoint]) -> Sequence[float]:
        raise NotImplementedError

    def match(self, ticket: Ticket, endpoint: Endpoint) -> float:
        """The share of the prompt's blocks that the endpoint holds."""
        held = self.pool.index.held_blocks(endpoint, ticket.blocks)
        return held and bytes_in(held) / bytes_in(len(ticket.blocks))

    def new_tokens(self, ticket: Ticket, endpoint: Endpoint) -> float:
        held = self.pool.index.held_blocks(endpoint, ticket.blocks)
        return max(0, ticket.request.prompt.size_bytes - bytes_in(held)) / BYTES_PER_TOKEN


def _pending_tokens(endpoint: Endpoint) -> float:
    """Uncached tokens of the requests that have given no first token yet."""
    waiting = (reservation for reservation in endpoint.reservations if reservation.first_token_at_s is None)
    return (
        sum(reservation.ticket.request.prompt.size_bytes - reservation.cached_bytes for reservation in waiting)
        / BYTES_PER_TOKEN
    )


def _load(endpoint: Endpoint) -> Load:
    return endpoint.load or _NEVER_SCRAPED


class GoEppBlend(_Formula):
    """Prefix match 3, queue depth 2, free KV cache 2."""

    def costs(self, ticket: Ticket, candidates: list[Endpoint]) -> list[float]:
        queues = [_load(endpoint).queued_requests for endpoint in candidates]
        longest, spread = max(queues), max(queues) - min(queues)
        return [
            -3 * self.match(ticket, endpoint)
            - 2 * ((longest - queue) / spread if spread else 1)
            - 2 * (1 - (_load(endpoint).kv_cache_used_fraction or 0))
            for endpoint, queue in zip(candidates, queues, strict=True)
        ]


class OptimizedBaseline(_Formula):
    """llm-d's: stay with a good match unless its backlog is far longer, then take the fewest tokens to prefill."""

    STICKY_MATCH = 0.8
    MAX_LEAD_TOKENS = 18 * 15_928

    def costs(self, ticket: Ticket, candidates: list[Endpoint]) -> list[float]:
        pending = {endpoint: _pending_tokens(endpoint) for endpoint in candidates}
        kept = {endpoint for endpoint in candidates if self.match(ticket, endpoint) >= self.STICKY_MATCH}
        best_other = min((pending[e] for e in candidates if e not in kept), default=math.inf)
        if not kept or min(pending[e] for e in kept) - best_other > self.MAX_LEAD_TOKENS:
            kept = set(candidates)
        return [pending[e] + self.new_tokens(ticket, e) if e in kept else math.inf for e in candidates]


class LMetric(_Formula):
    """Tokens to prefill, times the size of the batch."""

    def costs(self, ticket: Ticket, candidates: list[Endpoint]) -> list[float]:
        return [(_pending_tokens(e) + self.new_tokens(ticket, e)) * (len(e.reservations) + 1) for e in candidates]


class Dynamo(_Formula):
    """Tokens to prefill, plus the prompt tokens that would be active, with shared ones counted once."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        # For each endpoint: its reservations when last counted, their blocks, and those blocks' bytes.
        self._active: dict[Endpoint, tuple[list[Reservation], set[int], int]] = {}

    def costs(self, ticket: Ticket, candidates: list[Endpoint]) -> list[float]:
        return [_pending_tokens(e) + self.new_tokens(ticket, e) + self._active_tokens(ticket, e) for e in candidates]

    def _active_tokens(self, ticket: Ticket, endpoint: Endpoint) -> float:
        reservations, blocks, size_bytes = self._active.get(endpoint) or ([], set(), 0)
        if reservations != list(endpoint.reservations):
            reservations, blocks, size_bytes = list(endpoint.reservations), set(), 0
            for reservation in reservations:
                size_bytes += _bytes_beyond(blocks, reservation.ticket)
                blocks.update(reservation.ticket.blocks)
            self._active[endpoint] = reservations, blocks, size_bytes
        return (size_bytes + _bytes_beyond(blocks, ticket)) / BYTES_PER_TOKEN


def _bytes_beyond(blocks: set[int], ticket: Ticket) -> int:
    return max(0, ticket.request.prompt.size_bytes - bytes_in(len(blocks.intersection(ticket.blocks))))


class Smg(_Formula):
    """`cache_aware` of version 1.13: follow the deepest match over 30%, unless its holder is overloaded."""

    REQUEST_S = 1024 / 2000  # Over HTTP each request counts as 1,024 tokens, at 2,000 a second.

    def costs(self, ticket: Ticket, candidates: list[Endpoint]) -> list[float]:
        usable = [e for e in candidates if not self._is_overloaded(_load(e))] or candidates
        matches = {endpoint: self.match(ticket, endpoint) for endpoint in usable}
        deepest, mean = max(matches.values()), fmean(len(endpoint.reservations) for endpoint in candidates)
        most = max(1.5 * mean, mean + min(64, max(4, 2 * math.sqrt(mean))))
        holders = [e for e in usable if matches[e] == deepest > _MIN_MATCH and len(e.reservations) <= most]
        kept = set(holders or usable)
        return [self._least_load(e) if e in kept else math.inf for e in candidates]

    @staticmethod
    def _is_overloaded(load: Load) -> bool:
        return load.queued_requests >= 8 or (load.kv_cache_used_fraction or 0) >= 0.8

    def _least_load(self, endpoint: Endpoint) -> float:
        load = _load(endpoint)
        used = min(0.999, load.kv_cache_used_fraction or 0)
        return (load.queued_requests + len(endpoint.unscraped_reservations)) * self.REQUEST_S + 0.15 * used / (1 - used)


class ClassicCacheAware(_Formula):
    """`cache_aware` of vllm-router and of earlier SMG: follow a match over 30%, until the counts are far apart."""

    def costs(self, ticket: Ticket, candidates: list[Endpoint]) -> list[float]:
        counts = [len(endpoint.reservations) for endpoint in candidates]
        matches = [self.match(ticket, endpoint) for endpoint in candidates]
        deepest = max(matches)
        if deepest <= _MIN_MATCH or max(counts) > max(min(counts) + 64, 1.5 * min(counts)):
            return [float(n) for n in counts]
        return [n if match == deepest else math.inf for n, match in zip(counts, matches, strict=True)]


def flow_control(cap: int) -> Strategy:
    """llm-d's: a first-come queue before the blend, which opens below `cap` requests on the mean endpoint."""
    queue = Queue(flow_control=True, saturation=Saturation(concurrent_requests=cap), max_bytes=Quantity(10 * 2**30))
    return Strategy(PoolSettings("simulated", queue=queue, warm_up=Duration(0)), GoEppBlend, _GO_EPP_SCRAPE_S)


_PLAIN = PoolSettings("simulated", warm_up=Duration(0))
BASELINES = {
    "round-robin": Strategy(_PLAIN, RoundRobin),
    "least-request": Strategy(_PLAIN, LeastRequest),
    "go-epp": Strategy(_PLAIN, GoEppBlend, _GO_EPP_SCRAPE_S),
    "llm-d": Strategy(_PLAIN, OptimizedBaseline),
    "lmetric": Strategy(_PLAIN, LMetric),
    "dynamo": Strategy(_PLAIN, Dynamo),
    "smg": Strategy(_PLAIN, Smg),
    "vllm-router": Strategy(_PLAIN, ClassicCacheAware),
}
BASELINES |= {
    f"{name}-large-index": replace(BASELINES[name], policy=partial(formula, index_stretch=4))
    for name, formula in {
        "go-epp": GoEppBlend,
        "llm-d": OptimizedBaseline,
        "smg": Smg,
        "vllm-router": ClassicCacheAware,
    }.items()
}
# Flow control is judged by whichever of these caps does best on the workload.
FLOW_CONTROL = {f"flow-control-{cap}": flow_control(cap) for cap in (2, 3, 5, 8, 12, 20, 32, 64, 132)}
