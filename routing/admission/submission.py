"""A request that routing has been given and has not yet decided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from routing.admission.quotas import Charge
from routing.model.observers import RequestObserver, tell_ended
from routing.model.outcome import Refusal
from routing.model.placement import UNPLACED, Placement
from routing.model.record import RequestRecord
from routing.model.request import Ticket

Grant = TypeVar("Grant")


@dataclass(slots=True, eq=False)
class Submission(Generic[Grant]):
    ticket: Ticket
    charge: Charge | None
    on_decided: Callable[[Grant | Refusal], None] | None  # None once it is decided or cancelled.
    placement: Placement = UNPLACED  # From the last try.
    waited_for: str | None = None  # The first thing, if there were several.
    in_line_since_s: float = 0.0  # For a retry, since its first try.

    def record(self, now_s: float) -> RequestRecord:
        return RequestRecord.of(self.ticket, self.placement, self.waited_for, now_s)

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
