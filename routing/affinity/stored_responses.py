"""Where each response that a server stored is. No other endpoint can read or continue it."""

from typing import NamedTuple

from routing.bounded_dict import BoundedDict

REMEMBERED_RESPONSES = 200_000


class StoredResponse(NamedTuple):
    address: str
    model: str


class StoredResponses:
    def __init__(self, limit: int = REMEMBERED_RESPONSES) -> None:
        self._by_id: BoundedDict[str, StoredResponse] = BoundedDict(limit)

    def remember(self, response_id: str, response: StoredResponse) -> None:
        self._by_id.remember(response_id, response)

    def find(self, response_id: str | None) -> StoredResponse | None:
        return self._by_id.get(response_id) if response_id else None
