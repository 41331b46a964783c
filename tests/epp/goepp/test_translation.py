import logging

import pytest

from epp.common.errors import ConfigError
from epp.config.go_epp.catalog import PARAMETERS
from routing.config.pool import Band, Queue, Saturation
from routing.config.roles import DECODE_ROLE, PREFILL_ROLE, LabelRule
from routing.config.schema import to_plain
from routing.config.scored import Below, PrefixAffinity, Scoring, Session
from routing.model.outcome import Reason
from tests.support import go_configs
from tests.support.go_configs import BLEND, GIE, VERSIONS, go_config, plugin, translated
from tests.support.routing import Fleet, chat

WEIGHTS = {"queue": 2, "kvCache": 2, "prefix": 3}
PD = {"decode": {"decode-filter": None}, "prefill": {"prefill-filter": None}}


def pool_of(config, **given):
    return translated(config, **given).pools[0]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_version_gives_the_same_blend_and_holds_nothing(version):
    pool = pool_of(go_config(profiles={"default": BLEND}, version=version), namespace="models")
    assert (pool.name, pool.inference_pool, pool.namespace) == ("chat", "chat", "models")
    assert (pool.traffic.algorithm, pool.traffic.scored) == ("Scored", Scoring(WEIGHTS))
    assert (pool.queue.flow_control, pool.queue.empty_pool_timeout) == (False, 0)


@pytest.mark.parametrize(
    ("config", "scoring"),
    [
        (go_configs.LLM_D_CHART, Scoring(WEIGHTS)),
        (go_configs.LLM_D_PAYLOAD_AGNOSTIC, Scoring({"activeRequests": 1, "session": 1})),
        (go_configs.OPTIMIZED_BASELINE, Scoring({"tokenLoad": 1}, (PrefixAffinity(),))),
        (go_configs.KSERVE_LORA, Scoring(WEIGHTS | {"coldSpread": 2, "lora": 4})),
        (go_config("queue-scorer", "weighted-random-picker"), Scoring({"queue": 1}, picker="WeightedRandom")),
        (go_config("random-picker", profiles={"p": {"queue-scorer": 1}}), Scoring({"queue": 1}, picker="Random")),
        (go_config(), Scoring(picker="Random")),
        (
            go_config(
                plugin("prefix-cache-scorer", blockSize=64, matchLengthWeight=0.5),
                plugin("load-aware-scorer", threshold=9),
            ),
            Scoring({"prefix": 1, "loadAware": 1}, match_length_weight=0.5, full_queue=9),
        ),
        (
            go_config(plugin("session-affinity-scorer", strategy="session_id")),
            Scoring({"session": 1}, session=Session("x-session-id", "Id")),
        ),
        (
            go_config("prefix-cache-affinity-filter", "queue-scorer", version=GIE),
            Scoring({"queue": 1}, (PrefixAffinity(exploration=0.01, max_penalty=5),)),
        ),
        (
            go_config(plugin("utilization-detector", headroom=1), "queue-scorer"),
            Scoring({"queue": 1}, (Below(queued_requests=10, kv_cache_use=1.6),)),
        ),
    ],
)
def test_scorers_filters_and_pickers_keep_their_meaning(config, scoring):
    assert pool_of(config).traffic.scored == scoring


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        (go_config(plugin("load-aware-scorer", threshold=0)), go_config("load-aware-scorer")),
        (go_config(plugin("token-load-scorer", queueThresholdTokens=-1)), go_config("token-load-scorer")),
        (
            go_config(plugin("session-affinity-scorer", encodedEndpointHeaderConfig={"header": ""})),
            go_config("session-affinity-scorer"),
        ),
        (
            go_config(plugin("disagg-profile-handler", stageOrder="Decode_First", encodeProfile="e"), profiles=PD),
            go_config("disagg-profile-handler", profiles=PD),
        ),
        (go_config(featureGates=["flowControl=1"]), go_config(featureGates=["flowControl"])),
        (go_config(featureGates=["flowControl=F"]), go_config()),
        (go_config(requestHandler={"parsers": [{"pluginRef": "openai-parser"}]}), go_config()),
        (
            go_config(
                "endpoint-notification-source", dataLayer={"sources": [{"pluginRef": "endpoint-notification-source"}]}
            ),
            go_config(),
        ),
    ],
)
def test_what_the_go_epp_reads_as_the_same_is_the_same(written, plain):
    assert translated(written) == translated(plain)


@pytest.mark.parametrize("limits", [(2, 9), (9, 2)])
def test_two_conditions_on_one_metric_both_hold(limits):
    conditions = [{"metric": "waiting-queue", "maxValue": limit} for limit in limits]
    [below] = pool_of(go_config(plugin("utilization-filter", conditions=conditions))).traffic.scored.filters
    assert below.queued_requests == pytest.approx(2)


