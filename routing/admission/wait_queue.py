"""The one place where requests wait: for room, for an endpoint to exist, or because the policy prefers to.

Higher priorities go first, and tenants of one priority take turns. A request that waits by the policy's choice is
never refused for it: when its time is up, the queue is full or the picker stops, it is sent on.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import count, islice, zip_longest
from typing import TYPE_CHECKING

from routing.admission.saturation import is_saturated
from routing.model.request import Reason, Refusal
from routing.model.reservation import Choice, Ticket

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

# A pass looks at this many requests, and then rests in proportion, so a deep queue cannot take over the process.
LOOKAHEAD = 128
REST_PER_REQUEST_S = 0.0005
# Backlog drains with the clock, not only with events.
RECHECK_S = 0.05
# The proxy may learn of a pool's first endpoint later than the picker does.
SETTLE_S = 1.0

_SHUTTING_DOWN = Refusal(Reason.SHUTTING_DOWN, "The picker is shutting down. Try again.")


class Wait(Enum):
    CHOICE = "a better placement"
    SLOT = "an endpoint below maxConcurrentRequests"
    SATURATED = "the pool to be less saturated"
    EMPTY_POOL = "an endpoint to exist"
    SETTLING = "the proxy to learn of the pool's first endpoint"


@dataclass(slots=True, order=True)
class _Waiter:
    place_in_line_s: float
    serial: int
    ticket: Ticket = field(compare=False)
    tenant: str = field(compare=False)
    wait: Wait = field(compare=False)
    deadline_s: float = field(compare=False, default=0.0)
    was_held: bool = field(compare=False, default=False)  # There was room for it once, and the policy chose to wait.


@dataclass(slots=True)
class _Band:
    lines: dict[str, list[_Waiter]] = field(default_factory=dict)  # By tenant, the longest unserved first.
    requests: int = 0
    size_bytes: int = 0


class WaitQueue:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._waiters: dict[Ticket, _Waiter] = {}
        self._bands: dict[int, _Band] = {}
        self._deadlines: list[tuple[float, _Waiter]] = []
        self._serials = count()
        self._changed = False
        self._draining = False
        self._rest_until_s = float("-inf")
        self._settled_at_s = float("-inf")
        self.size_bytes = 0
        self.held_by_choice = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._waiters)

    def admit(self, ticket: Ticket) -> None:
        pool = self._pool
        if ticket.priority < 0 and not pool.settings.queue.flow_control and self._is_saturated_for(ticket):
            pool.refuse(ticket, Refusal(Reason.SATURATED, f"Pool {pool.name} is saturated, and sheds this priority."))
            return
        may_wait = not self._draining and (ticket.request.proxy_waits or pool.settings.queue.hold_buffered)
        if self._changed and len(self) > self.held_by_choice:
            self._dispatch()  # Room that has just come free belongs to those who waited for it.
        settling = may_wait and self._waiters and pool.clock() < self._settled_at_s
        wait = Wait.SETTLING if settling else self._try(ticket, may_wait and pool.settings.queue.max_wait > 0)
        if wait and may_wait and self._patience_s(wait):
            self._add(ticket, wait)
            self._trim(self._waiters[ticket])
            if wait is Wait.SLOT and not pool.settings.queue.flow_control:
                self._trim_to_max_queue_size()
            self._ask_for_tick()
        elif wait:
            pool.refuse(ticket, self._refusal(wait))

    def discard(self, ticket: Ticket) -> None:
        if waiter := self._waiters.get(ticket):
            self._remove(waiter)

    def poke(self) -> None:
        """Something happened that may let a request go."""
        if self._waiters and not self._changed:
            self._changed = True
            self._ask_for_tick()

    def pool_changed(self, was_empty: bool) -> None:
        pool = self._pool
        if self._waiters and was_empty != (not pool.placement.in_service):
            self._settled_at_s = pool.clock() + SETTLE_S if was_empty else float("-inf")
            for waiter in self._waiters.values():
                self._set_wait(waiter, Wait.SETTLING if was_empty else Wait.EMPTY_POOL)
            self._ask_for_tick()
        self.poke()

    def tick(self) -> None:
        now_s = self._pool.clock()
        if self._waiters and now_s >= self._next_pass_s():
            self._dispatch()
        while self._deadlines and self._deadlines[0][0] <= now_s:
            deadline_s, waiter = heapq.heappop(self._deadlines)
            if waiter.ticket in self._waiters and waiter.deadline_s == deadline_s:
                self._expire(waiter)
        self._ask_for_tick()

    def drain(self) -> None:
        """From now on nothing waits."""
        self._draining = True
        self.flush(_SHUTTING_DOWN)

    def flush(self, refusal: Refusal) -> None:
        """Sends on every request that has somewhere to go, and refuses the rest."""
        for waiter in sorted(self._waiters.values(), key=lambda waiter: -waiter.ticket.priority):
            if self._try(waiter.ticket, may_hold=False):
                self._refuse(waiter, refusal)

    def _try(self, ticket: Ticket, may_hold: bool) -> Wait | None:
        """Decides the ticket, or says what it would wait for."""
        pool, waiter = self._pool, self._waiters.get(ticket)
        is_due = self._draining or (waiter and waiter.was_held and not may_hold)
        if pool.settings.queue.flow_control and not is_due and self._is_saturated_for(ticket):
            return Wait.SATURATED
        result = pool.placement.place(ticket, may_hold)
        if isinstance(result, Wait):
            return result
        if waiter:
            self._remove(waiter, served=True)
        if isinstance(result, Choice):
            pool.grant(ticket, result)
        else:
            pool.refuse(ticket, result)
        return None

    def _is_saturated_for(self, ticket: Ticket) -> bool:
        return bool(self._pool.placement.in_service) and not ticket.request.bodyless and is_saturated(self._pool)

    def _dispatch(self) -> None:
        now_s, placement = self._pool.clock(), self._pool.placement
        if now_s < self._settled_at_s:
            return
        self._changed = False
        looked_at = sent = 0
        only_pinned = False  # They may want an endpoint with no weight, which is all that has room.
        for waiter in islice(self._in_order(), LOOKAHEAD):
            if waiter.ticket not in self._waiters or (only_pinned and not placement.pinned(waiter.ticket)):
                continue
            looked_at += 1
            wait = self._try(waiter.ticket, now_s < waiter.ticket.arrived_at_s + self._pool.settings.queue.max_wait)
            if wait is None:
                sent += 1
            elif wait is Wait.CHOICE:
                # Never the other way: one held by choice keeps that promise while there happens to be no room.
                if waiter.wait is not Wait.CHOICE:
                    self._set_wait(waiter, wait)
            elif wait is not Wait.SLOT or not any(map(placement.has_slot, placement.answering.endpoints)):
                break  # Those behind may want another side or endpoint, but none has room.
            else:
                only_pinned = not any(map(placement.has_slot, placement.in_service))
        else:
            self._changed = sent > 0 and looked_at == LOOKAHEAD
        self._rest_until_s = now_s + looked_at * REST_PER_REQUEST_S

    def _in_order(self) -> Iterator[_Waiter]:
        for _, band in sorted(self._bands.items(), reverse=True):
            lines = [line[:LOOKAHEAD] for line in islice(band.lines.values(), LOOKAHEAD)]
            for turn in zip_longest(*lines):
                yield from filter(None, turn)

    def _expire(self, waiter: _Waiter) -> None:
        wait = self._try(waiter.ticket, may_hold=False)
        if wait and waiter.wait is Wait.CHOICE:
            self._set_wait(waiter, wait)
        elif wait is Wait.EMPTY_POOL:
            self._refuse(waiter, self._refusal(wait))
        elif wait:
            self._refuse(waiter, Refusal(Reason.QUEUE_TIMEOUT, f"The request waited too long for {wait.value}."))

    def _trim(self, newcomer: _Waiter) -> None:
        """Brings the newcomer's band, and then the whole queue, back within their bounds."""
        queue, priority = self._pool.settings.queue, newcomer.ticket.priority
        bounds = {band.priority: band for band in queue.bands}
        bound = bounds.get(priority) or bounds.get(None)
        max_bytes = (bound and bound.max_bytes) or queue.max_bytes
        if newcomer.ticket.request.body_bytes > min(max_bytes, queue.max_bytes):
            self._push_out(newcomer)  # It would push out everyone else, and still not fit.
        if bound:
            max_requests = bound.max_requests or queue.max_requests
            while (band := self._bands.get(priority)) and (band.requests > max_requests or band.size_bytes > max_bytes):
                self._push_out(_last_in(band.lines.values()))
        while len(self) > queue.max_requests or self.size_bytes > queue.max_bytes:
            self._push_out(_last_in(self._bands[min(self._bands)].lines.values()))

    def _trim_to_max_queue_size(self) -> None:
        room = self._pool.settings.limits.max_queue_size * len(self._pool.placement.in_service)
        if len(self) - self.held_by_choice <= room:
            return
        for _, band in sorted(self._bands.items()):
            lines = [[waiter for waiter in line if not waiter.was_held] for line in band.lines.values()]
            if any(lines):
                self._push_out(_last_in(filter(None, lines)))
                return

    def _push_out(self, waiter: _Waiter) -> None:
        wait = self._try(waiter.ticket, may_hold=False) if waiter.wait is Wait.CHOICE else waiter.wait
        if wait:
            self._refuse(waiter, self._refusal(Wait.SATURATED if wait is Wait.EMPTY_POOL else wait))

    def _refusal(self, wait: Wait) -> Refusal:
        name, limits = self._pool.name, self._pool.settings.limits
        if self._draining:
            return _SHUTTING_DOWN
        if wait is Wait.EMPTY_POOL:
            which = " that its selector admits and that has weight" if self._pool.endpoints else ""
            return Refusal(Reason.NO_ENDPOINTS, f"Pool {name} has no ready endpoint{which}.", retry_after_s=10)
        if wait is Wait.SLOT:
            message = f"Pool {name} is at maxConcurrentRequests and cannot queue the request."
            return Refusal(Reason.SATURATED, message, status=limits.overflow_status_code)
        return Refusal(Reason.SATURATED, f"Pool {name} is full and cannot queue the request.")

    def _refuse(self, waiter: _Waiter, refusal: Refusal) -> None:
        self._remove(waiter)
        self._pool.refuse(waiter.ticket, refusal)

    def _patience_s(self, wait: Wait) -> float:
        queue = self._pool.settings.queue
        return {Wait.CHOICE: queue.max_wait, Wait.EMPTY_POOL: queue.empty_pool_timeout}.get(wait, queue.timeout)

    def _add(self, ticket: Ticket, wait: Wait) -> None:
        place_s = ticket.arrived_at_s + self._pool.policy.handicap_s(ticket)
        tenant = ticket.request.tenant if self._pool.settings.queue.fair else ""
        waiter = self._waiters[ticket] = _Waiter(place_s, next(self._serials), ticket, tenant, Wait.SLOT)
        band = self._bands.setdefault(ticket.priority, _Band())
        insort(band.lines.setdefault(tenant, []), waiter)
        band.requests += 1
        band.size_bytes += ticket.request.body_bytes
        self.size_bytes += ticket.request.body_bytes
        self._set_wait(waiter, wait)

    def _set_wait(self, waiter: _Waiter, wait: Wait) -> None:
        self.held_by_choice += (wait is Wait.CHOICE) - (waiter.wait is Wait.CHOICE)
        waiter.wait = wait
        waiter.was_held |= wait is Wait.CHOICE
        waiter.ticket.waited_for = waiter.ticket.waited_for or wait.value
        if wait is Wait.SETTLING and waiter.ticket.request.bodyless:
            waiter.deadline_s = self._settled_at_s  # It needs no room, so it must not stand behind those that do.
        else:
            since_s = waiter.ticket.arrived_at_s if wait is Wait.CHOICE else self._pool.clock()
            waiter.deadline_s = since_s + self._patience_s(wait)
        heapq.heappush(self._deadlines, (waiter.deadline_s, waiter))

    def _remove(self, waiter: _Waiter, served: bool = False) -> None:
        ticket = waiter.ticket
        del self._waiters[ticket]
        self.held_by_choice -= waiter.wait is Wait.CHOICE
        self.size_bytes -= ticket.request.body_bytes
        band = self._bands[ticket.priority]
        band.requests -= 1
        band.size_bytes -= ticket.request.body_bytes
        line = band.lines[waiter.tenant]
        del line[bisect_left(line, waiter)]
        if served or not line:
            del band.lines[waiter.tenant]
            if line:
                band.lines[waiter.tenant] = line
        if not band.requests:
            del self._bands[ticket.priority]
        if len(self._deadlines) > 4 * len(self):
            self._deadlines = sorted((waiter.deadline_s, waiter) for waiter in self._waiters.values())

    def _next_pass_s(self) -> float:
        return max(self._settled_at_s, self._rest_until_s + (0 if self._changed else RECHECK_S))

    def _ask_for_tick(self) -> None:
        if self._waiters:
            self._pool.wake_at(min(self._next_pass_s(), self._deadlines[0][0]))


def _last_in(lines: Iterable[list[_Waiter]]) -> _Waiter:
    """The tenant with most in line makes room for the others."""
    return max(lines, key=lambda line: (len(line), line[-1].serial))[-1]
