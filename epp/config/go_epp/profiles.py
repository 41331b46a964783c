"""Scheduling profiles as a pool's `traffic`."""

import re
from collections.abc import Iterator
from math import inf, nextafter
from typing import Annotated, Any, Literal

from msgspec import Meta

from epp.config.go_epp.document import Profile
from epp.config.go_epp.flow_control import saturation_of
from epp.config.go_epp.plugins import (
    DECIDERS,
    DETECTORS,
    HANDLERS,
    LABEL_FILTERS,
    LOAD_FILTERS,
    PICKERS,
    SCORERS,
    Plugin,
    Plugins,
)
from routing.config.pool import Traffic
from routing.config.roles import DECODE_ROLE, PREFILL_ROLE, LabelRule, Prefill
from routing.config.schema import Count, Duration, HeaderName, Name, Positive, Settings, Weight
from routing.config.scored import AboveZero, Below, Fraction, PrefixAffinity, Scorer, Scoring, Session

Members = list[tuple[Plugin, float]]  # With their weights.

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


def traffic_of(plugins: Plugins, profiles: tuple[Profile, ...]) -> tuple[Traffic, int]:
    """The pool's `traffic`, and how many endpoints to offer the proxy for each request."""
    members = _members(plugins, profiles)
    handlers = plugins.of_type(*HANDLERS)
    if len(handlers) > 1:
        raise handlers[1].error("there can be only one profile handler")
    if handlers and handlers[0].type != "single-profile-handler":
        main, prefill = _disaggregated(plugins, handlers[0], members)
    elif len(members) > 1:
        raise plugins.document.error("several profiles need disagg-profile-handler", ("schedulingProfiles",))
    else:
        [main] = members.values()
        prefill = None
    traffic = Traffic("Scored", scored=_scoring(plugins, main), selector=_selector(main), prefill=prefill)
    picker = _picker(plugins, main)
    return traffic, picker.get("maxNumOfEndpoints", Count, 1) if picker else 1


def _members(plugins: Plugins, profiles: tuple[Profile, ...]) -> dict[str, Members]:
    members: dict[str, Members] = {}
    for number, profile in enumerate(profiles):
        at = ("schedulingProfiles", number)
        if profile.name in members:
            raise plugins.document.error(f"the name {profile.name} is taken. Give each profile its own", at)
        members[profile.name] = [
            (plugins.named(ref.plugin_ref, (*at, "plugins", n)), ref.weight) for n, ref in enumerate(profile.plugins)
        ]
    return members or {"default": [(plugin, 1) for plugin in plugins.by_name.values()]}


def _disaggregated(plugins: Plugins, handler: Plugin, members: dict[str, Members]) -> tuple[Members, Prefill | None]:
    for key, kind in ("deciders.encode", str), ("encodeDeciderPluginName", str), ("primaryPort", int):
        if handler.get(key, kind):
            raise handler.error("not supported: a request is split into prefill and decode only", *key.split("."))
    if re.sub("[-_]", "", handler.get("stageOrder", str, "")).lower() not in ("", "decodefirst", "decode"):
        raise handler.error("not supported: the decoder is always chosen first. Write decode-first", "stageOrder")
    decode, prefill = (
        handler.get(f"profiles.{stage}", str) or handler.get(f"{stage}Profile", str) or stage
        for stage in ("decode", "prefill")
    )
    when = _when_to_split(plugins, handler)
    for name in [decode] if when is None else [decode, prefill]:
        if name not in members:
            raise handler.error(f"there is no profile named {name}. Add it to `schedulingProfiles`")
    if when is None:
        return members[decode], None
    return members[decode], Prefill(_selector(members[prefill]), _scoring(plugins, members[prefill]), **when)


