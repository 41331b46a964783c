"""A request's passage: a ticket becomes a reservation or a refusal, and whoever observes the router hears each step."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from routing.model.endpoint import Endpoint
from routing.model.health import Verdict
from routing.model.request import Outcome, Refusal, Request

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Ticket:
    request: Request
    arrived_at_s: float
    on_decided: "Callable[[Reservation | Refusal], None] | None"
    pool: "Pool | None" = None
    model: str = ""  # After any rewrite.
    rewrite_name: str | None = None
    blocks: list[int] = field(default_factory=list)  # The prompt's chain under `model`.
    priority: int = 0
    hash_key: str | None = None
    caller_key: str | None = None
    new_cookies: dict[str, str] = field(default_factory=dict)  # By name, as `set-cookie` has them.
    session_header: tuple[str, str] | None = None  # For the response.
    side: str | None = None
    side_was_empty: bool = False  # Its own side could not serve, so it went to another.
    waited_for: str | None = None
    # Each step that narrowed the candidates: why some were left out, and those that remained.
    narrowed: list[tuple[str, Sequence[Endpoint]]] = field(default_factory=list)
    notes: Any = None  # The policy's own.

    @classmethod
    def turned_away(cls, request: Request, now_s: float) -> "Ticket":
        """For the record of a request that never reached the router."""
        return cls(request, now_s, None, model=request.model, priority=request.priority or 0)

    def in_subset(self, endpoint: Endpoint) -> bool:
        subset = self.request.subset
        return subset is None or endpoint.address in subset or endpoint.host in subset

    def decide(self, decision: "Reservation | Refusal") -> None:
        on_decided, self.on_decided = self.on_decided, None
        if on_decided:
            on_decided(decision)

    def cancel(self) -> None:
        """The client left. Harmless once the ticket is decided."""
        if self.on_decided and self.pool:
            self.on_decided = None
            self.pool.cancel(self)


@dataclass(slots=True)
class Choice:
    """A policy's answer. The figures are whatever it worked out anyway, kept so that the pick can be explained."""

    ranked: Sequence[Endpoint]  # Best first; the rest are fallbacks.
    by: str
    columns: Sequence[str] = ()
    figures: Sequence[Sequence[float]] = ()  # A row for each of `ranked`.
    expected_ttft_s: float | None = None


@dataclass(slots=True, eq=False)
class Reservation:
    """One request counted against one endpoint, from the pick until its stream ends. No timer expires it."""

    pool: "Pool"
    ticket: Ticket
    choice: Choice
    endpoint: Endpoint
    booked_at_s: float
    offered: Sequence[Endpoint]  # What the proxy may try, in order.
    # Booked by another replica, or as the prefill half of a request: it is load, but not a request of our own.
    shadow: bool = False
    is_prefill: bool = False
    prefill: "Reservation | None" = None
    cached_bytes: int = 0  # How much of the prompt the index expected the endpoint to hold.
    first_token_at_s: float | None = None
    released_at_s: float | None = None
    response_id: str | None = None
    outcome: Outcome | None = None

    @property
    def uncached_bytes(self) -> int:
        return self.ticket.request.prompt.size_bytes - self.cached_bytes

    def offer(self, count: int) -> Sequence[Endpoint]:
        self.offered = self.choice.ranked[:count]
        if missing := count - len(self.offered):
            self.offered = [*self.offered, *islice(self.pool.placement.spares(self), missing)]
        return self.offered

    def served_by(self, address: str) -> None:
        if address != self.endpoint.address and self.outcome is None:
            self.pool.move(self, address)

    def answered(self, verdict: Verdict) -> None:
        if verdict is Verdict.NOT_FOUND:
            self.pool.not_found.note(self, self.pool.clock())
        elif verdict is not Verdict.SERVED:
            self.pool.judge(self.endpoint, verdict)
        elif not self.ticket.request.bodyless:  # A server whose engine is dead may still list its models.
            self.pool.judge(self.endpoint, verdict)
            self.pool.not_found.served(self)

    def first_token(self) -> None:
        if self.first_token_at_s is None and self.outcome is None:
            self.pool.first_token(self)

    def issued(self, response_id: str) -> None:
        """The endpoint stored a response that later requests may name."""
        self.pool.issued(self, response_id)

    def release(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.pool.release(self, outcome)


class Observer:
    """Hears routing's events as they happen, on the request path. Override the ones you need, and be brief."""

    def booked(self, reservation: Reservation) -> None: ...

    def moved(self, reservation: Reservation, chosen: Endpoint) -> None:
        """The proxy used another endpoint. `reservation.endpoint` is still `chosen` if that one is not in the pool."""

    def first_token(self, reservation: Reservation) -> None: ...

    def issued(self, reservation: Reservation) -> None: ...

    def released(self, reservation: Reservation, outcome: Outcome) -> None: ...

    def refused(self, ticket: Ticket, refusal: Refusal) -> None: ...

    def cancelled(self, ticket: Ticket) -> None: ...

    def scraped(self, pool: "Pool", endpoint: Endpoint) -> None: ...


def tell(observers: Iterable[Observer], event: Callable[[Observer], None]) -> None:
    """A fault in one observer must not strand a reservation, stop the queue, or keep the news from the others."""
    for observer in observers:
        try:
            event(observer)
        except Exception:
            log.exception("%s failed on a routing event", type(observer).__name__)
