"""Recent decisions, kept as the references that routing made anyway, and put into words only when asked for.

A record names no header, key or prompt, so a finished request's credentials are not kept alive by it.
"""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

from msgspec import Struct

from epp.dataplane.local_replies import LocalReply, status_of
from routing.model.endpoint import Endpoint
from routing.model.request import Outcome, Refusal, Request
from routing.model.reservation import Choice, Observer, Reservation, Ticket
from routing.router import Router

REMEMBERED_DECISIONS = 4096
MAX_TEXT = 200  # Of what a client wrote.


class Decision(Struct):
    """A Struct, since one is made for every request, and its constructor is not Python's."""

    id: str
    model: str
    target_model: str
    tenant: str
    priority: int
    pool: str | None
    side: str | None
    side_was_empty: bool
    prompt_bytes: int
    arrived_at_s: float
    waited_for: str | None
    narrowed: list[tuple[str, Sequence[Endpoint]]]
    decided_at_s: float
    outcome: Outcome | None  # None: it waits or runs.
    refusal: str | None = None
    choice: Choice | None = None
    endpoint: Endpoint | None = None
    prefill_on: Endpoint | None = None
    cached_bytes: int = 0
    first_token_at_s: float | None = None
    released_at_s: float | None = None

    @classmethod
    def of(cls, ticket: Ticket, decided_at_s: float, outcome: Outcome | None, refusal: str | None = None) -> "Decision":
        request = ticket.request
        return cls(
            request.id[:MAX_TEXT],
            request.model[:MAX_TEXT],
            ticket.model[:MAX_TEXT],
            request.tenant[:MAX_TEXT],
            ticket.priority,
            ticket.pool.name if ticket.pool else None,
            ticket.side,
            ticket.side_was_empty,
            request.prompt.size_bytes,
            ticket.arrived_at_s,
            ticket.waited_for,
            ticket.narrowed,
            decided_at_s,
            outcome,
            refusal,
        )

    @classmethod
    def of_reservation(cls, reservation: Reservation) -> "Decision":
        decision = cls.of(reservation.ticket, reservation.booked_at_s, reservation.outcome)
        decision.choice = reservation.choice
        decision.endpoint = reservation.endpoint
        decision.prefill_on = reservation.prefill.endpoint if reservation.prefill else None
        decision.cached_bytes = reservation.cached_bytes
        decision.first_token_at_s = reservation.first_token_at_s
        decision.released_at_s = reservation.released_at_s
        return decision

    @property
    def state(self) -> str:
        if self.refusal:
            return "refused"
        if not self.choice:
            return "left while waiting" if self.outcome else "waiting"
        if not self.outcome:
            return "running"
        return "answered" if self.outcome.complete else "cut short"

    @property
    def ttft_s(self) -> float | None:
        """From the pick, as a policy predicts it."""
        return None if self.first_token_at_s is None else self.first_token_at_s - self.decided_at_s

    @property
    def expected_cached(self) -> float | None:
        return self.cached_bytes / self.prompt_bytes if self.choice and self.prompt_bytes else None

    @property
    def cached(self) -> float | None:
        usage = (self.outcome or Outcome()).usage
        if usage.cached_tokens is None or not usage.input_tokens:
            return None
        return usage.cached_tokens / usage.input_tokens

    def summary(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "state": self.state,
            "status": self.outcome and self.outcome.status,
            "refusal": self.refusal,
            "model": self.model,
            "side": self.side,
            "endpoint": self.endpoint and self.endpoint.name,
            "by": self.choice and self.choice.by,
            "waited_s": self.decided_at_s - self.arrived_at_s if self.waited_for else 0,
            "ttft_s": self.ttft_s,
            "expected_cached": self.expected_cached,
            "cached": self.cached,
        }


class Decisions(Observer):
    """Remembers requests that have ended. Those that wait or run are looked up where the router has them."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._ended: deque[Decision] = deque(maxlen=REMEMBERED_DECISIONS)

    def released(self, reservation: Reservation, outcome: Outcome) -> None:
        if not reservation.shadow:
            self._ended.append(Decision.of_reservation(reservation))

    def refused(self, ticket: Ticket, refusal: Refusal) -> None:
        why = f"{refusal.reason.value}: {refusal.message}"
        self._ended.append(Decision.of(ticket, self._router.clock(), Outcome(status_of(refusal)), why))

    def cancelled(self, ticket: Ticket) -> None:
        self._ended.append(Decision.of(ticket, self._router.clock(), Outcome()))

    def turned_away(self, request: Request, reply: LocalReply) -> None:
        ticket = Ticket.turned_away(request, self._router.clock())
        self._ended.append(Decision.of(ticket, ticket.arrived_at_s, Outcome(reply.status), reply.code))

    def find(self, request_id: str) -> Decision | None:
        """A client may use one id twice: a request in progress comes first, then the last to end."""
        request_id = request_id[:MAX_TEXT]
        for pool in self._router.pools.values():
            for ticket in pool.queue:
                if ticket.request.id[:MAX_TEXT] == request_id:
                    return Decision.of(ticket, self._router.clock(), None)
            for endpoint in pool.endpoints.values():
                for reservation in endpoint.reservations:
                    if not reservation.shadow and reservation.ticket.request.id[:MAX_TEXT] == request_id:
                        return Decision.of_reservation(reservation)
        return next((decision for decision in reversed(self._ended) if decision.id == request_id), None)

    def latest(self, count: int) -> list[Decision]:
        """Of those that have ended, the last first."""
        return list(islice(reversed(self._ended), count))
