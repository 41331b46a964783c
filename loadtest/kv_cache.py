"""An engine's prefix cache. It frees the least recently used blocks first, and a prompt's tail before its head.

Blocks are kept in runs, so the work for a prompt does not grow with its length.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class _Run:
    """Blocks `start` to `end` of a chain, and after them `loose_tokens` that no later prompt can match."""

    chain: Sequence[int]
    start: int
    end: int
    users: int = 0
    loose_tokens: int = 0


class KvCache:
    def __init__(self, capacity_tokens: int, block_tokens: int) -> None:
        self.pinned_tokens = 0
        self._free_tokens = capacity_tokens
        self._block_tokens = block_tokens
        self._run_from: dict[int, _Run] = {}  # By the hash of its first block.
        self._idle: OrderedDict[_Run, None] = OrderedDict()  # Next to be evicted first.

    def pin(self, chain: Sequence[int], tokens: int, room_tokens: int) -> int | None:
        """Holds a request's `tokens` and says how many were cached. None if that would pin more than `room_tokens`."""
        path = self._path(chain)
        shared = sum(end - run.start for run, end in path if run.users)
        newly_pinned = tokens - shared * self._block_tokens
        if newly_pinned > room_tokens:
            return None
        for run, end in path:
            head = self._split(run, end)
            self._idle.pop(head, None)
            head.users += 1
        cached = path[-1][1] if path else 0
        self.pinned_tokens += newly_pinned
        self._free_tokens -= tokens - cached * self._block_tokens
        self._evict()
        if cached < len(chain):
            self._run_from[chain[cached]] = _Run(chain, cached, len(chain), users=1)
        return cached * self._block_tokens

    def unpin(self, chain: Sequence[int], tokens: int, written_tokens: int) -> None:
        """Lets go of what `pin` held. What was written stays cached, unless another request still holds it."""
        size = self._block_tokens
        start = len(chain)
        for run, _ in self._path(chain):
            run.users -= 1
            if not run.users:
                start = min(start, run.start)
                del self._run_from[chain[run.start]]
        unpinned = tokens - start * size
        end = max(start, min(len(chain), written_tokens // size))
        idle = _Run(chain, start, end, loose_tokens=max(0, written_tokens - end * size))
        self.pinned_tokens -= unpinned
        self._free_tokens += unpinned - (end - start) * size - idle.loose_tokens
        self._idle[idle] = None
        if start < end:
            self._run_from[chain[start]] = idle

    def _path(self, chain: Sequence[int]) -> list[tuple[_Run, int]]:
        """The runs that hold the chain's prefix, each with the block at which it stops matching."""
        path, at = [], 0
        while at < len(chain) and (run := self._run_from.get(chain[at])):
            at, held = min(run.end, len(chain)), run.chain
            if held[at - 1] != chain[at - 1]:
                at = bisect_left(range(at), True, lo=run.start, key=lambda n: held[n] != chain[n])
            path.append((run, at))
        return path

    def _split(self, run: _Run, at: int) -> _Run:
        """Gives the run's blocks before `at` a run of their own. The rest keeps its place in line."""
        if at == run.end and not run.loose_tokens:
            return run
        head = self._run_from[run.chain[run.start]] = _Run(run.chain, run.start, at, run.users)
        run.start = at
        if at < run.end:
            self._run_from[run.chain[at]] = run
        return head

    def _evict(self) -> None:
        while self._free_tokens < 0:
            run = next(iter(self._idle))
            loose = min(run.loose_tokens, -self._free_tokens)
            run.loose_tokens -= loose
            self._free_tokens += loose
            blocks = min(run.end - run.start, -(self._free_tokens // self._block_tokens))
            run.end -= blocks
            self._free_tokens += blocks * self._block_tokens
            if blocks and run.end == run.start:
                del self._run_from[run.chain[run.start]]
            if run.end == run.start and not run.loose_tokens:
                del self._idle[run]
