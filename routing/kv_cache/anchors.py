"""Ties blocks of a prompt's bytes to the engine's own blocks, whose coming and going its KV events report."""

from bisect import bisect_left
from collections.abc import Callable

BlockHash = int | bytes  # An engine's. It is opaque to us.


class Anchors:
    """A block of ours is held for as long as its anchor is. One with no anchor is left to the estimate."""

    def __init__(self, engine_holds: Callable[[BlockHash | None], bool]) -> None:
        self.of: dict[int, BlockHash] = {}
        # The engine's blocks up to and with each anchor, where that is known.
        self.depth_of: dict[int, int | None] = {}
        self._engine_holds = engine_holds

    def is_held(self, block: int) -> bool:
        return self._engine_holds(self.of.get(block))

    def known_held(self, chain: list[int], blocks: int) -> int:
        """How many of the chain's first `blocks` the engine is known to hold. It evicts a chain's tail first."""
        if not blocks or self.is_held(chain[blocks - 1]):
            return blocks
        return bisect_left(chain, True, hi=blocks - 1, key=lambda block: not self.is_held(block))

    def not_evicted(self, chain: list[int], blocks: int) -> int:
        """How many of the chain's first `blocks` come before one that the engine is known to have evicted."""
        held = self.known_held(chain, blocks)
        return held if held < blocks and chain[held] in self.of else blocks

    def drop(self, blocks: list[int]) -> None:
        for block in blocks:
            self.of.pop(block, None)
            self.depth_of.pop(block, None)
