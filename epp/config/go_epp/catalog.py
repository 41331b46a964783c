"""The Go EPP's plugins that have a meaning here, the parameters that each takes, and advice on the rest."""

from routing.config.pool import Order
from routing.config.scored import Picker, Scorer

ESTIMATED_PRODUCER = "approx-prefix-cache-producer"
PRECISE_PRODUCER = "precise-prefix-cache-producer"
PRECISE_SCORER = "precise-prefix-cache-scorer"  # An older plugin, which is the producer and a scorer in one.
SCORERS: dict[str, Scorer] = {
    "queue-scorer": "queue",
    "kv-cache-utilization-scorer": "kvCache",
    "prefix-cache-scorer": "prefix",
    PRECISE_SCORER: "prefix",
    "lora-affinity-scorer": "lora",
    "no-hit-lru-scorer": "coldSpread",
    "active-request-scorer": "activeRequests",
    "running-requests-size-scorer": "runningRequests",
    "token-load-scorer": "tokenLoad",
    "load-aware-scorer": "loadAware",
    "session-affinity-scorer": "session",
    "mm-embeddings-cache-scorer": "media",
    "topology-affinity-scorer": "topology",
    "latency-scorer": "latency",
}
PICKERS: dict[str, Picker] = {
    "max-score-picker": "MaxScore",
    "weighted-random-picker": "WeightedRandom",
    "random-picker": "Random",
}
LABEL_FILTERS = (
    "encode-filter",
    "prefill-filter",
    "decode-filter",
    "by-label",
    "by-label-selector",
    "label-selector-filter",
)
DETECTORS = ("utilization-detector", "concurrency-detector")
FILTERS = (
    "prefix-cache-affinity-filter",
    "utilization-filter",
    "topology-affinity-filter",
    "slo-headroom-tier-filter",
    *DETECTORS,
)
SPLITTING_HANDLERS = ("disagg-profile-handler", "pd-profile-handler")
HANDLERS = ("single-profile-handler", "data-parallel-profile-handler", *SPLITTING_HANDLERS)
DECIDERS = ("always-disagg-pd-decider", "prefix-based-pd-decider")
MEDIA_DECIDER = "always-disagg-multimodal-decider"
FAIRNESS = ("global-strict-fairness-policy", "round-robin-fairness-policy", "program-aware-fairness")
# All requests have one TTL, so the earliest to expire is the earliest to arrive.
ORDERINGS: dict[str, Order | None] = {
    "fcfs-ordering-policy": None,
    "edf-ordering-policy": None,
    "slo-deadline-ordering-policy": "Deadline",
}
PARSERS = ("openai-parser", "anthropic-parser", "vllmhttp-parser", "sglanghttp-parser", "passthrough-parser")
CONFORMANCE = ("header-based-testing-filter", "destination-endpoint-served-verifier")
# The picker has these functions built in, so their parameters are ignored.
BUILT_IN = (
    ESTIMATED_PRODUCER, "inflight-load-producer", "token-producer", "disagg-headers-handler",
    "prefill-header-handler", "fcfs-ordering-policy", "endpoint-notification-source", *PARSERS,
)  # fmt: skip