def test_the_utilization_filter_admits_an_endpoint_at_its_limit_and_no_further():
    limit = plugin("utilization-filter", conditions=[{"metric": "active-requests", "maxValue": 1}])
    fleet = Fleet(1, traffic=to_plain(pool_of(go_config(limit)).traffic))
    fleet.reservation(), fleet.reservation()
    assert fleet.send().decision.reason is Reason.SATURATED


def test_kserves_prefill_and_decode_profiles_become_roles():
    traffic = pool_of(go_configs.KSERVE_PREFILL).traffic
    assert (traffic.selector, traffic.scored.weights) == ((DECODE_ROLE,), {"activeRequests": 2, "prefix": 3})
    assert (traffic.prefill.selector, traffic.prefill.scored.weights) == ((PREFILL_ROLE,), WEIGHTS)


def test_label_filters_become_selectors():
    config = go_config(
        plugin("by-label-selector", "a", matchLabels={"kaito.sh/inference-role": "decode"}),
        plugin("label-selector-filter", "b", matchExpressions=[{"key": "spot", "operator": "DoesNotExist"}]),
        plugin("by-label", "c", label="tier", validValues=["1"], allowsNoLabel=True),
    )
    assert pool_of(config).traffic.selector == (
        LabelRule("kaito.sh/inference-role", values=("decode",)),
        LabelRule("spot", "DoesNotExist"),
        LabelRule("tier", values=("1",), or_unlabelled=True),
    )


@pytest.mark.parametrize(
    ("handler", "decider", "min_uncached_tokens"),
    [
        (plugin("disagg-profile-handler", deciders={"prefill": "prefix-based-pd-decider"}), {"nonCachedTokens": 8}, 8),
        (plugin("disagg-profile-handler", deciderPluginName="prefix-based-pd-decider"), {}, None),
        (plugin("disagg-profile-handler"), {"nonCachedTokens": 8}, None),
        (plugin("pd-profile-handler"), {"nonCachedTokens": 8}, 8),
        (plugin("pd-profile-handler", threshold=0), {}, 0),
    ],
)
def test_a_request_is_split_only_where_a_decider_says_so(handler, decider, min_uncached_tokens):
    traffic = pool_of(go_config(handler, plugin("prefix-based-pd-decider", **decider), profiles=PD)).traffic
    assert (traffic.prefill and traffic.prefill.min_uncached_tokens) == min_uncached_tokens
    assert traffic.selector == (DECODE_ROLE,)


def test_kaitos_parked_pool_holds_requests_for_its_ttl_and_a_running_one_holds_none():
    queue = pool_of(go_configs.KAITO_FROM_ZERO).queue
    assert queue.max_bytes == 128 * 2**20
    fleet = Fleet(0, queue=to_plain(queue))
    expired = fleet.send()
    fleet.advance(599)
    served = fleet.send()
    assert expired.decision is None
    fleet.advance(2)
    assert expired.decision.reason is Reason.NO_ENDPOINTS
    fleet.update(1)
    fleet.advance(2)
    assert served.decision.endpoint is fleet.endpoint(0)
    assert all(fleet.reservation(chat()) for _ in range(500))


def test_flow_control_keeps_its_bands_limits_and_fairness():
    flow = {
        "maxRequests": "1k",
        "defaultRequestTTL": "0s",
        "noEndpointRequestTTL": "5m",
        "usageLimitPolicyPluginRef": "static-usage-limit-policy",
        "priorityBands": [{"priority": -10, "maxRequests": 50, "fairnessPolicyRef": "round-robin-fairness-policy"}],
    }
    declared = "round-robin-fairness-policy", plugin("static-usage-limit-policy", threshold=0.9)
    queue = pool_of(go_config(*declared, flowControl=flow, featureGates=["flowControl=true"])).queue
    assert (queue.flow_control, queue.fair, queue.max_requests) == (True, True, 1000)
    assert (queue.timeout, queue.empty_pool_timeout, queue.saturation.threshold) == (86400, 300, 0.9)
    assert queue.bands == (Band(None, 5000, 10**9), Band(-10, 50, 10**9))
    assert pool_of(go_config(*declared, flowControl=flow, featureGates=["flowControl=false"])).queue == Queue()


def test_the_older_spelling_of_the_detector_counts_with_flow_control_off():
    detector = plugin("utilization-detector", "mine", queueDepthThreshold=9, metricsStalenessThreshold="1s")
    queue = pool_of(go_config(detector, saturationDetector={"pluginRef": "mine"}, version=GIE)).queue
    assert queue == Queue(saturation=Saturation(queue_depth=9))


