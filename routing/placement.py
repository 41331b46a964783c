"""Where one request can go right now: subset, pin, split, health, room, and then the algorithm."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from routing.address import canonical
from routing.callers import StickyDraw
from routing.endpoint import Endpoint
from routing.hashing import HashRings
from routing.lease import Choice, Lease, Ticket
from routing.request import Reason, Refusal
from routing.roles import selected
from routing.saturation import is_saturated
from routing.scored import Memory, blend
from routing.scored_signals import Signals
from routing.settings import Split
from routing.wait_queue import Wait

if TYPE_CHECKING:
    from routing.pool import Pool

SHORTLIST_HOLDERS = 8
SHORTLIST_SAMPLE = 24
# A key keeps its endpoint up to this many requests above the load bound, or a quiet pool would spill at the second.
HASH_HEADROOM_REQUESTS = 8
HASH_FALLBACKS = 3


class Side:
    """The endpoints with one value of the split's label, or the whole pool."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        self.endpoints = endpoints
        self.members = set(endpoints)
        self.rings = HashRings(endpoints)
        self._leases = [endpoint.leases for endpoint in endpoints]

    def mean_leases(self) -> float:
        return sum(map(len, self._leases)) / len(self._leases)


class Placement:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self.draw = StickyDraw("split:", pool.rng)
        self.split: Split | None = None
        self.sides: dict[str | None, Side] = {}
        self._everyone = Side([])  # That answers requests.
        self._prefillers = Side([])
        self._prefill_memory = Memory()

    def regroup(self, split: Split | None) -> None:
        self.split = split
        traffic, members = self._pool.settings.traffic, self._pool.endpoints.values()
        self._prefillers = Side(selected(members, traffic.prefill.selector) if traffic.prefill else [])
        endpoints = selected(members, traffic.answering)
        if endpoints != self._everyone.endpoints:
            self._everyone = Side(endpoints)
        groups: dict[str | None, list[Endpoint]] = {}
        for endpoint in endpoints if split else ():
            groups.setdefault(self.side_of(endpoint), []).append(endpoint)
        self.sides = {
            name: side if (side := self.sides.get(name)) and side.endpoints == members else Side(members)
            for name, members in groups.items()
        }

    def side_of(self, endpoint: Endpoint) -> str | None:
        return endpoint.spec.labels.get(self.split.label, "") if self.split else None

    def place(self, ticket: Ticket, may_hold: bool) -> Choice | Wait | Refusal:
        pool, now_s = self._pool, self._pool.clock()
        if not self._everyone.endpoints:
            return Wait.EMPTY_POOL
        if pool.settings.queue.flow_control and not pool.draining and is_saturated(pool):
            return Wait.SATURATED
        ticket.narrowed = [("", self._everyone.endpoints)]
        subset = ticket.request.subset

        def in_subset(endpoint: Endpoint) -> bool:
            return subset is None or endpoint.address in subset or endpoint.host in subset

        pinned = self._pinned(ticket)
        if pinned and in_subset(pinned.ranked[0]):
            ticket.side = self.side_of(pinned.ranked[0])
            return pinned if self._has_slot(pinned.ranked[0]) else Wait.SLOT
        side = self._side(ticket, self.split, in_subset, now_s) if self.split else self._everyone
        if side is None:
            return Refusal(Reason.NO_ENDPOINTS, f"No side of pool {pool.name}'s split has both weight and endpoints.")
        candidates = side.endpoints
        if self.split:
            ticket.narrowed.append(("on another side of the split", candidates))
        if subset is not None and not (candidates := _keep(ticket, candidates, in_subset, "outside the subset")):
            return Refusal(Reason.NO_ENDPOINTS, f"No endpoint of pool {pool.name} is in the proxy's subset.")
        if pool.troubled:
            candidates = _prefer(ticket, candidates, lambda e: e.health.accepts(now_s), "set aside for failing")
        if pool.settings.limits.max_concurrent_requests and not (
            candidates := _keep(ticket, candidates, self._has_slot, "at maxConcurrentRequests")
        ):
            return Wait.SLOT
        if ticket.hash_key is not None:
            return self._hashed(ticket.hash_key, side, candidates)
        if pool.troubled:
            candidates = _prefer(
                ticket, candidates, lambda e: e.health.busy_until_s <= now_s, "answered that it is busy"
            )
        if now_s < pool.last_joined_at_s + pool.settings.warm_up:
            candidates = self._spare_the_new(ticket, candidates, now_s)
        if pool.policy.shortlists and len(candidates) > SHORTLIST_HOLDERS + SHORTLIST_SAMPLE:
            candidates = self._shortlist(ticket, side, candidates)
            ticket.narrowed.append(("not in the sample of a large pool", candidates))
        return pool.policy.choose(ticket, candidates, may_hold) or Wait.CHOICE

    def place_prefill(self, ticket: Ticket, decoder: Endpoint) -> Choice | None:
        """With None, the decoder computes the prompt itself."""
        pool, prefill, candidates = self._pool, self._pool.settings.traffic.prefill, self._prefillers.endpoints
        if not prefill or not ticket.request.body_bytes:
            return None
        alone = Signals(pool, ticket, [decoder])
        if alone.prompt_tokens < prefill.min_prompt_tokens or alone.uncached_tokens[0] < prefill.min_uncached_tokens:
            return None
        if (subset := ticket.request.subset) is not None:
            candidates = [e for e in candidates if e.address in subset or e.host in subset]
        if pool.troubled:
            candidates = [e for e in candidates if e.health.accepts(pool.clock())]
        if self.split:  # Another revision's KV cache may not fit this one's engine.
            candidates = [e for e in candidates if e.spec.labels.get(self.split.label) in (ticket.side, None)]
        if len(candidates) > SHORTLIST_HOLDERS + SHORTLIST_SAMPLE:
            candidates = self._shortlist(ticket, self._prefillers, candidates)
        return (
            blend(Signals(pool, ticket, candidates), prefill.scored, self._prefill_memory, []) if candidates else None
        )

    def offer(self, lease: Lease, count: int) -> Sequence[Endpoint]:
        """What the proxy may try, in order. When a side of the split runs out, the others that have weight follow."""
        ranked, ticket = lease.choice.ranked[:count], lease.ticket
        if len(ranked) == count or not self.split or ticket.request.subset is not None or self._pinned(ticket):
            return ranked
        others = [name for name, weight in self.split.weights.items() if weight and name != ticket.side]
        spares = (e for name in others if name in self.sides for e in self.sides[name].endpoints)
        usable = (e for e in spares if not e.health.set_aside and self._has_slot(e))
        return [*ranked, *islice(usable, count - len(ranked))]

    def _has_slot(self, endpoint: Endpoint) -> bool:
        limit = self._pool.settings.limits.max_concurrent_requests
        return limit is None or len(endpoint.leases) < limit

    def _pinned(self, ticket: Ticket) -> Choice | None:
        pool, request = self._pool, ticket.request
        if override := pool.settings.traffic.endpoint_override:
            for header in override.headers:
                endpoint = pool.endpoints.get(canonical(request.headers.get(header.name.lower(), "")))
                if endpoint and not endpoint.health.set_aside:
                    return Choice([endpoint], "endpointOverride")
        # No other endpoint has the stored response, so neither weights nor health can overrule this.
        if request.previous_response_id and (issuer := pool.issuer_of(request.previous_response_id)):
            return Choice([issuer], "previous_response_id")
        return None

    def _side(self, ticket: Ticket, split: Split, in_subset: Callable[[Endpoint], bool], now_s: float) -> Side | None:
        def has(name: str, test: Callable[[Endpoint], bool]) -> bool:
            return name in self.sides and any(map(test, self.sides[name].endpoints))

        def working(endpoint: Endpoint) -> bool:
            return in_subset(endpoint) and endpoint.health.accepts(now_s)

        # A waiting request keeps its draw, or it would drift to whichever side has room first.
        name = ticket.side
        if name is None or not split.weights.get(name):
            name = self.draw.choose(ticket, split.weights)
        if name is not None and not has(name, working):
            # Failing endpoints are still better than none.
            for test in working, in_subset:
                if weights := {other: w for other, w in split.weights.items() if w and has(other, test)}:
                    break
            if name not in weights:
                ticket.side_was_empty = True
                name = self.draw.choose(ticket, weights)
        ticket.side = name
        return None if name is None else self.sides[name]

    def _hashed(self, key: str, side: Side, candidates: list[Endpoint]) -> Choice:
        walk = side.rings.walk(key)
        if len(candidates) < len(side.endpoints):
            walk = filter(set(candidates).__contains__, walk)
        ranked = list(islice(walk, HASH_FALLBACKS))
        hashing = self._pool.settings.traffic.consistent_hash
        if hashing and len(ranked[0].leases) >= HASH_HEADROOM_REQUESTS:
            bound = hashing.load_factor * side.mean_leases() + HASH_HEADROOM_REQUESTS
            if len(ranked[0].leases) >= bound:
                everyone = ranked + list(walk)
                ranked = [e for e in everyone if len(e.leases) < bound][:HASH_FALLBACKS] or ranked
                return Choice(ranked, "ConsistentHash, spilled", ("requests",), [(len(e.leases),) for e in ranked])
        return Choice(ranked, "ConsistentHash")

    def _spare_the_new(self, ticket: Ticket, candidates: list[Endpoint], now_s: float) -> list[Endpoint]:
        """A new endpoint's load may rise, over the warm-up, to that of the mean warm one."""
        warm_up_s = self._pool.settings.warm_up
        warm = [len(e.leases) for e in candidates if now_s - e.joined_at_s >= warm_up_s]
        if not warm:
            return candidates
        leases_per_s = sum(warm) / len(warm) / warm_up_s

        def has_room(endpoint: Endpoint) -> bool:
            age_s = now_s - endpoint.joined_at_s
            return age_s >= warm_up_s or len(endpoint.leases) <= age_s * leases_per_s

        return _keep(ticket, candidates, has_room, "warming up")

    def _shortlist(self, ticket: Ticket, side: Side, candidates: list[Endpoint]) -> list[Endpoint]:
        eligible = side.members if len(candidates) == len(side.endpoints) else set(candidates)
        holders = filter(eligible.__contains__, self._pool.index.best_holders(ticket.blocks))
        sample = self._pool.rng.choices(candidates, k=SHORTLIST_SAMPLE)
        return list(dict.fromkeys([*islice(holders, SHORTLIST_HOLDERS), *sample]))


def _keep(ticket: Ticket, candidates: list[Endpoint], test: Callable[[Endpoint], bool], why_not: str) -> list[Endpoint]:
    kept = list(filter(test, candidates))
    if 0 < len(kept) < len(candidates):
        ticket.narrowed.append((why_not, kept))
    return kept


def _prefer(
    ticket: Ticket, candidates: list[Endpoint], test: Callable[[Endpoint], bool], why_not: str
) -> list[Endpoint]:
    """Like `_keep`, but never leaves none."""
    return _keep(ticket, candidates, test, why_not) or candidates
