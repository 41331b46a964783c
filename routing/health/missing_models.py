"""Which endpoints lack a model, by their own lists of models or by their 404s.

One that answers 404 is avoided for that model and path only: the client may be at fault.
"""

from collections.abc import Collection, Mapping

from routing.bounded_dict import BoundedDict
from routing.model.request import Ticket

AVOIDED_FOR_S = 30.0
REMEMBERED_MODELS = 256
# This many 404s in a row are ignored from an endpoint that has served the model and path. What it lacks is then more
# likely a file or an item that the client named.
EXCUSED_IN_A_ROW = 2
REMEMBERED_SUCCESSES = 10_000


class MissingModels:
    def __init__(self) -> None:
        # For each model and path, when each address may be asked again.
        self._avoided: BoundedDict[int, dict[str, float]] = BoundedDict(REMEMBERED_MODELS)
        self._excuses: BoundedDict[tuple[int, str], int] = BoundedDict(REMEMBERED_SUCCESSES)
        self._lists: Mapping[str, Collection[str]] = {}
        self._on_some_lists: set[str] = set()

    def listed(self, models: Mapping[str, Collection[str]]) -> None:
        """By address, where known. A model on no list is sent anywhere, since some engines serve any name."""
        self._lists = models
        lists = [set(names) for names in models.values()]
        self._on_some_lists = set.union(*lists) - set.intersection(*lists) if lists else set()

    def served(self, ticket: Ticket, address: str) -> None:
        key = _key(ticket)
        self._excuses.remember((key, address), EXCUSED_IN_A_ROW)
        if key in self._avoided:
            self._avoided[key].pop(address, None)

    def not_found(self, ticket: Ticket, address: str, now_s: float) -> None:
        if not ticket.model or ticket.request.previous_response_id:  # What is missing may be the stored response.
            return
        key = _key(ticket)
        if self._excuses.get((key, address)):
            self._excuses[key, address] -= 1
        else:
            self._avoided.remember(key, self._still_avoided(ticket, now_s) | {address: now_s + AVOIDED_FOR_S})

    def is_unlisted(self, model: str, address: str) -> bool:
        return model in self._on_some_lists and address in self._lists and model not in self._lists[address]

    def lacking(self, ticket: Ticket, now_s: float) -> Collection[str]:
        avoided = self._still_avoided(ticket, now_s) if self._avoided else ()
        if ticket.model not in self._on_some_lists:
            return avoided
        return {*avoided, *(address for address in self._lists if self.is_unlisted(ticket.model, address))}

    def _still_avoided(self, ticket: Ticket, now_s: float) -> dict[str, float]:
        return {address: until_s for address, until_s in self._avoided.get(_key(ticket), {}).items() if now_s < until_s}


def _key(ticket: Ticket) -> int:
    return hash((ticket.model, ticket.request.path))
