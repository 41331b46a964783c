"""An endpoint that answers 404 looks idle. It is avoided for that model and path only: the client may be at fault."""

from routing.lease import Lease, Ticket
from routing.recent import Recent

AVOIDED_FOR_S = 30.0
REMEMBERED_MODELS = 256


class NotFound(Recent[int, dict[str, float]]):
    """For each model and path, when each address may be asked again."""

    def __init__(self) -> None:
        super().__init__(REMEMBERED_MODELS)

    def note(self, lease: Lease, now_s: float) -> None:
        ticket = lease.ticket
        if ticket.model and not ticket.request.previous_response_id:  # Or what is missing may be the stored response.
            self.remember(_key(ticket), self.lacking(ticket, now_s) | {lease.endpoint.address: now_s + AVOIDED_FOR_S})

    def lacking(self, ticket: Ticket, now_s: float) -> dict[str, float]:
        return {address: until_s for address, until_s in self.get(_key(ticket), {}).items() if now_s < until_s}


def _key(ticket: Ticket) -> int:
    return hash((ticket.model, ticket.request.path))
