"""`flowControl` and the saturation detectors as a pool's `queue`, and the admitters as its shedding."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from epp.config.go_epp.catalog import DETECTORS, FAIRNESS, ORDERINGS
from epp.config.go_epp.document import EndpointPickerConfig, PriorityBand
from epp.config.go_epp.flag_syntax import switch
from epp.config.go_epp.latency import prediction_of
from epp.config.go_epp.plugins import Plugin, Plugins
from routing.config.pool import Band, LeastServed, Queue, Saturation
from routing.config.schema import Duration, Positive, Quantity, Weight
from routing.config.scored import AboveZero
from routing.config.shedding import Gradual, MissesObjective, Power, Shedding

_GATES = ("flowControl", "dataLayer", "enableLegacyMetrics", "prepareDataPlugins", "haPopulateNonLeaderDatastore")
_SHARE = Annotated[float, Meta(gt=0, le=1)]
_NO_TTL = Duration(24 * 3600)
_BAND_REQUESTS = Quantity(5000)
_BAND_BYTES = Quantity(10**9)


def queue_of(plugins: Plugins, config: EndpointPickerConfig) -> Queue:
    """With flow control off nothing waits, and the detector only decides when to shed negative priorities."""
    flow = config.flow_control
    usual = Queue()
    at = ("flowControl",)
    detector = flow.saturation_detector.plugin_ref or config.saturation_detector.plugin_ref or DETECTORS[0]
    saturation = saturation_of(plugins.named(detector, (*at, "saturationDetector"), DETECTORS))
    saturation = replace(
        saturation,
        queue_depth=config.saturation_detector.queue_depth_threshold or saturation.queue_depth,
        kv_cache_use=config.saturation_detector.kv_cache_util_threshold or saturation.kv_cache_use,
    )
    if not _is_on(plugins, config.feature_gates):
        return Queue(saturation=saturation)
    limit_name = flow.usage_limit_policy_plugin_ref
    if limit_name and (limit := plugins.named(limit_name, at, ["static-usage-limit-policy"])):
        saturation = replace(saturation, **limit.given(threshold=("threshold", AboveZero)))
    bands = {None: flow.default_priority_band} | {band.priority: band for band in flow.priority_bands}
    policies = (plugins.named(band.fairness_policy_ref or FAIRNESS[0], at, FAIRNESS) for band in bands.values())
    fairness = {policy.type: policy for policy in policies if policy}
    by_program = fairness.get("program-aware-fairness")
    return Queue(
        flow_control=True,
        timeout=flow.ttl or _NO_TTL,
        empty_pool_timeout=(flow.ttl if flow.empty_pool_ttl is None else flow.empty_pool_ttl) or _NO_TTL,
        max_requests=flow.max_requests or usual.max_requests,
        max_bytes=flow.max_bytes or usual.max_bytes,
        bands=tuple(_band(plugins, priority, band) for priority, band in bands.items()),
        fair=bool(by_program) or "round-robin-fairness-policy" in fairness,
        least_served=_least_served(by_program) if by_program else None,
        saturation=saturation,
    )


def shedding_of(plugins: Plugins) -> tuple[Shedding, ...]:
    gradual = [
        Gradual(**_thresholds(admitter), **admitter.given(power=("power", Power), factor=("k", AboveZero)))
        for admitter in plugins.of_type("probabilistic-admitter")
    ]
    by_latency = [MissesObjective(**prediction_of(plugins))] if plugins.of_type("latency-slo-admitter") else []
    return *gradual, *by_latency


def saturation_of(detector: Plugin | None) -> Saturation:
    if not detector:
        return Saturation()
    if detector.type == "utilization-detector":
        return Saturation(**_thresholds(detector))
    mode = detector.get("concurrencyMode", Literal["requests", "tokens", "hybrid"], "requests")
    return Saturation(
        concurrent_requests=None if mode == "tokens" else detector.get("maxConcurrency", Positive, 100),
        concurrent_tokens=None if mode == "requests" else detector.get("maxTokenConcurrency", Positive, 1_000_000),
    )


def _thresholds(plugin: Plugin) -> dict[str, Any]:
    return plugin.given(queue_depth=("queueDepthThreshold", Positive), kv_cache_use=("kvCacheUtilThreshold", _SHARE))


def _is_on(plugins: Plugins, gates: tuple[str, ...]) -> bool:
    on = {}
    for number, gate in enumerate(gates):
        name, equals, value = (part.strip() for part in gate.partition("="))
        at = ("featureGates", number)
        if name not in _GATES:
            plugins.blockers.note(f"unknown gate {name}. Use one of: {', '.join(_GATES)}", at)
        try:
            on[name] = switch(value) if equals else True
        except ValueError as cause:
            plugins.blockers.note(str(cause), at)
    return on.get("flowControl", False)


def _band(plugins: Plugins, priority: int | None, band: PriorityBand) -> Band:
    ordering = plugins.named(band.ordering_policy_ref or "fcfs-ordering-policy", ("flowControl",), ORDERINGS)
    order = ORDERINGS[ordering.type] if ordering else None
    return Band(priority, band.max_requests or _BAND_REQUESTS, band.max_bytes or _BAND_BYTES, order)


def _least_served(policy: Plugin) -> LeastServed:
    policy.get("strategy", Literal["", "las"])
    return LeastServed(
        half_life=Duration(policy.get("lasHalfLifeSeconds", Weight, LeastServed().half_life)),
        **policy.given(service_weight=("lasWeightService", Weight), wait_weight=("lasWeightHeadWait", Weight)),
    )
