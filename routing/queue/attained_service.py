"""Fairness with a memory: the tenant that has lately been served least goes first.

An agent sends one request and waits for it, so its line is never long, and only its past tells it from a newcomer.
"""

import heapq
from collections.abc import Callable, Iterator
from math import exp2, inf
from typing import NamedTuple

from routing.bounded_dict import BoundedDict
from routing.config.pool import LeastServed
from routing.model.record import MAX_TEXT
from routing.queue.lines import Band, Waiter

REMEMBERED_TENANTS = 50_000
OUTPUT_WEIGHT = 2  # Beside a token of input. It is the Go EPP's.


class _Served(NamedTuple):
    tokens: float
    at_s: float


class AttainedService:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._served: BoundedDict[str, _Served] = BoundedDict(REMEMBERED_TENANTS)

    def add(self, tenant: str, input_tokens: float, output_tokens: float, settings: LeastServed) -> None:
        """`tenant` is as a record has it."""
        now_s = self._clock()
        tokens = self._tokens(tenant, now_s, settings) + input_tokens + OUTPUT_WEIGHT * output_tokens
        self._served.remember(tenant, _Served(tokens, now_s))

    def in_order(self, settings: LeastServed, band: Band, most: int) -> Iterator[Waiter]:
        """Of each line, at most so many. Service and waiting are each scaled by how far the lines differ in them."""
        now_s = self._clock()
        lines = band.lines
        served = {tenant: self._tokens(tenant[:MAX_TEXT], now_s, settings) for tenant in lines}
        per_token = settings.service_weight / _spread(list(served.values()))
        per_second = settings.wait_weight / _spread([line[0].ticket.arrived_at_s for line in lines.values()])

        def rank(waiter: Waiter) -> tuple[float, int]:
            return per_token * served[waiter.tenant] - per_second * (now_s - waiter.ticket.arrived_at_s), waiter.serial

        return iter(heapq.merge(*[line[:most] for line in lines.values()], key=rank))

    def _tokens(self, tenant: str, now_s: float, settings: LeastServed) -> float:
        if not (served := self._served.get(tenant)):
            return 0
        half_lives = (now_s - served.at_s) / settings.half_life if settings.half_life else 0
        return served.tokens * exp2(-half_lives)


def _spread(values: list[float]) -> float:
    """Infinite if all are equal, so that the figure has no weight."""
    return (max(values) - min(values)) or inf
