"""A request that routing has been given and has not yet decided."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from routing.admission.quotas import Charge
from routing.model.endpoint import Endpoint
from routing.model.observers import RequestObserver, tell_ended
from routing.model.outcome import Refusal
from routing.model.placement import UNPLACED, Placement
from routing.model.record import RequestRecord
from routing.model.request import Ticket

Grant = TypeVar("Grant")


class TakenBack(NamedTuple):
    """From a server that gave no answer."""

    endpoint: Endpoint
    reset_at_s: float | None  # None: it hung.


class Submission(Struct, Generic[Grant], eq=False):
    ticket: Ticket
    charge: Charge | None
    on_decided: Callable[[Grant | Refusal], None] | None  # None once it is decided or cancelled.
    placement: Placement = UNPLACED  # From the last try.
    waited_for: str | None = None  # The first thing, if there were several.
    in_line_since_s: float = 0.0  # For a retry, since its first try.
    taken_back: TakenBack | None = None

    @classmethod
    def between_passes(
        cls, ticket: Ticket, charge: Charge | None, waited_for: str | None, taken_back: TakenBack | None = None
    ) -> "Submission[Grant]":
        """Nobody awaits it until `Router.resubmit`, but it can be cancelled meanwhile."""
        return cls(ticket, charge, lambda _: None, waited_for=waited_for, taken_back=taken_back)

    def record(self, now_s: float) -> RequestRecord:
        record = RequestRecord.of(self.ticket, self.placement, self.waited_for, now_s)
        if self.taken_back:
            record.was_taken_back = True
            record.was_reset = self.taken_back.reset_at_s is not None
            record.failed_on = (self.taken_back.endpoint,)
            record.failed_with = (None,)
        return record

    def decide(self, decision: Grant | Refusal) -> None:
        if on_decided := self.on_decided:
            self.on_decided = None
            on_decided(decision)

    def end_unserved(self, refusal: Refusal | None, now_s: float, observers: Sequence[RequestObserver]) -> None:
        """With no refusal, the client has left."""
        if self.charge:
            self.charge.refund()
        tell_ended(observers, self.record(now_s).end_unserved(refusal))
        if refusal:
            self.decide(refusal)
        self.on_decided = None