def _when_to_split(plugins: Plugins, handler: Plugin) -> dict[str, int] | None:
    """The thresholds for disaggregating a request, as fields of `Prefill`. None: never disaggregate."""
    if "threshold" in handler.parameters:  # It predates deciders, and is in bytes: 4 to a token.
        return {"min_uncached_tokens": handler.get("threshold", Count) // 4}
    keys = "deciders.prefill", "prefillDeciderPluginName", "deciderPluginName"
    usual = "prefix-based-pd-decider" if handler.type == "pd-profile-handler" else None
    if not (name := next(filter(None, (handler.get(key, str) for key in keys)), usual)):
        return None
    decider = plugins.named(name, handler.at, DECIDERS)
    if decider.type == "always-disagg-pd-decider":
        return {}
    when = decider.given(min_uncached_tokens=("nonCachedTokens", Count), min_prompt_tokens=("promptTokens", Count))
    return when if when.get("min_uncached_tokens") else None


def _selector(members: Members) -> tuple[LabelRule, ...]:
    return tuple(rule for plugin, _ in members if plugin.type in LABEL_FILTERS for rule in _label_rules(plugin))


def _label_rules(plugin: Plugin) -> Iterator[LabelRule]:
    if plugin.type in ("prefill-filter", "decode-filter"):
        yield PREFILL_ROLE if plugin.type == "prefill-filter" else DECODE_ROLE
    elif plugin.type == "by-label":
        label = plugin.require("label", Name)
        values = plugin.get("validValues", tuple[str, ...], ())
        unlabelled = plugin.get("allowsNoLabel", bool, False)
        if not values and not unlabelled:
            raise plugin.error("no endpoint could pass: give `validValues`")
        yield LabelRule(label, "In" if values else "DoesNotExist", values, unlabelled)
    else:
        for label, value in plugin.get("matchLabels", dict[Name, str], {}).items():
            yield LabelRule(label, "In", (value,))
        yield from plugin.get("matchExpressions", tuple[LabelRule, ...], ())


def _picker(plugins: Plugins, members: Members) -> Plugin | None:
    listed = [plugin for plugin, _ in members if plugin.type in PICKERS]
    if len(listed) > 1:
        raise listed[1].error("a profile can have only one picker")
    return next(iter(listed or plugins.of_type(*PICKERS)), None)


def _scoring(plugins: Plugins, members: Members) -> Scoring:
    weights: dict[Scorer, float] = {}
    parameters: dict[str, Any] = {}
    for plugin, weight in members:
        if scorer := SCORERS.get(plugin.type):
            if scorer in weights:
                raise plugin.error(f"a profile can have only one {plugin.type}. Add their weights together")
            weights[scorer] = weight
            parameters |= _scorer_parameters(plugin)
    filters = tuple(_load_filter(plugin) for plugin, _ in members if plugin.type in LOAD_FILTERS)
    picker = _picker(plugins, members)
    # With no scorer every endpoint ties.
    picks = "Random" if not weights else PICKERS[picker.type] if picker else "MaxScore"
    return Scoring(weights, filters, picks, **parameters)


def _scorer_parameters(plugin: Plugin) -> dict[str, Any]:
    if plugin.type == "session-affinity-scorer":
        if plugin.get("strategy", Literal["", "encoded_endpoint_header", "session_id"]) != "session_id":
            key = "encodedEndpointHeaderConfig.header"
            return {"session": Session(plugin.get(key, HeaderName)) if plugin.get(key, str) else Session()}
        sources = plugin.get("sessionIdConfig.sources", Annotated[list[_SessionSource], Meta(max_length=1)])
        return {"session": Session(sources[0].header if sources else "x-session-id", "Id")}
    # Go reads a threshold of 0 or less as its default.
    thresholds = plugin.given(full_tokens=("queueThresholdTokens", int), full_queue=("threshold", int))
    return {name: value for name, value in thresholds.items() if value > 0} | plugin.given(
        match_length_weight=("matchLengthWeight", Fraction),
        match_length_scale_tokens=("matchLengthScaleTokens", Positive),
        idle_requests=("idleThreshold", Count),
        max_busy_score=("maxBusyScore", Fraction),
    )


def _load_filter(plugin: Plugin) -> PrefixAffinity | Below:
    if plugin.type in DETECTORS:
        full = saturation_of(plugin)
        room = 1 + plugin.get("headroom", Weight, 0)
        if plugin.type == "utilization-detector":
            return Below(queued_requests=full.queue_depth * room, kv_cache_use=full.kv_cache_use * room)
        requests, tokens = (limit and limit * room for limit in (full.concurrent_requests, full.concurrent_tokens))
        return Below(active_requests=requests, pending_tokens=tokens, if_none="Refuse")
    if plugin.type == "utilization-filter":
        conditions = plugin.require("conditions", Annotated[list[_Condition], Meta(min_length=1)])
        conditions.sort(key=lambda limit: -limit.max_value)  # Of two limits on one metric, the lower is last, and wins.
        # Go admits an endpoint that is exactly at a limit. `Below` does not, so each limit is raised to the next float.
        limits = {_LIMITED_BY[limit.metric]: nextafter(limit.max_value, inf) for limit in conditions}
        return Below(**limits, if_none="KeepAll" if plugin.get("fallbackOnEmpty", bool) else "Refuse")
    plugin.get("ttftSource", Literal["prefillThroughput"])
    older = plugin.document.data["apiVersion"].startswith("inference.networking")  # It had other defaults.
    return PrefixAffinity(
        exploration=plugin.get("explorationProbability", Fraction, 0.01 if older else 0),
        max_penalty=Duration(plugin.get("maxTTFTPenaltyMs", Weight, 5000 if older else 18000) / 1000),
        **plugin.given(
            threshold=("affinityThreshold", Fraction), prefill_tokens_per_second=("peakPrefillThroughput", AboveZero)
        ),
    )
