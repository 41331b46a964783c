"""The shape of an EndpointPickerConfig, in its three API versions at once."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import field, structs

from epp.config.documents import At
from routing.config.schema import Count, Duration, Name, Quantity, Settings, Weight
from routing.config.scored import Fraction


class Ref(Settings, frozen=True):
    plugin_ref: str = ""


class PluginSpec(Settings, frozen=True):
    type: Name
    name: str = ""
    parameters: dict[str, Any] = {}


class WeightedRef(Settings, frozen=True):
    plugin_ref: Name
    weight: Weight = 1


class Profile(Settings, frozen=True):
    name: Name
    plugins: tuple[WeightedRef, ...] = ()


class Source(Ref, frozen=True):
    extractors: tuple[Ref, ...] = ()


class Discovery(Ref, frozen=True):
    endpoints: Ref = Ref()
    peers: Ref = Ref()


class DataLayer(Settings, frozen=True):
    inject_defaults: bool = True
    sources: tuple[Source, ...] = ()
    discovery: Discovery = Discovery()
    # These refer to plugins that we lack, so the error is raised where the plugin is declared.
    peer_discovery: Ref = Ref()
    cross_replica: dict[str, Any] = {}
    cross_replica_syncer_plugin_ref: str = ""
    cross_replica_sync_interval: str = ""


class PriorityBand(Settings, frozen=True):
    priority: int = 0
    max_bytes: Quantity = Quantity(0)
    max_requests: Quantity = Quantity(0)
    fairness_policy_ref: str = ""
    ordering_policy_ref: str = ""
    max_bytes_per_flow: Quantity = Quantity(0)
    max_requests_per_flow: Quantity = Quantity(0)
    ttl: str = field(default="", name="defaultRequestTTL")


class FlowControl(Settings, frozen=True):
    max_bytes: Quantity = Quantity(0)
    max_requests: Quantity = Quantity(0)
    ttl: Duration = field(default=Duration(60), name="defaultRequestTTL")
    empty_pool_ttl: Duration | None = field(default=None, name="noEndpointRequestTTL")
    default_priority_band: PriorityBand = PriorityBand()
    default_negative_priority_band: PriorityBand | None = None
    priority_bands: tuple[PriorityBand, ...] = ()
    usage_limit_policy_plugin_ref: str = ""
    band_selection_policy_plugin_ref: str = ""
    saturation_detector: Ref = Ref()
    enable_eviction: bool = False


class SaturationDetector(Ref, frozen=True):
    """Before it was a plugin, the utilization detector had its parameters here. 0 is the default."""

    queue_depth_threshold: Count = 0
    kv_cache_util_threshold: Fraction = 0
    metrics_staleness_threshold: str = ""


class RequestHandler(Settings, frozen=True):
    parsers: tuple[Ref, ...] = ()
    data_producers: tuple[Ref, ...] = ()
    trust_caller_fields: bool = False
    propagate_priority: bool = False
    request_stream_usage: bool = False
    reject_prompt_ids: bool = field(default=False, name="rejectClientPromptIDs")
    compose_fairness_ids: bool = field(default=False, name="composeFairnessIDs")
    forward_input_control_headers: bool = False


class EndpointPickerConfig(Settings, frozen=True):
    api_version: Literal["llm-d.ai/v1", "llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1"]
    kind: Literal["EndpointPickerConfig"]
    feature_gates: tuple[str, ...] = ()
    plugins: tuple[PluginSpec, ...] = ()
    scheduling_profiles: tuple[Profile, ...] = ()
    data_layer: DataLayer = DataLayer()
    data: DataLayer | None = None  # Its older name.
    flow_control: FlowControl = FlowControl()
    request_handler: RequestHandler = RequestHandler()
    saturation_detector: SaturationDetector = SaturationDetector()
    parser: Ref = Ref()
    metrics: dict[str, Any] = {}  # Histogram buckets.


_AS_THEY_CAME = "Bodies go on as they came"
_BY_FLOW = "Remove it: the longest flow gives way first"
# Ignoring one of these would silently change what clients get. Each has its fix.
_UNSUPPORTED: dict[type[Settings], dict[str, str]] = {
    PriorityBand: {
        "maxBytesPerFlow": _BY_FLOW,
        "maxRequestsPerFlow": _BY_FLOW,
        "defaultRequestTTL": "Give it once for all bands, under `flowControl`",
    },
    FlowControl: {
        "defaultNegativePriorityBand": "List each negative priority under `priorityBands`",
        "bandSelectionPolicyPluginRef": "Remove it: the highest priority always goes first",
        "enableEviction": "Remove it: a running request is never ended",
    },
    RequestHandler: {
        "propagatePriority": _AS_THEY_CAME,
        "requestStreamUsage": _AS_THEY_CAME,
        "rejectClientPromptIDs": _AS_THEY_CAME,
        "composeFairnessIDs": "Remove it",
        "forwardInputControlHeaders": "Remove it",
    },
}


def unsupported_keys(value: object, at: At = ()) -> Iterator[tuple[str, At]]:
    """A problem and its place for each key that is set and cannot be honoured."""
    if isinstance(value, tuple):
        for number, item in enumerate(value):
            yield from unsupported_keys(item, (*at, number))
    elif isinstance(value, Settings):
        fixes = _UNSUPPORTED.get(type(value), {})
        for key, item in zip(value.__struct_encode_fields__, structs.astuple(value), strict=True):
            if item and key in fixes:
                yield f"`{key}` is not supported. {fixes[key]}", (*at, key)
            else:
                yield from unsupported_keys(item, (*at, key))
