"""When conversations outnumber the cache, those that are out of it take turns to come in."""

from collections.abc import Container
from math import inf
from typing import NamedTuple

from routing.latency.model import Forecast
from routing.model.views import EndpointView

PATIENCE_WORK = 4_800_000  # The wait that a request with no objective is taken to accept. Turns reach their full share.
TURN_SHARE = 0.36  # Of an engine's time. Turns then come fast enough for a tail within twice a plain router's.


class _Turn(NamedTuple):
    at_s: float
    work: float


class Turns:
    def __init__(self) -> None:
        self.horizon_s = 0.0  # Evicting a block that has been idle for less than this takes a turn.
        self._last: dict[EndpointView, _Turn] = {}
        self._last_awaited_s = -inf

    def are_under_way(self, now_s: float) -> bool:
        return now_s < self._last_awaited_s + self.horizon_s

    def is_due(self, forecast: Forecast, waited_s: float, now_s: float) -> bool:
        """Turns take a share of an engine's time, which grows with the wait."""
        if not (last := self._last.get(forecast.endpoint)):
            return True
        share = TURN_SHARE * min(1, waited_s / (PATIENCE_WORK * forecast.work_s))
        return (now_s - last.at_s) * share >= last.work * forecast.work_s

    def awaited(self, now_s: float) -> None:
        self._last_awaited_s = now_s

    def taken(self, endpoint: EndpointView, work: float, now_s: float) -> None:
        self._last[endpoint] = _Turn(now_s, work)

    def keep_only(self, endpoints: Container[EndpointView]) -> None:
        self._last = {endpoint: turn for endpoint, turn in self._last.items() if endpoint in endpoints}
