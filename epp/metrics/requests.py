"""Counts requests as the router reports them. This runs for every request, so it only adds to plain numbers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter

from epp.extproc.context import Context
from epp.extproc.local_replies import LocalReply, status_of
from epp.fleet import config_of
from epp.metrics.flows import DURATION_S, FLOW_LABELS, TTFT_S, WAIT_S, Flow, Flows
from epp.metrics.page import Histogram, Labels, Metrics
from routing.endpoint import Endpoint
from routing.lease import Lease, Observer, Ticket
from routing.request import Outcome, Reason, Refusal, Request

PICK_S = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
OUTCOMES = ("ok", "client_error", "server_error", "abandoned")
_POOL_REASONS = (Reason.NO_ENDPOINTS, Reason.SATURATED, Reason.QUEUE_TIMEOUT, Reason.QUOTA_EXCEEDED)

# The Go EPP's words.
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
_FLOW_HISTOGRAMS = {
    "request_size_bytes": ("request_bytes", "Size of request bodies."),
    "response_size_bytes": ("response_bytes", "Size of whole responses."),
    "request_input_tokens": ("input_tokens", "Input tokens, where the response reports them."),
    "request_output_tokens": ("output_tokens", "Output tokens, where the response reports them."),
    "request_cached_tokens": ("cached_tokens", "Input tokens served from cache, where the response reports them."),
    "request_duration_seconds": ("duration_s", "From the request's last byte to the response's, any wait included."),
    "request_ntpot_seconds": ("ntpot_s", "Duration divided by reported output tokens."),
    "request_streaming_tpot_seconds": ("tpot_s", "Time for each reported output token after the first."),
}


class SideCounts:
    """One side of a split, or the whole of a pool that has none."""

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.ttft_s = Histogram(TTFT_S)
        self.duration_s = Histogram(DURATION_S)


class RequestCounts(Observer):
    def __init__(self, context: Context) -> None:
        self._router = context.router
        self.flows = Flows(context)
        self.sides: defaultdict[tuple[str, str], SideCounts] = defaultdict(SideCounts)  # By pool and side.
        self.picks: dict[Endpoint, defaultdict[str, int]] = {}  # Then by target model.
        self.refusals: Counter[tuple[str, str]] = Counter()  # By pool and reason.
        self._failed_picks: Counter[str] = Counter()
        self._rewrites: Counter[tuple[str, str, str]] = Counter()
        self._unkeyed: Counter[tuple[str, str]] = Counter()
        self._empty_side: Counter[tuple[str]] = Counter()
        self._elsewhere: Counter[tuple[str, str]] = Counter()
        self._pick_s = Histogram(PICK_S)
        self._hit_ratio = Histogram(tuple(n / 10 for n in range(11)))
        self._hit_bytes = Histogram((0, *(2**n for n in range(4, 17))))

    def follow_fleet(self) -> None:
        """Drops the series of departed endpoints and sides. New counters start at zero, for `rate`'s sake."""
        self.flows.follow_config()
        pools = self._router.pools.values()
        for name in self._router.pools:
            self.refusals.update({(name, reason.value): 0 for reason in _POOL_REASONS})
            self._unkeyed.update({(name, "prefix"): 0, (name, "hash"): 0})
            self._elsewhere.update({(name, "fallback"): 0, (name, "not_offered"): 0})
            self._empty_side.update({(name,): 0})
        self.picks = {e: self.picks.get(e) or defaultdict(int) for pool in pools for e in pool.endpoints.values()}
        sides = [(pool.name, side or "") for pool in pools for side in pool.placement.sides or [None]]
        self.sides = defaultdict(SideCounts, {side: self.sides[side] for side in sides})

    def booked(self, lease: Lease) -> None:
        if lease.shadow:
            return
        ticket, pool = lease.ticket, lease.pool
        request, flow = ticket.request, self.flows.of(ticket)
        flow.requests += 1
        flow.request_bytes.observe(request.body_bytes)
        if (picks := self.picks.get(lease.endpoint)) is not None:
            picks[flow.labels[1]] += 1
        if ticket.waited_for:
            self._waited(flow, ticket, "Dispatched")
        else:
            self._pick_s.observe(lease.booked_at_s - ticket.arrived_at_s)
        if request.prompt.size_bytes:
            self._hit_bytes.observe(lease.cached_bytes)
            self._hit_ratio.observe(lease.cached_bytes / request.prompt.size_bytes)
        else:
            self._unkeyed[pool.name, "prefix"] += 1
        if ticket.hash_key is None and pool.settings.traffic.consistent_hash:
            self._unkeyed[pool.name, "hash"] += 1
        if ticket.side_was_empty:
            self._empty_side[pool.name,] += 1
        if ticket.rewrite_name is not None:
            self._rewrites[ticket.rewrite_name, flow.labels[0], flow.labels[1]] += 1

    def moved(self, lease: Lease, chosen: Endpoint) -> None:
        if not lease.shadow:
            offered = lease.endpoint is not chosen and lease.endpoint in lease.offered
            self._elsewhere[lease.pool.name, "fallback" if offered else "not_offered"] += 1

    def first_token(self, lease: Lease) -> None:
        if not lease.shadow and lease.first_token_at_s is not None:
            ticket = lease.ticket
            ttft_s = lease.first_token_at_s - ticket.arrived_at_s
            self.flows.of(ticket).ttft_s.observe(ttft_s)
            self.sides[lease.pool.name, ticket.side or ""].ttft_s.observe(ttft_s)

    def released(self, lease: Lease, outcome: Outcome) -> None:
        if lease.shadow or lease.released_at_s is None:
            return
        ticket, status, usage = lease.ticket, outcome.status or 0, outcome.usage
        flow, side = self.flows.of(ticket), self.sides[lease.pool.name, ticket.side or ""]
        if status >= 400:
            flow.errors["ModelServerError"] += 1
            side.outcomes["server_error" if status >= 500 else "client_error"] += 1
            return
        if not outcome.succeeded:
            side.outcomes["abandoned"] += 1
            return
        duration_s = lease.released_at_s - ticket.arrived_at_s
        side.outcomes["ok"] += 1
        side.duration_s.observe(duration_s)
        flow.duration_s.observe(duration_s)
        flow.response_bytes.observe(outcome.response_bytes)
        if usage.input_tokens is not None:
            flow.input_tokens.observe(usage.input_tokens)
        if usage.cached_tokens is not None:
            flow.cached_tokens.observe(usage.cached_tokens)
        if tokens := usage.output_tokens:
            flow.output_tokens.observe(tokens)
            flow.ntpot_s.observe(duration_s / tokens)
            if tokens > 1 and lease.first_token_at_s is not None:
                flow.tpot_s.observe((lease.released_at_s - lease.first_token_at_s) / (tokens - 1))

    def refused(self, ticket: Ticket, refusal: Refusal) -> None:
        flow = self._count_refusal(ticket, refusal.reason.value, status_of(refusal))
        self._failed_picks[flow.labels[1]] += 1
        if ticket.waited_for:
            self._waited(flow, ticket, _WAIT_OUTCOMES.get(refusal.reason, "EvictedOther"))

    def cancelled(self, ticket: Ticket) -> None:
        flow = self.flows.of(ticket)
        flow.requests += 1
        self._waited(flow, ticket, "EvictedContextCancelled")

    def turned_away(self, request: Request, reply: LocalReply) -> None:
        self._count_refusal(Ticket(request, 0, None, model=request.model), reply.code, reply.status)

    def _count_refusal(self, ticket: Ticket, reason: str, status: int) -> Flow:
        flow = self.flows.of(ticket)
        flow.requests += 1
        flow.errors[_ERROR_CODES.get(status, "BadRequest" if status < 500 else "Unknown")] += 1
        self.refusals[ticket.pool.name if ticket.pool else "", reason] += 1
        return flow

    def _waited(self, flow: Flow, ticket: Ticket, outcome: str) -> None:
        key = ticket.pool.name if ticket.pool else "", outcome
        if key not in flow.waits:
            flow.waits[key] = Histogram(WAIT_S)
        flow.waits[key].observe(self._router.clock() - ticket.arrived_at_s)

    def publish(self, metrics: Metrics) -> None:
        self._publish_as_go_does(metrics)
        pool, side = ("pool",), ("pool", "side")
        metrics.counter(
            "epp_side_requests_total",
            "Finished requests on each side of a split.",
            lambda: {(*key, name): n for key, counts in self.sides.items() for name, n in counts.outcomes.items()},
            (*side, "outcome"),
        )
        metrics.histogram(
            "epp_side_ttft_seconds",
            "Time to a stream's first token, any wait included.",
            lambda: [(key, counts.ttft_s) for key, counts in self.sides.items()],
            side,
        )
        metrics.histogram(
            "epp_side_duration_seconds",
            "Duration of requests that succeeded.",
            lambda: [(key, counts.duration_s) for key, counts in self.sides.items()],
            side,
        )
        for name, help, counts, labels in (
            ("epp_refusals_total", "Requests that the picker refused.", self.refusals, (*pool, "reason")),
            ("epp_requests_without_key_total", "Requests with no prefix or hash key.", self._unkeyed, (*pool, "key")),
            ("epp_empty_side_total", "Requests whose own side could not serve them.", self._empty_side, pool),
            ("epp_served_elsewhere_total", "Requests not served by the first choice.", self._elsewhere, (*pool, "by")),
        ):
            metrics.counter(name, help, counts.items, labels)

    def _publish_as_go_does(self, metrics: Metrics) -> None:
        flows = self.flows.all

        def histograms(attribute: str, *more_labels: str) -> Callable[[], list[tuple[Labels, Histogram]]]:
            get = attrgetter(attribute)
            return lambda: [((*flow.labels, *more_labels), get(flow)) for flow in flows() if any(get(flow).counts)]

        for name, (attribute, help) in _FLOW_HISTOGRAMS.items():
            metrics.histogram(f"llm_d_epp_{name}", help, histograms(attribute), FLOW_LABELS)
        metrics.histogram(
            "llm_d_epp_request_ttft_seconds",
            "Time to a stream's first token, any wait included.",
            histograms("ttft_s", "true"),
            (*FLOW_LABELS, "streaming"),
        )
        metrics.counter(
            "llm_d_epp_request_total", "Requests.", lambda: {f.labels: f.requests for f in flows()}, FLOW_LABELS
        )
        metrics.counter(
            "llm_d_epp_request_error_total",
            "Requests that the picker refused, or that a model server answered with an error.",
            lambda: {(*flow.labels, code): n for flow in flows() for code, n in flow.errors.items()},
            (*FLOW_LABELS, "error_code"),
        )
        metrics.histogram(
            "llm_d_epp_flow_control_request_queue_duration_seconds",
            "Time in the picker's queue, of requests that waited.",
            lambda: [((*flow.labels, *key), waits) for flow in flows() for key, waits in flow.waits.items()],
            (*FLOW_LABELS, "inference_pool", "outcome"),
        )
        metrics.counter(
            "llm_d_epp_scheduler_attempts_total",
            "Picks of each endpoint, and requests for which there was none.",
            self._attempts,
            ("status", "target_model_name", "endpoint_name", "namespace", "port"),
        )
        metrics.counter(
            "llm_d_epp_model_rewrite_decisions_total",
            "Requests whose model a rule rewrote.",
            self._rewrites.items,
            ("model_rewrite_name", "model_name", "target_model"),
        )
        for name, help, histogram in (
            ("scheduler_e2e_duration_seconds", "Time to pick, of requests that did not wait.", self._pick_s),
            ("prefix_indexer_hit_ratio", "Share of the prompt that its endpoint was thought to hold.", self._hit_ratio),
            ("prefix_indexer_hit_bytes", "Bytes of the prompt that its endpoint was thought to hold.", self._hit_bytes),
        ):
            metrics.histogram(f"llm_d_epp_{name}", help, {(): histogram}.items)

    def _attempts(self) -> Iterator[tuple[Labels, int]]:
        for model, count in list(self._failed_picks.items()):
            yield ("failure", model, "", "", ""), count
        for pool in list(self._router.pools.values()):
            namespace = config_of(pool).namespace or ""
            for endpoint in list(pool.endpoints.values()):
                for model, count in list(self.picks.get(endpoint, {}).items()):
                    yield ("success", model, endpoint.name, namespace, str(endpoint.port)), count
