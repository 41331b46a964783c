"""How fast a queue moves, for each thing that its requests wait for."""

from dataclasses import dataclass

from routing.bounded_dict import BoundedDict

MEMORY_REQUESTS = 32
MIN_REQUESTS = 8  # Fewer say too little to refuse anyone on.
MAX_REASONS = 64  # A policy words them.


@dataclass(slots=True)
class _Departures:
    last_at_s: float = float("-inf")
    interval_s: float = 0.0
    count: int = 0


class Pace:
    def __init__(self) -> None:
        self._departures: BoundedDict[str, _Departures] = BoundedDict(MAX_REASONS)

    def departed(self, reason: str, arrived_at_s: float, now_s: float) -> None:
        departures = self._departures.get(reason) or _Departures()
        self._departures.remember(reason, departures)
        departures.count = min(departures.count + 1, MEMORY_REQUESTS)
        interval_s = now_s - max(departures.last_at_s, arrived_at_s)  # Time with nobody waiting does not count.
        departures.interval_s += (interval_s - departures.interval_s) / departures.count
        departures.last_at_s = now_s

    def wait_s(self, reason: str, ahead: float) -> float | None:
        departures = self._departures.get(reason)
        return (ahead + 1) * departures.interval_s if departures and departures.count >= MIN_REQUESTS else None
