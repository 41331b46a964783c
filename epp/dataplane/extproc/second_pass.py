"""Lets our Envoy take a request elsewhere where its own retries cannot: to another pool, or from a hung server.

The picker marks the failed response, or makes one, and Envoy drops it and starts the request again with a token (see
`epp.proxies.second_pass`). Envoy's copy was edited for the first pass, so the new exchange replaces it with the
client's own headers and body, which are kept here.
"""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from epp.config.model import BodyLimits
from epp.dataplane.auth.caller import Caller
from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc.destination import Destination
from epp.dataplane.stream import Stream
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
    def __init__(self, router: Router, limits: BodyLimits, wake_at: Callable[[float], None]) -> None:
        """`wake_at` asks for a `tick`, as the router's does."""
        self.kept_bytes = 0
        self._wake_at = wake_at
        self._router = router
        self._limits = limits
        self._kept: OrderedDict[Original, None] = OrderedDict()
        self._expected: dict[str, Expected] = {}  # By token, the oldest first.

    def configure(self, limits: BodyLimits) -> None:
        self._limits = limits

    def prepare(
        self, request: Request, body: bytes, caller: Caller | None, reservation: Reservation, proxy: Stream
    ) -> "FirstPass | None":
        """For a request that has just had its offer. None if it could not have a second pass."""
        if not (body and request.own_envoy):
            return None
        may_hang = reservation.may_be_taken_back_if_hung
        # An Envoy elsewhere may serve several pickers, and bring the request back to one that does not know it.
        may_stay = (may_hang or reservation.may_be_taken_back_if_reset) and proxy.is_local()
        if not (may_stay or self._router.may_fall_back(reservation.ticket)):
            return None
        original = Original(request, body, caller)
        self._keep(original)
        return FirstPass(self, self._router, original, reservation, may_stay, may_stay and may_hang)

    def _keep(self, original: Original) -> None:
        """The oldest bodies make room: their servers took them, while a dead pool fails the newest."""
        self._kept[original] = None
        self.kept_bytes += len(original.body or b"")
        while self.kept_bytes > KEPT_SHARE * self._limits.max_buffered_bytes:
            self.drop(next(iter(self._kept)))

    def drop(self, original: Original) -> None:
        if original.body is not None:
            del self._kept[original]
            self.kept_bytes -= len(original.body)
            original.body = None

    def expect(self, original: Original, submission: Pending) -> str:
        """Gives the token."""
        token = secrets.token_hex(16)
        self._expected[token] = Expected(original, submission, self._router.clock() + COMES_BACK_WITHIN_S)
        self._wake_at(self._expected[token].until_s)
        return token

    def claim(self, token: str) -> tuple[Original, Pending] | None:
        """From now on the body counts as the claimant's upload."""
        if not (expected := self._expected.pop(token, None)):
            return None
        original = replace(expected.original)
        self.drop(expected.original)
        return original, expected.submission

    def tick(self) -> None:
        """Ends the requests that Envoy has not brought back, which frees what their tenants had set aside."""
        now_s = self._router.clock()
        for token in list(takewhile(lambda token: self._expected[token].until_s <= now_s, self._expected)):
            overdue = self._expected.pop(token)
            self.drop(overdue.original)
            self._router.cancel(overdue.submission)
        if self._expected:
            self._wake_at(next(iter(self._expected.values())).until_s)


@dataclass(slots=True)
class FirstPass:
    """A forwarded request whose original is kept until its response begins."""

    _passes: SecondPasses
    _router: Router
    _original: Original
    _reservation: Reservation
    _may_stay_in_pool: bool
    may_hang: bool

    def watch(self, on_hung: Callable[[], None]) -> None:
        self._router.rescues.watch(self._reservation, on_hung)

    def stop_watching(self) -> None:
        if self.may_hang:
            self.may_hang = False
            self._router.rescues.unwatch(self._reservation)

    def end(self) -> None:
        self.stop_watching()
        self._passes.drop(self._original)

    def after_hang(self) -> str | None:
        """Gives a token if there is to be a second pass, which then has the reservation's request."""
        if self._original.body is None:
            return None
        return self._expect(self._router.rescues.take_back_hung(self._reservation))

    def after_failure(self, failure: LastFailure) -> str | None:
        """The same."""
        if self._original.body is None:
            return None
        submission = self._router.fallbacks.take_back(self._reservation, failure)
        if not submission and self._may_stay_in_pool:
            submission = self._router.rescues.take_back_reset(self._reservation, failure)
        return self._expect(submission) if submission else None

    def _expect(self, submission: Pending) -> str:
        self.stop_watching()
        return self._passes.expect(self._original, submission)


def over_first_pass(destination: Destination, original: Mapping[str, str], current: Mapping[str, str]) -> Destination:
    """`destination` is for the `original` headers. This gives the same result from those that Envoy has now."""
    wanted = {name: value for name, value in original.items() if name not in destination.remove}
    wanted.pop(names.DESTINATION, None)
    wanted |= destination.headers
    changed = [(name, value) for name, value in wanted.items() if current.get(name) != value]
    stale = sorted(current.keys() - wanted.keys() - {names.DESTINATION})
    return Destination(destination.addresses, changed, stale, destination.servers)
