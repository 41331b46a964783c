"""Endpoints that a request is placed within: one side of a split, the prefillers, or the whole pool."""

from collections.abc import Iterable, Sequence
from itertools import islice
from random import Random

from routing.affinity.hashing import HashRings
from routing.model.endpoint import Endpoint
from routing.model.placement import Choice
from routing.model.views import EndpointView

SHORTLIST_HOLDERS = 8
SHORTLIST_SAMPLE = 24
SHORTLIST_SIZE = SHORTLIST_HOLDERS + SHORTLIST_SAMPLE
# A key keeps its endpoint up to this many requests above the load bound, or a quiet pool would spill at the second.
HASH_HEADROOM_REQUESTS = 8
HASH_FALLBACKS = 3


class Group:
    """`candidates` are always some of its own endpoints."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        self.endpoints = endpoints
        self._members = set(endpoints)
        self._rings = HashRings(endpoints)
        self._attempts = [endpoint.attempts for endpoint in endpoints]

    def __contains__(self, endpoint: EndpointView) -> bool:
        return endpoint in self._members

    def hashed(self, key: str, candidates: list[Endpoint], load_factor: float) -> Choice:
        """Consistent hashing with bounded loads."""
        has_all = len(candidates) == len(self.endpoints)
        walk = self._rings.walk(key)
        if not has_all:
            walk = filter(set(candidates).__contains__, walk)
        ranked = list(islice(walk, HASH_FALLBACKS))
        if len(ranked[0].attempts) >= HASH_HEADROOM_REQUESTS:
            # The mean is of candidates only, or idle endpoints out of reach would put them all above the bound.
            attempts = self._attempts if has_all else [endpoint.attempts for endpoint in candidates]
            bound = load_factor * sum(map(len, attempts)) / len(attempts) + HASH_HEADROOM_REQUESTS
            if len(ranked[0].attempts) >= bound:
                ranked = [e for e in (*ranked, *walk) if len(e.attempts) < bound][:HASH_FALLBACKS]
                return Choice(ranked, "ConsistentHash, spilled", ("requests",), [(len(e.attempts),) for e in ranked])
        return Choice(ranked, "ConsistentHash")

    def shortlist(
        self, candidates: list[Endpoint], best_holders: Iterable[EndpointView], rng: Random
    ) -> Sequence[EndpointView]:
        """Of many candidates, the prompt's best holders and a random sample."""
        eligible = self._members if len(candidates) == len(self.endpoints) else set(candidates)
        holders = filter(eligible.__contains__, best_holders)
        sample = rng.choices(candidates, k=SHORTLIST_SAMPLE)
        return list(dict.fromkeys([*islice(holders, SHORTLIST_HOLDERS), *sample]))
