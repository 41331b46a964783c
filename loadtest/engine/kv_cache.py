"""An engine's KV cache: the blocks on the GPU, and optionally a larger copy of them in CPU memory."""

from collections.abc import Callable
from functools import partial
from operator import mul
from typing import NamedTuple

from routing.kv_cache.events.changes import Change, Cleared, Medium, Removed, Stored
from routing.kv_cache.prefix_cache import PrefixCache


class Hits(NamedTuple):
    """Tokens that need no prefill. vLLM looks on the GPU first, and in the offload cache only for the rest."""

    gpu_tokens: int
    offload_tokens: int


class _Tier(NamedTuple):
    cache: PrefixCache
    capacity_tokens: int
    medium: Medium


class KvCache:
    """`blocks` is always a hash for each whole block of a request's text. It may stop short, or run ahead."""

    def __init__(self, gpu_tokens: int, offload_tokens: int, block_tokens: int) -> None:
        self.publish: Callable[[Change], None] | None = None  # Hears the KV events.
        self._block_tokens = block_tokens
        self._gpu = _Tier(PrefixCache(partial(mul, block_tokens)), gpu_tokens, Medium.GPU)
        self._tiers = [self._gpu]
        if offload_tokens:
            self._tiers.append(_Tier(PrefixCache(partial(mul, block_tokens)), gpu_tokens + offload_tokens, Medium.CPU))
        # What running requests have generated since they were admitted. Only its sum is kept, and what it displaces
        # is evicted at the next admission or release, so that a decode step costs nothing here.
        self._grown_tokens = 0

    @property
    def used_tokens(self) -> int:
        """Held by running requests. Blocks that are merely cached count as free."""
        return self._gpu.cache.pinned_size + self._grown_tokens

    @property
    def free_tokens(self) -> int:
        return self._gpu.capacity_tokens - self.used_tokens

    def room_needed(self, blocks: list[int], tokens: int) -> int:
        """Blocks that a running request holds already are shared."""
        _, pinned_blocks = self._gpu.cache.match(self._within(blocks, tokens))
        return tokens - pinned_blocks * self._block_tokens

    def admit(self, blocks: list[int], tokens: int, session: str | None = None) -> Hits:
        self._evict()
        chain = self._within(blocks, tokens)
        # The last token is always computed, for its logits, and so is the rest of its block.
        most_blocks = (tokens - 1) // self._block_tokens
        hits = [min(self._pin(tier, chain, tokens, session), most_blocks) * self._block_tokens for tier in self._tiers]
        self._evict()
        return Hits(gpu_tokens=hits[0], offload_tokens=max(hits) - hits[0])

    def grow(self, tokens: int) -> None:
        self._grown_tokens += tokens

    def release(
        self, blocks: list[int], admitted_tokens: int, grown_tokens: int, computed_tokens: int, session: str | None
    ) -> None:
        """The whole blocks among the first `computed_tokens` stay cached, whether of the prompt or of the reply."""
        self._evict()
        self._grown_tokens -= grown_tokens
        admitted = self._within(blocks, admitted_tokens)
        kept_tokens = computed_tokens - computed_tokens % self._block_tokens
        for tier in self._tiers:
            cache = tier.cache
            if kept_tokens > admitted_tokens:
                # Pinning the longer chain first makes prompt and reply one entry, whose tail is evicted first.
                with_reply = self._within(blocks, kept_tokens)
                self._pin(tier, with_reply, kept_tokens, session)
                cache.unpin(admitted, admitted_tokens, 0)
                cache.unpin(with_reply, kept_tokens, kept_tokens)
            else:
                self._removed(tier, cache.unpin(admitted, admitted_tokens, kept_tokens))

    def reset(self) -> None:
        """Empties it of all that no request is using."""
        for tier in self._tiers:
            tier.cache.evict(0)
        if self.publish:
            self.publish(Cleared())

    def _pin(self, tier: _Tier, chain: list[int], tokens: int, session: str | None) -> int:
        held = tier.cache.pin(chain, tokens)
        if self.publish and held < len(chain):
            parent = chain[held - 1] if held else None
            self.publish(Stored(tier.medium, [*chain[held:]], parent, self._block_tokens, session))
        return held

    def _removed(self, tier: _Tier, blocks: list[int]) -> None:
        if self.publish and blocks:
            self.publish(Removed(tier.medium, [*blocks]))

    def _within(self, blocks: list[int], tokens: int) -> list[int]:
        return blocks[: tokens // self._block_tokens]

    def _evict(self) -> None:
        for tier in self._tiers:
            self._removed(tier, tier.cache.evict(tier.capacity_tokens - self._grown_tokens))