@pytest.mark.parametrize("discovery", [{"pluginRef": "files"}, {"endpoints": {"pluginRef": "files"}}])
def test_file_discovery_wins_over_the_pool_name_and_is_relative_to_the_file(discovery):
    files = plugin("file-discovery", "files", path="endpoints.yaml", watchFile=True)
    pool = pool_of(go_config(files, dataLayer={"discovery": discovery}))
    assert (pool.name, pool.endpoints_file, pool.on_kubernetes) == ("chat", "/config/endpoints.yaml", False)


def test_the_metrics_source_and_custom_names_reach_the_scraper():
    engine = {"name": "mine", "queuedRequestsSpec": "jobs{state=waiting}", "kvUsageSpec": "kv", "loraSpec": ""}
    source = plugin("metrics-data-source", scheme="https", port=9400, caCertPath="", interval="50ms")
    config = go_config(source, plugin("core-metrics-extractor", engineConfigs=[engine]))
    metrics = pool_of(config, metrics={"path": "/m", "port": 1}).metrics
    assert (metrics.scheme, metrics.port, metrics.path, metrics.insecure_skip_verify) == ("https", 9400, "/m", True)
    assert [(names.queued, names.kv_cache_usage) for names in metrics.names] == [("jobs{state=waiting}", "kv")]
    assert metrics.interval == pool_of(go_config()).metrics.interval


def test_verification_that_is_asked_for_is_kept():
    source = plugin("metrics-data-source", scheme="https", insecureSkipVerify=False, caCertPath="/ca.pem")
    metrics = pool_of(go_config(source)).metrics
    assert (metrics.insecure_skip_verify, metrics.ca_file) == (False, "/ca.pem")


def test_top_level_settings_follow_their_plugins():
    plain, testing = translated(go_config()), translated(go_config("header-based-testing-filter"))
    assert (plain.conformance, testing.conformance, plain.fallbacks) == (False, True, None)
    assert translated(go_config(plugin("max-score-picker", maxNumOfEndpoints=3))).fallbacks == 2
    assert not pool_of(go_config(dataLayer={"injectDefaults": False})).metrics.enabled


def test_ignored_parameters_are_logged_once(caplog):
    with caplog.at_level(logging.INFO):
        translated(
            go_config(plugin("approx-prefix-cache-producer", "index", maxPrefixTokensToMatch=9, blockSizeTokens=64))
        )
    [line] = caplog.messages
    assert line.endswith("index.maxPrefixTokensToMatch, index.blockSizeTokens")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            go_config("queue-scorer", "dcgm-extractor"),
            r"epp.yaml:5: plugins\[1]: .*dcgm-extractor .*nearest is kv-cache",
        ),
        (go_config("burst-prefix-cache-producer"), "nearest is approx-prefix-cache-producer"),
        (go_config(plugin("prefix-cache-scorer", prefixMatchInfoProducerName="x")), "no plugin is named x"),
        (go_config(plugin("precise-prefix-cache-producer", kvEventsConfig={"zmqEndpoint": "ipc://a"})), "like tcp://"),
        (go_config("prefix-cache-scorer", plugin("prefix-cache-scorer", "again")), "Add their weights together"),
        (go_config("queu-scorer"), "queu-scorer is not supported. The nearest is queue-scorer"),
        (go_config(version="llm-d.ai/v2"), "Use one of: .*llm-d.ai/v1"),
        (go_config("queue-scorer", "queue-scorer"), "its own `name`"),
        (go_config(plugin("load-aware-scorer", treshold=1)), r"epp.yaml:6: .*treshold: .*takes threshold"),
        (go_config(plugin("load-aware-scorer", threshold="many")), r"epp.yaml:6: .*threshold: Expected `int`"),
        (go_config("context-length-aware"), "nearest is label-selector-filter"),
        (go_config(plugin("utilization-filter", conditions=[])), "conditions: Expected `array` of length >= 1"),
        (
            go_config(plugin("utilization-filter", conditions=[{"metric": "kv-cache-utilization", "maxValue": 80}])),
            "write 0.8 for 80%",
        ),
        (go_config("our-own-plugin"), "our-own-plugin is not supported. Nothing here is like it"),
        (go_config(featureGates=["flowControl=maybe"]), r"featureGates\[0]: 'maybe' is neither true nor false"),
        (go_config(plugin("disagg-profile-handler", stageOrder="prefill-first"), profiles=PD), "stageOrder: not s"),
        (go_config(plugin("disagg-profile-handler", encodeDeciderPluginName="x"), profiles=PD), "no plugin is named x"),
        (go_config(plugin("prefix-cache-affinity-filter", ttftSource="guess")), "Use one of: .*prefillThr"),
        (go_config(plugin("predicted-latency-producer", predictInProduce=False)), "no model to train apart"),
        (go_config(profiles={"default": {"queue-scorer": -1}}), r"weight: Expected `float` >= 0"),
        (go_config(profiles={"default": {"queue-scorer": 1}}) | {"plugins": []}, "no plugin is named queue-scorer"),
        (go_config(profiles=PD), "several profiles need disagg-profile-handler"),
        (go_config("disagg-profile-handler"), "no profile named decode"),
        (go_config(plugin("disagg-profile-handler", deciders="x"), profiles=PD), "deciders: expected keys"),
        (go_config(plugin("pd-profile-handler", threshold=0), profiles={"decode": {}}), "no profile named prefill"),
        (go_config(featureGates=["flowcontrol"]), "unknown gate flowcontrol"),
        (go_config(flowControl={"enableEviction": True}), "`enableEviction` is not supported"),
        (go_config(requestHandler={"rejectClientPromptIDs": True}), "`rejectClientPromptIDs` is not supported"),
        (go_config("queue-scorer", saturationDetector={"pluginRef": "queue-scorer"}), "does not fit here"),
        (go_config(data={}, dataLayer={"injectDefaults": False}), "older name of `dataLayer`"),
        (go_config("file-discovery", dataLayer={"discovery": {"pluginRef": "file-discovery"}}), "parameter `path`"),
    ],
)
def test_what_cannot_be_honoured_stops_start_up_with_its_place_and_a_fix(config, message):
    with pytest.raises(ConfigError, match=message):
        translated(config)