# The parameters that each type of plugin takes. A type that is not listed takes none.
PARAMETERS = {
    "prefix-cache-scorer": "matchLengthWeight matchLengthScaleTokens prefixMatchInfoProducerName",
    **dict.fromkeys([PRECISE_PRODUCER, PRECISE_SCORER], "kvEventsConfig indexerConfig"),
    "p2p-source-producer": "minCachedTokenDelta",
    "active-request-scorer": "idleThreshold maxBusyScore",
    "token-load-scorer": "queueThresholdTokens",
    "load-aware-scorer": "threshold",
    "session-affinity-scorer": "strategy encodedEndpointHeaderConfig sessionIdConfig",
    **dict.fromkeys(PICKERS, "maxNumOfEndpoints"),
    "by-label": "label validValues allowsNoLabel",
    "by-label-selector": "matchLabels matchExpressions",
    "label-selector-filter": "matchLabels matchExpressions",
    "prefix-cache-affinity-filter": "affinityThreshold explorationProbability maxTTFTPenaltyMs ttftSource "
    "peakPrefillThroughput prefixMatchInfoProducerName",
    "utilization-filter": "conditions fallbackOnEmpty",
    "utilization-detector": "queueDepthThreshold kvCacheUtilThreshold headroom",
    "concurrency-detector": "concurrencyMode maxConcurrency maxTokenConcurrency headroom",
    "static-usage-limit-policy": "threshold",
    "disagg-profile-handler": "profiles deciders stageOrder decodeProfile prefillProfile prefillDeciderPluginName "
    "deciderPluginName encodeProfile encodeDeciderPluginName",
    "pd-profile-handler": "decodeProfile prefillProfile deciderPluginName threshold primaryPort",
    "data-parallel-profile-handler": "primaryPort",
    "prefix-based-pd-decider": "nonCachedTokens promptTokens",
    "program-aware-fairness": "strategy lasWeightService lasWeightHeadWait lasHalfLifeSeconds",
    "agent-identity": "additionalSessionHeaders",
    "probabilistic-admitter": "queueDepthThreshold kvCacheUtilThreshold power k",
    "mm-embeddings-cache-producer": "cacheSizeInMBPerServer cacheSizeInMB",
    "predicted-latency-producer": "streamingMode sloBufferFactor predictInProduce",
    "latency-scorer": "ttftWeight tpotWeight headroomSelectionStrategy",
    "slo-headroom-tier-filter": "epsilonExploreNeg",
    "latency-slo-admitter": "",
    "topology-extractor": "hostname rack zone region",
    "topology-affinity-filter": "minAffinity",
    "file-discovery": "path",
    "metrics-data-source": "scheme path port insecureSkipVerify caCertPath clientCertPath clientKeyPath",
    "core-metrics-extractor": "engineConfigs",
}
# Ignored parameters. They tune or connect the Go EPP's internals; here there is one prefix index, sized by the engine.
PASSED_OVER = {
    "autoTune", "blockSize", "blockSizeTokens", "hashBlockSize", "maxPrefixBlocksToMatch", "maxPrefixTokensToMatch",
    "lruCapacityPerServer", "lruSize", "prefixPluginName", "prefixPluginType", "prefixMatchInfoProducerName",
    "inFlightLoadProducerName", "latencyPredictionInfoProducerName", "profileName", "requestTimeout", "interval",
    "metricsStalenessThreshold", "watchFile", "defaultEngine", "engineLabelKey", "producerName",
    "topologyProducerName", "tokenProcessorConfig", "speculativeIndexing", "speculativeTTL", "prefillProfileName",
    "samplingMean", "maxDecodeTokenSamplesForPrediction", "contextTTL", "endpointRoleLabel", "useEncoderCacheFeatures",
    "encoderCacheMatchInfoProducerName", "compositeKVWeight", "compositeQueueWeight", "compositePrefixWeight",
    "evictionTtlSeconds", "evictionSweepSeconds",
}  # fmt: skip
KNOWN = {
    *SCORERS,
    *LABEL_FILTERS,
    *HANDLERS,
    *DECIDERS,
    MEDIA_DECIDER,
    *FAIRNESS,
    *ORDERINGS,
    *CONFORMANCE,
    *BUILT_IN,
    *PARAMETERS,
}

_BY_LABEL = "label-selector-filter"
NEAREST = {
    "burst-prefix-cache-producer": "approx-prefix-cache-producer",
    **dict.fromkeys(["dcgm-data-source", "dcgm-extractor", "endpoint-attribute-scorer"], "kv-cache-utilization-scorer"),
    **dict.fromkeys(["header-profile-handler", "header-label-affinity-scorer"], _BY_LABEL),
    **dict.fromkeys(["eviction-priority-then-time-ordering", "eviction-sheddable-filter"], "utilization-detector"),
    **dict.fromkeys(["models-data-source", "models-data-extractor"], "a pool's `models` in our own format"),
    "disaggregatedset-rollout-screener": "`traffic.split` in our own format",
    "request-attribute-reporter": "the access log of `dataCapture` in our own format",
    **dict.fromkeys(["session-affinity-filter", "session-id-producer"], "session-affinity-scorer"),
    **dict.fromkeys(["priority-holdback-policy", "soft-reflective-ceiling-policy"], "static-usage-limit-policy"),
    **dict.fromkeys(["vllmgrpc-parser", "vertexai-parser"], "passthrough-parser, which routes on load"),
    **dict.fromkeys(["context-length-aware", "endpoint-attribute-filter"], _BY_LABEL),
    "local-syncer": "`store` in our own format",
}
# The Go EPP adds these by default, so a file may name them without declaring them.
IMPLIED = {
    "utilization-detector", "global-strict-fairness-policy", "fcfs-ordering-policy", "static-usage-limit-policy",
    "metrics-data-source", "core-metrics-extractor", *PARSERS,
}  # fmt: skip
