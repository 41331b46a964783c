"""The Go EPP's plugins that have a meaning here, and the parameters that each may be given."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from epp.common.errors import ConfigError
from epp.config.documents import At, Document
from epp.config.go_epp.document import PluginSpec
from routing.config.scored import Picker, Scorer

SCORERS: dict[str, Scorer] = {
    "queue-scorer": "queue",
    "kv-cache-utilization-scorer": "kvCache",
    "prefix-cache-scorer": "prefix",
    "lora-affinity-scorer": "lora",
    "no-hit-lru-scorer": "coldSpread",
    "active-request-scorer": "activeRequests",
    "running-requests-size-scorer": "runningRequests",
    "token-load-scorer": "tokenLoad",
    "load-aware-scorer": "loadAware",
    "session-affinity-scorer": "session",
}
PICKERS: dict[str, Picker] = {
    "max-score-picker": "MaxScore",
    "weighted-random-picker": "WeightedRandom",
    "random-picker": "Random",
}
LABEL_FILTERS = ("prefill-filter", "decode-filter", "by-label", "by-label-selector", "label-selector-filter")
DETECTORS = ("utilization-detector", "concurrency-detector")
LOAD_FILTERS = ("prefix-cache-affinity-filter", "utilization-filter", *DETECTORS)
HANDLERS = ("single-profile-handler", "disagg-profile-handler", "pd-profile-handler")
DECIDERS = ("always-disagg-pd-decider", "prefix-based-pd-decider")
FAIRNESS = ("global-strict-fairness-policy", "round-robin-fairness-policy")
PARSERS = ("openai-parser", "anthropic-parser", "vllmhttp-parser", "sglanghttp-parser", "passthrough-parser")
CONFORMANCE = ("header-based-testing-filter", "destination-endpoint-served-verifier")
# The picker has these functions built in, so their parameters are ignored.
BUILT_IN = (
    "approx-prefix-cache-producer", "inflight-load-producer", "token-producer", "disagg-headers-handler",
    "prefill-header-handler", "fcfs-ordering-policy", "endpoint-notification-source", *PARSERS,
)  # fmt: skip

# The parameters that each type of plugin takes. A type that is not listed takes none.
_PARAMETERS = {
    "prefix-cache-scorer": "matchLengthWeight matchLengthScaleTokens",
    "active-request-scorer": "idleThreshold maxBusyScore",
    "token-load-scorer": "queueThresholdTokens",
    "load-aware-scorer": "threshold",
    "session-affinity-scorer": "strategy encodedEndpointHeaderConfig sessionIdConfig",
    **dict.fromkeys(PICKERS, "maxNumOfEndpoints"),
    "by-label": "label validValues allowsNoLabel",
    "by-label-selector": "matchLabels matchExpressions",
    "label-selector-filter": "matchLabels matchExpressions",
    "prefix-cache-affinity-filter": "affinityThreshold explorationProbability maxTTFTPenaltyMs ttftSource "
    "peakPrefillThroughput",
    "utilization-filter": "conditions fallbackOnEmpty",
    "utilization-detector": "queueDepthThreshold kvCacheUtilThreshold headroom",
    "concurrency-detector": "concurrencyMode maxConcurrency maxTokenConcurrency headroom",
    "static-usage-limit-policy": "threshold",
    "disagg-profile-handler": "profiles deciders stageOrder decodeProfile prefillProfile prefillDeciderPluginName "
    "deciderPluginName encodeDeciderPluginName",
    "pd-profile-handler": "decodeProfile prefillProfile deciderPluginName threshold primaryPort",
    "prefix-based-pd-decider": "nonCachedTokens promptTokens",
    "file-discovery": "path",
    "metrics-data-source": "scheme path port insecureSkipVerify caCertPath clientCertPath clientKeyPath",
    "core-metrics-extractor": "engineConfigs",
}
# Ignored parameters. They tune or connect the Go EPP's internals; here there is one prefix index, sized by the engine.
_PASSED_OVER = {
    "autoTune", "blockSize", "blockSizeTokens", "hashBlockSize", "maxPrefixBlocksToMatch", "maxPrefixTokensToMatch",
    "lruCapacityPerServer", "lruSize", "prefixPluginName", "prefixPluginType", "prefixMatchInfoProducerName",
    "inFlightLoadProducerName", "latencyPredictionInfoProducerName", "profileName", "requestTimeout", "interval",
    "metricsStalenessThreshold", "watchFile", "defaultEngine", "engineLabelKey", "encodeProfile",
}  # fmt: skip
KNOWN = {*SCORERS, *LABEL_FILTERS, *HANDLERS, *DECIDERS, *FAIRNESS, *CONFORMANCE, *BUILT_IN, *_PARAMETERS}

_AUTO = "the Auto algorithm, which predicts latency with no sidecar"
_BY_LABEL = "label-selector-filter"
_NEAREST = {
    "precise-prefix-cache-producer": "approx-prefix-cache-producer",
    "burst-prefix-cache-producer": "approx-prefix-cache-producer",
    "precise-prefix-cache-scorer": "prefix-cache-scorer",
    **dict.fromkeys(["mm-embeddings-cache-scorer", "mm-embeddings-cache-producer"], "prefix-cache-scorer"),
    **dict.fromkeys(["dcgm-data-source", "dcgm-extractor", "endpoint-attribute-scorer"], "kv-cache-utilization-scorer"),
    **dict.fromkeys(["topology-extractor", "topology-affinity-filter", "topology-affinity-scorer"], _BY_LABEL),
    **dict.fromkeys(["header-profile-handler", "header-label-affinity-scorer"], _BY_LABEL),
    **dict.fromkeys(["eviction-priority-then-time-ordering", "eviction-sheddable-filter"], "utilization-detector"),
    **dict.fromkeys(["models-data-source", "models-data-extractor"], "a pool's `models` in our own format"),
    "disaggregatedset-rollout-screener": "`traffic.split` in our own format",
    "request-attribute-reporter": "the access log of `dataCapture` in our own format",
    **dict.fromkeys(["predicted-latency-producer", "latency-scorer", "slo-headroom-tier-filter"], _AUTO),
    **dict.fromkeys(["latency-slo-admitter", "probabilistic-admitter"], "utilization-detector"),
    **dict.fromkeys(["session-affinity-filter", "session-id-producer", "agent-identity"], "session-affinity-scorer"),
    **dict.fromkeys(["edf-ordering-policy", "slo-deadline-ordering-policy"], "fcfs-ordering-policy"),
    **dict.fromkeys(["priority-holdback-policy", "soft-reflective-ceiling-policy"], "static-usage-limit-policy"),
    **dict.fromkeys(["vllmgrpc-parser", "vertexai-parser"], "passthrough-parser, which routes on load"),
    **dict.fromkeys(["encode-filter", "context-length-aware", "endpoint-attribute-filter"], _BY_LABEL),
    "program-aware-fairness": "round-robin-fairness-policy",
    "data-parallel-profile-handler": "single-profile-handler, with each rank as one of the pool's targetPorts",
    "local-syncer": "`store` in our own format",
}


@dataclass(frozen=True)
class Plugin:
    type: str
    parameters: dict[str, Any]
    document: Document
    at: At

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """A parameter as `kind`. A key with dots leads into nested ones."""
        return self.document.get(kind, (*self.at, "parameters", *key.split(".")), default)

    def require(self, key: str, kind: Any) -> Any:
        if key not in self.parameters:
            raise self.error(f"{self.type} needs the parameter `{key}`")
        return self.get(key, kind)

    def given(self, **keys: tuple[str, Any]) -> dict[str, Any]:
        """Maps `our_field=(parameter, type)` to the values given. Absent ones keep our defaults, which are Go's."""
        return {name: self.get(key, kind) for name, (key, kind) in keys.items() if key in self.parameters}

    def error(self, problem: str, *parameter: str) -> ConfigError:
        return self.document.error(problem, (*self.at, "parameters", *parameter) if parameter else self.at)


