"""Request metrics are kept for each flow: a model, its rewrite, a tenant and a priority.

Clients choose most of these, and configured names multiply, so the number of flows is bounded. Histograms are most of
the page, so past a lower bound flows share them.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from epp.dataplane.auth.keys import Authenticator
from epp.discovery.fleet import Fleet
from epp.telemetry.metrics.page import Histogram
from routing.model.outcome import Outcome
from routing.model.record import RequestRecord
from routing.model.request import DEFAULT_TENANT
from routing.router import Router

MAX_CLIENT_FLOWS = 200  # Past them, only a configured name is given to a new flow.
MAX_LABEL_CHARACTERS = 200
OTHER = "other"
FLOW_LABELS = ("model_name", "target_model_name", "fairness_id", "priority")


class FlowLabels(NamedTuple):
    model: str
    target_model: str
    tenant: str
    priority: str


class Bound(NamedTuple):
    by_tenant: int  # With this many sets of labels, a new one loses its tenant.
    by_model: int  # With this many, it loses everything.

    def fitted(self, labels: FlowLabels, taken: Collection[FlowLabels]) -> FlowLabels:
        if labels in taken or len(taken) < self.by_tenant:
            return labels
        labels = FlowLabels(labels.model, labels.target_model, OTHER, labels.priority)
        return labels if labels in taken or len(taken) < self.by_model else _ALL_OTHER


_ALL_OTHER = FlowLabels(OTHER, OTHER, OTHER, OTHER)
MAX_FLOWS = Bound(4000, 5000)  # Each is about 0.5 KB of the page.
MAX_HISTOGRAMS = Bound(300, 400)  # Each set is up to 45 KB.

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


class FlowHistograms:
    def __init__(self) -> None:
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


class Flow:
    __slots__ = ("errors", "histograms", "labels", "model", "requests", "target_model")

    def __init__(self, labels: FlowLabels, histograms: FlowHistograms) -> None:
        self.labels = labels
        self.model = labels.model
        self.target_model = labels.target_model
        self.histograms = histograms
        self.requests = 0
        self.errors: Counter[str] = Counter()


class Flows:
    def __init__(self, router: Router, authenticator: Authenticator) -> None:
        self.histograms: dict[FlowLabels, FlowHistograms] = {}
        self._router = router
        self._authenticator = authenticator
        self._flows: dict[FlowLabels, Flow] = {}
        self._unshortened: dict[tuple[str, str, str, int], Flow] = {}  # Those in which no name became `other`.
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
        key = record.model, record.target_model, record.tenant, record.priority
        if flow := self._unshortened.get(key):
            return flow
        labels = MAX_FLOWS.fitted(self._labels_of(record), self._flows)
        if not (flow := self._flows.get(labels)):
            shared = MAX_HISTOGRAMS.fitted(labels, self.histograms)
            if shared not in self.histograms:
                self.histograms[shared] = FlowHistograms()
            flow = self._flows[labels] = Flow(labels, self.histograms[shared])
        if labels == (record.model, record.target_model, record.tenant, str(record.priority)):
            self._unshortened[key] = flow
        return flow

    def _labels_of(self, record: RequestRecord) -> FlowLabels:
        # A request that no pool takes must not use up the room of those that one does.
        has_room = len(self._flows) < MAX_CLIENT_FLOWS and record.pool is not None
        pool = self._router.pools.get(record.pool or "")
        adapters = pool.adapters if pool else ()
        model = record.model
        target = record.target_model
        return FlowLabels(
            _label(model, has_room, model in self._models or model in adapters),
            _label(target, has_room, target in self._models or target in adapters),
            _label(record.tenant, has_room, self._authenticator.wants_key or record.tenant in self._tenants),
            str(record.priority),
        )


def _label(name: str, has_room: bool, is_configured: bool) -> str:
    return name if is_configured or (has_room and len(name) <= MAX_LABEL_CHARACTERS) else OTHER