def blockers_of(config):
    with pytest.raises(ConfigError) as raised:
        translated(config)
    return str(raised.value).splitlines()


def test_every_blocker_is_named_at_once_in_the_order_of_the_file_and_none_twice():
    config = go_config(
        plugin("dcgm-data-source", port=9400),
        plugin("load-aware-scorer", treshold=1, threshold="many"),
        "vllmgrpc-parser",
        profiles={"default": {"load-aware-scorer": -1, "endpoint-attribute-scorer": 1}},
        featureGates=["flowControl", "turbo"],
        flowControl={"enableEviction": True, "maxByte": 1, "priorityBands": [{"maxBytesPerFlow": 1}]},
        requestHandler={"parsers": [{"pluginRef": "vllmgrpc-parser"}], "propagatePriority": True},
        dataLayer={"sources": [{"pluginRef": "dcgm-data-source"}, {"pluginRef": "absent"}]},
    )
    heading, *lines = blockers_of(config)
    assert heading == "epp.yaml has 12 problems."
    assert [line.split(": ")[1] for line in lines] == [
        "plugins[0]",
        "plugins[1].parameters.treshold",
        "plugins[1].parameters.threshold",
        "plugins[2]",
        "plugins[3]",
        "schedulingProfiles[0].plugins[0].weight",
        "featureGates[1]",
        "flowControl.enableEviction",
        "flowControl.maxByte",
        "flowControl.priorityBands[0].maxBytesPerFlow",
        "requestHandler.propagatePriority",
        "dataLayer.sources",
    ]


def test_a_faulty_key_that_is_required_is_not_also_called_missing():
    [line] = blockers_of(go_config(version="llm-d.ai/v2"))
    assert "apiVersion" in line


def test_the_list_of_blockers_is_bounded():
    heading, *lines = blockers_of(go_config(*(f"unknown-{number}" for number in range(500))))
    assert (heading, len(lines)) == ("epp.yaml has at least 50 problems.", 50)


@pytest.mark.parametrize("value", ["x", "", -1, [], ["x"], {"x": "y"}, [{"x": "y"}], 1e400])
def test_no_value_of_any_parameter_gives_anything_but_a_config_error(value):
    errors = 0
    for kind, keys in PARAMETERS.items():
        for key in keys.split():
            try:
                translated(go_config(plugin(kind, **{key: value}), featureGates=["flowControl"]))
            except ConfigError:
                errors += 1
    assert errors > 20


def test_the_older_places_of_the_detectors_thresholds_and_the_data_layer_are_read():
    detector = {"queueDepthThreshold": 8, "kvCacheUtilThreshold": 0.9, "metricsStalenessThreshold": "150ms"}
    source, data = plugin("metrics-data-source", path="/m"), {"sources": [{"pluginRef": "metrics-data-source"}]}
    pool = pool_of(go_config(source, version=GIE, saturationDetector=detector, data=data))
    assert (pool.queue.saturation, pool.metrics.path) == (Saturation(queue_depth=8, kv_cache_use=0.9), "/m")


def test_file_discovery_wins_over_a_selector_flag():
    files = plugin("file-discovery", "files", path="e.yaml")
    config = go_config(files, dataLayer={"discovery": {"pluginRef": "files"}})
    assert pool_of(config, pods={"selector": "app=a", "ports": [80]}).endpoints_file == "/config/e.yaml"
