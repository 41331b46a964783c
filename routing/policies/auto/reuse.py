"""How likely a cached block is to be wanted again soon, given how long it has been idle. Learned from the traffic.

A few blocks a second are watched, whether or not they stay cached, so the answer does not depend on past placements.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from itertools import islice
from math import inf
from random import Random
from typing import NamedTuple

from routing.kv_cache.views import EndpointCacheView
from routing.model.prompt import blocks_in

AGES_S = (0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128, 192)  # Finest where agents' tool calls end.
SOON_S = 60  # A block that returns later would have been evicted anyway.
MAX_RUNS_WEIGHED = 8  # The last stands for any after it.
WATCH_EVERY_S = 0.25  # A fit reads every watch, so there must be few.
DOUBT = 2.0  # This many blocks that never return are imagined, so that a few lucky ones prove nothing.
_WATCHES = (AGES_S[-1] + SOON_S) / WATCH_EVERY_S  # Enough to tell whether the oldest return soon.
_REFIT_EVERY_S = AGES_S[1]  # No watch can have aged by a whole step sooner.


@dataclass(slots=True)
class _Watch:
    block: int
    weight: int
    since_s: float
    returned_after_s: float | None = None


class Keeping(NamedTuple):
    """What would follow if idle blocks were kept for `horizon_s`."""

    horizon_s: float
    hit_share: float
    idle_s: float  # How long the mean block would stay idle in the cache.


class ReuseEstimator:
    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self._watches: deque[_Watch] = deque()
        self._awaited: dict[int, _Watch] = {}
        self._next_watch_s = self._next_fit_s = float("-inf")
        self._chances = [0.0] * len(AGES_S)

    def victims(self, cache: EndpointCacheView, wanted: float, capacity: float, now_s: float) -> tuple[float, float]:
        """Of `wanted` room in a cache that lacks it: the share that would be missed soon, and the newest one's age."""
        short = cache.size + wanted - capacity
        lost = 0.0
        age_s = inf
        runs_left = MAX_RUNS_WEIGHED
        for run in islice(cache.idle, MAX_RUNS_WEIGHED**2):
            if run.blocks:  # Otherwise it is the leftovers of a reply.
                runs_left -= 1
                age_s = now_s - run.used_at_s
                lost += self._chances[bisect_right(AGES_S, age_s) - 1] * (min(run.size, short) if runs_left else short)
            if (short := short - run.size) <= 0 or not runs_left:
                break
        else:  # Running requests leave too little to evict, so nothing is being kept at all.
            age_s = 0 if cache.pinned_size + wanted > capacity else age_s
        return lost / wanted, age_s

    def wanted(self, blocks: list[int], now_s: float) -> None:
        for block in self._awaited.keys() & blocks:
            watch = self._awaited.pop(block)
            watch.returned_after_s = now_s - watch.since_s

    def fell_idle(self, blocks: list[int], from_bytes: int, size_bytes: int, now_s: float) -> None:
        """Perhaps watches the block at a random byte of the prompt."""
        if now_s < self._next_watch_s or not blocks or from_bytes >= size_bytes:
            return
        self._next_watch_s = max(self._next_watch_s, now_s - _REFIT_EVERY_S) + WATCH_EVERY_S
        block = blocks[min(len(blocks) - 1, blocks_in(self.rng.randrange(from_bytes, size_bytes)))]
        if block not in self._awaited:
            self._awaited[block] = watch = _Watch(block, size_bytes - from_bytes, now_s)
            self._watches.append(watch)
        if len(self._watches) > _WATCHES and (oldest := self._watches.popleft()).returned_after_s is None:
            del self._awaited[oldest.block]

    def refit(self, now_s: float) -> list[Keeping] | None:
        """A life table: at each age, the share of the bytes that were still awaited that came back. None: too soon."""
        if now_s < self._next_fit_s:
            return None
        self._next_fit_s = now_s + _REFIT_EVERY_S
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
        options = [Keeping(0, 0, 0)]
        for n, age_s in enumerate(AGES_S[1:], 1):
            idle_s = options[-1].idle_s + (age_s - AGES_S[n - 1]) * (staying[n - 1] + staying[n]) / 2
            options.append(Keeping(age_s, 1 - staying[n], idle_s))
        return options
