"""How likely a cached block is to be wanted again soon, given how long it has been idle. Learned from the traffic.

A few blocks a second are watched, whether or not they stay cached, so the answer does not depend on past placements.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from itertools import islice
from random import Random

from routing.kv_cache.views import EndpointCacheView
from routing.model.prompt import blocks_in

AGES_S = (0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128, 192)
SOON_S = 60
LIKELY = 0.75  # Blocks at least this likely to return soon are the working set.
MAX_RUNS_WEIGHED = 8  # The last stands for any after it.
MAX_RUNS_SEEN = 64
WATCHES = 1024
WATCH_EVERY_S = 0.25
REFIT_EVERY_S = 2.0
DOUBT = 2.0  # This many blocks that never return are imagined, so that a few lucky ones prove nothing.


@dataclass(slots=True)
class _Watch:
    block: int
    weight: int
    since_s: float
    returned_after_s: float | None = None


class ReuseEstimator:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._watches: deque[_Watch] = deque()
        self._awaited: dict[int, _Watch] = {}
        self._next_watch_s = self._next_fit_s = float("-inf")
        self._chances = [0.0] * len(AGES_S)

    def victims(self, cache: EndpointCacheView, wanted: float, capacity: float, now_s: float) -> tuple[float, float]:
        """Of `wanted` room in the cache: the share that would be missed soon, and the share that is working set."""
        short = cache.size + wanted - capacity
        if short <= 0:
            return 0.0, 0.0
        lost = working = 0.0
        chances, runs_left = self._chances, MAX_RUNS_WEIGHED
        for run in islice(cache.idle, MAX_RUNS_SEEN):
            if run.blocks:  # Otherwise it is the leftovers of a reply.
                runs_left -= 1
                taken = min(run.size, short) if runs_left else short
                chance = chances[bisect_right(AGES_S, now_s - run.used_at_s) - 1]
                lost += chance * taken
                if chance > LIKELY:
                    working += taken
            if (short := short - run.size) <= 0 or not runs_left:
                break
        return lost / wanted, working / wanted

    def wanted(self, blocks: list[int], now_s: float) -> None:
        for block in self._awaited.keys() & blocks:
            watch = self._awaited.pop(block)
            watch.returned_after_s = now_s - watch.since_s
        if now_s >= self._next_fit_s:
            self._next_fit_s = now_s + REFIT_EVERY_S
            self._fit(now_s)

    def fell_idle(self, blocks: list[int], size_bytes: int, now_s: float) -> None:
        """Perhaps watches the block at a random byte of the prompt."""
        if now_s < self._next_watch_s or not blocks:
            return
        self._next_watch_s = max(self._next_watch_s, now_s - 2) + WATCH_EVERY_S
        block = blocks[min(len(blocks) - 1, blocks_in(int(self._rng.random() * size_bytes)))]
        if block not in self._awaited:
            self._awaited[block] = watch = _Watch(block, size_bytes, now_s)
            self._watches.append(watch)
        if len(self._watches) > WATCHES and (oldest := self._watches.popleft()).returned_after_s is None:
            del self._awaited[oldest.block]

    def _fit(self, now_s: float) -> None:
        """A life table: at each age, the share of the bytes that were still awaited that came back."""
        returned, left = [0.0] * len(AGES_S), [0.0] * len(AGES_S)
        for watch in self._watches:
            if watch.returned_after_s is None:
                left[bisect_right(AGES_S, now_s - watch.since_s) - 1] += watch.weight
            else:
                returned[bisect_right(AGES_S, watch.returned_after_s) - 1] += watch.weight
        at_risk = sum(returned) + sum(left)
        doubt = DOUBT * at_risk / max(1, len(self._watches)) + 1
        staying = [1.0]
        for came, censored in zip(returned, left, strict=True):
            staying.append(staying[-1] * (1 - came / (at_risk - censored / 2 + doubt)))
            at_risk -= came + censored
        self._chances = [1 - staying[bisect_right(AGES_S, age + SOON_S)] / staying[n] for n, age in enumerate(AGES_S)]
