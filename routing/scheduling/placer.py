"""Where one request can go right now: its pin, or else its side, the eligible endpoints there, and their ranking."""

import logging
from collections.abc import Callable, Iterator, Sequence

from routing.affinity.affinities import Affinities
from routing.config.pool import Split
from routing.model.address import canonical
from routing.model.endpoint import Endpoint, rank_from
from routing.model.outcome import Reason, Refusal
from routing.model.placement import Choice, Hold, Narrowing, Placement, Wait
from routing.model.request import Ticket
from routing.model.views import EndpointView
from routing.policies.interface import Policy, PoolView, Query
from routing.policies.simple import LeastRequest
from routing.scheduling.eligibility import Eligibility, in_subset
from routing.scheduling.group import SHORTLIST_SIZE, Group
from routing.scheduling.members import Members

_ISSUER_IS_DRAINED = Refusal(
    Reason.NO_ENDPOINTS, "The endpoint that stored the previous response is drained.", retry_after_s=10
)

log = logging.getLogger(__name__)


class Placer:
    """It changes nothing but the policies' own state, and is made anew whenever the pool's settings change."""

    def __init__(
        self,
        pool: PoolView,
        members: Members,
        eligibility: Eligibility,
        affinities: Affinities,
        policy: Policy,
    ) -> None:
        self._pool = pool
        self._traffic = pool.settings.traffic
        self._members = members
        self._eligibility = eligibility
        self._affinities = affinities
        self._policy = policy

    def place(self, ticket: Ticket, earlier: Placement, may_hold: bool, waited_s: float, is_first: bool) -> Placement:
        """`earlier` is the last answer for a request that waits."""
        members = self._members
        if pinned := self.pinned(ticket):
            if len(pinned.ranked) > 1:  # It names a server, and the policy knows which rank has the prompt.
                best = self._ask_policy(Query(ticket, pinned.ranked, members.side_of(pinned.ranked[0]), False, None))
                pinned = Choice((best if isinstance(best, Choice) else pinned).ranked[:1], pinned.by)
            endpoint = pinned.ranked[0]
            if endpoint in members.drained and not ticket.request.bodyless:
                return Placement(_ISSUER_IS_DRAINED)
            has_room = ticket.request.bodyless or self._eligibility.has_slot(endpoint)
            return Placement(pinned if has_room else Wait.SLOT, members.side_of(endpoint), hold=earlier.hold)
        if not members.in_service:
            return Placement(Wait.EMPTY_POOL, earlier.side, earlier.side_was_empty, hold=earlier.hold)
        side = None
        side_was_empty = earlier.side_was_empty
        group = members.answering
        candidates = members.in_service
        narrowed: list[Narrowing] = []
        if members.drained:
            narrowed.append(Narrowing("drained", members.answering.endpoints, members.undrained))
        if members.split:
            drawn = self._drawn_side(ticket, earlier.side, members.split)
            side = self._serving_side(ticket, drawn, members.split)
            side_was_empty |= side != drawn
            if side is not None:
                group = members.sides[side]
                candidates = group.endpoints
            narrowed.append(Narrowing("on another side of the split", members.undrained, candidates))
        eligible = self._eligibility.narrow(ticket, candidates, narrowed)
        result: Choice | Hold | Wait | Refusal
        if not isinstance(eligible, list):
            result = eligible
        elif ticket.hash_key is not None and (hashing := self._traffic.consistent_hash):
            result = group.hashed(ticket.hash_key, eligible, hashing.load_factor)
        else:
            shortlist = self._shortlist(ticket, group, eligible) if self._policy.shortlists else eligible
            if shortlist is not eligible:
                narrowed.append(Narrowing("not in the sample of a large pool", eligible, shortlist))
            result = self._ask_policy(Query(ticket, shortlist, side, may_hold, earlier.hold, waited_s, is_first))
        if isinstance(result, Hold):
            return Placement(Wait.CHOICE, side, side_was_empty, narrowed, result)
        return Placement(result, side, side_was_empty, narrowed, earlier.hold)

    def pinned(self, ticket: Ticket) -> Choice | None:
        """The endpoints that the request is tied to. They all have one address."""
        request = ticket.request
        members = self._members
        for header in self._traffic.endpoint_override.headers if self._traffic.endpoint_override else ():
            address, _, rank = request.headers.get(header.name.lower(), "").partition("#")
            named = [e for e in members.at(canonical(address), rank_from(rank)) if e not in members.drained]
            if fit := [e for e in named if e in members.answering and not e.health.ejected and in_subset(request, e)]:
                return Choice(fit, "endpointOverride")
        # No other endpoint has the stored response, so neither weights nor health can overrule this.
        stored = self._affinities.responses.find(request.previous_response_id)
        if not stored or not (ranks := members.at(stored.address)) or not in_subset(request, ranks[0]):
            return None
        # Any rank behind the port can continue it, but only the issuer has it cached.
        ranks = [endpoint for endpoint in ranks if not endpoint.health.ejected] or ranks
        return Choice([endpoint for endpoint in ranks if endpoint.rank == stored.rank] or ranks, "previous_response_id")

    def spares(self, ticket: Ticket, side: str | None, helpers: Sequence[EndpointView]) -> Iterator[Endpoint]:
        """What a proxy may try once the ranking runs out: the request's own side, and then the others with weight."""
        if self.pinned(ticket):
            return
        side_of = self._members.side_of
        usable = self._eligibility.usable(ticket, self._members.in_service)
        yield from (endpoint for endpoint in usable if side_of(endpoint) == side)
        if not any(map(side_of, helpers)):  # What a prefiller or an encoder computes may not fit another side.
            yield from (endpoint for endpoint in usable if side_of(endpoint) != side)

    def _drawn_side(self, ticket: Ticket, earlier: str | None, split: Split) -> str | None:
        # A waiting request keeps its draw, or it would drift to whichever side has room first.
        if earlier is not None and split.weights.get(earlier):
            return earlier
        return self._affinities.sides.choose(ticket.caller_key, ticket.request.prompt, split.weights)

    def _serving_side(self, ticket: Ticket, drawn: str | None, split: Split) -> str | None:
        """The drawn side if it can serve, or else another. None if the subset leaves no side with weight."""
        sides = self._members.sides

        def has(side: str | None, test: Callable[[Endpoint], bool]) -> bool:
            return side in sides and any(map(test, sides[side].endpoints))

        def is_reachable(endpoint: Endpoint) -> bool:
            return in_subset(ticket.request, endpoint)

        def is_working(endpoint: Endpoint) -> bool:
            return is_reachable(endpoint) and self._eligibility.can_serve(endpoint, ticket)

        if has(drawn, is_working):
            return drawn
        for test in is_working, is_reachable:  # Failing endpoints are still better than none.
            if weights := {side: weight for side, weight in split.weights.items() if weight and has(side, test)}:
                break
        if drawn in weights:
            return drawn
        return self._affinities.sides.choose(ticket.caller_key, ticket.request.prompt, weights)

    def _shortlist(self, ticket: Ticket, group: Group, candidates: list[Endpoint]) -> Sequence[EndpointView]:
        if len(candidates) <= SHORTLIST_SIZE:
            return candidates
        return group.shortlist(candidates, self._pool.cache.best_holders_in_any_tier(ticket.blocks), self._pool.rng)

    def _ask_policy(self, query: Query) -> Choice | Hold | Refusal:
        try:
            answer = self._policy.choose(query)
            is_choice = isinstance(answer, Choice) and answer.ranked[0] in query.candidates
            if not (is_choice or isinstance(answer, Refusal) or (isinstance(answer, Hold) and query.may_hold)):
                raise TypeError("the answer is neither a ranking of the candidates, a refusal nor an allowed hold")
        except Exception:  # It would otherwise fail whichever request next stirs the queue, again and again.
            log.exception("The policy of pool %s failed, so a request goes by load alone", self._pool.settings.name)
            return LeastRequest(self._pool).choose(query)
        return answer
