"""The one place where requests wait: for room, for an endpoint to exist, or because the policy prefers to.

Higher priorities go first, and tenants of one priority take turns. A request that waits by the policy's choice is
never refused for it: when its time is up, the queue is full or the picker stops, it is sent on.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, zip_longest
from typing import Any, Generic, Protocol

from routing.admission.submission import Grant, Submission
from routing.config.pool import PoolSettings
from routing.model.outcome import Reason, Refusal
from routing.model.placement import Choice, Placement, Wait
from routing.model.request import Ticket

# A pass looks at this many requests, and then rests in proportion, so a deep queue cannot take over the process.
LOOKAHEAD = 128
REST_PER_REQUEST_S = 0.0005
# An engine's backlog also shrinks as time passes, so the queue is looked at this often even with no event.
RECHECK_S = 0.05
# The proxy may learn of a pool's first endpoint later than the picker does.
SETTLE_S = 1.0

_SHUTTING_DOWN = Refusal(Reason.SHUTTING_DOWN, "The picker is shutting down. Try again.", retry_after_s=1)


class Gate(Protocol[Grant]):
    """What the queue needs of its pool."""

    @property
    def endpoints_in_service(self) -> int: ...

    def saturation(self) -> float: ...

    def has_slot(self, pinned: bool) -> bool:
        """Whether any endpoint is below its limit. A pinned request may also want one whose side has no weight."""

    def is_pinned(self, ticket: Ticket) -> bool: ...

    def place(self, submission: Submission[Grant], may_hold: bool) -> Placement: ...

    def grant(self, submission: Submission[Grant], choice: Choice) -> None: ...

    def refuse(self, submission: Submission[Grant], refusal: Refusal) -> None: ...


@dataclass(slots=True, order=True)
class _Waiter:
    place_in_line_s: float
    serial: int
    submission: Submission[Any] = field(compare=False)
    tenant: str = field(compare=False)
    wait: Wait = field(compare=False)
    deadline_s: float = field(compare=False, default=0.0)
    was_held: bool = field(compare=False, default=False)  # There was room for it once, and the policy chose to wait.

    @property
    def ticket(self) -> Ticket:
        return self.submission.ticket


@dataclass(slots=True)
class _Band:
    lines: dict[str, list[_Waiter]] = field(default_factory=dict)  # By tenant, the longest unserved first.
    requests: int = 0
    size_bytes: int = 0


class WaitQueue(Generic[Grant]):
    def __init__(
        self, settings: PoolSettings, clock: Callable[[], float], wake_at: Callable[[float], None], gate: Gate[Grant]
    ) -> None:
        self.settings = settings
        self._clock = clock
        self._wake_at = wake_at
        self._gate = gate
        self._waiters: dict[Submission[Grant], _Waiter] = {}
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

    def __iter__(self) -> Iterator[Submission[Grant]]:
        return iter(self._waiters)

    def admit(self, submission: Submission[Grant]) -> None:
        ticket = submission.ticket
        queue = self.settings.queue
        if ticket.priority < 0 and not queue.flow_control and self._is_saturated_for(ticket):
            message = f"Pool {self.settings.name} is saturated, and sheds this priority."
            self._gate.refuse(submission, Refusal(Reason.SATURATED, message, retry_after_s=1))
            return
        may_wait = not self._draining and (ticket.request.proxy_waits or queue.hold_buffered)
        if self._changed and len(self) > self.held_by_choice:
            self._dispatch()  # Room that has just come free belongs to those who waited for it.
        settling = may_wait and self._waiters and self._clock() < self._settled_at_s
        wait = Wait.SETTLING if settling else self._try(submission, may_wait and queue.max_wait > 0)
        if wait and may_wait and self._patience_s(wait):
            self._trim(self._add(submission, wait))
            if wait is Wait.SLOT and not queue.flow_control:
                self._trim_to_max_queue_size()
            self._ask_for_tick()
        elif wait:
            self._gate.refuse(submission, self._refusal(wait))

    def discard(self, submission: Submission[Grant]) -> None:
        if waiter := self._waiters.get(submission):
            self._remove(waiter)

    def poke(self) -> None:
        """Something happened that may let a request go."""
        if self._waiters and not self._changed:
            self._changed = True
            self._ask_for_tick()

    def pool_changed(self, was_empty: bool) -> None:
        if self._waiters and was_empty != (not self._gate.endpoints_in_service):
            self._settled_at_s = self._clock() + SETTLE_S if was_empty else float("-inf")
            for waiter in self._waiters.values():
                self._set_wait(waiter, Wait.SETTLING if was_empty else Wait.EMPTY_POOL)
            self._ask_for_tick()
        self.poke()

    def tick(self) -> None:
        now_s = self._clock()
        if self._waiters and now_s >= self._next_pass_s():
            self._dispatch()
        while self._deadlines and self._deadlines[0][0] <= now_s:
            deadline_s, waiter = heapq.heappop(self._deadlines)
            if waiter.submission in self._waiters and waiter.deadline_s == deadline_s:
                self._expire(waiter)
        self._ask_for_tick()

    def drain(self) -> None:
        """From now on nothing waits: each request is sent on if it has somewhere to go, and refused if not."""
        self._draining = True
        for waiter in sorted(self._waiters.values(), key=lambda waiter: -waiter.ticket.priority):
            if self._try(waiter.submission, may_hold=False):
                self._refuse(waiter, _SHUTTING_DOWN)

    def _try(self, submission: Submission[Grant], may_hold: bool) -> Wait | None:
        """Decides the request, or says what it would wait for."""
        waiter = self._waiters.get(submission)
        is_due = self._draining or (waiter and waiter.was_held and not may_hold)
        if self.settings.queue.flow_control and not is_due and self._is_saturated_for(submission.ticket):
            return Wait.SATURATED
        result = self._gate.place(submission, may_hold).result
        if isinstance(result, Wait):
            return result
        if waiter:
            self._remove(waiter, served=True)
        if isinstance(result, Choice):
            self._gate.grant(submission, result)
        else:
            self._gate.refuse(submission, result)
        return None

    def _is_saturated_for(self, ticket: Ticket) -> bool:
        if ticket.request.bodyless or not self._gate.endpoints_in_service:
            return False
        return self._gate.saturation() >= self.settings.queue.saturation.threshold

    def _dispatch(self) -> None:
        now_s = self._clock()
        gate = self._gate
        if now_s < self._settled_at_s:
            return
        self._changed = False
        looked_at = sent = 0
        only_pinned = False  # The only free slots are on endpoints with no weight, which pinned requests alone can use.
        for waiter in islice(self._in_order(), LOOKAHEAD):
            if waiter.submission not in self._waiters or (only_pinned and not gate.is_pinned(waiter.ticket)):
                continue
            looked_at += 1
            wait = self._try(waiter.submission, now_s < waiter.ticket.arrived_at_s + self.settings.queue.max_wait)
            if wait is None:
                sent += 1
            elif wait is Wait.CHOICE:
                # The reverse change is never made, so one held by choice is still sent on when its time is up.
                if waiter.wait is not Wait.CHOICE:
                    self._set_wait(waiter, wait)
            elif wait is not Wait.SLOT or not gate.has_slot(pinned=True):
                break  # Those behind may want another side or endpoint, but none has room.
            else:
                only_pinned = not gate.has_slot(pinned=False)
        else:
            self._changed = sent > 0 and looked_at == LOOKAHEAD
        self._rest_until_s = now_s + looked_at * REST_PER_REQUEST_S

    def _in_order(self) -> Iterator[_Waiter]:
        for _, band in sorted(self._bands.items(), reverse=True):
            lines = [line[:LOOKAHEAD] for line in islice(band.lines.values(), LOOKAHEAD)]
            for turn in zip_longest(*lines):
                yield from filter(None, turn)

    def _expire(self, waiter: _Waiter) -> None:
        wait = self._try(waiter.submission, may_hold=False)
        if wait and waiter.wait is Wait.CHOICE:
            self._set_wait(waiter, wait)
        elif wait is Wait.EMPTY_POOL:
            self._refuse(waiter, self._refusal(wait))
        elif wait:
            message = f"The request waited too long for {wait.value}."
            self._refuse(waiter, Refusal(Reason.QUEUE_TIMEOUT, message, retry_after_s=1))

    def _trim(self, newcomer: _Waiter) -> None:
        """Brings the newcomer's band, and then the whole queue, back within their bounds."""
        queue = self.settings.queue
        priority = newcomer.ticket.priority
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
        room = self.settings.limits.max_queue_size * self._gate.endpoints_in_service
        if len(self) - self.held_by_choice <= room:
            return
        for _, band in sorted(self._bands.items()):
            lines = [[waiter for waiter in line if not waiter.was_held] for line in band.lines.values()]
            if any(lines):
                self._push_out(_last_in(filter(None, lines)))
                return

    def _push_out(self, waiter: _Waiter) -> None:
        wait = self._try(waiter.submission, may_hold=False) if waiter.wait is Wait.CHOICE else waiter.wait
        if wait:
            self._refuse(waiter, self._refusal(Wait.SATURATED if wait is Wait.EMPTY_POOL else wait))

    def _refusal(self, wait: Wait) -> Refusal:
        name = self.settings.name
        if self._draining:
            return _SHUTTING_DOWN
        if wait is Wait.EMPTY_POOL:
            message = f"Pool {name} has no ready endpoint that its selector admits and that has weight."
            return Refusal(Reason.NO_ENDPOINTS, message, retry_after_s=10)
        if wait is Wait.SLOT:
            message = f"Pool {name} is at maxConcurrentRequests and cannot queue the request."
            return Refusal(Reason.SATURATED, message, 1, self.settings.limits.overflow_status_code)
        return Refusal(Reason.SATURATED, f"Pool {name} is full and cannot queue the request.", retry_after_s=1)

    def _refuse(self, waiter: _Waiter, refusal: Refusal) -> None:
        self._remove(waiter)
        self._gate.refuse(waiter.submission, refusal)

    def _patience_s(self, wait: Wait) -> float:
        queue = self.settings.queue
        return {Wait.CHOICE: queue.max_wait, Wait.EMPTY_POOL: queue.empty_pool_timeout}.get(wait, queue.timeout)

    def _add(self, submission: Submission[Grant], wait: Wait) -> _Waiter:
        ticket = submission.ticket
        hold = submission.placement.hold
        place_s = ticket.arrived_at_s + (hold.handicap_s if hold else 0.0)
        tenant = ticket.request.tenant if self.settings.queue.fair else ""
        waiter = self._waiters[submission] = _Waiter(place_s, next(self._serials), submission, tenant, Wait.SLOT)
        band = self._bands.setdefault(ticket.priority, _Band())
        insort(band.lines.setdefault(tenant, []), waiter)
        band.requests += 1
        band.size_bytes += ticket.request.body_bytes
        self.size_bytes += ticket.request.body_bytes
        self._set_wait(waiter, wait)
        return waiter

    def _set_wait(self, waiter: _Waiter, wait: Wait) -> None:
        self.held_by_choice += (wait is Wait.CHOICE) - (waiter.wait is Wait.CHOICE)
        waiter.wait = wait
        waiter.was_held |= wait is Wait.CHOICE
        waiter.submission.waited_for = waiter.submission.waited_for or wait.value
        if wait is Wait.SETTLING and waiter.ticket.request.bodyless:
            waiter.deadline_s = self._settled_at_s  # It needs no room, so it must not stand behind those that do.
        else:
            since_s = waiter.ticket.arrived_at_s if wait is Wait.CHOICE else self._clock()
            waiter.deadline_s = since_s + self._patience_s(wait)
        heapq.heappush(self._deadlines, (waiter.deadline_s, waiter))

    def _remove(self, waiter: _Waiter, served: bool = False) -> None:
        ticket = waiter.ticket
        del self._waiters[waiter.submission]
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
            self._wake_at(min(self._next_pass_s(), self._deadlines[0][0]))


def _last_in(lines: Iterable[list[_Waiter]]) -> _Waiter:
    """The tenant with most in line makes room for the others."""
    return max(lines, key=lambda line: (len(line), line[-1].serial))[-1]
