"""One scheduling profile's scorers, filters and picker as a `scored` block."""

from math import inf, nextafter
from typing import Annotated, Any, Literal

from msgspec import Meta

from epp.config.go_epp.caches import reading_of
from epp.config.go_epp.catalog import DETECTORS, FILTERS, PICKERS, SCORERS
from epp.config.go_epp.flow_control import saturation_of
from epp.config.go_epp.latency import latency_of, prediction_of
from epp.config.go_epp.plugins import Plugin, Plugins
from routing.config.schema import Count, Duration, HeaderName, Positive, Settings, Weight
from routing.config.scored import (
    AboveZero,
    Below,
    Filter,
    Fraction,
    Latency,
    Level,
    MeetsObjective,
    Near,
    PrefixAffinity,
    Scorer,
    Scoring,
    Session,
    TopologyLabels,
)

Members = list[tuple[Plugin, float]]  # With their weights.

_MEDIA_MIB = 2  # What the Go EPP takes an encoded image to need.
_LIMITED_BY = {
    "active-requests": "active_requests",
    "running-requests": "running_requests",
    "waiting-queue": "queued_requests",
    "kv-cache-utilization": "kv_cache_use",
}


class _Condition(Settings, frozen=True):
    metric: Literal["active-requests", "running-requests", "waiting-queue", "kv-cache-utilization"]
    max_value: Annotated[float, Meta(ge=0, lt=1e9)]

    def __post_init__(self) -> None:
        if self.metric == "kv-cache-utilization" and self.max_value > 1:
            raise ValueError("`maxValue` is a share of the cache: write 0.8 for 80%")


class _SessionSource(Settings, frozen=True):
    header: HeaderName


def scoring_of(plugins: Plugins, members: Members) -> Scoring:
    weights: dict[Scorer, float] = {}
    parameters = _producer_parameters(plugins)
    for plugin, weight in members:
        if scorer := SCORERS.get(plugin.type):
            if scorer == "prefix":
                reading = reading_of(plugins, plugin)
                if reading.is_second_tier:
                    scorer = "tieredPrefix"
                else:
                    parameters["offloaded_weight"] = reading.offloaded_weight
            if scorer in weights:
                plugin.block(f"a profile can have only one {plugin.type}. Add their weights together")
            weights[scorer] = weight
            parameters |= _scorer_parameters(plugins, plugin)
    filters = tuple(_filter(plugins, plugin) for plugin, _ in members if plugin.type in FILTERS)
    picker = _picker(plugins, members)
    # With no scorer every endpoint ties.
    picks = "Random" if not weights else PICKERS[picker.type] if picker else "MaxScore"
    return Scoring(weights, filters, picks, **parameters)


def endpoints_picked(plugins: Plugins, members: Members) -> int:
    picker = _picker(plugins, members)
    return (picker and picker.get("maxNumOfEndpoints", Count)) or 1


def _picker(plugins: Plugins, members: Members) -> Plugin | None:
    listed = [plugin for plugin, _ in members if plugin.type in PICKERS]
    if len(listed) > 1:
        listed[1].block("a profile can have only one picker")
    return next(iter(listed or plugins.of_type(*PICKERS)), None)


