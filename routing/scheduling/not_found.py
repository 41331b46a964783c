"""An endpoint that answers 404 looks idle. It is avoided for that model and path only: the client may be at fault."""

from routing.model.bounded_dict import BoundedDict
from routing.model.reservation import Reservation, Ticket

AVOIDED_FOR_S = 30.0
REMEMBERED_MODELS = 256
# After it has served that model and path. What it lacks is then more likely a file or an item that the client named.
EXCUSED_IN_A_ROW = 2
REMEMBERED_SUCCESSES = 10_000


class NotFound(BoundedDict[int, dict[str, float]]):
    """For each model and path, when each address may be asked again."""

    def __init__(self) -> None:
        super().__init__(REMEMBERED_MODELS)
        self._excuses: BoundedDict[tuple[int, str], int] = BoundedDict(REMEMBERED_SUCCESSES)

    def served(self, reservation: Reservation) -> None:
        key, address = _key(reservation.ticket), reservation.endpoint.address
        self._excuses.remember((key, address), EXCUSED_IN_A_ROW)
        if key in self:
            self[key].pop(address, None)

    def note(self, reservation: Reservation, now_s: float) -> None:
        ticket, key, address = reservation.ticket, _key(reservation.ticket), reservation.endpoint.address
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
