"""Which endpoint probably holds which prompt prefix. Each endpoint's cache is modelled as its engine runs it."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count

from routing.kv_cache.prefix_cache import PrefixCache
from routing.model.endpoint import Endpoint
from routing.model.prompt import bytes_in, could_be_same_text
from routing.model.reservation import Reservation

MAX_BLOCKS = 1_000_000  # In a pool, shared equally among its endpoints.
DEFAULT_CAPACITY_BYTES = 2_000_000  # Until the engine reports its size: about 500,000 tokens.


class Cache(PrefixCache):
    """Sizes are bytes of prompt."""

    def __init__(self, bit: int) -> None:
        super().__init__(bytes_in)
        self.bit = bit
        self.capacity_bytes = DEFAULT_CAPACITY_BYTES
        self.stretch = 1.0  # How much larger than that its hits show it to be.
        self.pins: dict[Reservation, tuple[list[int], int]] = {}


class PrefixIndex:
    def __init__(self) -> None:
        self.caches: dict[Endpoint, Cache] = {}
        self._endpoint_of: dict[int, Endpoint] = {}
        # Block hash to a mask of `Cache.bit`. Only a large pool asks who holds a prompt, so a small one keeps none.
        self._holders: dict[int, int] | None = None

    def __len__(self) -> int:
        return sum(cache.blocks for cache in self.caches.values())

    def add(self, endpoint: Endpoint) -> None:
        bit = next(1 << n for n in count(max(0, len(self.caches) - 1)) if 1 << n not in self._endpoint_of)
        self._endpoint_of[bit] = endpoint
        self.caches[endpoint] = Cache(bit)

    def remove(self, endpoint: Endpoint) -> None:
        self.forget(endpoint)
        del self._endpoint_of[self.caches.pop(endpoint).bit]

    def forget(self, endpoint: Endpoint) -> None:
        cache = self.caches[endpoint]
        while cache.pins:
            _, (blocks, size_bytes) = cache.pins.popitem()
            cache.unpin(blocks, size_bytes, size_bytes)
        self._drop(cache, cache.evict(0))

    def held_blocks(self, endpoint: Endpoint, blocks: list[int]) -> int:
        return self.caches[endpoint].match(blocks)[0]

    def best_holders(self, blocks: list[int]) -> Iterator[Endpoint]:
        """The endpoints that hold any of the chain, longest match first."""
        if (holders := self._holders) is None:
            holders = self._holders = {}
            for cache in self.caches.values():
                for run in cache.run_from.values():
                    self._hold(cache, run.blocks)
        seen, end = 0, len(blocks)
        while end := bisect_left(blocks, True, hi=end, key=lambda block: not holders.get(block, 0) & ~seen):
            fresh = holders[blocks[end - 1]] & ~seen
            seen |= fresh
            while fresh:
                bit = fresh & -fresh
                fresh ^= bit
                yield self._endpoint_of[bit]

    def is_too_long(self, endpoint: Endpoint, prompt_bytes: int) -> bool:
        """Whether a prompt seems larger than the whole cache. The engine would refuse it, and evict nothing."""
        cache = self.caches[endpoint]
        return prompt_bytes > cache.capacity_bytes * max(1, cache.stretch) and endpoint.reports_its_cache

    def pin(self, reservation: Reservation) -> int:
        """The reservation's endpoint starts on its prompt. Says how many bytes of it were cached there."""
        cache, blocks = self.caches[reservation.endpoint], reservation.ticket.blocks
        prompt_bytes = reservation.ticket.request.prompt.size_bytes
        is_full = not cache.idle and cache.blocks >= MAX_BLOCKS // len(self.caches)
        if is_full or self.is_too_long(reservation.endpoint, prompt_bytes):
            return min(prompt_bytes, bytes_in(cache.match(blocks)[0]))
        cache.pins[reservation] = pin = blocks, max(prompt_bytes, bytes_in(len(blocks)))
        return min(prompt_bytes, bytes_in(self._pin(cache, *pin)))

    def unpin(self, reservation: Reservation, now_s: float, reply_bytes: int = 0) -> None:
        """The reply stays in the cache beside the prompt. An endpoint that refused or was passed over has neither."""
        cache = self.caches.get(reservation.endpoint)
        if cache and (pin := cache.pins.pop(reservation, None)):
            computed = reservation.outcome is not None and not reservation.outcome.turned_down
            self._drop(cache, cache.unpin(*pin, pin[1] + reply_bytes if computed else 0, now_s))
            self._shrink(cache)
        elif (
            cache and (outcome := reservation.outcome) and outcome.fulfilled
        ):  # It fitted after all, unless it was cut.
            tokens = outcome.usage.input_tokens
            if not tokens or could_be_same_text(reservation.ticket.request.prompt.size_bytes, tokens):
                self.touch(reservation.endpoint, reservation.ticket.blocks, now_s)

    def touch(self, endpoint: Endpoint, blocks: list[int], now_s: float) -> None:
        """The endpoint has used this prompt, and is done with it."""
        cache, size_bytes = self.caches[endpoint], bytes_in(len(blocks))
        self._pin(cache, blocks, size_bytes)
        cache.unpin(blocks, size_bytes, size_bytes, now_s)
        self._shrink(cache)

    def _pin(self, cache: Cache, blocks: list[int], size_bytes: int) -> int:
        held = cache.pin(blocks, size_bytes)
        self._hold(cache, blocks[held:])
        self._shrink(cache)
        return held

    def _shrink(self, cache: Cache) -> None:
        self._drop(cache, cache.evict(cache.capacity_bytes * cache.stretch, MAX_BLOCKS // len(self.caches)))

    def _hold(self, cache: Cache, blocks: list[int]) -> None:
        if (holders := self._holders) is not None:
            for block in blocks:
                holders[block] = holders[block] | cache.bit if block in holders else cache.bit

    def _drop(self, cache: Cache, blocks: list[int]) -> None:
        if (holders := self._holders) is not None:
            for block in blocks:
                if others := holders.pop(block) ^ cache.bit:
                    holders[block] = others
