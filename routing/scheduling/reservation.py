"""One of this replica's requests, from its pick until its stream ends. Its holder reports how the response goes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from routing.admission.estimate import cost_of
from routing.admission.quotas import Charge
from routing.health.pool_health import Failure, PoolHealth
from routing.health.resending import Offer
from routing.model.endpoint import Attempt, Endpoint
from routing.model.health import Verdict, verdict_of_status
from routing.model.observers import PASSED_OVER
from routing.model.outcome import Allowance, Outcome
from routing.model.placement import Choice
from routing.model.record import RequestRecord
from routing.model.request import FailedAttempt, Passed, Ticket
from routing.model.views import EndpointView
from routing.policies.interface import Policy
from routing.scheduling.bookings import Bookings
from routing.scheduling.members import Members
from routing.scheduling.placer import Placer
from routing.scheduling.stages import NO_HELPERS, Helpers

FALLBACK_POOL = "x-epp-fallback-pool"
FALLBACK_REASON = "x-epp-fallback-reason"


class LastFailure(NamedTuple):
    """How the last attempt of an offer ended."""

    status: int | None  # None: the endpoint gave no answer.
    never_connected: bool = False
    refuses_our_key: bool = False  # The pool's own, not a client's.


@dataclass(frozen=True, slots=True)
class PoolParts:
    """What a pool's reservations share."""

    clock: Callable[[], float]
    members: Members
    bookings: Bookings
    health: PoolHealth
    placer: Placer
    policy: Policy
    on_ended: Callable[[RequestRecord], None]
    on_passed_on: Callable[[RequestRecord], None]


