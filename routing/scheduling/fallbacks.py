"""Moves a request to another pool when its own cannot serve it.

The order is depth first from the pool that the client's model chose: each entry of its `fallbackTo`, followed by that
pool's own. A request visits each pool once at most, and keeps its quota charge and its time of arrival.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from routing.affinity.stored_responses import StoredResponses
from routing.config.pool_links import model_in
from routing.model.placement import UNPLACED
from routing.model.request import Passed, Request, Ticket
from routing.queue.submission import Submission
from routing.scheduling.pool import Pending, Pool
from routing.scheduling.reservation import LastFailure, Reservation


class _Step(NamedTuple):
    pool: Pool
    model: str


class Fallbacks:
    """See `OtherPools`."""

    def __init__(self, pools: Mapping[str, Pool], responses: StoredResponses) -> None:
        self._pools = pools
        self._responses = responses

    def would_take(self, ticket: Ticket) -> bool:
        return self._next_unless_suspect(ticket) is not None

    def has_next(self, ticket: Ticket) -> bool:
        """Whether `take_back` may give anything."""
        return self._next(ticket) is not None

    def take(self, submission: Pending, passed: Passed) -> bool:
        if not (step := self._next_unless_suspect(submission.ticket)):
            return False
        submission.ticket = _moved(submission.ticket, passed, step)
        submission.placement = UNPLACED
        submission.taken_back = None
        step.pool.queue.admit(submission)
        return True

    def take_back(self, reservation: Reservation, failure: LastFailure) -> Pending | None:
        """For a request that its pool's servers have failed. `Suspects` decides whether it enters the next pool."""
        ticket = reservation.ticket
        if not _may_go_on_after(failure, ticket.request) or not (step := self._next(ticket)):
            return None
        passed, charge = reservation.pass_on(failure)
        passed = replace(passed, crashed=tuple(self._pools[passed.pool].crashed_by(ticket)))
        return Submission.between_passes(_moved(ticket, passed, step), charge, reservation.record.waited_for)

    def following_response(self, ticket: Ticket) -> Ticket:
        """A request that names a response that a fallback pool stored falls back too, whichever model it names."""
        if not (stored := self._responses.find(ticket.request.previous_response_id)):
            return ticket
        if stored.pool != ticket.pool:
            for step in self._allowed_steps(ticket):
                if step.pool.name == stored.pool:
                    return _moved(ticket, Passed.by(ticket, "previous_response_id"), step)
        if stored.fell_back_from not in (None, ticket.pool):
            passed = replace(Passed.by(ticket, "previous_response_id"), pool=stored.fell_back_from)
            return replace(ticket, passed=(passed,))
        return ticket

    def _next_unless_suspect(self, ticket: Ticket) -> _Step | None:
        pool = self._pools.get(str(ticket.pool))
        return None if pool and pool.is_left_standing(ticket, pool.crashed_by(ticket)) else self._next(ticket)

    def _next(self, ticket: Ticket) -> _Step | None:
        pool = self._pools.get(str(ticket.pool))
        if not pool or pool.is_tied_here(ticket):
            return None
        visited = {ticket.pool, *(passed.pool for passed in ticket.passed)}
        steps = (step for step in self._allowed_steps(ticket) if step.pool.name not in visited)
        return next((step for step in steps if step.pool.is_worth_trying(ticket)), None)

    def _allowed_steps(self, ticket: Ticket) -> Iterator[_Step]:
        first = ticket.passed[0] if ticket.passed else Passed.by(ticket, "")
        allowed = ticket.request.allowed_models
        for step in self._steps_from(first.pool, first.target_model, {first.pool}):
            is_same_model = step.model in (first.model, first.target_model)
            # With no model in the request, there is none to replace.
            if is_same_model or (first.model and (allowed is None or step.model in allowed)):
                yield step

    def _steps_from(self, name: str, sent_as: str, seen: set[str]) -> Iterator[_Step]:
        # A reload can leave a pool unlisted, or an earlier one serving, for a while.
        for fallback in self._pools[name].settings.fallback_to if name in self._pools else ():
            if (pool := self._pools.get(fallback.pool)) and pool.name not in seen:
                seen.add(pool.name)
                if (model := model_in(pool.settings, fallback, sent_as)) is not None:
                    yield _Step(pool, model)
                yield from self._steps_from(pool.name, model or sent_as, seen)


def _may_go_on_after(failure: LastFailure, request: Request) -> bool:
    if failure.status == 429 or failure.never_connected or failure.refuses_our_key:
        return True
    return failure.status in (None, 502, 503) and not request.may_store  # The engine may have done the work.


def _moved(ticket: Ticket, passed: Passed, step: _Step) -> Ticket:
    request = replace(ticket.request, model=step.model, model_override=None, rank_index=None)
    return replace(step.pool.ticket_for(request, ticket.arrived_at_s), passed=(*ticket.passed, passed))
