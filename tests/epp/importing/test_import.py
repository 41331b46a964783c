import copy
import json
from pathlib import Path

import pytest
import yaml

from epp.cli.importing import import_manifest
from epp.common.errors import ConfigError
from epp.config.loading import load_config
from routing.config.pool import Limits

EXAMPLES = Path(__file__).parents[3] / "deploy/examples/import"
OME, ENDPOINT, JUMPSTART = (
    yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    for name in ("ome-canary", "hyperpod-endpoint", "hyperpod-jumpstart")
)


def changed(manifest, **spec):
    return copy.deepcopy(manifest | {"spec": manifest["spec"] | spec})


@pytest.fixture
def imported(tmp_path, capsys):
    """Gives our pool, the whole configuration, the InferencePool's spec, and what the user is told."""

    def imported(*manifests, **flags):
        (tmp_path / "in.yaml").write_text(yaml.safe_dump_all(manifests, sort_keys=False))
        import_manifest(tmp_path / "in.yaml", **flags)
        printed = capsys.readouterr()
        written, inference_pool = yaml.safe_load_all(printed.out)
        config = load_config(None, text=json.dumps(written))
        return config.pools[0], config, inference_pool["spec"], printed.err

    return imported


def test_omes_traffic_and_canary_carry_over(imported):
    pool, _, spec, told = imported(OME)
    assert (pool.inference_pool, pool.namespace, pool.traffic.consistent_hash.headers[0].name) == (
        "llama",
        "models",
        "x-user",
    )
    plan = pool.rollout.plan
    assert [(step.traffic, step.pause and step.pause.duration) for step in plan.steps] == [
        (10, 600),
        (50, None),
        (100, None),
    ]
    assert (bool(plan.steps[1].pause), plan.steps[0].analysis.metrics[0].threshold, plan.ready_timeout) == (
        True,
        0.1,
        1200,
    )
    assert spec["selector"]["matchLabels"] == {"ome.io/inferenceservice": "llama", "component": "engine"}
    assert spec["targetPorts"] == [{"number": 8000}]
    assert "spec.model: model sources" in told
    assert "spec.traffic" not in told


def test_the_pool_selects_the_pods_that_serve(imported):
    leaders = imported(changed(OME, engine={"leader": {}, "worker": {"size": 1}}))[2]["selector"]["matchLabels"]
    assert leaders["ome.io/runner"] == "leader"
    pool, _, spec, told = imported(changed(OME, decoder={}, router={}))
    assert (spec["selector"]["matchLabels"]["component"], pool.rollout) == ("router", None)
    assert "8080 is assumed" in told


def test_a_rolling_update_stays_omes_job_and_blue_green_does_not(imported):
    pool, _, _, told = imported(changed(OME, rollout={"groups": [{"components": ["engine"], "rollingUpdate": {}}]}))
    assert (pool.rollout, "spec.rollout:" in told) == (None, True)
    groups = [{"components": ["router"]}, {"components": ["engine"], "blueGreen": {}}]
    pool, _, _, told = imported(changed(OME, rollout={"groups": groups}))
    assert ([step.traffic for step in pool.rollout.plan.steps], "groups[0]:" in told) == ([100], True)


def test_omes_own_access_to_prometheus_is_replaced_by_an_address(imported):
    manifest = changed(OME)
    manifest["spec"]["rollout"]["groups"][0]["canary"]["prometheus"] = {
        "providerRef": {"name": "a"},
        "authRef": {"name": "b"},
    }
    with pytest.raises(ConfigError, match="--prometheus"):
        imported(manifest)
    pool, _, _, told = imported(manifest, prometheus="http://prometheus:9090")
    assert (pool.rollout.plan.prometheus.server_address, "tokenFile" in told) == ("http://prometheus:9090", True)


@pytest.mark.parametrize("manifest", [ENDPOINT, JUMPSTART])
@pytest.mark.parametrize(
    ("spec", "algorithm"),
    [
        ({"intelligentRoutingSpec": {"enabled": True}}, "Scored"),
        ({"intelligentRoutingSpec": {"enabled": True, "routingStrategy": "prefixaware"}}, "Scored"),
        ({"intelligentRoutingSpec": {"enabled": True, "routingStrategy": "kvaware"}}, "Auto"),
        ({"intelligentRoutingSpec": {"enabled": True, "routingStrategy": "session"}}, "ConsistentHash"),
        ({"intelligentRoutingSpec": {"enabled": True, "routingStrategy": "roundrobin"}}, "RoundRobin"),
        ({"intelligentRoutingSpec": {"enabled": False, "routingStrategy": "session"}}, "LeastRequest"),
        ({"intelligentRoutingSpec": None, "loadBalancer": {"routingAlgorithm": "round_robin"}}, "RoundRobin"),
    ],
)
def test_each_hyperpod_strategy_has_an_algorithm(imported, manifest, spec, algorithm):
    assert imported(changed(manifest, **spec))[0].traffic.algorithm == algorithm


