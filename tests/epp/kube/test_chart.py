import base64

import httpx
import pytest

from epp.config.model import PoolConfig
from epp.kube.doctor.rights import TO_CHECK_TOKENS, lacking, rights_needed
from epp.kube.objects import POOLS
from loadtest.harness.ports import free_port
from routing.config.rollout import Rollout
from tests.support.certificates import write_pair
from tests.support.chart import CHART, Release, helm
from tests.support.kube import POOL_GROUP, crd
from tests.support.processes import listens, until
from tests.support.stack import H2C, chat_body
from tests.support.valkey import over_tls, valkey


def secret(namespace, name, files):
    namespace.apply("v1", "Secret", name, data={key: base64.b64encode(data).decode() for key, data in files.items()})


def test_the_picker_runs_with_the_arguments_and_the_account_that_the_chart_made(server, namespace, model):
    server.install(crd("gateway.networking.k8s.io/v1", "HTTPRoute"))
    server.install(crd("monitoring.coreos.com/v1", "ServiceMonitor"))
    release = Release(
        namespace,
        pool={"ports": [model.port], "settings": {"rollout": {}}},
        httpRoute={"parentRefs": [{"name": "gateway"}]},
        metrics={"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}},
    )
    [rule] = namespace.get("gateway.networking.k8s.io/v1", "HTTPRoute", "pool")["spec"]["rules"]
    pool = namespace.get(f"{POOL_GROUP}/v1", "InferencePool", rule["backendRefs"][0]["name"])
    [port] = namespace.get("v1", "Service", pool["spec"]["endpointPickerRef"]["name"])["spec"]["ports"]
    assert port["port"] == pool["spec"]["endpointPickerRef"]["port"]["number"]
    assert port["targetPort"] == release.ports["grpc"]
    [scraped] = namespace.get("monitoring.coreos.com/v1", "ServiceMonitor", "pool-epp-metrics")["spec"]["endpoints"]
    annotations = namespace.get("v1", "Secret", scraped["authorization"]["credentials"]["name"])["metadata"][
        "annotations"
    ]
    scraper = {"authorization": f"Bearer {namespace.token(annotations['kubernetes.io/service-account.name'])}"}
    with release.pod() as pod:
        pod.picker.until(lambda: pod.passes("readiness"))
        assert pod.passes("liveness")
        assert pod.pick() == model.address
        url = f"http://{pod.host}:{release.ports['metrics']}/metrics"
        assert httpx.get(url).status_code == 401
        assert 'epp_kubernetes_sync_age_seconds{pool="pool"}' in httpx.get(url, headers=scraper).text
        until(lambda: namespace.get("v1", "ConfigMap", "pool-rollout-state"))
        assert "forbidden" not in pod.picker.output
    assert {"--shutdown-delay=5s", "--shutdown-timeout=120s"} < set(pod.containers["epp"]["args"])
    assert release.spec["terminationGracePeriodSeconds"] > 5 + 120


def test_the_envoy_sidecar_serves_h2c_pods_with_no_pool_and_sends_clients_away_when_stopping(namespace, model):
    sidecar = {"type": "envoy", "envoyHost": "127.0.0.1", "port": free_port()}
    release = Release(namespace, pool={"mode": "none", "ports": [model.port], "appProtocol": H2C}, sidecar=sidecar)
    url = f"http://127.0.0.1:{sidecar['port']}/v1/chat/completions"
    with release.pod() as pod, pod.running("envoy") as envoy:
        envoy.until(lambda: listens(sidecar["port"]) and pod.passes("readiness"))
        assert "connection" not in httpx.post(url, json=chat_body()).raise_for_status().headers
        assert model.received[-1].http_version == "2"
        with pod.running("envoy", pod.containers["envoy"]["lifecycle"]["preStop"]["exec"]["command"]) as hook:
            assert hook.wait() == 0
        assert httpx.post(url, json=chat_body()).raise_for_status().headers["connection"] == "close"


def test_replicas_all_serve_through_a_store_with_a_password_and_tls(namespace, model, tmp_path):
    port, pair = free_port(), write_pair(tmp_path / "localhost")
    secret(namespace, "tls", {file.name: file.read_bytes() for file in pair.iterdir()})
    secret(namespace, "valkey", {"password": b"sesame"})
    store = {
        "url": f"rediss://127.0.0.1:{port}",
        "passwordSecret": {"name": "valkey"},
        "caSecret": {"name": "tls", "key": "tls.crt"},
    }
    release = Release(namespace, pool={"ports": [model.port]}, replicas=2, store=store, tls={"secretName": "tls"})
    with valkey(0, *over_tls(port, pair), "--requirepass", "sesame"), release.pod(1) as first, release.pod(2) as second:
        for pod in first, second:
            pod.picker.until(lambda pod=pod: "Sharing state" in pod.picker.output and pod.passes("readiness"))
            assert pod.pick() == model.address


@pytest.mark.parametrize(
    ("selector", "values"),
    [
        ({"app": "model"}, {"allowRollouts": True, "leaderElection": True}),
        ({"ome.io/inferenceservice": "llama"}, {}),
    ],
)
async def test_the_chart_grants_all_that_the_picker_of_an_existing_pool_needs(namespace, connect, selector, values):
    namespace.pool(selector=selector)
    release = Release(namespace, pool={"mode": "existing", "selector": {}}, **values)
    api = connect(namespace.environment())
    pool, flags = await api.get(POOLS, namespace.name, "pool"), " ".join(release.spec["containers"][0]["args"])
    needed = rights_needed(namespace.name, pool, PoolConfig("pool", inference_pool="pool", rollout=Rollout()), flags)
    assert await lacking(api, namespace.name, "pool-epp", needed + TO_CHECK_TOKENS) == []


def test_any_release_name_gives_names_that_kubernetes_takes(namespace):
    done = helm(namespace, "install", "3.1-".ljust(53, "b"), CHART, leaderElection=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"pool": {"selector": {}}}, "Set pool.selector"),
        ({"pool": {"mode": "none"}}, "Set sidecar.type"),
        ({"pool": {"name": "My_Pool"}}, "does not match pattern"),
        ({"pool": {"mode": "none", "name": "default"}, "sidecar": {"type": "envoy"}}, "Set pool.name"),
        ({"replicas": 2}, "Set store.url, or leaderElection"),
        ({"pool": {"settings": {"appProtocol": H2C}}}, "Set those directly under `pool`"),
        ({"config": {"pools": []}}, "The chart writes `pools`"),
        ({"replica": 2}, "'replica' not allowed"),
        ({"store": {"url": "redis://:sesame@valkey"}}, "Use store.passwordSecret"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_fix(namespace, values, problem):
    assert problem in helm(namespace, "template", "pool", CHART, **values).stderr
