"""Where each response that a server stored is, and whose it is. No other endpoint can read or continue it."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable

from msgspec import Struct

from routing.model.outcome import Reason, Refusal
from routing.model.request import Request
from routing.model.views import AttemptView

REMEMBERED_RESPONSES = 200_000
# One answer for all, so that it does not tell another tenant's id from one that was never issued.
NO_SUCH_RESPONSE = Refusal(Reason.UNKNOWN_RESPONSE, "This API key's tenant has no stored response with that id.")
_CANNOT_TELL = Refusal(
    Reason.STORE_UNAVAILABLE,
    "The replicas' store is away, so this picker cannot tell whether another issued that id. Try again.",
    retry_after_s=1,
)


class StoredResponse(Struct, frozen=True, gc=False):
    pool: str
    address: str
    model: str
    owner: str | None = None  # The tenant of the API key that it was made with, if any.
    fell_back_from: str | None = None  # The pool that its client had asked for, if another made it.
    rank: int | None = None  # Only a hint, so it is not saved.

    @classmethod
    def issued_by(cls, attempt: AttemptView) -> "StoredResponse":
        ticket = attempt.ticket
        owner = ticket.request.tenant if ticket.request.authenticated else None
        endpoint = attempt.endpoint
        fell_back_from = ticket.passed[0].pool if ticket.passed else None
        return cls(str(ticket.pool), endpoint.address, ticket.model, owner, fell_back_from, endpoint.rank)


class StoredResponses:
    """At the limit, an owner loses its oldest id only to itself or to one that has fewer."""

    def __init__(self, limit: int = REMEMBERED_RESPONSES) -> None:
        self.on_change: Callable[[str, StoredResponse | None], None] | None = None  # None for an id that is forgotten.
        self.is_complete = True  # False while other replicas may be issuing ids that we do not hear of.
        self._limit = limit
        self._by_id: dict[str, StoredResponse] = {}
        self._ids_of: defaultdict[str | None, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self._most_ids: OrderedDict[str, None] = OrderedDict()

    def find(self, response_id: str | None) -> StoredResponse | None:
        return self._by_id.get(response_id) if response_id else None

    def ids(self) -> list[str]:
        return list(self._by_id)

    def refusal(self, request: Request) -> Refusal | None:
        """With an API key, a request may name only an id that is known to be its tenant's."""
        if not (request.authenticated and request.previous_response_id):
            return None
        stored = self._by_id.get(request.previous_response_id)
        if stored and stored.owner == request.tenant:
            return None
        return NO_SUCH_RESPONSE if self.is_complete else _CANNOT_TELL

    def remember(self, response_id: str, response: StoredResponse) -> None:
        if earlier := self._by_id.pop(response_id, None):
            del self._ids_of[earlier.owner][response_id]
        self.restore(response_id, response)
        if self.on_change:
            self.on_change(response_id, response)

    def restore(self, response_id: str, response: StoredResponse) -> None:
        """For an id from before a restart. It is no change, and what has been heard since wins."""
        if response_id in self._by_id:
            return
        self._by_id[response_id] = response
        ids = self._ids_of[response.owner]
        ids[response_id] = None
        if len(ids) >= len(self._most_ids):
            self._most_ids = ids
        if len(self._by_id) > self._limit:
            oldest, _ = self._most_ids.popitem(last=False)
            del self._by_id[oldest]
            if self.on_change:
                self.on_change(oldest, None)
