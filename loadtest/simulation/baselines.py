"""Other routers' default policies, by their published formulas, to measure ours against.

Each uses the product's prefix index, sized to the engine's cache. The real routers' indexes remember more than the
cache holds, which under overload can do better, so they also run with an index four times that size.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from loadtest.simulation.gateway import Strategy
from loadtest.workloads.prompts import BYTES_PER_TOKEN
from routing.config.pool import PoolSettings, Queue, Saturation
from routing.config.schema import Duration, Quantity
from routing.model.prompt import bytes_in
from routing.policies.simple import LeastRequest, RoundRobin
from routing.policy import AttemptView, Choice, EndpointView, Load, Policy, PoolView, Query, Ticket

_NEVER_SCRAPED = Load(0, 0)
_GO_EPP_SCRAPE_S = 0.05
_MIN_MATCH = 0.3  # Of both versions of `cache_aware`.


class _Formula(Policy):
    """Sends each request at once to the endpoint of lowest cost."""

    shortlists = False

    def __init__(self, pool: PoolView, capacity_scale: float = 1) -> None:
        super().__init__(pool)
        self.capacity_scale = capacity_scale

    def choose(self, query: Query) -> Choice:
        costs = self.costs(query.ticket, query.candidates)
        return self.cheapest_first(query.candidates, [(cost,) for cost in costs])

    def costs(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> Sequence[float]:
        raise NotImplementedError

    def match(self, ticket: Ticket, endpoint: EndpointView) -> float:
        """The share of the prompt's blocks that the endpoint holds."""
        held_bytes = self.pool.cache.held_bytes(endpoint, ticket.blocks)
        return held_bytes and held_bytes / bytes_in(len(ticket.blocks))

    def new_tokens(self, ticket: Ticket, endpoint: EndpointView) -> float:
        held_bytes = self.pool.cache.held_bytes(endpoint, ticket.blocks)
        return max(0, ticket.request.prompt.size_bytes - held_bytes) / BYTES_PER_TOKEN


def _pending_tokens(endpoint: EndpointView) -> float:
    """Uncached tokens of the requests that have given no first token yet."""
    return endpoint.pending_bytes / BYTES_PER_TOKEN


def _load(endpoint: EndpointView) -> Load:
    return endpoint.load or _NEVER_SCRAPED


class GoEppBlend(_Formula):
    """Prefix match 3, queue depth 2, free KV cache 2."""

    def costs(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> list[float]:
        queues = [_load(endpoint).queued_requests for endpoint in candidates]
        longest = max(queues)
        spread = longest - min(queues)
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

    def costs(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> list[float]:
        pending = {endpoint: _pending_tokens(endpoint) for endpoint in candidates}
        kept = {endpoint for endpoint in candidates if self.match(ticket, endpoint) >= self.STICKY_MATCH}
        best_other = min((pending[e] for e in candidates if e not in kept), default=math.inf)
        if not kept or min(pending[e] for e in kept) - best_other > self.MAX_LEAD_TOKENS:
            kept = set(candidates)
        return [pending[e] + self.new_tokens(ticket, e) if e in kept else math.inf for e in candidates]


class LMetric(_Formula):
    """Tokens to prefill, times the size of the batch."""

    def costs(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> list[float]:
        return [(_pending_tokens(e) + self.new_tokens(ticket, e)) * (len(e.attempts) + 1) for e in candidates]


class _Active(NamedTuple):
    """An endpoint's attempts when they were last counted, their blocks, and those blocks' bytes."""

    attempts: list[AttemptView]
    blocks: set[int]
    size_bytes: int


class Dynamo(_Formula):
    """Tokens to prefill, plus the prompt tokens that would be active, with shared ones counted once."""

    def __init__(self, pool: PoolView) -> None:
        super().__init__(pool)
        self._active: dict[EndpointView, _Active] = {}

    def costs(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> list[float]:
        return [_pending_tokens(e) + self.new_tokens(ticket, e) + self._active_tokens(ticket, e) for e in candidates]

    def _active_tokens(self, ticket: Ticket, endpoint: EndpointView) -> float:
        attempts = list(endpoint.attempts)
        active = self._active.get(endpoint)
        if not active or active.attempts != attempts:
            blocks: set[int] = set()
            size_bytes = 0
            for attempt in attempts:
                size_bytes += _bytes_beyond(blocks, attempt.ticket)
                blocks.update(attempt.ticket.blocks)
            active = self._active[endpoint] = _Active(attempts, blocks, size_bytes)
        return (active.size_bytes + _bytes_beyond(active.blocks, ticket)) / BYTES_PER_TOKEN


def _bytes_beyond(blocks: set[int], ticket: Ticket) -> int:
    return max(0, ticket.request.prompt.size_bytes - bytes_in(len(blocks.intersection(ticket.blocks))))


class Smg(_Formula):
    """`cache_aware` of version 1.13: follow the deepest match over 30%, unless its holder is overloaded."""

    REQUEST_S = 1024 / 2000  # Over HTTP each request counts as 1,024 tokens, at 2,000 a second.

    def costs(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> list[float]:
        usable = [e for e in candidates if not self._is_overloaded(_load(e))] or candidates
        matches = {endpoint: self.match(ticket, endpoint) for endpoint in usable}
        deepest = max(matches.values())
        mean = fmean(len(endpoint.attempts) for endpoint in candidates)
        most = max(1.5 * mean, mean + min(64, max(4, 2 * math.sqrt(mean))))
        holders = [e for e in usable if matches[e] == deepest > _MIN_MATCH and len(e.attempts) <= most]
        kept = set(holders or usable)
        return [self._least_load(e) if e in kept else math.inf for e in candidates]

    @staticmethod
    def _is_overloaded(load: Load) -> bool:
        return load.queued_requests >= 8 or (load.kv_cache_used_fraction or 0) >= 0.8

    def _least_load(self, endpoint: EndpointView) -> float:
        load = _load(endpoint)
        used = min(0.999, load.kv_cache_used_fraction or 0)
        return (load.queued_requests + len(endpoint.unscraped_attempts)) * self.REQUEST_S + 0.15 * used / (1 - used)


class ClassicCacheAware(_Formula):
    """`cache_aware` of vllm-router and of earlier SMG: follow a match over 30%, until the counts are far apart."""

    def costs(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> list[float]:
        counts = [len(endpoint.attempts) for endpoint in candidates]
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
    f"{name}-large-index": replace(BASELINES[name], policy=partial(formula, capacity_scale=4))
    for name, formula in {
        "go-epp": GoEppBlend,
        "llm-d": OptimizedBaseline,
        "smg": Smg,
        "vllm-router": ClassicCacheAware,
    }.items()
}
# Flow control is judged by whichever of these caps does best on the workload.
FLOW_CONTROL = {f"flow-control-{cap}": flow_control(cap) for cap in (2, 3, 5, 8, 12, 20, 32, 64, 132)}
