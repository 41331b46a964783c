"""Who holds each block of a large pool's index, so that a pick need not ask every endpoint.

No call does work in proportion to the whole index. Caches are entered and struck off a few at a time, as prompts come.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from operator import itemgetter

from routing.kv_cache.prefix_cache import PrefixCache
from routing.model.views import EndpointView

# A dict copies itself whole as it grows, and again as keys come and go: 50 ms for a million. So there are many.
_SHARD_BITS = 0xFF
BLOCKS_A_STEP = 2000


class Holders:
    def __init__(self) -> None:
        self._masks: list[dict[int, int]] = [{} for _ in range(_SHARD_BITS + 1)]  # Block to its holders' bits.
        self._bit_of: dict[PrefixCache, int] = {}
        self._endpoint_of: dict[int, EndpointView] = {}  # By bit. It has one that has left until that is struck off.
        self._to_enter: dict[PrefixCache, EndpointView] = {}
        self._to_strike_off: dict[int, PrefixCache] = {}  # By bit.
        self._departed_bits = 0

    def add(self, endpoint: EndpointView, cache: PrefixCache) -> None:
        if cache.blocks:
            self._to_enter[cache] = endpoint
        else:
            self._enter(endpoint, cache)

    def remove(self, cache: PrefixCache) -> None:
        """The cache is ours from now on."""
        if not self._to_enter.pop(cache, None):
            bit = self._bit_of.pop(cache)
            self._to_strike_off[bit] = cache
            self._departed_bits |= bit
            if not cache.blocks:
                self._strike_off(bit)

    def hold(self, cache: PrefixCache, blocks: list[int]) -> None:
        if bit := self._bit_of.get(cache):
            shards = self._masks
            for block in blocks:
                masks = shards[block & _SHARD_BITS]
                masks[block] = masks[block] | bit if block in masks else bit
        if self._to_strike_off:  # Faster than blocks are added, so that what has left cannot pile up.
            self._strike_off(next(iter(self._to_strike_off)), len(blocks) + BLOCKS_A_STEP)

    def drop(self, cache: PrefixCache, blocks: list[int]) -> None:
        if bit := self._bit_of.get(cache):
            self._clear(bit, blocks)

    def best(self, blocks: list[int]) -> Iterator[EndpointView]:
        """The endpoints that hold any of the chain, longest match first."""
        if not self._to_enter:
            return map(itemgetter(1), self._best_entered(blocks))
        cache, endpoint = self._to_enter.popitem()
        self._enter(endpoint, cache)
        asked = [(held, endpoint) for cache, endpoint in self._to_enter.items() if (held := cache.match(blocks)[0])]
        asked.sort(key=itemgetter(0), reverse=True)
        return map(itemgetter(1), heapq.merge(self._best_entered(blocks), asked, key=itemgetter(0), reverse=True))

    def _best_entered(self, blocks: list[int]) -> Iterator[tuple[int, EndpointView]]:
        shards = self._masks
        seen = self._departed_bits
        end = len(blocks)
        # A holder of a block holds all before it, so bisection finds the last block that has a holder not yet seen.
        while end := bisect_left(blocks, True, hi=end, key=lambda b: not shards[b & _SHARD_BITS].get(b, 0) & ~seen):
            last = blocks[end - 1]
            fresh = shards[last & _SHARD_BITS][last] & ~seen
            seen |= fresh
            while fresh:
                bit = fresh & -fresh
                fresh ^= bit
                yield end, self._endpoint_of[bit]

    def _enter(self, endpoint: EndpointView, cache: PrefixCache) -> None:
        bit = next(1 << n for n in count(max(0, len(self._endpoint_of) - 1)) if 1 << n not in self._endpoint_of)
        self._endpoint_of[bit] = endpoint
        self._bit_of[cache] = bit
        self.hold(cache, [block for run in cache.run_from.values() for block in run.blocks])

    def _strike_off(self, bit: int, most_blocks: int = 0) -> None:
        cache = self._to_strike_off[bit]
        while cache.run_from and most_blocks > 0:
            _, run = cache.run_from.popitem()
            cache.idle.pop(run, None)
            self._clear(bit, run.blocks)
            most_blocks -= len(run.blocks)
        if not cache.run_from:
            del self._to_strike_off[bit]
            del self._endpoint_of[bit]
            self._departed_bits ^= bit

    def _clear(self, bit: int, blocks: list[int]) -> None:
        shards = self._masks
        for block in blocks:
            masks = shards[block & _SHARD_BITS]
            if others := masks.pop(block) ^ bit:
                masks[block] = others
