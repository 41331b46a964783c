"""Choices that a key fixes. They must not change between releases: an upgrade would reshuffle every caller."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from xxhash import xxh3_64_intdigest

from routing.model.endpoint import Endpoint

# Shares differ from even by about 1 / sqrt(RINGS), or 3%, whatever the size of the pool.
RINGS = 1024


def hash_key(key: str) -> int:
    return xxh3_64_intdigest(key.encode(errors="surrogatepass"))


def weighted_choice(weights: Mapping[str, float], draw: int) -> str | None:
    """Weighted rendezvous hashing: a change to one weight moves callers only to or from that name."""
    best = None
    best_score = 0.0
    for name, weight in weights.items():
        uniform = ((xxh3_64_intdigest(name.encode(), draw) >> 12) + 0.5) / 2**52
        if (score := weight / -math.log(uniform)) > best_score:
            best = name
            best_score = score
    return best


class HashRings:
    """Consistent hashing on many rings, with one point an endpoint on each.

    It spreads keys as one ring with that many virtual nodes would, but each ring is built when a key first lands
    on it, so a change to a large pool never stalls the picker.
    """

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._endpoints = endpoints
        self._rings: dict[int, tuple[Sequence[int], list[Endpoint]]] = {}

    def walk(self, key: str) -> Iterator[Endpoint]:
        """Every endpoint, in this key's order of preference."""
        point = hash_key(key)
        points, endpoints = self._rings.get(point % RINGS) or self._build(point % RINGS)
        start = bisect_left(points, point)
        for at in range(start - len(endpoints), start):
            yield endpoints[at]

    def _build(self, ring: int) -> tuple[Sequence[int], list[Endpoint]]:
        at = {xxh3_64_intdigest(endpoint.id.encode(), ring): endpoint for endpoint in self._endpoints}
        points = sorted(at)
        self._rings[ring] = array("Q", points), [at[point] for point in points]
        return self._rings[ring]