def test_hyperpods_limits_and_capture_carry_over_and_the_rest_is_listed(imported):
    pool, config, _, told = imported(ENDPOINT, capture_directory="/captures")
    capture = config.data_capture
    assert pool.limits == Limits(32, 64, 503)
    assert (capture.directory, capture.load_balancer.enabled, capture.model_pod.initial_sampling_percentage) == (
        "/captures",
        True,
        5,
    )
    for line in "spec.dnsConfig: DNS", "spec.modelSourceConfig: model sources", "spec.instanceType: node provisioning":
        assert line in told
    assert "requestLimits" not in told


def test_capture_at_the_endpoint_becomes_ours_and_lost_encryption_is_named(imported):
    tiers = {"sagemakerEndpoint": {"enabled": True, "kmsKeyId": "k", "captureOptions": [{"captureMode": "Input"}]}}
    _, config, _, told = imported(changed(JUMPSTART, dataCapture=tiers))
    assert (config.data_capture.model_pod.enabled, config.data_capture.model_pod.captures("Output")) == (True, False)
    assert "kmsKeyId: encrypting captures" in told
    assert imported(changed(JUMPSTART, dataCapture={"modelPod": {"enabled": False}}))[1].data_capture is None


@pytest.mark.parametrize("flag", ["session_header", "capture_directory"])
def test_an_empty_flag_is_refused_before_it_makes_an_invalid_configuration(imported, flag):
    with pytest.raises(ConfigError, match="cannot be empty"):
        imported(ENDPOINT, **{flag: ""})


def test_a_grpc_port_is_h2c(imported):
    spec = imported(changed(ENDPOINT, worker={"modelInvocationPort": {"name": "grpc", "containerPort": 9000}}))[2]
    assert (spec["appProtocol"], spec["targetPorts"]) == ("kubernetes.io/h2c", [{"number": 9000}])


def test_the_object_is_found_among_others_and_in_a_list(imported):
    assert imported({"kind": "Namespace"}, OME)[0].name == "llama"
    assert imported({"kind": "List", "items": [OME, ENDPOINT]}, name="qwen")[0].name == "qwen"


@pytest.mark.parametrize(
    ("manifests", "message"),
    [
        ([OME, ENDPOINT], "holds llama, qwen. Choose one with --name"),
        ([OME | {"apiVersion": "serving.kserve.io/v1beta1"}], "nothing to import"),
        ([OME | {"metadata": {}}], "metadata.name: give a name"),
        ([OME | {"spec": []}], "spec: expected keys"),
        (
            [changed(OME, traffic={"algorithm": "ConsistentHash"})],
            r"in.yaml:\d+: spec.traffic: .*MissingConsistentHash",
        ),
        ([changed(OME, traffic={"split": {"label": "a", "weights": {"b": 1}}})], "spec.traffic.split: the rollout"),
        ([changed(ENDPOINT, pdSpec={})], "spec.pdSpec: only HyperPod's router"),
        ([changed(JUMPSTART, intelligentRoutingSpec={"enabled": True, "routingStrategy": "x"})], "Use one of: kvaware"),
    ],
)
def test_what_cannot_be_imported_is_named(imported, manifests, message):
    with pytest.raises(ConfigError, match=message):
        imported(*manifests)


def test_the_port_named_http_comes_before_one_with_no_name(imported):
    ports = [{"containerPort": 9090}, {"name": "http", "containerPort": 8000}]
    assert imported(changed(OME, engine={"runner": {"ports": ports}}))[2]["targetPorts"] == [{"number": 8000}]


def test_the_pickers_service_is_named_as_kubernetes_allows(imported):
    assert imported(OME | {"metadata": {"name": "7b.chat"}})[2]["endpointPickerRef"]["name"] == "epp-7b-chat-epp"
