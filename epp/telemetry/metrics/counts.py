"""Counts requests as the router reports them.

This runs for every request, so it only adds to plain numbers. What follows from them is worked out when it is read.
"""

from collections import Counter, defaultdict

from epp.dataplane.local_replies import LocalReply, status_of
from epp.discovery.fleet import Fleet
from epp.telemetry.metrics.flows import DURATION_S, TTFT_S, Flow, Flows
from epp.telemetry.metrics.page import Histogram
from routing.model.endpoint import Endpoint
from routing.model.request import Outcome, Reason, Refusal, Request
from routing.model.reservation import Observer, Reservation, Ticket
from routing.router import Router

# The Go EPP's bounds and words.
_PICK_S = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
_HIT_RATIO = tuple(n / 10 for n in range(11))
_HIT_BYTES = (0, *(2**n for n in range(4, 17)))
_ERROR_CODES = {
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    429: "ResourceExhausted",
    500: "Internal",
    503: "ServiceUnavailable",
}
_WAIT_OUTCOMES = {
    Reason.SATURATED: "RejectedCapacity",
    Reason.QUEUE_TIMEOUT: "EvictedTTL",
    Reason.NO_ENDPOINTS: "EvictedNoEndpoints",
}

_POOL_REASONS = (Reason.NO_ENDPOINTS, Reason.SATURATED, Reason.QUEUE_TIMEOUT, Reason.QUOTA_EXCEEDED)


class SideCounts:
    """One side of a split, or the whole of a pool that has none."""

    def __init__(self) -> None:
        self.failures = {"client_error": 0, "server_error": 0, "abandoned": 0}
        self.ttft_s = Histogram(TTFT_S)
        self.duration_s = Histogram(DURATION_S)  # Of those that succeeded.

    @property
    def outcomes(self) -> dict[str, int]:
        return {"ok": self.duration_s.count, **self.failures}


class PoolCounts:
    """They start at zero and not absent, or `rate` would miss each one's first event."""

    def __init__(self) -> None:
        self.finished = 0
        self.refusals = Counter({reason.value: 0 for reason in _POOL_REASONS})
        self.without_key = {"prefix": 0, "hash": 0}
        self.served_elsewhere = {"fallback": 0, "not_offered": 0}
        self.empty_side = 0
        self.sides: defaultdict[str, SideCounts] = defaultdict(SideCounts)
        self.picks: dict[Endpoint, defaultdict[str, int]] = {}  # Then by target model.


class RequestCounts(Observer):
    def __init__(self, router: Router, flows: Flows) -> None:
        self._router = router
        self.flows = flows
        self.pools: defaultdict[str, PoolCounts] = defaultdict(PoolCounts)
        self.refusals_before_a_pool: Counter[str] = Counter()
        self.failed_picks: Counter[str] = Counter()  # By target model.
        self.rewrites: Counter[tuple[str, str, str]] = Counter()  # By rule, model and target model.
        self.pick_s = Histogram(_PICK_S)
        self.hit_ratio = Histogram(_HIT_RATIO)
        self.hit_bytes = Histogram(_HIT_BYTES)

    def commit(self, fleet: Fleet) -> None:
        """Drops the counts of departed pools, sides and endpoints, and starts those of new ones."""
        self.flows.commit(fleet)
        self.pools = defaultdict(PoolCounts, {name: self.pools[name] for name in self._router.pools})
        for pool in self._router.pools.values():
            counts = self.pools[pool.name]
            sides = [side or "" for side in pool.placement.sides] or [""]
            counts.sides = defaultdict(SideCounts, {side: counts.sides[side] for side in sides})
            counts.picks = {e: counts.picks.get(e) or defaultdict(int) for e in pool.endpoints.values()}

    def booked(self, reservation: Reservation) -> None:
        if reservation.shadow:
            return
        ticket, request = reservation.ticket, reservation.ticket.request
        flow, pool = self.flows.of(ticket), self.pools[reservation.pool.name]
        flow.request_bytes.observe(request.body_bytes)
        if (picks := pool.picks.get(reservation.endpoint)) is not None:
            picks[flow.target_model] += 1
        if ticket.waited_for:
            self._count_wait(flow, ticket, "Dispatched")
        else:
            self.pick_s.observe(reservation.booked_at_s - ticket.arrived_at_s)
        if request.prompt.blocks:
            self.hit_bytes.observe(reservation.cached_bytes)
            self.hit_ratio.observe(reservation.cached_bytes / request.prompt.size_bytes)
        else:
            pool.without_key["prefix"] += 1
        if ticket.hash_key is None and reservation.pool.settings.traffic.consistent_hash:
            pool.without_key["hash"] += 1
        if ticket.side_was_empty:
            pool.empty_side += 1
        if ticket.rewrite_name is not None:
            self.rewrites[ticket.rewrite_name, flow.model, flow.target_model] += 1

    def moved(self, reservation: Reservation, chosen: Endpoint) -> None:
        if not reservation.shadow:
            offered = reservation.endpoint is not chosen and reservation.endpoint in reservation.offered
            self.pools[reservation.pool.name].served_elsewhere["fallback" if offered else "not_offered"] += 1

    def released(self, reservation: Reservation, outcome: Outcome) -> None:
        if reservation.shadow or reservation.released_at_s is None:
            return
        ticket, status = reservation.ticket, outcome.status or 0
        flow, pool = self.flows.of(ticket), self.pools[reservation.pool.name]
        side = pool.sides[ticket.side or ""]
        pool.finished += 1
        ttft_s = None
        if reservation.first_token_at_s is not None:
            ttft_s = reservation.first_token_at_s - ticket.arrived_at_s
            flow.ttft_s.observe(ttft_s)
            side.ttft_s.observe(ttft_s)
        if outcome.succeeded:
            duration_s = reservation.released_at_s - ticket.arrived_at_s
            side.duration_s.observe(duration_s)
            flow.count_success(outcome, duration_s, ttft_s)
        elif status >= 400:
            flow.errors["ModelServerError"] += 1
            side.failures["server_error" if status >= 500 else "client_error"] += 1
        else:
            side.failures["abandoned"] += 1

    def refused(self, ticket: Ticket, refusal: Refusal) -> None:
        flow = self._count_refusal(ticket, refusal.reason.value, status_of(refusal))
        self.failed_picks[flow.target_model] += 1
        if ticket.waited_for:
            self._count_wait(flow, ticket, _WAIT_OUTCOMES.get(refusal.reason, "EvictedOther"))

    def cancelled(self, ticket: Ticket) -> None:
        flow = self.flows.of(ticket)
        flow.unbooked_requests += 1
        self._count_wait(flow, ticket, "EvictedContextCancelled")

    def turned_away(self, request: Request, reply: LocalReply) -> None:
        self._count_refusal(Ticket.turned_away(request, 0), reply.code, reply.status)

    def _count_refusal(self, ticket: Ticket, reason: str, status: int) -> Flow:
        flow = self.flows.of(ticket)
        flow.unbooked_requests += 1
        flow.errors[_ERROR_CODES.get(status, "BadRequest" if status < 500 else "Unknown")] += 1
        refusals = self.pools[ticket.pool.name].refusals if ticket.pool else self.refusals_before_a_pool
        refusals[reason] += 1
        return flow

    def _count_wait(self, flow: Flow, ticket: Ticket, outcome: str) -> None:
        pool_name = ticket.pool.name if ticket.pool else ""
        flow.waits_s[pool_name, outcome].observe(self._router.clock() - ticket.arrived_at_s)
