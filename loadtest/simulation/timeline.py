"""The virtual clock, and the events that are due on it."""

import heapq
import math
from collections.abc import Callable
from itertools import count


class Timeline:
    """Events that are due at the same time run in the order in which they were added."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = count()

    def now(self) -> float:
        return self.now_s

    def at(self, at_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (max(at_s, self.now_s), next(self._serials), action))

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now_s + seconds, action)

    def step(self) -> None:
        self.now_s, _, action = heapq.heappop(self._events)
        action()


class Alarm:
    """One pending wake-up, which can be brought forward."""

    def __init__(self, timeline: Timeline, action: Callable[[], None]) -> None:
        self._timeline = timeline
        self._action = action
        self._at_s = math.inf

    def no_later_than(self, at_s: float) -> None:
        if at_s < self._at_s:
            self._at_s = at_s
            self._timeline.at(at_s, self._ring)

    def _ring(self) -> None:
        if self._at_s <= self._timeline.now_s:
            self._at_s = math.inf
            self._action()
