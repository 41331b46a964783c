"""Which endpoint probably holds which prompt prefix. Each endpoint's cache is modelled as its engine runs it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from routing.kv_cache.anchors import BlockHash
from routing.kv_cache.holders import Holders
from routing.kv_cache.prefix_cache import PrefixCache
from routing.model.outcome import Outcome
from routing.model.prompt import bytes_in, could_be_same_text
from routing.model.views import AttemptView, EndpointView

MAX_BLOCKS = 1_000_000  # In a pool, shared equally among its endpoints.
DEFAULT_CAPACITY_BYTES = 2_000_000  # Until the engine reports its size: about 500,000 tokens.


class _Pin(Struct, frozen=True, gc=False):
    blocks: list[int]
    size_bytes: int


class EndpointCache(PrefixCache):
    """Sizes are bytes of prompt."""

    def __init__(self) -> None:
        super().__init__(bytes_in)
        self.capacity_bytes = DEFAULT_CAPACITY_BYTES
        self.capacity_scale = 1.0  # How many times larger than that its hits show it to be.
        self.has_fixed_scale = False
        self.has_evicted = False
        self.pins: dict[AttemptView, _Pin] = {}
        self.offload: EndpointCache | None = None

    def anchor(self, chain: list[int], first: int, hashes: list[BlockHash], depths: Iterable[int | None] = ()) -> None:
        """Ties the chain's blocks from `first` on to these blocks of the engine, as far as the chain is held."""
        if self.anchors:
            held, _ = self.match(chain)
            self.anchors.of.update(zip(chain[first:held], hashes, strict=False))
            self.anchors.depth_of.update(zip(chain[first:held], depths, strict=False))


class PrefixIndex:
    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self.caches: dict[EndpointView, EndpointCache] = {}
        self._max_blocks = max_blocks
        self._fixed_scale: float | None = None
        self._holders: Holders | None = None  # Only a large pool asks who holds a prompt, so a small one keeps none.

    def __len__(self) -> int:
        return sum(cache.blocks for cache in self.caches.values())

    def add(self, endpoint: EndpointView) -> None:
        cache = self.caches[endpoint] = EndpointCache()
        if self._holders:
            self._holders.add(endpoint, cache)
        cache.capacity_scale = self._fixed_scale or 1.0
        cache.has_fixed_scale = bool(self._fixed_scale)

    def fix_scale(self, scale: float | None) -> None:
        """Takes each cache to be this many times its reported size, whatever its hits show. None: learn it."""
        self._fixed_scale = scale
        for cache in self.caches.values():
            cache.capacity_scale = scale or cache.capacity_scale
            cache.has_fixed_scale = bool(scale)

    def remove(self, endpoint: EndpointView) -> None:
        cache = self.caches.pop(endpoint)
        if not self.caches:
            self._holders = None
        elif self._holders:
            self._holders.remove(cache)

    def forget(self, endpoint: EndpointView) -> None:
        """The endpoint's cache is empty."""
        cache = self.caches[endpoint]
        while cache.pins:
            _, pin = cache.pins.popitem()
            cache.unpin(pin.blocks, pin.size_bytes, pin.size_bytes)
        self._drop(cache, cache.evict(0, max_blocks=-1))

    def forget_idle(self, endpoint: EndpointView) -> None:
        """The endpoint's cache was emptied. Requests in flight will fill it again."""
        cache = self.caches[endpoint]
        self._drop(cache, cache.evict(0, max_blocks=-1))

    def sweep(self, endpoint: EndpointView) -> bool:
        """Drops what the engine's events show to be gone. Says whether there was any."""
        cache = self.caches[endpoint]
        evicted = cache.sweep(cache.anchors) if cache.anchors else []
        self._drop(cache, evicted)
        return bool(evicted)

    def best_holders(self, blocks: list[int]) -> Iterator[EndpointView]:
        """The endpoints that hold any of the chain, longest match first."""
        if not self._holders:
            self._holders = Holders()
            for endpoint, cache in self.caches.items():
                self._holders.add(endpoint, cache)
        return self._holders.best(blocks)

    def is_too_long(self, endpoint: EndpointView, prompt_bytes: int) -> bool:
        """Whether a prompt seems larger than the whole cache. The engine would refuse it, and evict nothing."""
        cache = self.caches[endpoint]
        return prompt_bytes > cache.capacity_bytes * max(1, cache.capacity_scale) and endpoint.reports_its_cache

    def pin(self, attempt: AttemptView) -> int:
        """The attempt's endpoint starts on its prompt. Says how many bytes of it were cached there."""
        cache = self.caches[attempt.endpoint]
        blocks = attempt.ticket.blocks
        prompt_bytes = attempt.ticket.request.prompt.size_bytes
        is_full = not cache.idle and cache.blocks >= self._max_blocks // len(self.caches)
        if is_full or self.is_too_long(attempt.endpoint, prompt_bytes):
            held, _ = cache.match(blocks)
        else:
            pin = cache.pins[attempt] = _Pin(blocks, max(prompt_bytes, bytes_in(len(blocks))))
            held = self._pin(cache, blocks, pin.size_bytes)
        return min(prompt_bytes, bytes_in(held))

    def unpin(self, attempt: AttemptView, outcome: Outcome, reply_bytes: int, now_s: float) -> None:
        """The reply stays in the cache beside the prompt. An endpoint that turned the request down has neither."""
        if not (cache := self.caches.get(attempt.endpoint)):
            return
        if pin := cache.pins.pop(attempt, None):
            written_bytes = 0 if outcome.turned_down else pin.size_bytes + reply_bytes
            self._drop(cache, cache.unpin(pin.blocks, pin.size_bytes, written_bytes, now_s))
            self._shrink(cache)
        elif outcome.fulfilled:
            # The prompt was not pinned, and fitted after all, unless its token count shows that it was truncated.
            tokens = outcome.usage.input_tokens
            if not tokens or could_be_same_text(attempt.ticket.request.prompt.size_bytes, tokens):
                self.touch(attempt.endpoint, attempt.ticket.blocks, now_s)

    def touch(self, endpoint: EndpointView, blocks: list[int], now_s: float) -> None:
        """The endpoint has used this prompt, and is done with it."""
        cache = self.caches[endpoint]
        size_bytes = bytes_in(len(blocks))
        self._pin(cache, blocks, size_bytes)
        cache.unpin(blocks, size_bytes, size_bytes, now_s)
        self._shrink(cache)

    def _pin(self, cache: EndpointCache, blocks: list[int], size_bytes: int) -> int:
        not_evicted = cache.match(blocks)[0] if cache.anchors else 0
        held = cache.pin(blocks, size_bytes)
        if self._holders:
            self._holders.hold(cache, blocks[held:])
        if cache.anchors:  # What the engine had evicted is now on its way back.
            cache.anchors.drop(blocks[not_evicted:held])
            held = not_evicted
        self._shrink(cache)
        return held

    def _shrink(self, cache: EndpointCache) -> None:
        capacity_bytes = cache.capacity_bytes * cache.capacity_scale
        if evicted := cache.evict(capacity_bytes, self._max_blocks // len(self.caches)):
            cache.has_evicted = True
            self._drop(cache, evicted)

    def _drop(self, cache: EndpointCache, blocks: list[int]) -> None:
        if cache.anchors:
            cache.anchors.drop(blocks)
        if self._holders:
            self._holders.drop(cache, blocks)