class Reservation:
    __slots__ = ("_attempt", "_charge", "_helpers", "_offer", "_parts", "choice", "record", "ticket")

    def __init__(
        self,
        parts: PoolParts,
        record: RequestRecord,
        choice: Choice,
        attempt: Attempt,
        helpers: Helpers,
        charge: Charge | None,
    ) -> None:
        """The attempts are already booked."""
        self.record = record
        self.choice = choice
        self.ticket: Ticket = attempt.ticket
        self._parts = parts
        self._attempt = attempt
        self._helpers = helpers
        self._charge = charge
        self._offer: Offer | None = None
        record.choice = choice
        record.endpoint = attempt.endpoint
        record.hit = attempt.hit
        record.pull_from = helpers.computing(attempt).pull_from
        record.prefill_on = helpers.prefiller
        record.encode_on = helpers.encoders

    @property
    def endpoint(self) -> Endpoint:
        return self._attempt.endpoint

    @property
    def stamp(self) -> str | None:
        """The session id to send, if an engine's KV events are followed and the client gave none."""
        if self.ticket.request.engine_session is not None:
            return None
        return self._attempt.hit.stamp or self._helpers.computing(self._attempt).hit.stamp

    def offer(
        self, count: int, resends: bool = False, reachable: Callable[[EndpointView], bool] | None = None
    ) -> Offer:
        """The chosen endpoint and its fallbacks, at most `count` in all.

        `resends` says that the proxy can also go on from a server that has had the request, and name another rank
        for each attempt. `reachable` says which endpoints it can go on to, if not all.
        """
        rank_index = self.choice.ranked[0].rank_index
        by_address: dict[str, EndpointView] = {}  # What fails one rank of a server fails the others.
        for endpoint in filter(reachable, self._best_first()):
            if resends or rank_index in (None, endpoint.rank_index):
                by_address.setdefault(endpoint.address, endpoint)
                if len(by_address) == count:
                    break
        endpoints = list(by_address.values())
        offer = self._parts.health.resend_rules(self._attempt, endpoints) if resends and count > 1 else Offer(endpoints)
        if self.record.may_have_crashed_one:
            offer = Offer(offer.endpoints, offer.statuses)
        self._offer = offer
        self.record.offered = offer.endpoints
        return offer

    @property
    def may_be_taken_back_if_hung(self) -> bool:
        """Never before `offer`."""
        offer = self._offer
        if not offer or not self._parts.health.backlogs.needs_watching(self._attempt):
            return False
        may_repeat = offer.after_reset or self.may_be_taken_back_if_reset
        return may_repeat and not offer.first_byte_timeout_s  # With a timeout, the proxy moves it itself.

    @property
    def may_be_taken_back_if_reset(self) -> bool:
        return bool(self._offer and self._offer.after_harmless_reset and not self._parts.placer.pinned(self.ticket))

    def endpoint_may_have_hung(self) -> bool:
        return self._parts.health.may_have_hung(self._attempt.endpoint)

    def is_better_off_elsewhere(self) -> bool:
        return self._parts.health.is_better_off_elsewhere(self._attempt)

    def _best_first(self) -> Iterator[EndpointView]:
        yield from self.choice.ranked
        helpers = [helper.endpoint for helper in self._helpers.attempts]
        yield from self._parts.placer.spares(self.ticket, self.record.side, helpers)

    def response_headers(self) -> list[tuple[str, str]]:
        ticket = self.ticket
        headers = [("set-cookie", cookie) for cookie in ticket.new_cookies]
        if ticket.passed:
            headers += [(FALLBACK_POOL, str(ticket.pool)), (FALLBACK_REASON, ticket.passed[0].reason)]
        return [*headers, *self._parts.policy.response_headers(self._attempt.endpoint)]

    def allowance(self) -> Allowance | None:
        """What the tenant has left, after what is set aside for this request."""
        return self._charge.allowance(self._parts.clock()) if self._charge else None

    def served_by(self, address: str, failures: Mapping[str, int | None] = {}, was_reset: bool = False) -> None:
        """The proxy says which endpoint it tried last. It takes a fallback when those before it fail.

        `failures` has the error status of each endpoint that gave one, and None for a last one that gave no answer.
        `was_reset` says that this last one had the request by then.
        """
        record = self.record
        if address == self._attempt.endpoint.address or record.outcome or record.first_token_at_s is not None:
            return
        parts = self._parts
        offered = self._offer.endpoints if self._offer else self.choice.ranked
        rank = next((each.rank for each in offered if each.address == address), None)
        served = parts.members.nearest(address, rank)
        if served and served in offered:
            failed_on = offered[: offered.index(served)]
            record.failed_on = [*record.failed_on, *failed_on]
            record.failed_with = [*record.failed_with, *(failures.get(tried.address) for tried in failed_on)]
            members = filter(None, (parts.members.by_id.get(tried.id) for tried in failed_on))
            earlier = [Failure(endpoint, failures.get(endpoint.address)) for endpoint in members]
            last = Failure(served, failures[address]) if address in failures else None
            parts.health.resent(self.ticket, earlier, last, was_reset)
        else:  # A proxy that goes elsewhere of its own accord says nothing against the first choice.
            record.left_the_offer = True
        if served:
            self._attempt = parts.bookings.move(self._attempt, served, parts.members.side_of(served))
            record.endpoint = served
            record.side = self._attempt.side
            record.hit = self._attempt.hit

    def answered(self, verdict: Verdict) -> None:
        if verdict is Verdict.FAILED and self.record.failed_on:  # It failed everywhere, so it may be the cause.
            verdict = Verdict.ERROR
            if self.record.was_taken_back:
                self._parts.health.resend_budget.spend(self.ticket.request, 1, self._parts.clock())
        if self._attempt.endpoint in self._parts.members:
            self._parts.health.answered(self._attempt, verdict)

    def first_token(self) -> None:
        if self.record.first_token_at_s is None and not self.record.outcome:
            self._release_helpers()
            self._parts.bookings.first_token(self._attempt)
            self.record.first_token_at_s = self._attempt.first_token_at_s

    def issued(self, response_id: str) -> None:
        """The endpoint stored a response that later requests may name."""
        self._parts.bookings.issued(self._attempt, response_id)

    def release(self, outcome: Outcome) -> None:
        """Only the first call counts."""
        record = self.record
        if record.outcome:
            return
        record.outcome = outcome
        record.ended_at_s = self._parts.clock()
        self._release_helpers()
        if outcome.status is None:  # No response came, so nobody has called `answered`.
            self.answered(Verdict.UNANSWERED)
        was_abandoned = not (outcome.complete or outcome.turned_down) and record.first_token_at_s is None
        never_began = was_abandoned and self._parts.health.stalls.never_began(self._attempt, record.ended_at_s)
        self._parts.bookings.release(self._attempt, outcome, never_began)
        had_first_token = record.first_token_at_s is not None
        if self._charge:
            record.cost = self._charge.settle(outcome, had_first_token)
        else:
            record.cost = cost_of(self.ticket.request, outcome, had_first_token)
        self._parts.on_ended(record)

    def pass_on(self, last: LastFailure) -> tuple[Passed, Charge | None]:
        """In place of `release`, for a request that goes on to another pool. It has not ended, and is still charged."""
        parts = self._parts
        record = self.record
        tried = [*zip(record.failed_on, record.failed_with, strict=True), (self.endpoint, last.status)]
        if last.never_connected:  # No request can be the cause of that, so it counts although it failed everywhere.
            for endpoint, status in tried:
                if status is None and isinstance(endpoint, Endpoint) and endpoint in parts.members:
                    parts.health.judge(endpoint, Verdict.FAILED)
        elif verdict := verdict_of_status(last.status) if last.status else Verdict.FAILED:
            self.answered(verdict)
        self._leave()
        failures = (FailedAttempt(endpoint.name, parts.members.side_of(endpoint), status) for endpoint, status in tried)
        return Passed.by(self.ticket, "servers_failed", tuple(failures)), self._charge

    def take_back(self, verdict: Verdict) -> Charge | None:
        """Like `pass_on`, for a request that stays in its pool."""
        self.answered(verdict)
        self._leave()
        return self._charge

    def _leave(self) -> None:
        self.record.outcome = PASSED_OVER
        self._release_helpers()
        self._parts.bookings.release(self._attempt, PASSED_OVER)
        self._parts.on_passed_on(self.record)

    def _release_helpers(self) -> None:
        attempts = self._helpers.attempts
        self._helpers = NO_HELPERS
        for helper in attempts:
            self._parts.bookings.release(helper, Outcome())