def _producer_parameters(plugins: Plugins) -> dict[str, Any]:
    parameters: dict[str, Any] = {"latency": Latency(**prediction_of(plugins))}
    if extractor := plugins.only("topology-extractor"):
        labels = extractor.given(host=("hostname", str), rack=("rack", str), zone=("zone", str), region=("region", str))
        parameters["topology_labels"] = TopologyLabels(**{level: key for level, key in labels.items() if key})
    if counter := next(iter(plugins.of_type("inflight-load-producer")), None):
        parameters["offloaded_weight"] = reading_of(plugins, counter).offloaded_weight
    if producer := plugins.only("mm-embeddings-cache-producer"):
        size_mib = producer.get("cacheSizeInMBPerServer", int) or producer.get("cacheSizeInMB", int, 0)
        if size_mib > 0:
            parameters["remembered_media"] = max(1, size_mib // _MEDIA_MIB)
    return parameters


def _scorer_parameters(plugins: Plugins, plugin: Plugin) -> dict[str, Any]:
    if plugin.type == "latency-scorer":
        return {"latency": latency_of(plugins, plugin)}
    if plugin.type == "session-affinity-scorer":
        return {"session": _session(plugin)}
    # Go reads a threshold of 0 or less as its default.
    thresholds = plugin.given(full_tokens=("queueThresholdTokens", int), full_queue=("threshold", int))
    return {name: value for name, value in thresholds.items() if value > 0} | plugin.given(
        match_length_weight=("matchLengthWeight", Fraction),
        match_length_scale_tokens=("matchLengthScaleTokens", Positive),
        idle_requests=("idleThreshold", Count),
        max_busy_score=("maxBusyScore", Fraction),
    )


def _session(scorer: Plugin) -> Session:
    if scorer.get("strategy", Literal["", "encoded_endpoint_header", "session_id"]) != "session_id":
        key = "encodedEndpointHeaderConfig.header"
        return Session(**scorer.given(header=(key, HeaderName))) if scorer.get(key, str) else Session()
    sources = scorer.get("sessionIdConfig.sources", Annotated[list[_SessionSource], Meta(max_length=1)])
    return Session(sources[0].header if sources else "x-session-id", "Id")


def _filter(plugins: Plugins, plugin: Plugin) -> Filter:
    if plugin.type in DETECTORS:
        return _below_saturation(plugin)
    if plugin.type == "utilization-filter":
        return _below_conditions(plugin)
    if plugin.type == "topology-affinity-filter":
        return Near(plugin.get("minAffinity", Literal["", Level]) or "host")
    if plugin.type == "slo-headroom-tier-filter":
        return MeetsObjective(**plugin.given(exploration=("epsilonExploreNeg", Fraction)))
    return _prefix_affinity(plugins, plugin)


def _below_saturation(detector: Plugin) -> Below:
    full = saturation_of(detector)
    room = 1 + detector.get("headroom", Weight, 0)
    if detector.type == "utilization-detector":
        return Below(queued_requests=full.queue_depth * room, kv_cache_use=full.kv_cache_use * room)
    requests, tokens = (limit and limit * room for limit in (full.concurrent_requests, full.concurrent_tokens))
    return Below(active_requests=requests, pending_tokens=tokens, if_none="Refuse")


def _below_conditions(plugin: Plugin) -> Below:
    conditions = plugin.require("conditions", Annotated[list[_Condition], Meta(min_length=1)]) or []
    conditions.sort(key=lambda limit: -limit.max_value)  # Of two limits on one metric, the lower is last, and wins.
    # Go admits an endpoint that is exactly at a limit. `Below` does not, so each limit is raised to the next float.
    limits = {_LIMITED_BY[limit.metric]: nextafter(limit.max_value, inf) for limit in conditions}
    return Below(**limits, if_none="KeepAll" if plugin.get("fallbackOnEmpty", bool) else "Refuse")


def _prefix_affinity(plugins: Plugins, plugin: Plugin) -> PrefixAffinity:
    source = plugin.get("ttftSource", Literal["prefillThroughput", "latencyPredictor"])
    older = plugin.blockers.document.data["apiVersion"].startswith("inference.networking")  # It had other defaults.
    return PrefixAffinity(
        offloaded_weight=reading_of(plugins, plugin).offloaded_weight,
        penalty_from="Prediction" if source == "latencyPredictor" else "Throughput",
        exploration=plugin.get("explorationProbability", Fraction, 0.01 if older else 0),
        max_penalty=Duration(plugin.get("maxTTFTPenaltyMs", Weight, 5000 if older else 18000) / 1000),
        **plugin.given(
            threshold=("affinityThreshold", Fraction), prefill_tokens_per_second=("peakPrefillThroughput", AboveZero)
        ),
    )