class Plugins:
    def __init__(self, document: Document, specs: tuple[PluginSpec, ...]) -> None:
        self.document = document
        self.by_name: dict[str, Plugin] = {}
        for number, spec in enumerate(specs):
            plugin = Plugin(spec.type, spec.parameters, document, ("plugins", number))
            _check(plugin)
            if self.by_name.setdefault(spec.name or spec.type, plugin) is not plugin:
                raise plugin.error(f"the name {spec.name or spec.type} is taken. Give each plugin its own `name`")

    def of_type(self, *types: str) -> list[Plugin]:
        return [plugin for plugin in self.by_name.values() if plugin.type in types]

    def named(self, name: str, at: At, types: Collection[str] = KNOWN) -> Plugin:
        if name in _IMPLIED and name not in self.by_name and name in types:
            return Plugin(name, {}, self.document, at)
        if name not in self.by_name:
            raise self.document.error(f"no plugin is named {name}. Declare it under `plugins`", at)
        if self.by_name[name].type not in types:
            raise self.document.error(f"{name} does not fit here. Name one of: {', '.join(types)}", at)
        return self.by_name[name]

    def passed_over(self) -> Iterator[str]:
        for name, plugin in self.by_name.items():
            yield from (f"{name}.{key}" for key in plugin.parameters if key not in _parameters_of(plugin))


# The Go EPP adds these by default, so a file may name them without declaring them.
_IMPLIED = {
    "utilization-detector", "global-strict-fairness-policy", "fcfs-ordering-policy", "static-usage-limit-policy",
    "metrics-data-source", "core-metrics-extractor", *PARSERS,
}  # fmt: skip


def _parameters_of(plugin: Plugin) -> list[str]:
    return _PARAMETERS.get(plugin.type, "").split()


def _check(plugin: Plugin) -> None:
    if plugin.type not in KNOWN:
        nearest = _NEAREST.get(plugin.type) or next(iter(difflib.get_close_matches(plugin.type, KNOWN, 1, 0.75)), None)
        fix = f"The nearest is {nearest}" if nearest else "Nothing here is like it: remove it"
        raise plugin.error(f"the plugin {plugin.type} is not supported. {fix}")
    allowed = _parameters_of(plugin)
    for key in plugin.parameters:
        if key not in allowed and key not in _PASSED_OVER and plugin.type not in BUILT_IN:
            raise plugin.error(f"not supported. {plugin.type} takes {', '.join(allowed) or 'no parameters'}", key)
