"""The order of waiting requests: by priority, then fairly between tenants, then by each one's place in its line."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

from routing.model.placement import Wait
from routing.model.request import Ticket
from routing.queue.submission import Submission


@dataclass(slots=True, order=True)
class Waiter:
    place_s: float
    serial: int
    submission: Submission[Any] = field(compare=False)
    tenant: str = field(compare=False)
    cost: float = field(compare=False)  # To its tenant's share.
    wait: Wait = field(compare=False)
    asked_at_s: float = field(compare=False)
    deadline_s: float = field(compare=False, default=0.0)
    was_held: bool = field(compare=False, default=False)  # There was room for it once, and the policy chose to wait.

    @property
    def ticket(self) -> Ticket:
        return self.submission.ticket


class Band:
    """The requests of one priority, under start-time fair queueing: the line that has been served least goes next."""

    def __init__(self) -> None:
        self.lines: dict[str, list[Waiter]] = {}
        self.requests = 0
        self.size_bytes = 0
        self._served: dict[str, float] = {}
        # What a line that had always waited would have been served. New lines start here, so idling earns nothing.
        self._fair_share = 0.0
        self._last_share = 0.0  # It is added one request late, so that a new line starts ahead of a busy one.

    def add(self, waiter: Waiter) -> None:
        if waiter.tenant not in self.lines:
            if len(self._served) > 2 * len(self.lines) + 64:
                self._served = {tenant: self._served[tenant] for tenant in self.lines}
            self._served[waiter.tenant] = self._start_of(waiter.tenant)
        insort(self.lines.setdefault(waiter.tenant, []), waiter)
        self.requests += 1
        self.size_bytes += waiter.ticket.request.body_bytes

    def remove(self, waiter: Waiter) -> None:
        line = self.lines[waiter.tenant]
        del line[bisect_left(line, waiter)]
        if not line:
            del self.lines[waiter.tenant]
        self.requests -= 1
        self.size_bytes -= waiter.ticket.request.body_bytes

    def charge(self, tenant: str, cost: float) -> None:
        """A request was sent on. It counts if its tenant has a line, whether or not it stood in it."""
        if tenant in self.lines:
            self._served[tenant] += cost
            self._fair_share += self._last_share
            self._last_share = cost / len(self.lines)

    def would_be_first(self, tenant: str) -> bool:
        """Whether a tenant with no line would go before all that have one. Of equals, a longer line yields."""
        start = self._start_of(tenant)
        if tenant in self.lines:
            return False
        return all((start, 1) < (self._served[other], len(line)) for other, line in self.lines.items())

    def in_order(self, most: int) -> Iterator[Waiter]:
        """Of each line, at most so many. Requests may leave meanwhile."""
        served_of = self._served
        # A line is copied only when its turn comes: there may be thousands, and a pass reads few.
        heads: list[tuple[float, float, int, int, list[Waiter]]] = [
            (served_of[tenant], line[0].place_s, line[0].serial, 0, line) for tenant, line in self.lines.items()
        ]
        heapq.heapify(heads)
        while len(heads) > 1:
            served, _, _, at, line = heapq.heappop(heads)
            line = line if at else line[:most]
            if at + 1 < len(line):
                following = line[at + 1]
                heapq.heappush(heads, (served + line[at].cost, following.place_s, following.serial, at + 1, line))
            yield from line[at : at + 1]
        for *_, at, line in heads:
            yield from line[at:most]

    def _start_of(self, tenant: str) -> float:
        return max(self._served.get(tenant, 0.0), self._fair_share)


class Lines:
    def __init__(self) -> None:
        self.bands: dict[int, Band] = {}
        self.requests = 0
        self.size_bytes = 0

    def add(self, waiter: Waiter) -> None:
        priority = waiter.ticket.priority
        if priority not in self.bands:
            self.bands[priority] = Band()
        self.bands[priority].add(waiter)
        self.requests += 1
        self.size_bytes += waiter.ticket.request.body_bytes

    def remove(self, waiter: Waiter) -> None:
        band = self.bands[waiter.ticket.priority]
        band.remove(waiter)
        self.requests -= 1
        self.size_bytes -= waiter.ticket.request.body_bytes
        if not band.requests:
            del self.bands[waiter.ticket.priority]

    def move_up(self, waiters: Iterable[Waiter], place_s: float) -> None:
        """Each stays in its own line, so no priority or tenant gains on another."""
        for waiter in waiters:
            if place_s < waiter.place_s:
                line = self.bands[waiter.ticket.priority].lines[waiter.tenant]
                del line[bisect_left(line, waiter)]
                waiter.place_s = place_s
                waiter.asked_at_s = -inf  # What it waits for has probably changed.
                insort(line, waiter)

    def charge(self, priority: int, tenant: str, cost: float) -> None:
        if band := self.bands.get(priority):
            band.charge(tenant, cost)

    @property
    def count(self) -> int:
        return sum(len(band.lines) for band in self.bands.values())

    def about_ahead_of(self, waiter: Waiter) -> int:
        """With no walk through the queue: as if the other lines of its band were all of one length."""
        priority = waiter.ticket.priority
        band = self.bands[priority]
        line = band.lines[waiter.tenant]
        in_line = bisect_left(line, waiter)
        beside = min(band.requests - len(line), (in_line + 1) * (len(band.lines) - 1))
        return in_line + beside + sum(above.requests for other, above in self.bands.items() if other > priority)

    def would_be_first(self, priority: int, tenant: str) -> bool:
        """Whether requests wait, and a new one would go before them all by its priority or its tenant's share."""
        if not self.bands:
            return False
        highest = max(self.bands)
        return priority > highest or (priority == highest and self.bands[highest].would_be_first(tenant))

    def in_order(self, most: int, band_order: Callable[[Band, int], Iterator[Waiter]]) -> Iterator[Waiter]:
        for priority in sorted(self.bands, reverse=True):
            if band := self.bands.get(priority):
                yield from band_order(band, most)
