"""The blocks that one engine holds, under its own hashes. Work for each block is left to dict and set methods."""

from bisect import bisect_left
from collections import Counter, deque
from contextlib import suppress
from enum import Enum, auto
from itertools import chain, repeat
from typing import Any, NamedTuple

from routing.kv_cache.anchors import BlockHash
from routing.kv_cache.events.changes import Stored
from routing.kv_cache.events.discarded import Discarded


class Origin(Enum):
    """Where a walk back along a chain ends."""

    PROMPT_START = auto()
    ANCHOR = auto()
    UNKNOWN = auto()  # At a block that was stored before we listened.


class Path(NamedTuple):
    hashes: list[BlockHash]  # In the prompt's order.
    origin: Origin


class GpuBlocks:
    def __init__(self) -> None:
        self.parents: dict[BlockHash | None, BlockHash | Origin] = {}  # Of each block that is held.
        self.eviction_edge: BlockHash | None = None  # The next to go, if the last eviction stopped inside a chain.
        # vLLM computes a prompt's last block even if it is cached, and then holds and evicts two copies.
        self._copies: Counter[BlockHash] = Counter()

    def __len__(self) -> int:
        return len(self.parents) + len(self._copies)

    def store(self, stored: Stored) -> None:
        parents = self.parents
        hashes = stored.hashes
        parent = stored.parent
        # Held blocks that come again from a prompt's start are a report of a hit, not copies.
        if parent is not None and not stored.continues:
            parents.setdefault(parent, Origin.UNKNOWN)
            if hashes[0] in parents:
                self._copies.update(filter(parents.__contains__, hashes))
        first: BlockHash | Origin = Origin.PROMPT_START if parent is None else parent
        parents.update(zip(hashes, chain((first,), hashes), strict=False))

    def remove(self, hashes: list[BlockHash]) -> None:
        if self._copies and not self._copies.keys().isdisjoint(hashes):
            hashes = [block for block in hashes if not _take_one(self._copies, block)]
        # Engines list a chain's blocks from either end.
        before = [self.parents.get(block) for block in (*hashes[-1:], *hashes[:1])]
        deque(map(self.parents.pop, hashes, repeat(None)), maxlen=0)
        self.eviction_edge = next((b for b in before if not isinstance(b, Origin) and b in self.parents), None)

    def clear(self, discarded: Discarded) -> None:
        discarded.add(self.parents, self._copies)
        self.parents = {}
        self._copies = Counter()

    def path_to(self, leaf: BlockHash, anchor: BlockHash | None, max_blocks: int) -> Path:
        """The chain that ends in `leaf`, from just after `anchor` if it passes through that."""
        parents = self.parents
        hashes: list[BlockHash] = []
        block: Any = leaf  # Or at last an Origin, which has no parent. Checking each step would double the time.
        with suppress(KeyError):
            for _ in repeat(None, max_blocks):
                if block == anchor:
                    return Path(hashes[::-1], Origin.ANCHOR)
                parent = parents[block]
                hashes.append(block)
                block = parent
        return Path(hashes[::-1], block if isinstance(block, Origin) else Origin.UNKNOWN)


class OffloadedBlocks:
    """A lower tier's events may carry nothing but hashes, and announce a block once for each chunk that has it."""

    def __init__(self) -> None:
        self.counts: Counter[BlockHash] = Counter()

    def __len__(self) -> int:
        return len(self.counts)

    def store(self, hashes: list[BlockHash]) -> None:
        self.counts.update(hashes)

    def remove(self, hashes: list[BlockHash]) -> None:
        for block in hashes:
            _take_one(self.counts, block)

    def clear(self, discarded: Discarded) -> None:
        discarded.add(self.counts)
        self.counts = Counter()

    def announced_at(self, hashes: list[BlockHash], places: list[int]) -> list[BlockHash]:
        """For each place in a chain, the next hash that this tier has. It may announce only each chunk's last."""
        announced = [place for place, block in enumerate(hashes) if block in self.counts]
        following = (bisect_left(announced, place) for place in places)
        return [hashes[announced[n] if n < len(announced) else at] for n, at in zip(following, places, strict=True)]


def _take_one(counts: Counter[BlockHash], block: BlockHash) -> bool:
    count = counts.pop(block, 0)
    if count > 1:
        counts[block] = count - 1
    return count > 0
