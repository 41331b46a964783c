"""Where a prompt has lately gone wrong. A client's retry is known by its text, with no id."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from routing.bounded_dict import BoundedDict
from routing.model.request import Ticket

REMEMBERED_PROMPTS = 10_000


class _Failure(NamedTuple):
    addresses: frozenset[str]
    until_s: float


class FailedPrompts:
    def __init__(self, remembered_for_s: float) -> None:
        self._remembered_for_s = remembered_for_s
        self._failures: BoundedDict[int, _Failure] = BoundedDict(REMEMBERED_PROMPTS)

    def note(self, ticket: Ticket, addresses: Iterable[str], now_s: float) -> None:
        if ticket.blocks:
            known = frozenset((*self.addresses(ticket, now_s), *addresses))
            self._failures.remember(_key(ticket), _Failure(known, now_s + self._remembered_for_s))

    def clear(self, ticket: Ticket) -> None:
        if self._failures:
            self._failures.pop(_key(ticket), None)

    def addresses(self, ticket: Ticket, now_s: float) -> Collection[str]:
        failure = self._failures.get(_key(ticket)) if self._failures and ticket.blocks else None
        return failure.addresses if failure and now_s < failure.until_s else ()


def _key(ticket: Ticket) -> int:
    return hash((ticket.request.tenant, ticket.request.model, ticket.request.prompt.turn_key))
