"""The counts of requests, as metrics."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

from epp.discovery.fleet import Fleet
from epp.telemetry.metrics.counts import PoolCounts, RequestCounts, SideCounts
from epp.telemetry.metrics.flows import FLOW_LABELS, Flows
from epp.telemetry.metrics.page import Histogram, Labels, Metrics, Samples
from routing.model.endpoint import pod_of
from routing.model.record import RequestRecord
from routing.router import Router

_TTFT_HELP = "Time to a stream's first token, any wait included."
# The name after `llm_d_epp_`: the attribute of a flow's histograms, and its help.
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


def publish_requests(metrics: Metrics, router: Router, counts: RequestCounts, fleet: Callable[[], Fleet]) -> None:
    _publish_flows(metrics, counts.flows)
    _publish_in_progress(metrics, router, counts.flows)
    _publish_picks(metrics, counts, fleet)
    _publish_pools(metrics, counts)
    _publish_sides(metrics, counts)


def _publish_flows(metrics: Metrics, flows: Flows) -> None:
    def histograms(attribute: str, *more_labels: str) -> Callable[[], Iterator[tuple[Labels, Histogram]]]:
        get = attrgetter(attribute)
        return lambda: (((*key, *more_labels), get(of)) for key, of in list(flows.histograms.items()) if get(of).count)

    for name, (attribute, help) in _FLOW_HISTOGRAMS.items():
        metrics.histogram(f"llm_d_epp_{name}", help, histograms(attribute), FLOW_LABELS)
    metrics.histogram(
        "llm_d_epp_request_ttft_seconds", _TTFT_HELP, histograms("ttft_s", "true"), (*FLOW_LABELS, "streaming")
    )
    metrics.counter(
        "llm_d_epp_request_total", "Requests.", lambda: ((flow.labels, flow.requests) for flow in flows), FLOW_LABELS
    )
    metrics.counter(
        "llm_d_epp_request_error_total",
        "Requests that the picker refused, or that a model server answered with an error.",
        lambda: (((*flow.labels, code), n) for flow in flows for code, n in list(flow.errors.items())),
        (*FLOW_LABELS, "error_code"),
    )
    metrics.histogram(
        "llm_d_epp_flow_control_request_queue_duration_seconds",
        "Time in the picker's queue, of requests that waited.",
        lambda: [
            ((*key, *more), waits_s) for key, of in flows.histograms.items() for more, waits_s in of.waits_s.items()
        ],
        (*FLOW_LABELS, "inference_pool", "outcome"),
    )


def _publish_in_progress(metrics: Metrics, router: Router, flows: Flows) -> None:
    def waiting(size: Callable[[RequestRecord], int]) -> Samples:
        for pool in list(router.pools.values()):
            # Autoscalers need a zero to read before any request has come.
            yield ("", "", "", "0", pool.name), 0
            for submission in list(pool.queue):
                record = submission.record(router.clock())
                yield (*flows.of(record).labels, pool.name), size(record)

    def running() -> Samples:
        yield from ((flow.labels, 0) for flow in flows)
        for pool in list(router.pools.values()):
            yield from ((flows.of(record).labels, 1) for record in list(pool.running))

    labels = (*FLOW_LABELS, "inference_pool")
    metrics.gauge("llm_d_epp_flow_control_queue_size", "Requests in the queue.", lambda: waiting(lambda _: 1), labels)
    metrics.gauge(
        "llm_d_epp_flow_control_queue_bytes",
        "Bytes of the requests in the queue.",
        lambda: waiting(lambda record: record.body_bytes),
        labels,
    )
    metrics.gauge("llm_d_epp_request_running", "Requests that this replica has in flight.", running, FLOW_LABELS)


def _publish_picks(metrics: Metrics, counts: RequestCounts, fleet: Callable[[], Fleet]) -> None:
    def attempts() -> Samples:
        for model, count in list(counts.failed_picks.items()):
            yield ("failure", model, "", "", ""), count
        for pool in fleet().pools.values():
            config = pool.config
            for endpoint, picks in list(counts.pools[config.name].picks.items()):
                # Here the Go EPP gives the pod's own name, which joins with Kubernetes's metrics.
                name = pod_of(endpoint.name) if config.on_kubernetes else endpoint.name
                for model, count in list(picks.items()):
                    yield ("success", model, name, config.namespace or "", str(endpoint.port)), count

    metrics.counter(
        "llm_d_epp_scheduler_attempts_total",
        "Picks of each endpoint, and requests for which there was none.",
        attempts,
        ("status", "target_model_name", "endpoint_name", "namespace", "port"),
    )
    metrics.counter(
        "llm_d_epp_model_rewrite_decisions_total",
        "Requests whose model a rule rewrote.",
        counts.rewrites.items,
        ("model_rewrite_name", "model_name", "target_model"),
    )
    for name, help, histogram in (
        ("scheduler_e2e_duration_seconds", "Time to pick, of requests that did not wait.", counts.pick_s),
        ("prefix_indexer_hit_ratio", "Share of the prompt that its endpoint was thought to hold.", counts.hit_ratio),
        ("prefix_indexer_hit_bytes", "Bytes of the prompt that its endpoint was thought to hold.", counts.hit_bytes),
    ):
        metrics.histogram(f"llm_d_epp_{name}", help, {(): histogram}.items)


def _publish_pools(metrics: Metrics, counts: RequestCounts) -> None:
    def by_pool(read: Callable[[PoolCounts], Mapping[str, int]]) -> dict[Labels, int]:
        return {(name, key): n for name, pool in counts.pools.items() for key, n in read(pool).items()}

    def refusals() -> dict[Labels, int]:
        before_a_pool = {("", reason): n for reason, n in counts.refusals_before_a_pool.items()}
        return by_pool(lambda pool: pool.refusals) | before_a_pool

    metrics.counter("epp_refusals_total", "Requests that the picker refused.", refusals, ("pool", "reason"))
    metrics.counter(
        "epp_requests_without_key_total",
        "Requests with no prefix or hash key.",
        lambda: by_pool(lambda pool: pool.without_key),
        ("pool", "key"),
    )
    metrics.counter(
        "epp_served_elsewhere_total",
        "Requests not served by the first choice.",
        lambda: by_pool(lambda pool: pool.served_elsewhere),
        ("pool", "by"),
    )
    metrics.counter(
        "epp_fallbacks_total",
        "Finished requests that left a pool for another.",
        lambda: {(name, *key): n for name, pool in counts.pools.items() for key, n in pool.fallbacks.items()},
        ("pool", "to_pool", "reason"),
    )
    metrics.counter(
        "epp_empty_side_total",
        "Requests whose own side could not serve them.",
        lambda: {(name,): pool.empty_side for name, pool in counts.pools.items()},
        ("pool",),
    )


def _publish_sides(metrics: Metrics, counts: RequestCounts) -> None:
    def sides() -> Iterator[tuple[Labels, SideCounts]]:
        return (((name, label), side) for name, pool in counts.pools.items() for label, side in pool.sides.items())

    labels = ("pool", "side")
    metrics.counter(
        "epp_side_requests_total",
        "Finished requests on each side of a split.",
        lambda: {(*key, outcome): n for key, side in sides() for outcome, n in side.outcomes.items()},
        (*labels, "outcome"),
    )
    metrics.histogram(
        "epp_side_ttft_seconds", _TTFT_HELP, lambda: [(key, side.ttft_s) for key, side in sides()], labels
    )
    metrics.histogram(
        "epp_side_duration_seconds",
        "Duration of requests that succeeded.",
        lambda: [(key, side.duration_s) for key, side in sides()],
        labels,
    )
