"""A router for one case, on a clock that the case moves."""

from math import inf, isnan
from random import Random

from routing.config.pool import PoolSettings
from routing.config.schema import from_plain
from routing.model.endpoint import EndpointSpec
from routing.model.outcome import Refusal
from routing.model.request import Request
from routing.router import Router
from routing.scheduling.pool import PoolSnapshot
from routing.scheduling.reservation import Reservation


class SmallRouter:
    def __init__(self, rng: Random, endpoints: int, **settings: object) -> None:
        """`settings` are the pool's, as a configuration file has them."""
        self.now_s = 1000.0
        self._wake_at_s = inf
        self.router = Router(lambda: self.now_s, rng, self._wake_at)
        specs = tuple(EndpointSpec(f"127.0.0.1:{8000 + number}") for number in range(endpoints))
        self.router.update([PoolSnapshot(from_plain({"name": "chat", **settings}, PoolSettings), specs)])
        self.pool = self.router.pools["chat"]

    def reserve(self, request: Request) -> Reservation | None:
        """None if it would wait, or is refused."""
        decisions: list[Reservation | Refusal] = []
        self.router.cancel(self.router.submit(request, decisions.append))
        return next((each for each in decisions if isinstance(each, Reservation)), None)

    def advance(self, seconds: float) -> None:
        self.now_s += seconds
        if self._wake_at_s <= self.now_s:
            self._wake_at_s = inf
            self.router.tick()

    def _wake_at(self, time_s: float) -> None:
        assert not isnan(time_s)
        self._wake_at_s = min(self._wake_at_s, time_s)
