"""Lets our Envoy take a request that every server of its offer has failed to another pool.

Envoy's own retries cannot, since that pool wants another body, cluster and key. So the picker marks the failed
response, and Envoy drops it and starts the request again with a token (see `epp.proxies.second_pass`). Envoy's copy was
edited for the first pool, so the new exchange replaces it with the client's own headers and body, which are kept here.
"""

import secrets
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from epp.config.model import BodyLimits
from epp.dataplane.auth.caller import Caller
from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc.destination import Destination
from routing.model.outcome import Reason, Refusal
from routing.model.request import Request
from routing.router import Router
from routing.scheduling.pool import Pending
from routing.scheduling.reservation import LastFailure, Reservation

KEPT_SHARE = 0.25  # Of limits.maxBufferedBytes, and beside it, so that what is kept never has a request refused.
# Envoy comes back at once, unless its client has just left.
COMES_BACK_WITHIN_S = 10.0
NOT_KEPT = Refusal(
    Reason.NO_ENDPOINTS, "The pool's servers failed the request, and this picker has no copy to send to another.", 1
)


@dataclass(slots=True, eq=False)
class Original:
    """A request as its client sent it."""

    request: Request
    body: bytes | None  # None once it has been dropped.
    caller: Caller | None


@dataclass(frozen=True, slots=True)
class Expected:
    original: Original
    submission: Pending
    until_s: float


class SecondPasses:
    def __init__(self, router: Router, limits: BodyLimits) -> None:
        self.kept_bytes = 0
        self._router = router
        self._limits = limits
        self._kept: OrderedDict[Original, None] = OrderedDict()
        self._expected: dict[str, Expected] = {}  # By token, the oldest first.

    def configure(self, limits: BodyLimits) -> None:
        self._limits = limits

    def prepare(
        self, request: Request, body: bytes, caller: Caller | None, reservation: Reservation
    ) -> "FirstPass | None":
        """For a request that is being forwarded. None if it could not have a second pass."""
        can_restart = body and request.headers.get(names.OWN_ENVOY) == names.CAN_RESTART
        if not (can_restart and self._router.may_fall_back(reservation.ticket)):
            return None
        original = Original(request, body, caller)
        self._keep(original)
        return FirstPass(self, original)

    def _keep(self, original: Original) -> None:
        """The oldest bodies make room: their servers took them, while a dead pool fails the newest."""
        self._give_up_on_overdue()
        self._kept[original] = None
        self.kept_bytes += len(original.body or b"")
        while self.kept_bytes > KEPT_SHARE * self._limits.max_buffered_bytes:
            self.drop(next(iter(self._kept)))

    def drop(self, original: Original) -> None:
        if original.body is not None:
            del self._kept[original]
            self.kept_bytes -= len(original.body)
            original.body = None

    def expect(self, original: Original, reservation: Reservation, failure: LastFailure) -> str | None:
        """Gives the token, or None if no other pool can have the request."""
        if original.body is None or not (submission := self._router.fallbacks.take_back(reservation, failure)):
            return None
        token = secrets.token_hex(16)
        self._expected[token] = Expected(original, submission, self._router.clock() + COMES_BACK_WITHIN_S)
        return token

    def claim(self, token: str) -> tuple[Original, Pending] | None:
        """From now on the body counts as the claimant's upload."""
        if not (expected := self._expected.pop(token, None)):
            return None
        original = replace(expected.original)
        self.drop(expected.original)
        return original, expected.submission

    def _give_up_on_overdue(self) -> None:
        now_s = self._router.clock()
        for token in list(takewhile(lambda token: self._expected[token].until_s <= now_s, self._expected)):
            overdue = self._expected.pop(token)
            self.drop(overdue.original)
            self._router.cancel(overdue.submission)


@dataclass(frozen=True, slots=True)
class FirstPass:
    """A forwarded request whose original is kept until its response begins."""

    _passes: SecondPasses
    _original: Original

    def end(self, reservation: Reservation, failure: LastFailure | None = None) -> str | None:
        """Gives a token if the failure calls for a second pass, which then has the reservation's request."""
        token = self._passes.expect(self._original, reservation, failure) if failure else None
        if not token:
            self._passes.drop(self._original)
        return token


def over_first_pass(destination: Destination, original: Mapping[str, str], current: Mapping[str, str]) -> Destination:
    """`destination` is for the `original` headers. This gives the same result from those that Envoy has now."""
    wanted = {name: value for name, value in original.items() if name not in destination.remove}
    wanted.pop(names.DESTINATION, None)
    wanted |= destination.headers
    changed = [(name, value) for name, value in wanted.items() if current.get(name) != value]
    stale = sorted(current.keys() - wanted.keys() - {names.DESTINATION})
    return destination._replace(headers=changed, remove=stale)
