"""Request metrics are kept for each flow: a model, its rewrite, a tenant and a priority.

Clients choose most of these, so the number of flows is bounded. Configured names always keep their own.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from epp.dataplane.auth.keys import Authenticator
from epp.discovery.fleet import Fleet
from epp.telemetry.metrics.page import Histogram
from routing.model.outcome import Outcome
from routing.model.record import RequestRecord
from routing.model.request import DEFAULT_TENANT
from routing.router import Router

MAX_FLOWS = 200  # Each is about 50 KB of the page.
MAX_LABEL_CHARACTERS = 200
OTHER = "other"
FLOW_LABELS = ("model_name", "target_model_name", "fairness_id", "priority")

# The Go EPP's bounds, so that both can be in one histogram during a move. Its 32778 included.
TTFT_S = (0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60, 120)
DURATION_S = (*TTFT_S, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600)
_WAIT_S = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_NTPOT_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_TPOT_S = (0.0005, 0.00205, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 2)
_REQUEST_BYTES = tuple(2**n for n in range(6, 31))
_OUTPUT_TOKENS = (1, *(2**n for n in range(3, 14)))
_RESPONSE_BYTES = (*_OUTPUT_TOKENS, 16384, 32778, 65536)
_INPUT_TOKENS = (*_RESPONSE_BYTES, *(2**n for n in range(17, 21)))


class Flow:
    def __init__(self, model: str, target_model: str, tenant: str, priority: int) -> None:
        self.model, self.target_model = model, target_model
        self.labels = model, target_model, tenant, str(priority)
        self.unbooked_requests = 0  # Refused, or their clients left while they waited.
        self.errors: Counter[str] = Counter()
        self.waits_s = defaultdict[tuple[str, str], Histogram](lambda: Histogram(_WAIT_S))  # By pool and outcome.
        self.request_bytes = Histogram(_REQUEST_BYTES)  # Of those that were booked.
        self.response_bytes = Histogram(_RESPONSE_BYTES)
        self.input_tokens = Histogram(_INPUT_TOKENS)
        self.output_tokens = Histogram(_OUTPUT_TOKENS)
        self.cached_tokens = Histogram(_INPUT_TOKENS)
        self.duration_s = Histogram(DURATION_S)
        self.ttft_s = Histogram(TTFT_S)
        self.ntpot_s = Histogram(_NTPOT_S)
        self.tpot_s = Histogram(_TPOT_S)

    @property
    def requests(self) -> int:
        return self.request_bytes.count + self.unbooked_requests

    def count_success(self, outcome: Outcome, duration_s: float, ttft_s: float | None) -> None:
        usage = outcome.usage
        self.duration_s.observe(duration_s)
        self.response_bytes.observe(outcome.response_bytes)
        if usage.input_tokens:
            self.input_tokens.observe(usage.input_tokens)
        if usage.cached_tokens is not None:
            self.cached_tokens.observe(usage.cached_tokens)
        if tokens := usage.output_tokens:
            self.output_tokens.observe(tokens)
            self.ntpot_s.observe(duration_s / tokens)
            if tokens > 1 and ttft_s is not None:
                self.tpot_s.observe((duration_s - ttft_s) / (tokens - 1))


class Flows:
    def __init__(self, router: Router, authenticator: Authenticator) -> None:
        self._router = router
        self._authenticator = authenticator
        self._flows: dict[tuple[str, str, str, int], Flow] = {}
        self._models: set[str] = set()
        self._tenants: set[str] = set()

    def __iter__(self) -> Iterator[Flow]:
        return iter(list(self._flows.values()))  # More may open while the page is written.

    def commit(self, fleet: Fleet) -> None:
        self._tenants = {DEFAULT_TENANT, *(tenant.name for tenant in fleet.config.tenants)}
        self._models = {""}
        for pool in fleet.pools.values():
            self._models.update(pool.config.models)
            for rule in pool.config.model_rewrites:
                self._models.update(match.model.value for match in rule.matches)
                self._models.update(target.model_rewrite for target in rule.targets)

    def of(self, record: RequestRecord) -> Flow:
        return self._flows.get((record.model, record.target_model, record.tenant, record.priority)) or self._open(
            record
        )

    def _open(self, record: RequestRecord) -> Flow:
        # A request that no pool takes must not use up the room of those that one does.
        has_room = len(self._flows) < MAX_FLOWS and record.pool is not None
        pool = self._router.pools.get(record.pool or "")
        adapters = pool.adapters if pool else ()

        def label(name: str, configured: bool) -> str:
            return name if configured or (has_room and len(name) <= MAX_LABEL_CHARACTERS) else OTHER

        model, target = (label(m, m in self._models or m in adapters) for m in (record.model, record.target_model))
        tenant = label(record.tenant, self._authenticator.wants_key or record.tenant in self._tenants)
        key = model, target, tenant, record.priority
        if key not in self._flows:
            self._flows[key] = Flow(*key)
        return self._flows[key]
