"""Lays a prompt's bytes along the engine's blocks. Whether a block is held is exact; where it falls is approximate."""

from typing import NamedTuple

from routing.kv_cache.anchors import BlockHash
from routing.kv_cache.events.engine_blocks import Origin, Path
from routing.model.prompt import bytes_in

# One part of a prompt, such as a table of numbers, may have this many times the tokens to a byte of the whole.
MAX_DENSITY_RATIO = 2.5


class Alignment(NamedTuple):
    """`hashes[n]` ends `n + 1` times `block_bytes` after `start_bytes`."""

    hashes: list[BlockHash]
    start_bytes: float
    block_bytes: float
    prompt_blocks: float  # How many of the hashes the prompt covers. The rest are its reply.

    @classmethod
    def of(cls, path: Path, anchored: int, size_bytes: int, reply_blocks: float, usual_bytes: float) -> "Alignment":
        """`anchored` blocks of ours come before the path's anchor. An engine's block has `usual_bytes` on average."""
        prompt_blocks = max(0.5, len(path.hashes) + 0.5 - reply_blocks)  # The half is the block left unfinished.
        if path.origin is Origin.UNKNOWN:
            return cls(path.hashes, size_bytes - prompt_blocks * usual_bytes, usual_bytes, prompt_blocks)
        start_bytes = bytes_in(anchored) if path.origin is Origin.ANCHOR else 0
        return cls(path.hashes, start_bytes, max(1, size_bytes - start_bytes) / prompt_blocks, prompt_blocks)

    def places(self, first: int, end: int) -> list[int]:
        """For our blocks from `first` to `end`, the index of the hash that ends nearest to where each ends."""
        start_bytes = self.start_bytes
        block_bytes = self.block_bytes
        last = max(0, min(len(self.hashes), int(self.prompt_blocks)) - 1)
        nearest = [round((bytes_in(n + 1) - start_bytes) / block_bytes) - 1 for n in range(first, end)]
        return [0 if place < 0 else last if place > last else place for place in nearest]

    def fork(self, last_hit: BlockHash | None, matched: int) -> int | None:
        """The index of the last hash that the engine hit, if that could be the end of our `matched` blocks."""
        if last_hit not in self.hashes:
            return None
        place = self.hashes.index(last_hit)
        fork_bytes = self.start_bytes + (place + 1) * self.block_bytes
        least_bytes = bytes_in(matched) / MAX_DENSITY_RATIO - self.block_bytes
        return place if least_bytes <= fork_bytes <= bytes_in(matched + 1) * MAX_DENSITY_RATIO else None
