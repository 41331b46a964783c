"""Counts requests as the router reports them.

This runs for every request, so it only adds to plain numbers. What follows from them is worked out when it is read.
"""

from collections import Counter, defaultdict

from epp.discovery.fleet import Fleet
from epp.telemetry.metrics.flows import DURATION_S, OTHER, TTFT_S, Flow, Flows
from epp.telemetry.metrics.page import Histogram
from routing.model.observers import RequestObserver
from routing.model.outcome import Outcome, Reason, Refusal
from routing.model.record import RequestRecord
from routing.model.views import EndpointView
from routing.router import Router

MAX_PICK_SERIES = 10_000  # Pairs of an endpoint and a target model. Past them a new pair's model is `other`.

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

_POOL_REASONS = (
    Reason.NO_ENDPOINTS,
    Reason.SATURATED,
    Reason.QUEUE_TIMEOUT,
    Reason.QUOTA_EXCEEDED,
    Reason.BUDGET_EXCEEDED,
)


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
        self.failed = 0  # Of those, the ones that ended with a status of 400 or more.
        self.refusals = Counter({reason.code: 0 for reason in _POOL_REASONS})
        self.without_key = {"prefix": 0, "hash": 0}
        self.served_elsewhere = {"fallback": 0, "not_offered": 0}
        self.empty_side = 0
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # By the next pool, and the reason.
        self.sides: defaultdict[str, SideCounts] = defaultdict(SideCounts)
        self.picks: dict[EndpointView, dict[str, int]] = {}  # Then by target model.


class RequestCounts(RequestObserver):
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
        self._pick_series = 0

    def commit(self, fleet: Fleet) -> None:
        """Drops the counts of departed pools, sides and endpoints, and starts those of new ones."""
        self.flows.commit(fleet)
        self.pools = defaultdict(PoolCounts, {name: self.pools[name] for name in self._router.pools})
        for pool in self._router.pools.values():
            counts = self.pools[pool.name]
            sides = [side or "" for side in pool.members.sides] or [""]
            counts.sides = defaultdict(SideCounts, {side: counts.sides[side] for side in sides})
            counts.picks = {e: counts.picks.get(e) or {} for e in pool.endpoints.values()}
        self._pick_series = sum(sum(map(len, counts.picks.values())) for counts in self.pools.values())

    def started(self, record: RequestRecord) -> None:
        flow = self.flows.of(record)
        pool_name = record.pool or ""
        pool = self.pools[pool_name]
        if record.endpoint and (picks := pool.picks.get(record.endpoint)) is not None:
            if flow.target_model in picks:
                picks[flow.target_model] += 1
            else:
                self._count_first_pick(picks, flow.target_model)
        if record.started_before:
            return
        flow.requests += 1
        flow.histograms.request_bytes.observe(record.body_bytes)
        if record.waited_for:
            flow.histograms.waits_s[pool_name, "Dispatched"].observe(record.waited_s)
        else:
            self.pick_s.observe(record.waited_s)
        if record.has_prefix:
            self.hit_bytes.observe(record.cached_bytes)
            self.hit_ratio.observe(record.cached_bytes / record.prompt_bytes)
        else:
            pool.without_key["prefix"] += 1
        if not record.has_hash_key and self._router.pools[pool_name].settings.traffic.consistent_hash:
            pool.without_key["hash"] += 1
        if record.side_was_empty:
            pool.empty_side += 1
        if record.rewrite_name is not None:
            self.rewrites[record.rewrite_name, flow.model, flow.target_model] += 1

    def ended(self, record: RequestRecord) -> None:
        flow = self.flows.of(record)
        if record.passed:
            self._count_fallbacks(record)
        if record.choice and record.outcome:
            self._count_served(flow, record, record.outcome)
            return
        flow.requests += not record.started_before
        wait_outcome = "EvictedContextCancelled"
        if refusal := record.refusal:
            self._count_refusal(flow, record, refusal)
            wait_outcome = _WAIT_OUTCOMES.get(refusal.reason, "EvictedOther")
        if record.waited_for:
            flow.histograms.waits_s[record.pool or "", wait_outcome].observe(record.waited_s)

    def _count_first_pick(self, picks: dict[str, int], target_model: str) -> None:
        label = target_model if self._pick_series < MAX_PICK_SERIES else OTHER
        self._pick_series += label not in picks
        picks[label] = picks.get(label, 0) + 1

    def _count_fallbacks(self, record: RequestRecord) -> None:
        next_pools = [*(passed.pool for passed in record.passed[1:]), record.pool or ""]
        for passed, next_pool in zip(record.passed, next_pools, strict=True):
            pool = self.pools[passed.pool]
            pool.fallbacks[next_pool, passed.reason] += 1
            for failure in passed.failures:
                pool.sides[failure.side or ""].failures["server_error"] += 1

    def _count_served(self, flow: Flow, record: RequestRecord, outcome: Outcome) -> None:
        pool = self.pools[record.pool or ""]
        side = pool.sides[record.side or ""]
        status = outcome.status or 0
        pool.finished += 1
        if record.failed_on or record.left_the_offer:
            pool.served_elsewhere["fallback" if record.failed_on else "not_offered"] += 1
        if record.failed_on and (routed := self._router.pools.get(record.pool or "")):
            # Resending hides these from the client, but must not hide them from a canary's analysis.
            for endpoint in record.failed_on:
                pool.sides[routed.members.side_of(endpoint) or ""].failures["server_error"] += 1
        if (ttft_s := record.ttft_s) is not None:
            flow.histograms.ttft_s.observe(ttft_s)
            side.ttft_s.observe(ttft_s)
        if outcome.succeeded:
            duration_s = record.duration_s or 0.0
            side.duration_s.observe(duration_s)
            flow.histograms.count_success(outcome, duration_s, ttft_s)
        elif status >= 400:
            pool.failed += 1
            flow.errors["ModelServerError"] += 1
            side.failures["server_error" if status >= 500 else "client_error"] += 1
        else:
            side.failures["abandoned"] += 1

    def _count_refusal(self, flow: Flow, record: RequestRecord, refusal: Refusal) -> None:
        flow.errors[_ERROR_CODES.get(refusal.status, "BadRequest" if refusal.status < 500 else "Unknown")] += 1
        refusals = self.pools[record.pool].refusals if record.pool else self.refusals_before_a_pool
        refusals[refusal.reason.code] += 1
        if record.pool or refusal.reason in (Reason.UNKNOWN_MODEL, Reason.NO_ENDPOINTS):
            self.failed_picks[flow.target_model] += 1
