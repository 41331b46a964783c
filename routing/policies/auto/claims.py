"""Keeps lower priorities off the endpoints that a request waits for."""

from collections.abc import Iterable
from typing import NamedTuple

from routing.model.request import Ticket
from routing.model.views import EndpointView

CLAIM_S = 1.0  # A claim is renewed while its request waits, so this only ends that of one that has left.


class _Claim(NamedTuple):
    ticket: Ticket
    until_s: float


class Claims:
    def __init__(self) -> None:
        self._claims: dict[EndpointView, _Claim] = {}

    def renew(self, ticket: Ticket, endpoints: Iterable[EndpointView], now_s: float) -> None:
        claim = _Claim(ticket, now_s + CLAIM_S)
        for endpoint in endpoints:
            if not self.outranks(ticket, endpoint, now_s):
                self._claims[endpoint] = claim

    def outranks(self, ticket: Ticket, endpoint: EndpointView, now_s: float) -> bool:
        claim = self._claims.get(endpoint)
        return claim is not None and now_s < claim.until_s and claim.ticket.priority > ticket.priority

    def end(self, ticket: Ticket, now_s: float) -> None:
        if self._claims:
            lasting = ((endpoint, claim) for endpoint, claim in self._claims.items() if now_s < claim.until_s)
            self._claims = {endpoint: claim for endpoint, claim in lasting if claim.ticket is not ticket}
