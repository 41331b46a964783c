"""Which endpoint probably holds which prompt prefix.

Each endpoint's cache is modelled as the engine runs it: least recently used first, and a prompt's tail before its
head. So an endpoint that holds a block holds every block before it, and a chain can be searched by bisection.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from routing.endpoint import Endpoint
from routing.prompt import blocks_in, bytes_in

MAX_BLOCKS = 1_000_000  # In a pool, shared equally among its endpoints.
DEFAULT_CAPACITY_BYTES = 2_000_000  # Until the engine reports its size: about 500,000 tokens.


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive blocks of one prompt that were last used together."""

    start: int
    blocks: list[int]
    used_at_s: float

    @property
    def size_bytes(self) -> int:
        return bytes_in(self.start + len(self.blocks)) - bytes_in(self.start)


class Cache:
    def __init__(self, bit: int) -> None:
        self.bit = bit
        self.capacity_bytes = DEFAULT_CAPACITY_BYTES
        self.size_bytes = 0
        self.runs: OrderedDict[Run, None] = OrderedDict()  # Next to be evicted first.
        self.run_of: dict[int, Run] = {}


class PrefixIndex:
    def __init__(self) -> None:
        self.caches: dict[Endpoint, Cache] = {}
        self._endpoint_of: dict[int, Endpoint] = {}
        self._holders: dict[int, int] = {}  # Block hash to a mask of `Cache.bit`.

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, endpoint: Endpoint) -> None:
        bit = next(1 << n for n in count(max(0, len(self.caches) - 1)) if 1 << n not in self._endpoint_of)
        self._endpoint_of[bit] = endpoint
        self.caches[endpoint] = Cache(bit)

    def remove(self, endpoint: Endpoint) -> None:
        self.forget(endpoint)
        del self._endpoint_of[self.caches.pop(endpoint).bit]

    def forget(self, endpoint: Endpoint) -> None:
        cache = self.caches[endpoint]
        self._shrink(cache, 0)

    def held_blocks(self, endpoint: Endpoint, blocks: list[int]) -> int:
        held = self.caches[endpoint].run_of
        if not blocks or blocks[0] not in held:
            return 0
        return bisect_left(blocks, True, key=lambda block: block not in held)

    def best_holders(self, blocks: list[int]) -> Iterator[Endpoint]:
        """The endpoints that hold any of the chain, longest match first."""
        seen, end = 0, len(blocks)
        holders = self._holders
        while end := bisect_left(blocks, True, hi=end, key=lambda block: not holders.get(block, 0) & ~seen):
            fresh = holders[blocks[end - 1]] & ~seen
            seen |= fresh
            while fresh:
                bit = fresh & -fresh
                fresh ^= bit
                yield self._endpoint_of[bit]

    def touch(self, endpoint: Endpoint, blocks: list[int], now_s: float) -> None:
        """The endpoint has just used this prompt."""
        cache = self.caches[endpoint]
        if not blocks:
            return
        held = self._take_from_runs(cache, blocks)
        holders, bit = self._holders, cache.bit
        for block in blocks[held:]:
            holders[block] = holders[block] | bit if block in holders else bit
        run = Run(0, blocks.copy(), now_s)
        cache.runs[run] = None
        cache.run_of.update(dict.fromkeys(blocks, run))
        cache.size_bytes += bytes_in(len(blocks)) - bytes_in(held)
        self._shrink(cache, cache.capacity_bytes)

    @staticmethod
    def _take_from_runs(cache: Cache, blocks: list[int]) -> int:
        """Takes the chain's blocks out of the runs that have them, and says how many there were."""
        at = 0
        while at < len(blocks) and (run := cache.run_of.get(blocks[at])):
            shared = bisect_left(blocks, True, lo=at, key=lambda block: cache.run_of.get(block) is not run) - at
            del run.blocks[:shared]
            at = run.start = at + shared
            if not run.blocks:
                del cache.runs[run]
        return at

    def _shrink(self, cache: Cache, capacity_bytes: int) -> None:
        max_blocks = MAX_BLOCKS // len(self.caches)
        while cache.size_bytes > capacity_bytes or len(cache.run_of) > max_blocks:
            run = next(iter(cache.runs))
            end = run.start + len(run.blocks)
            fits = blocks_in(max(0, bytes_in(end) - (cache.size_bytes - capacity_bytes)))
            keep = max(run.start, min(fits, end, end - (len(cache.run_of) - max_blocks)))
            for block in run.blocks[keep - run.start :]:
                del cache.run_of[block]
                if others := self._holders.pop(block) ^ cache.bit:
                    self._holders[block] = others
            del run.blocks[keep - run.start :]
            cache.size_bytes -= bytes_in(end) - bytes_in(keep)
            if not run.blocks:
                del cache.runs[run]
