"""Who hears routing's events. They come on the request path, so override only the ones you need, and be brief."""

import logging
from collections.abc import Iterable

from routing.model.outcome import Outcome
from routing.model.prompt import NO_PROMPT
from routing.model.record import RequestRecord
from routing.model.views import AttemptView

PASSED_OVER = Outcome(503)  # How an attempt ends when the proxy goes on to another endpoint.

log = logging.getLogger(__name__)


class AttemptObserver:
    """Follows the load on endpoints: each attempt of this replica and of the others."""

    def booked(self, attempt: AttemptView) -> None: ...

    def first_token(self, attempt: AttemptView) -> None: ...

    def issued(self, attempt: AttemptView, response_id: str) -> None:
        """The endpoint stored a response that later requests may name."""

    def released(self, attempt: AttemptView, outcome: Outcome) -> None: ...

    def moved(self, earlier: AttemptView, attempt: AttemptView) -> None:
        """The proxy used another endpoint."""
        self.released(earlier, PASSED_OVER)
        self.booked(attempt)


class RequestObserver:
    """Follows this replica's requests. Each ends once, whether it was served, refused or given up."""

    def started(self, record: RequestRecord) -> None:
        """It has an endpoint. If servers fail it, it may start again in that pool or another, with a new record."""

    def ended(self, record: RequestRecord) -> None: ...


def tell(observers: Iterable[object], event: str, *details: object) -> None:
    """A fault in one observer must not strand a reservation, stop the queue, or keep the news from the others."""
    for observer in observers:
        try:
            getattr(observer, event)(*details)
        except Exception:
            log.exception("%s failed on a routing event", type(observer).__name__)


def tell_ended(observers: Iterable[RequestObserver], record: RequestRecord) -> None:
    tell(observers, "ended", record)
    record.prompt = NO_PROMPT
