"""Chooses the endpoint that computes a prompt for another to answer."""

from typing import TYPE_CHECKING

from routing.config.roles import selected
from routing.model.endpoint import Endpoint
from routing.model.reservation import Choice, Ticket
from routing.policies.scored.policy import Memory, blend
from routing.policies.scored.signals import Signals
from routing.scheduling.side import Side

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool


class Prefillers:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._side = Side([])
        self._memory = Memory()

    def in_service(self) -> list[Endpoint]:
        """Those on a side with weight, or on none."""
        split, endpoints = self._pool.placement.split, self._side.endpoints
        if not split:
            return endpoints
        return [e for e in endpoints if (side := e.spec.labels.get(split.label)) is None or split.weights.get(side)]

    def regroup(self) -> None:
        prefill = self._pool.settings.traffic.prefill
        self._side = Side(selected(self._pool.endpoints.values(), prefill.selector) if prefill else [])

    def choose(self, ticket: Ticket, decoder: Endpoint) -> Choice | None:
        """With None, the decoder computes the prompt itself."""
        pool, prefill, candidates = self._pool, self._pool.settings.traffic.prefill, self._side.endpoints
        if not prefill or not ticket.request.body_bytes:
            return None
        alone = Signals(pool, ticket, [decoder])
        if alone.prompt_tokens < prefill.min_prompt_tokens or alone.uncached_tokens[0] < prefill.min_uncached_tokens:
            return None
        if ticket.request.subset is not None:
            candidates = list(filter(ticket.in_subset, candidates))
        if pool.troubled:
            candidates = [e for e in candidates if e.health.accepts(pool.clock())]
        if pool.settings.limits.max_concurrent_requests:
            candidates = list(filter(pool.placement.has_slot, candidates))
        if split := pool.placement.split:  # Another revision's KV cache may not fit this one's engine.
            candidates = [e for e in candidates if e.spec.labels.get(split.label) in (ticket.side, None)]
        if not (candidates := self._side.shortlist(pool, ticket, candidates)):
            return None
        choice = blend(Signals(pool, ticket, candidates), prefill.scored, self._memory, [])
        return choice if choice and choice.ranked[0] is not decoder else None
