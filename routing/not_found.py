"""An endpoint that answers 404 looks idle. It is avoided for that model and path only: the client may be at fault."""

from routing.lease import Lease, Ticket
from routing.recent import Recent

AVOIDED_FOR_S = 30.0
REMEMBERED_MODELS = 256
# After it has served that model and path. What it lacks is then more likely a file or an item that the client named.
EXCUSED_IN_A_ROW = 2
REMEMBERED_SUCCESSES = 10_000


class NotFound(Recent[int, dict[str, float]]):
    """For each model and path, when each address may be asked again."""

    def __init__(self) -> None:
        super().__init__(REMEMBERED_MODELS)
        self._excuses: Recent[tuple[int, str], int] = Recent(REMEMBERED_SUCCESSES)

    def served(self, lease: Lease) -> None:
        key, address = _key(lease.ticket), lease.endpoint.address
        self._excuses.remember((key, address), EXCUSED_IN_A_ROW)
        if key in self:
            self[key].pop(address, None)

    def note(self, lease: Lease, now_s: float) -> None:
        ticket, key, address = lease.ticket, _key(lease.ticket), lease.endpoint.address
        if not ticket.model or ticket.request.previous_response_id:  # What is missing may be the stored response.
            return
        if self._excuses.get((key, address)):
            self._excuses[key, address] -= 1
        else:
            self.remember(key, self.lacking(ticket, now_s) | {address: now_s + AVOIDED_FOR_S})

    def lacking(self, ticket: Ticket, now_s: float) -> dict[str, float]:
        return {address: until_s for address, until_s in self.get(_key(ticket), {}).items() if now_s < until_s}


def _key(ticket: Ticket) -> int:
    return hash((ticket.model, ticket.request.path))
