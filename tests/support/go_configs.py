"""EndpointPickerConfigs with the plugins, weights and parameters that the platforms give the Go EPP."""

from pathlib import Path

import yaml

from epp.config.loading import Given, parse_config

GIE = "inference.networking.x-k8s.io/v1alpha1"
VERSIONS = (GIE, "llm-d.ai/v1alpha1", "llm-d.ai/v1")
BLEND = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3}


def plugin(kind, name=None, **parameters):
    return {"type": kind, **({"name": name} if name else {}), **({"parameters": parameters} if parameters else {})}


def go_config(*plugins, profiles=None, version="llm-d.ai/v1alpha1", **blocks):
    """A profile maps plugin names to weights or None. Those that are not among `plugins` are declared bare."""
    declared = [plugin(entry) if isinstance(entry, str) else entry for entry in plugins]
    names = {entry.get("name", entry["type"]) for entry in declared}
    used = dict.fromkeys(name for members in (profiles or {}).values() for name in members)
    return {
        "apiVersion": version,
        "kind": "EndpointPickerConfig",
        "plugins": declared + [plugin(name) for name in used if name not in names],
        "schedulingProfiles": [
            {"name": name, "plugins": [{"pluginRef": ref, **({"weight": w} if w else {})} for ref, w in refs.items()]}
            for name, refs in (profiles or {}).items()
        ],
        **blocks,
    }


def translated(config, **given):
    content = yaml.safe_dump(config, sort_keys=False).encode()
    return parse_config(content, "epp.yaml", Path("/config"), Given(pool_name="chat", **given))


LLM_D_CHART = go_config(
    plugin("metrics-data-source", scheme="http", path="/metrics", insecureSkipVerify=True),
    "core-metrics-extractor",
    profiles={"default": BLEND},
)
LLM_D_PAYLOAD_AGNOSTIC = go_config(
    "passthrough-parser",
    profiles={"default": {"active-request-scorer": 1, "session-affinity-scorer": 1}},
    requestHandler={"parsers": [{"pluginRef": "passthrough-parser"}]},
)
OPTIMIZED_BASELINE = go_config(
    "approx-prefix-cache-producer",
    "inflight-load-producer",
    profiles={"default": {"prefix-cache-affinity-filter": None, "token-load-scorer": None}},
)
KSERVE = go_config(
    "single-profile-handler",
    profiles={"default": BLEND | {"no-hit-lru-scorer": 2, "max-score-picker": None}},
)
KSERVE_LORA = go_config(profiles={"default": BLEND | {"no-hit-lru-scorer": 2, "lora-affinity-scorer": 4}})
KSERVE_PREFILL = go_config(
    "disagg-headers-handler",
    "always-disagg-pd-decider",
    plugin("disagg-profile-handler", deciders={"prefill": "always-disagg-pd-decider"}),
    profiles={
        "prefill": {"prefill-filter": None, **BLEND, "max-score-picker": None},
        "decode": {
            "decode-filter": None,
            "active-request-scorer": 2,
            "prefix-cache-scorer": 3,
            "max-score-picker": None,
        },
    },
)
KAITO = go_config(profiles={"default": BLEND}, version=GIE)
KAITO_FROM_ZERO = go_config(
    plugin("concurrency-detector", concurrencyMode="requests", maxConcurrency=1_000_000),
    profiles={"default": BLEND},
    version=GIE,
    featureGates=["flowControl"],
    flowControl={
        "saturationDetector": {"pluginRef": "concurrency-detector"},
        "maxBytes": "128Mi",
        "defaultRequestTTL": "600s",
    },
)
ENCODE_PREFILL_DECODE = go_config(
    "always-disagg-multimodal-decider",
    "always-disagg-pd-decider",
    plugin(
        "disagg-profile-handler",
        deciders={"encode": "always-disagg-multimodal-decider", "prefill": "always-disagg-pd-decider"},
    ),
    profiles={stage: {f"{stage}-filter": None, "queue-scorer": 1} for stage in ("encode", "prefill", "decode")},
)
MEDIA_AFFINITY = go_config("mm-embeddings-cache-producer", profiles={"default": {"mm-embeddings-cache-scorer": 1}})


def with_prefill_profile(members, *plugins):
    return go_config(
        "always-disagg-pd-decider",
        plugin("disagg-profile-handler", deciders={"prefill": "always-disagg-pd-decider"}),
        *plugins,
        profiles={"prefill": {"prefill-filter": None, **members}, "decode": {"decode-filter": None, "queue-scorer": 1}},
    )


TIERED = go_config(
    plugin("approx-prefix-cache-producer", "gpu"),
    plugin("approx-prefix-cache-producer", "cpu", autoTune=False, lruCapacityPerServer=1000),
    plugin("prefix-cache-scorer", "on-gpu", prefixMatchInfoProducerName="gpu"),
    plugin("prefix-cache-scorer", "on-cpu", prefixMatchInfoProducerName="cpu"),
    profiles={"default": {"on-gpu": 1, "on-cpu": 1, "queue-scorer": 0.5}},
)


def precise(**parameters):
    return go_config(
        plugin("precise-prefix-cache-producer", "events", **parameters),
        plugin("prefix-cache-scorer", prefixMatchInfoProducerName="events"),
        profiles={"default": {"prefix-cache-scorer": 1}},
    )


def one_at_a_time(*plugins, **band):
    """Flow control that lets one request run."""
    return go_config(
        plugin("concurrency-detector", maxConcurrency=1),
        *plugins,
        profiles={"default": {"queue-scorer": 1}},
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}, "defaultPriorityBand": band},
    )
