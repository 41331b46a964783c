"""A group of endpoints that a request is placed within: one side of a split, the prefillers, or the whole pool."""

from itertools import islice
from typing import TYPE_CHECKING

from routing.model.endpoint import Endpoint
from routing.model.reservation import Choice, Ticket
from routing.scheduling.hashing import HashRings

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

SHORTLIST_HOLDERS = 8
SHORTLIST_SAMPLE = 24
# A key keeps its endpoint up to this many requests above the load bound, or a quiet pool would spill at the second.
HASH_HEADROOM_REQUESTS = 8
HASH_FALLBACKS = 3


class Side:
    """`candidates` are always some of its own endpoints."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        self.endpoints = endpoints
        self._members = set(endpoints)
        self._rings = HashRings(endpoints)
        self._reservations = [endpoint.reservations for endpoint in endpoints]

    def hashed(self, key: str, candidates: list[Endpoint], load_factor: float) -> Choice:
        walk, has_all = self._rings.walk(key), len(candidates) == len(self.endpoints)
        if not has_all:
            walk = filter(set(candidates).__contains__, walk)
        ranked = list(islice(walk, HASH_FALLBACKS))
        if len(ranked[0].reservations) >= HASH_HEADROOM_REQUESTS:
            # Endpoints that are out of reach would lower the mean until every candidate was above the bound.
            reservations = self._reservations if has_all else [endpoint.reservations for endpoint in candidates]
            bound = load_factor * sum(map(len, reservations)) / len(reservations) + HASH_HEADROOM_REQUESTS
            if len(ranked[0].reservations) >= bound:
                everyone = ranked + list(walk)
                ranked = [e for e in everyone if len(e.reservations) < bound][:HASH_FALLBACKS]
                return Choice(
                    ranked, "ConsistentHash, spilled", ("requests",), [(len(e.reservations),) for e in ranked]
                )
        return Choice(ranked, "ConsistentHash")

    def shortlist(self, pool: "Pool", ticket: Ticket, candidates: list[Endpoint]) -> list[Endpoint]:
        """Of many candidates, the prompt's best holders and a random sample."""
        if len(candidates) <= SHORTLIST_HOLDERS + SHORTLIST_SAMPLE:
            return candidates
        eligible = self._members if len(candidates) == len(self.endpoints) else set(candidates)
        holders = filter(eligible.__contains__, pool.index.best_holders(ticket.blocks))
        sample = pool.rng.choices(candidates, k=SHORTLIST_SAMPLE)
        return list(dict.fromkeys([*islice(holders, SHORTLIST_HOLDERS), *sample]))
