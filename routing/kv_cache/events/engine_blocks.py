"""The blocks that one engine holds, under its own hashes. Work for each block is left to dict and set methods."""

from collections import Counter, deque
from enum import Enum, auto
from itertools import chain, repeat
from typing import NamedTuple, final

from routing.kv_cache.anchors import BlockHash


@final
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
        # vLLM computes a prompt's last block even if it is cached, and then holds and evicts two copies.
        self._copies: Counter[BlockHash] = Counter()

    def __len__(self) -> int:
        return len(self.parents) + len(self._copies)

    def store(self, hashes: list[BlockHash], parent: BlockHash | None) -> None:
        parents = self.parents
        if parent is not None:  # Held blocks that come again from a prompt's start are a report of a hit, not copies.
            parents.setdefault(parent, Origin.UNKNOWN)
            if hashes[0] in parents:
                self._copies.update(filter(parents.__contains__, hashes))
        first: BlockHash | Origin = Origin.PROMPT_START if parent is None else parent
        parents.update(zip(hashes, chain((first,), hashes), strict=False))

    def remove(self, hashes: list[BlockHash]) -> None:
        if self._copies and not self._copies.keys().isdisjoint(hashes):
            hashes = [block for block in hashes if not _take_one(self._copies, block)]
        deque(map(self.parents.pop, hashes, repeat(None)), maxlen=0)

    def clear(self) -> None:
        self.parents.clear()
        self._copies.clear()

    def path_to(self, leaf: BlockHash, anchor: BlockHash | None, max_blocks: int) -> Path:
        """The chain that ends in `leaf`, from just after `anchor` if it passes through that."""
        parents = self.parents
        hashes: list[BlockHash] = []
        block: BlockHash | Origin = leaf
        for _ in range(max_blocks):
            if type(block) is Origin or block == anchor or block not in parents:
                break
            hashes.append(block)
            block = parents[block]
        hashes.reverse()
        return Path(
            hashes, block if isinstance(block, Origin) else Origin.ANCHOR if block == anchor else Origin.UNKNOWN
        )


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

    def clear(self) -> None:
        self.counts.clear()


def _take_one(counts: Counter[BlockHash], block: BlockHash) -> bool:
    count = counts.pop(block, 0)
    if count > 1:
        counts[block] = count - 1
    return count > 0
