"""The one place where requests wait: for room, for an endpoint to exist, or because the policy prefers to.

A request that waits by the policy's choice is sent on at `maxWait`, when the queue is full and when the picker stops.
It is refused only if its client would otherwise give up on it, or after ten minutes.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, islice, takewhile
from math import inf
from statistics import fmean
from typing import Generic, Protocol

from routing.config.pool import PoolSettings
from routing.model.outcome import Refusal
from routing.model.placement import Choice, Placement, Standing, Wait
from routing.model.record import RequestRecord
from routing.model.request import Ticket
from routing.model.views import EndpointView
from routing.queue import refusals
from routing.queue.attained_service import AttainedService
from routing.queue.bounds import last_never_held, over_bounds
from routing.queue.followers import Followers
from routing.queue.kept_places import KeptPlaces
from routing.queue.lines import Band, Lines, Waiter
from routing.queue.pace import Pace
from routing.queue.submission import Grant, Submission

# A pass places this many requests at most, and then rests in proportion, so a deep queue cannot take over the process.
LOOKAHEAD = 32
REST_PER_REQUEST_S = 0.0005
REST_PER_LINE_S = 0.000_01
# It passes over those that wait for what a request ahead of them has just been denied, but for a few long unasked.
SCAN = 1024
REASK_AFTER_S = 5.0
REASKS = 2
# An engine's backlog also shrinks as time passes, so the queue is looked at this often even with no event.
RECHECK_S = 0.1
# The proxy may learn of a pool's first endpoint later than the picker does.
SETTLE_S = 1.0
LONGEST_HOLD_S = 600  # The official SDKs give up then.
TIMEOUT_SHARE = 0.9  # Of a client's timeout. The rest is for the way there and back, and for a forecast that is off.


class Gate(Protocol[Grant]):
    """What the queue needs of its pool."""

    @property
    def endpoints_in_service(self) -> int: ...

    def saturation(self) -> float: ...

    def has_slot(self, pinned: bool) -> bool:
        """Whether any endpoint is below its limit. A pinned request may also want one whose side has no weight."""

    def is_pinned(self, ticket: Ticket) -> bool: ...

    def tokens_of(self, ticket: Ticket) -> float: ...

    def place(self, submission: Submission[Grant], may_hold: bool, waited_s: float, is_first: bool) -> Placement: ...

    def grant(self, submission: Submission[Grant], choice: Choice) -> None: ...

    def refuse(self, submission: Submission[Grant], refusal: Refusal) -> None: ...


class WaitQueue(Generic[Grant]):
    def __init__(
        self, settings: PoolSettings, clock: Callable[[], float], wake_at: Callable[[float], None], gate: Gate[Grant]
    ) -> None:
        self.settings = settings
        self._clock = clock
        self._wake_at = wake_at
        self._gate = gate
        self._waiters: dict[Submission[Grant], Waiter] = {}
        self._lines = Lines()
        self._service = AttainedService(clock)
        self._followers = Followers()
        self._pace = Pace()
        self._kept_places = KeptPlaces()
        # It names waiters by serial, so that one that has left is freed at once, and not with thousands of others.
        self._deadlines: list[tuple[float, float, int]] = []
        self._by_serial: dict[int, Waiter] = {}
        self._serials = count()
        self._changed = False
        self._reordered = False  # Since this pass began.
        self._draining = False
        self._rest_until_s = -inf
        self._settled_at_s = -inf
        self.held_by_choice = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Submission[Grant]]:
        return iter(self._waiters)

    @property
    def size_bytes(self) -> int:
        return self._lines.size_bytes

    def standing(self, submission: Submission[Grant]) -> Standing:
        waiter = self._waiters[submission]
        places = (n for n, other in enumerate(islice(self._in_order(SCAN), SCAN)) if other is waiter)
        ahead = next(places, max(SCAN, self._lines.about_ahead_of(waiter)))
        return Standing(ahead + 1, len(self), _reason(waiter), self._expected_wait_s(waiter))

    def admit(self, submission: Submission[Grant]) -> None:
        ticket = submission.ticket
        queue = self.settings.queue
        if ticket.priority < 0 and not queue.flow_control and self._is_saturated_for(ticket):
            self._gate.refuse(submission, refusals.shed(self.settings))
            return
        may_wait = not self._draining and (ticket.request.proxy_waits or queue.hold_buffered)
        if self._changed and len(self) > self.held_by_choice:
            self._dispatch()  # Room that has just come free belongs to those who waited for it.
        settling = may_wait and self._waiters and self._clock() < self._settled_at_s
        wait = Wait.SETTLING if settling else self._try(submission, may_wait and self._patience_s(Wait.CHOICE) > 0)
        if wait and may_wait and self._patience_s(wait):
            waiter = self._add(submission, wait)
            self._make_room_for(waiter)
            self._refuse_if_hopeless(waiter)
            self._ask_for_tick()
        elif wait:
            self._gate.refuse(submission, self._no_room(wait))

    def discard(self, submission: Submission[Grant]) -> None:
        if waiter := self._waiters.get(submission):
            self._remove_unserved(waiter)

    def served(self, record: RequestRecord, bytes_per_token: float) -> None:
        """A request has ended on an endpoint."""
        if (settings := self.settings.queue.least_served) and (outcome := record.outcome) and not outcome.turned_down:
            input_tokens = outcome.usage.input_tokens or record.prompt_bytes / bytes_per_token
            self._service.add(record.tenant, input_tokens, outcome.output_tokens, settings)

    def poke(self) -> None:
        """Something happened that may let a request go."""
        if self._waiters and not self._changed:
            self._changed = True
            self._ask_for_tick()

    def pool_changed(self, was_empty: bool) -> None:
        if self._waiters and was_empty != (not self._gate.endpoints_in_service):
            self._settled_at_s = self._clock() + SETTLE_S if was_empty else -inf
            for waiter in self._waiters.values():
                self._set_wait(waiter, Wait.SETTLING if was_empty else Wait.EMPTY_POOL)
            self._ask_for_tick()
        self.poke()

    def tick(self) -> None:
        now_s = self._clock()
        if self._waiters and now_s >= self._next_pass_s():
            self._dispatch()
        while self._deadlines and self._deadlines[0][0] <= now_s:
            deadline_s, _, serial = heapq.heappop(self._deadlines)
            if (waiter := self._by_serial.get(serial)) and waiter.deadline_s == deadline_s:
                self._expire(waiter)
        self._ask_for_tick()

    def drain(self) -> None:
        """From now on nothing waits: each request is sent on if it has somewhere to go, and refused if not."""
        self._draining = True
        for waiter in list(self._in_order(len(self))):
            if self._try(waiter.submission, may_hold=False):
                self._refuse(waiter, refusals.SHUTTING_DOWN)

    def _try(self, submission: Submission[Grant], may_hold: bool) -> Wait | None:
        """Decides the request, or says what it would wait for."""
        ticket = submission.ticket
        waiter = self._waiters.get(submission)
        is_due = self._draining or (waiter and waiter.was_held and not may_hold)
        if self.settings.queue.flow_control and not is_due and self._is_saturated_for(ticket):
            return Wait.SATURATED
        is_first = not waiter and self._lines.would_be_first(ticket.priority, self._tenant_of(ticket))
        waited_s = self._waited_s(submission) if waiter or is_first else 0.0
        result = self._gate.place(submission, may_hold, waited_s, is_first).result
        if isinstance(result, Wait):
            return result
        if self._waiters and isinstance(result, Choice):
            self._lines.charge(ticket.priority, self._tenant_of(ticket), self._cost_of(ticket))
        if waiter:
            if isinstance(result, Choice) and (followers := self._followers.take_those_of(waiter, LOOKAHEAD)):
                self._lines.move_up(followers, waiter.place_s)
                self._changed = self._reordered = True
            self._remove(waiter)
        if isinstance(result, Refusal):
            self._gate.refuse(submission, result)
            return None
        if waiter:
            self._pace.departed(_reason(waiter), ticket.arrived_at_s, self._clock())
        self._gate.grant(submission, result)
        return None

    def _waited_s(self, submission: Submission[Grant]) -> float:
        """A policy gives way to a long wait, so any other line that the oldest does not outrank inherits its wait."""
        ticket = submission.ticket
        oldest = next(iter(self._waiters.values()))
        since_s = submission.in_line_since_s if submission in self._waiters else ticket.arrived_at_s
        is_other_line = (ticket.priority, self._tenant_of(ticket)) != (oldest.ticket.priority, oldest.tenant)
        if is_other_line and ticket.priority >= oldest.ticket.priority:
            since_s = min(since_s, oldest.submission.in_line_since_s)
        return self._clock() - since_s

    def _is_saturated_for(self, ticket: Ticket) -> bool:
        if ticket.request.bodyless or not self._gate.endpoints_in_service:
            return False
        return self._gate.saturation() >= self.settings.queue.saturation.threshold

    def _tenant_of(self, ticket: Ticket) -> str:
        return ticket.request.tenant if self.settings.queue.fair else ""

    def _cost_of(self, ticket: Ticket) -> float:
        return self._gate.tokens_of(ticket) if self.settings.is_fair_by_tokens else 1

    def _in_order(self, most: int) -> Iterator[Waiter]:
        settings = self.settings.queue.least_served
        return self._lines.in_order(most, partial(self._service.in_order, settings) if settings else Band.in_order)

    def _dispatch(self) -> None:
        now_s = self._clock()
        gate = self._gate
        if now_s < self._settled_at_s:
            return
        self._changed = self._reordered = False
        asked = sent = reasked = 0
        only_pinned = False  # The only free slots are on endpoints with no weight, which pinned requests alone can use.
        denied: dict[str, set[EndpointView]] = {}
        for waiter in islice(self._in_order(SCAN), SCAN):
            submission = waiter.submission
            if denied and _is_denied(waiter, denied):
                if reasked == REASKS or now_s < waiter.asked_at_s + REASK_AFTER_S:
                    continue
                reasked += 1
            if submission not in self._waiters or (only_pinned and not gate.is_pinned(waiter.ticket)):
                continue
            if asked == LOOKAHEAD or self._reordered:
                self._changed = sent > 0
                break
            asked += 1
            waiter.asked_at_s = now_s
            wait = self._try(submission, now_s < waiter.ticket.arrived_at_s + self._patience_s(Wait.CHOICE))
            if wait is None:
                sent += 1
            elif wait is Wait.CHOICE:
                # The reverse change is never made, so one held by choice is still sent on when its time is up.
                if waiter.wait is not Wait.CHOICE:
                    self._set_wait(waiter, wait)
                if hold := submission.placement.hold:
                    denied.setdefault(hold.reason, set()).update(hold.closed)
            elif wait is not Wait.SLOT or not gate.has_slot(pinned=True):
                break  # Those behind may want another side or endpoint, but none has room.
            else:
                only_pinned = not gate.has_slot(pinned=False)
        self._rest_until_s = now_s + asked * REST_PER_REQUEST_S + self._lines.count * REST_PER_LINE_S

    def _expire(self, waiter: Waiter) -> None:
        if waiter.wait is Wait.CHOICE:
            self._set_wait(waiter, Wait.CHOICE)  # `maxWait` may have changed.
            if waiter.deadline_s > self._clock():
                return
            if not self._ends_at_max_wait(waiter):
                if self._try(waiter.submission, may_hold=True):
                    self._refuse(waiter, refusals.too_late(self._expected_wait_s(waiter)))
                return
            self._send_on_above(waiter.ticket.priority)
        wait = self._try(waiter.submission, may_hold=False)
        if wait and waiter.wait is Wait.CHOICE:
            self._set_wait(waiter, wait)
        elif wait is Wait.EMPTY_POOL:
            self._refuse(waiter, self._no_room(wait))
        elif wait:
            self._refuse(waiter, refusals.timed_out(wait))

    def _ends_at_max_wait(self, waiter: Waiter) -> bool:
        return waiter.deadline_s >= waiter.ticket.arrived_at_s + self._patience_s(Wait.CHOICE)

    def _send_on_above(self, priority: int) -> None:
        """So that a request which can be held no longer does not reach an engine before a higher priority."""
        if priority < max(self._lines.bands):
            for waiter in list(takewhile(lambda w: w.ticket.priority > priority, self._in_order(LOOKAHEAD))):
                if waiter.wait is Wait.CHOICE:
                    self._try(waiter.submission, may_hold=False)

    def _refuse_if_hopeless(self, waiter: Waiter) -> None:
        """A client that would give up before its turn is told so now, and when to come back."""
        if waiter.wait is not Wait.CHOICE or waiter.submission not in self._waiters or self._ends_at_max_wait(waiter):
            return
        timeout_s = waiter.ticket.request.timeout_s
        if timeout_s and (expected_s := self._expected_wait_s(waiter)) and expected_s > timeout_s:
            self._refuse(waiter, refusals.too_late(expected_s))

    def _expected_wait_s(self, waiter: Waiter) -> float | None:
        """Only those that wait for the same thing hold it up. The oldest tell their share."""
        reason = _reason(waiter)
        alike = fmean(_reason(other) == reason for other in islice(self._waiters.values(), LOOKAHEAD))
        return self._pace.wait_s(reason, alike * self._lines.about_ahead_of(waiter))

    def _make_room_for(self, newcomer: Waiter) -> None:
        settings = self.settings
        lacks_a_slot = newcomer.wait is Wait.SLOT and not settings.queue.flow_control
        for waiter in over_bounds(self._lines, settings.queue, newcomer):
            self._push_out(waiter)
        room = settings.limits.max_queue_size * self._gate.endpoints_in_service
        if lacks_a_slot and len(self) - self.held_by_choice > room and (last := last_never_held(self._lines)):
            self._push_out(last)

    def _push_out(self, waiter: Waiter) -> None:
        wait = self._try(waiter.submission, may_hold=False) if waiter.wait is Wait.CHOICE else waiter.wait
        if wait:
            self._refuse(waiter, self._no_room(Wait.SATURATED if wait is Wait.EMPTY_POOL else wait))

    def _no_room(self, wait: Wait) -> Refusal:
        return refusals.SHUTTING_DOWN if self._draining else refusals.no_room(self.settings, wait)

    def _refuse(self, waiter: Waiter, refusal: Refusal) -> None:
        self._remove_unserved(waiter)
        self._gate.refuse(waiter.submission, refusal)

    def _patience_s(self, wait: Wait) -> float:
        queue = self.settings.queue
        if wait is Wait.CHOICE:
            return inf if queue.max_wait is None else queue.max_wait
        return queue.empty_pool_timeout if wait is Wait.EMPTY_POOL else queue.timeout

    def _add(self, submission: Submission[Grant], wait: Wait) -> Waiter:
        ticket = submission.ticket
        request = ticket.request
        now_s = self._clock()
        first_try_s = self._kept_places.take(request.tenant, request.prompt.turn_key, now_s)
        submission.in_line_since_s = ticket.arrived_at_s if first_try_s is None else first_try_s
        if self.settings.queue.order_for(ticket.priority) == "Deadline":
            handicap_s = inf if ticket.ttft_objective_s is None else ticket.ttft_objective_s
        else:
            handicap_s = hold.handicap_s if (hold := submission.placement.hold) else 0.0
        waiter = self._waiters[submission] = Waiter(
            place_s=submission.in_line_since_s + handicap_s,
            serial=next(self._serials),
            submission=submission,
            tenant=self._tenant_of(ticket),
            cost=self._cost_of(ticket),
            wait=Wait.SLOT,
            asked_at_s=now_s,
        )
        self._by_serial[waiter.serial] = waiter
        self._lines.add(waiter)
        if (hold := submission.placement.hold) and hold.follows_its_prefix:
            self._followers.add(waiter)
        self._set_wait(waiter, wait)
        return waiter

    def _set_wait(self, waiter: Waiter, wait: Wait) -> None:
        self.held_by_choice += (wait is Wait.CHOICE) - (waiter.wait is Wait.CHOICE)
        waiter.wait = wait
        waiter.was_held |= wait is Wait.CHOICE
        waiter.submission.waited_for = waiter.submission.waited_for or _reason(waiter)
        if wait is Wait.CHOICE:
            waiter.deadline_s = waiter.ticket.arrived_at_s + self._longest_hold_s(waiter.submission)
        elif wait is Wait.SETTLING and waiter.ticket.request.bodyless:
            waiter.deadline_s = self._settled_at_s  # It needs no room, so it must not stand behind those that do.
        else:
            waiter.deadline_s = self._clock() + self._patience_s(wait)
        heapq.heappush(self._deadlines, _deadline_of(waiter))

    def _longest_hold_s(self, submission: Submission[Grant]) -> float:
        max_wait = self.settings.queue.max_wait
        longest_s = LONGEST_HOLD_S if max_wait is None else max_wait
        if timeout_s := submission.ticket.request.timeout_s:
            first_byte_s = hold.first_byte_s if (hold := submission.placement.hold) else 0.0
            return min(longest_s, max(timeout_s / 2, TIMEOUT_SHARE * timeout_s - first_byte_s))
        return longest_s

    def _remove_unserved(self, waiter: Waiter) -> None:
        self._remove(waiter)
        if waiter.was_held:
            self._kept_places.keep(waiter.ticket.request, waiter.submission.in_line_since_s, self._clock())

    def _remove(self, waiter: Waiter) -> None:
        submission = waiter.submission
        del self._waiters[submission]
        del self._by_serial[waiter.serial]
        self.held_by_choice -= waiter.wait is Wait.CHOICE
        self._lines.remove(waiter)
        self._followers.discard(waiter)
        if len(self._deadlines) > 4 * len(self):
            self._deadlines = sorted(map(_deadline_of, self._waiters.values()))

    def _next_pass_s(self) -> float:
        return max(self._settled_at_s, self._rest_until_s + (0 if self._changed else RECHECK_S))

    def _ask_for_tick(self) -> None:
        if self._waiters:
            self._wake_at(min(self._next_pass_s(), self._deadlines[0][0]))


def _deadline_of(waiter: Waiter) -> tuple[float, float, int]:
    return waiter.deadline_s, waiter.place_s, waiter.serial


def _is_denied(waiter: Waiter, denied: Mapping[str, set[EndpointView]]) -> bool:
    hold = waiter.submission.placement.hold
    if not hold or not hold.wanted or waiter.wait is not Wait.CHOICE:
        return False
    return hold.reason in denied and hold.wanted <= denied[hold.reason]


def _reason(waiter: Waiter) -> str:
    hold = waiter.submission.placement.hold
    return hold.reason if hold and waiter.wait is Wait.CHOICE else waiter.wait.value
