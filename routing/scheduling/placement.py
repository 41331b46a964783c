"""Where one request can go right now: pin, split, subset, health, room, and then the algorithm."""

import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from routing.admission.wait_queue import Wait
from routing.config.pool import Split
from routing.config.roles import selected
from routing.model.address import canonical
from routing.model.endpoint import Endpoint
from routing.model.request import Reason, Refusal
from routing.model.reservation import Choice, Reservation, Ticket
from routing.policies.interface import LeastRequest
from routing.scheduling.callers import StickyDraw
from routing.scheduling.side import Side

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

Test = Callable[[Endpoint], bool]

log = logging.getLogger(__name__)


class Placement:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self.draw = StickyDraw("split:", pool.rng)
        self.split: Split | None = None
        self.sides: dict[str | None, Side] = {}
        self.in_service: list[Endpoint] = []  # Those that answer requests, on a side with weight.
        self.answering = Side([])  # All but those that only prefill, or that the selector leaves out.

    def regroup(self, split: Split | None) -> None:
        """A side that has not changed is kept, with the hash rings that it has built."""
        self.split = split
        endpoints = selected(self._pool.endpoints.values(), self._pool.settings.traffic.answering)
        if endpoints != self.answering.endpoints:
            self.answering = Side(endpoints)
        groups: dict[str | None, list[Endpoint]] = {}
        for endpoint in endpoints if split else ():
            groups.setdefault(self.side_of(endpoint), []).append(endpoint)
        self.sides = {
            name: side if (side := self.sides.get(name)) and side.endpoints == members else Side(members)
            for name, members in groups.items()
        }
        self.in_service = [e for e in endpoints if not split or split.weights.get(self.side_of(e) or "")]

    def side_of(self, endpoint: Endpoint) -> str | None:
        return endpoint.spec.labels.get(self.split.label, "") if self.split else None

    def place(self, ticket: Ticket, may_hold: bool) -> Choice | Wait | Refusal:
        pool, request, now_s = self._pool, ticket.request, self._pool.clock()
        limited = pool.settings.limits.max_concurrent_requests and not request.bodyless
        ticket.narrowed = [("", self.answering.endpoints)]
        if pinned := self.pinned(ticket):
            ticket.side = self.side_of(pinned.ranked[0])
            return Wait.SLOT if limited and not self.has_slot(pinned.ranked[0]) else pinned
        if not self.in_service:
            return Wait.EMPTY_POOL
        ticket.side = self._side_for(ticket, self.split, now_s) if self.split else None
        side = self.answering if ticket.side is None else self.sides[ticket.side]
        candidates = self.in_service if ticket.side is None else side.endpoints
        if self.split:
            ticket.narrowed.append(("on another side of the split", candidates))
        if request.subset is not None:
            candidates = _keep(ticket, candidates, ticket.in_subset, "outside the subset")
        if not candidates:
            return Refusal(Reason.NO_ENDPOINTS, f"No endpoint that serves pool {pool.name} is in the proxy's subset.")
        if pool.troubled:
            candidates = _prefer(ticket, candidates, lambda e: e.health.accepts(now_s), "set aside for failing")
        if pool.not_found and (lacking := pool.not_found.lacking(ticket, now_s)):
            candidates = _prefer(ticket, candidates, lambda e: e.address not in lacking, "answered 404 for this model")
        if limited and not (candidates := _keep(ticket, candidates, self.has_slot, "at maxConcurrentRequests")):
            return Wait.SLOT
        if ticket.hash_key is not None and (hashing := pool.settings.traffic.consistent_hash):
            return side.hashed(ticket.hash_key, candidates, hashing.load_factor)
        return self._ask_policy(ticket, side, candidates, may_hold and request.may_be_held, now_s)

    def spares(self, reservation: Reservation) -> Iterator[Endpoint]:
        """What a proxy may try after those offered: the rest of its side, and then the other sides that have weight.

        An endpoint that was merely passed over, say for being busy, is better than failing on a dead one.
        """
        if self.pinned(ticket := reservation.ticket):
            return
        tied_to_side = reservation.prefill and self.side_of(
            reservation.prefill.endpoint
        )  # Its KV cache may not fit another.
        for own_side in (True,) if tied_to_side else (True, False):
            for endpoint in self.in_service:
                is_spare = (self.side_of(endpoint) == ticket.side) is own_side and endpoint not in reservation.offered
                works = not endpoint.health.ejected and self.has_slot(endpoint)
                if is_spare and works and ticket.in_subset(endpoint):
                    yield endpoint

    def has_slot(self, endpoint: Endpoint) -> bool:
        limit = self._pool.settings.limits.max_concurrent_requests
        return limit is None or len(endpoint.reservations) < limit

    def pinned(self, ticket: Ticket) -> Choice | None:
        pool, request = self._pool, ticket.request
        if override := pool.settings.traffic.endpoint_override:
            for header in override.headers:
                endpoint = pool.endpoints.get(canonical(request.headers.get(header.name.lower(), "")))
                if endpoint and not endpoint.health.ejected and ticket.in_subset(endpoint):
                    return Choice([endpoint], "endpointOverride")
        # No other endpoint has the stored response, so neither weights nor health can overrule this.
        issuer = pool.issuer_of(request.previous_response_id) if request.previous_response_id else None
        return Choice([issuer], "previous_response_id") if issuer and ticket.in_subset(issuer) else None

    def _side_for(self, ticket: Ticket, split: Split, now_s: float) -> str | None:
        """None if no side with weight has an endpoint in the subset."""

        def has(name: str, test: Test) -> bool:
            return name in self.sides and any(map(test, self.sides[name].endpoints))

        def working(endpoint: Endpoint) -> bool:
            return ticket.in_subset(endpoint) and endpoint.health.accepts(now_s)

        # A waiting request keeps its draw, or it would drift to whichever side has room first.
        name = ticket.side
        if name is None or not split.weights.get(name):
            name = self.draw.choose(ticket, split.weights)
        if name is None or has(name, working):
            return name
        # Failing endpoints are still better than none.
        for test in working, ticket.in_subset:
            if weights := {other: weight for other, weight in split.weights.items() if weight and has(other, test)}:
                break
        if name in weights:
            return name
        ticket.side_was_empty = True
        return self.draw.choose(ticket, weights)

    def _ask_policy(
        self, ticket: Ticket, side: Side, candidates: list[Endpoint], may_hold: bool, now_s: float
    ) -> Choice | Wait | Refusal:
        pool = self._pool
        if pool.troubled:
            candidates = _prefer(ticket, candidates, lambda e: not e.health.is_busy(now_s), "answered that it is busy")
        if now_s < pool.last_joined_at_s + pool.settings.warm_up:
            candidates = _spare_the_new(ticket, candidates, pool.settings.warm_up, now_s)
        if pool.policy.shortlists and (sample := side.shortlist(pool, ticket, candidates)) is not candidates:
            ticket.narrowed.append(("not in the sample of a large pool", candidates := sample))
        try:
            return pool.policy.choose(ticket, candidates, may_hold) or Wait.CHOICE
        except Exception:  # It would otherwise fail whichever request next stirs the queue, again and again.
            log.exception("The policy of pool %s failed, so a request goes by load alone", pool.name)
            return LeastRequest(pool).choose(ticket, candidates, may_hold=False)


def _spare_the_new(ticket: Ticket, candidates: list[Endpoint], warm_up_s: float, now_s: float) -> list[Endpoint]:
    """A new endpoint's load may rise, over the warm-up, to that of the mean warm one."""
    warm = [len(e.reservations) for e in candidates if now_s - e.joined_at_s >= warm_up_s]
    if not warm:
        return candidates
    reservations_per_s = sum(warm) / len(warm) / warm_up_s

    def has_room(endpoint: Endpoint) -> bool:
        age_s = now_s - endpoint.joined_at_s
        return age_s >= warm_up_s or len(endpoint.reservations) <= age_s * reservations_per_s

    return _keep(ticket, candidates, has_room, "warming up")


def _keep(ticket: Ticket, candidates: list[Endpoint], test: Test, why_not: str) -> list[Endpoint]:
    kept = list(filter(test, candidates))
    if 0 < len(kept) < len(candidates):
        ticket.narrowed.append((why_not, kept))
    return kept


def _prefer(ticket: Ticket, candidates: list[Endpoint], test: Test, why_not: str) -> list[Endpoint]:
    """Like `_keep`, but never leaves none."""
    return _keep(ticket, candidates, test, why_not) or candidates
