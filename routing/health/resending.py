"""When a proxy may send a request to a second endpoint, after the first has already had it.

A request that never reached a server can always go on. For the rest there is a budget: resends that fail too use it up,
and requests that are served refill it. Each tenant has its own, so one's failures leave the others covered.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from routing.bounded_dict import BoundedDict
from routing.model.request import Request
from routing.model.views import EndpointView

# As in gRPC's retry throttling.
BUDGET = 10.0
EARNED_BY_SUCCESS = 0.1
REFILL_PER_S = 0.1  # So that a quiet tenant gets its budget back too.
REJECTED_FOR_S = 60.0
REMEMBERED_CALLERS = 10_000

_UNAUTHORIZED = (401, 403)


class Offer(Struct, frozen=True, gc=False):
    """What a proxy may try, in order, and after which failures beside a failure to connect."""

    endpoints: Sequence[EndpointView]
    statuses: tuple[int, ...] = ()
    after_reset: bool = False
    first_byte_timeout_s: float | None = None
    # The proxy may not go on after a reset, but the request could once its server is seen to have survived it.
    after_harmless_reset: bool = False


class _Debt(NamedTuple):
    resends: float
    at_s: float


class ResendBudget:
    def __init__(self) -> None:
        self._debts: BoundedDict[str, _Debt] = BoundedDict(REMEMBERED_CALLERS)  # By tenant.
        self._rejected_until_s: BoundedDict[int, float] = BoundedDict(REMEMBERED_CALLERS)  # By credential.

    def allows(self, request: Request, now_s: float) -> bool:
        return not self._debts or self._debt(request.tenant, now_s) + 1 <= BUDGET

    def statuses(self, request: Request, now_s: float) -> tuple[int, ...]:
        """The answers after which the request may go on."""
        # A 502 or 503 may come from a sidecar, after the engine behind it has done the work.
        statuses = (429,) if request.may_store else (429, 502, 503)
        is_rejected = self._rejected_until_s and now_s < self._rejected_until_s.get(_credential(request), now_s)
        return statuses if is_rejected else statuses + _UNAUTHORIZED

    def served(self, request: Request, now_s: float) -> None:
        if request.tenant in self._debts:
            if (debt := self._debt(request.tenant, now_s) - EARNED_BY_SUCCESS) > 0:
                self._debts[request.tenant] = _Debt(debt, now_s)
            else:
                del self._debts[request.tenant]

    def failed_everywhere(self, request: Request, statuses: Sequence[int | None], now_s: float) -> None:
        if all(status in _UNAUTHORIZED for status in statuses):  # Its credential is wrong, which takes no GPU.
            self._rejected_until_s.remember(_credential(request), now_s + REJECTED_FOR_S)
        else:
            self.spend(request, len(statuses) - 1, now_s)

    def spend(self, request: Request, resends: int, now_s: float) -> None:
        debt = min(BUDGET, self._debt(request.tenant, now_s) + resends)
        self._debts.remember(request.tenant, _Debt(debt, now_s))

    def _debt(self, tenant: str, now_s: float) -> float:
        debt = self._debts.get(tenant)
        return max(0.0, debt.resends - REFILL_PER_S * (now_s - debt.at_s)) if debt else 0.0


def most_that_may_crash(working_endpoints: int) -> int:
    """How many endpoints a request may reach, if it may be why each went down: half or two, but never all."""
    return min(max(2, working_endpoints // 2), working_endpoints - 1)


def _credential(request: Request) -> int:
    return hash((request.headers.get("authorization"), request.headers.get("x-api-key")))
