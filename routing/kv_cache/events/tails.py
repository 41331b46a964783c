"""Predicts a hit to the engine's block. A block of ours is several of the engine's, and never holds a reply."""

from itertools import takewhile
from typing import NamedTuple

from routing.bounded_dict import BoundedDict
from routing.kv_cache.anchors import BlockHash
from routing.kv_cache.events.engine_blocks import GpuBlocks, Origin
from routing.model.prompt import Prompt

MAX_TAILS = 4096


class Tail(NamedTuple):
    """Engine blocks that follow the last block of ours that a prompt matches, and that it is likely to hit too."""

    hashes: list[BlockHash]
    before_reply: int  # How many of them are not of a reply.
    start_bytes: float
    start_blocks: int | None  # The engine's blocks before them, if that is known.


class _Key(NamedTuple):
    last_block: int
    turn_key: int | None  # The prompt that the tail ends. None: the tail is of a prefix that prompts share.


class Tails:
    def __init__(self, gpu: GpuBlocks) -> None:
        self._gpu = gpu
        self._tails: BoundedDict[_Key, Tail] = BoundedDict(MAX_TAILS)
        self._replies_hit = True  # Chat templates may drop or rewrite a reply when it comes back as history.

    def remember(self, last_block: int, turn_key: int | None, tail: Tail) -> None:
        if tail.hashes:
            self._tails.remember(_Key(last_block, turn_key), tail)
        else:
            self._tails.pop(_Key(last_block, turn_key), None)

    def find(self, last_block: int, prompt: Prompt) -> Tail | None:
        """That of the same prompt, of its previous turn, or of the last prompt that parted from others here."""
        if same := self._tails.get(_Key(last_block, prompt.turn_key)):
            return same._replace(hashes=same.hashes[: same.before_reply])
        return self._tails.get(_Key(last_block, prompt.previous_turn_key)) or self._tails.get(_Key(last_block, None))

    def left_after(self, anchor: BlockHash, max_blocks: int) -> list[BlockHash]:
        """If the engine's last eviction stopped just after this block, the blocks that it left there."""
        if (edge := self._gpu.eviction_edge) is None:
            return []
        path = self._gpu.path_to(edge, anchor, max_blocks)
        return path.hashes if path.origin is Origin.ANCHOR else []

    def blocks_hit(self, tail: Tail) -> int:
        wanted = tail.hashes if self._replies_hit else tail.hashes[: tail.before_reply]
        return len(list(takewhile(self._gpu.parents.__contains__, wanted)))

    def learn(self, tail: Tail, last_hit: BlockHash | None) -> None:
        """From a request that was expected to hit `tail`."""
        if len(tail.hashes) > tail.before_reply + 1 and last_hit in tail.hashes:
            self._replies_hit = tail.hashes.index(last_hit) > tail.before_reply

    def drop_evicted(self) -> None:
        """Only whole tails stay, so they keep no hash that the engine has not."""
        for key in [key for key, tail in self._tails.items() if tail.hashes[-1] not in self._gpu.parents]:
            del self._tails[key]
