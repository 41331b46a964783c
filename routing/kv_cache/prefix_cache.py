"""One engine's KV cache: running requests pin their blocks, and the rest go least recently used first, tail first.

So a cache that holds a block holds every block before it. Blocks are kept in runs, and the work for a prompt hardly
grows with its length. Sizes are in whatever unit `size_of` gives.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Callable

from msgspec import Struct

from routing.kv_cache.anchors import Anchors


class Run(Struct, eq=False, gc=False):
    """Consecutive blocks of a chain that were last used together."""

    start: int
    blocks: list[int]
    size: int  # Beyond the blocks, it may count a reply or part of a block, which no later prompt can match.
    users: int = 0
    used_at_s: float = 0.0
    reused: bool = False  # By a request other than the one that added it.
    parent: int | None = None  # The block before its first.


class PrefixCache:
    def __init__(self, size_of: Callable[[int], int]) -> None:
        """`size_of` gives the size of a chain's first so many blocks."""
        self.size = 0
        self.pinned_size = 0
        self.blocks = 0
        self.idle: OrderedDict[Run, None] = OrderedDict()  # The next to be evicted comes first.
        self.run_from: dict[int, Run] = {}  # By the hash of its first block.
        self.anchors: Anchors | None = None  # Where the engine's KV events are followed, they overrule the sizes.
        self._size_of = size_of

    def match(self, chain: list[int]) -> tuple[int, int]:
        """How many of the chain's blocks are held, and how many of those are pinned."""
        held = pinned = 0
        while held < len(chain) and (run := self.run_from.get(chain[held])):
            held = _end_of_match(run, chain)
            if run.users:
                pinned = held
        if self.anchors and held > pinned:
            return max(pinned, self.anchors.not_evicted(chain, held)), pinned
        return held, pinned

    def pin(self, chain: list[int], size: int) -> int:
        """Holds a request's chain, and room for `size` in all. Says how many blocks were there. Call `evict` next."""
        held = pinned = 0
        while held < len(chain) and (run := self.run_from.get(chain[held])):
            held = _end_of_match(run, chain)
            if run.users:
                pinned = held
            head = self._split(run, held)
            self.idle.pop(head, None)
            head.users += 1
            head.reused = True
        held_size = self._size_of(held)
        if held < len(chain):
            new_size = self._size_of(len(chain)) - held_size
            parent = chain[held - 1] if held else None
            self.run_from[chain[held]] = Run(held, chain[held:], new_size, users=1, parent=parent)
        self.pinned_size += size - self._size_of(pinned)
        self.size += size - held_size
        self.blocks += len(chain) - held
        return held

    def unpin(self, chain: list[int], size: int, written_size: int, now_s: float = 0.0) -> list[int]:
        """Undoes `pin`. The first `written_size` stays, as does what others have used. Gives the blocks that went."""
        at = start = 0
        while at < len(chain):
            run = self.run_from[chain[at]]
            at += len(run.blocks)
            run.users -= 1
            if run.reused:
                written_size = max(written_size, self._size_of(at))
            if run.users:
                start = at
            else:
                del self.run_from[run.blocks[0]]
        start_size = self._size_of(start)
        end = self._blocks_within(written_size, start, len(chain))
        freed = Run(start, chain[start:end], max(0, written_size - start_size), used_at_s=now_s)
        freed.parent = chain[start - 1] if start else None
        self.pinned_size -= size - start_size
        self.size -= size - start_size - freed.size
        self.blocks -= len(chain) - end
        if freed.blocks:
            self.run_from[chain[start]] = freed
        self._keep(freed)
        return chain[end:]

    def evict(self, capacity: float, max_blocks: float = float("inf")) -> list[int]:
        """Frees what it must and can, and gives the hashes of the blocks that went."""
        evicted: list[int] = []
        while self.idle and (self.size > capacity or self.blocks > max_blocks):
            run = next(iter(self.idle))
            if self.anchors and self.blocks <= max_blocks and run.blocks and self.anchors.is_held(run.blocks[0]):
                break
            start_size = self._size_of(run.start)
            left = int(max(0, run.size - max(0, self.size - capacity))) if self.blocks <= max_blocks else 0
            kept = self._blocks_within(start_size + left, run.start, run.start + len(run.blocks)) - run.start
            if kept < len(run.blocks):
                left = self._size_of(run.start + kept) - start_size
            evicted += self._shorten(run, kept, left)
        return evicted

    def sweep(self, anchors: Anchors) -> list[int]:
        """Frees the idle blocks that the engine has evicted, and those with no anchor that stood just before them."""
        evicted: list[int] = []
        unanchored: list[Run] = []
        needed: set[int | None] = set()  # By runs that stay. A run always stands before the one that it hangs from.
        for run in list(self.idle):
            if not run.blocks or run.blocks[0] not in anchors.of:
                unanchored.append(run)
                continue
            kept = anchors.not_evicted(run.blocks, len(run.blocks))
            if kept == len(run.blocks):
                needed.update([older.parent for older in unanchored])
                needed.add(run.parent)
            else:
                for older in unanchored:
                    evicted += self._cut(older, 0, needed)
                evicted += self._cut(run, kept, needed)
            unanchored.clear()
        return evicted

    def _cut(self, run: Run, kept: int, needed: set[int | None]) -> list[int]:
        is_needed = not needed.isdisjoint(run.blocks[kept:])
        if kept or is_needed:
            needed.add(run.parent)
        return [] if is_needed else self._shorten(run, kept, self._size_of(run.start + kept) - self._size_of(run.start))

    def _shorten(self, run: Run, kept: int, size: int) -> list[int]:
        """Leaves an idle run with `kept` blocks and that size. Gives the blocks that went."""
        evicted = run.blocks[kept:]
        if evicted and not kept:
            del self.run_from[run.blocks[0]]
        del run.blocks[kept:]
        self.blocks -= len(evicted)
        self.size -= run.size - size
        run.size = size
        if not size:
            del self.idle[run]
        return evicted

    def _blocks_within(self, size: int, least: int, most: int) -> int:
        if self._size_of(most) <= size:
            return most
        return bisect_right(range(most + 1), size, lo=least + 1, key=self._size_of) - 1

    def _split(self, run: Run, at: int) -> Run:
        """Gives the run's blocks before `at` a run of their own. The rest keeps its place in line."""
        size = self._size_of(at) - self._size_of(run.start)
        if size == run.size:
            return run
        head = self.run_from[run.blocks[0]] = Run(run.start, run.blocks[: at - run.start], size, run.users)
        head.parent = run.parent
        run.parent = head.blocks[-1]
        run.blocks = run.blocks[at - run.start :]
        run.start = at
        run.size -= size
        if run.blocks:
            self.run_from[run.blocks[0]] = run
        elif len(self.idle) > 2 * self.blocks:
            # A short prompt that is sent again and again would otherwise leave one more empty run each time.
            del self.idle[run]
            self._keep(run)
        return head

    def _keep(self, run: Run) -> None:
        if not run.blocks and self.idle:
            next(reversed(self.idle)).size += run.size
        elif run.size:
            self.idle[run] = None


def _end_of_match(run: Run, chain: list[int]) -> int:
    start, blocks = run.start, run.blocks
    end = start + len(blocks)
    if end > len(chain):
        end = len(chain)
    if blocks[end - start - 1] == chain[end - 1]:
        return end
    return bisect_left(range(end), True, lo=start + 1, key=lambda at: blocks[at - start] != chain[at])
