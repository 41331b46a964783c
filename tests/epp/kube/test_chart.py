import base64
import json

import httpx
import psutil
import pytest
import yaml

from deploy.chart_schema import VALUES_SCHEMA, with_current_settings
from epp.config.model import Config, PoolConfig
from epp.dataplane.auth.keys import hash_of
from epp.kube.doctor.rights import TO_CHECK_TOKENS, lacking, rights_needed
from epp.kube.objects import POOLS
from loadtest.harness.ports import free_port
from routing.config.rollout import Rollout
from routing.config.schema import from_plain
from tests.support.certificates import write_pair
from tests.support.chart import CHART, Release, helm
from tests.support.kube import POOL_GROUP, crd
from tests.support.processes import listens, until
from tests.support.stack import H2C, chat_body, model_servers, pool_of, stops_with_no_failed_request
from tests.support.valkey import over_tls, valkey

OPEN_GATEWAY = {"enabled": True, "allowAnonymous": True}
POOLS_OF_GATEWAY = {"pools": [{"name": "a", "endpoints": []}]}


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


def test_the_envoy_sidecar_serves_h2c_pods_with_no_pool_and_stops_with_no_failed_request(namespace, model):
    sidecar = {"type": "envoy", "port": free_port()}
    pool = {"mode": "none", "ports": [model.port], "appProtocol": H2C}
    release = Release(namespace, pool=pool, sidecar=sidecar, shutdownDelaySeconds=1)
    assert [port["name"] for port in namespace.get("v1", "Service", "pool-epp")["spec"]["ports"]] == ["http"]
    with release.pod(2) as pod, pod.running("envoy") as envoy:
        envoy.until(lambda: listens(sidecar["port"], pod.host) and pod.passes("readiness"))
        assert listens(release.ports["grpc"], "127.0.0.1")
        assert not listens(release.ports["grpc"], pod.host)
        stops_with_no_failed_request(pod.picker, model, pod.host, sidecar["port"])
        assert model.received[-1].http_version == "2"
        assert envoy.wait(30) == 0


def test_the_gateway_serves_many_models_with_its_secrets_and_its_next_pod_has_the_usage(server, namespace, tmp_path):
    pair = write_pair(tmp_path / "localhost")
    secret(namespace, "tls", {file.name: file.read_bytes() for file in pair.iterdir()})
    keys = {"version": 1, "keys": [{"name": "shop", "sha256": hash_of("sesame")}]}
    secret(namespace, "keys", {"keys.yaml": json.dumps(keys).encode()})
    secret(namespace, "provider", {"key": b"theirs"})
    other = server.namespace()
    port = free_port()
    with model_servers(models=["chat"]) as [chat], model_servers(models=["code"]) as [code]:
        other.pod("model", chat.host)
        pools = [
            {"name": "a", "models": ["chat"], "pods": {"selector": "app=model", "ports": [chat.port]}},
            pool_of([code], "b", models=["code"], upstream={"apiKeyFile": "/etc/epp-secrets/provider/key"}),
        ]
        pools[0]["namespace"] = other.name
        release = Release(
            namespace,
            gateway={"enabled": True, "port": port, "tlsSecretName": "tls"},
            config={"pools": pools},
            apiKeysSecret={"name": "keys"},
            secrets=["provider"],
            shutdownDelaySeconds=1,
        )
        [service] = namespace.get("v1", "Service", "pool-epp")["spec"]["ports"]
        assert (service["targetPort"], service["appProtocol"]) == (port, "https")

        def status_of(model, key):
            url = f"https://{pod.host}:{port}/v1/chat/completions"
            return httpx.post(url, json=chat_body(model=model), headers={"x-api-key": key}, verify=False).status_code

        with release.pod(2, tmp_path) as pod:
            pod.picker.until(lambda: pod.passes("readiness") and pod.passes("liveness"))
            assert [status_of("chat", "sesame"), status_of("code", "sesame"), status_of("chat", "no")] == [
                200,
                200,
                401,
            ]
            assert code.received[-1].headers["authorization"] == "Bearer theirs"
            assert httpx.get(f"http://{pod.host}:{release.ports['metrics']}/metrics").status_code == 401
            listening = psutil.Process(pod.picker.pid).net_connections()
            beyond = {
                c.laddr.port for c in listening if c.status == psutil.CONN_LISTEN and c.laddr.ip.endswith(pod.host)
            }
            assert beyond == {release.ports["metrics"], release.ports["health"]}
            pod.picker.terminate()
            assert pod.picker.wait(60) == 0
        with release.pod(2, tmp_path) as pod:
            pod.picker.until(lambda: pod.passes("readiness"))
            rows = until(lambda: httpx.get(f"http://127.0.0.1:{release.admin_port}/api/usage").json()["rows"])
            assert sum(row["requests"] for row in rows) == 2


def test_the_usual_values_reach_their_objects(namespace):
    digest = "sha256:" + "a" * 64
    gateways = [{"namespaceSelector": {"matchLabels": {"team": "edge"}}}]
    release = Release(
        namespace,
        image={"repository": "example.invalid/epp", "digest": digest},
        pool={"settings": {"kvEvents": {"listen": "0.0.0.0:5557"}}},
        podLabels={"team": "ml"},
        priorityClassName="system-cluster-critical",
        extraEnv=[{"name": "OTEL_SERVICE_NAME", "value": "picker"}],
        service={"type": "NodePort", "port": 443, "annotations": {"a": "b"}},
        serviceAccount={"annotations": {"c": "d"}},
        networkPolicy={"enabled": True, "from": gateways},
        persistence={"enabled": True, "storageClass": "fast"},
    )
    [container] = release.spec["containers"]
    assert container["image"] == f"example.invalid/epp@{digest}"
    assert {"name": "OTEL_SERVICE_NAME", "value": "picker"} in container["env"]
    assert release.spec["priorityClassName"] == "system-cluster-critical"
    assert release.workload["spec"]["template"]["metadata"]["labels"]["team"] == "ml"
    assert release.workload["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] == "fast"
    assert namespace.get("v1", "ServiceAccount", "pool-epp")["metadata"]["annotations"]["c"] == "d"
    service = namespace.get("v1", "Service", "pool-epp")
    assert (service["spec"]["type"], service["metadata"]["annotations"]["a"]) == ("NodePort", "b")
    reference = namespace.get(f"{POOL_GROUP}/v1", "InferencePool", "pool")["spec"]["endpointPickerRef"]
    assert reference["port"]["number"] == service["spec"]["ports"][0]["port"] == 443
    rules = namespace.get("networking.k8s.io/v1", "NetworkPolicy", "pool-epp")["spec"]["ingress"]
    assert {rule["ports"][0]["port"]: rule.get("from") for rule in rules} == {
        release.ports["grpc"]: gateways,
        release.ports["metrics"]: [{"podSelector": {}}],
        release.ports["health"]: None,
        5557: [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}}}],
    }


def rendered(namespace, **values):
    done = helm(namespace, "template", "pool", CHART, **values)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each}


@pytest.mark.parametrize("elects", [False, True])
def test_istio_is_told_of_tls_on_the_service_that_the_pool_names(namespace, elects):
    objects = rendered(namespace, provider={"name": "istio"}, leaderElection=elects)
    service = objects["InferencePool", "pool"]["spec"]["endpointPickerRef"]["name"]
    rule = objects["DestinationRule", service]["spec"]
    assert ("Service", rule["host"]) in objects
    assert (rule["host"], rule["trafficPolicy"]["tls"]["mode"]) == (service, "SIMPLE")


def test_gke_is_told_how_to_check_the_servers_and_the_picker_and_how_long_a_reply_may_take(namespace):
    objects = rendered(namespace, provider={"name": "gke"}, pool={"ports": [5000]}, ports={"health": 9103})
    policies = {name: each["spec"] for name, each in objects.items() if each["apiVersion"] == "networking.gke.io/v1"}
    assert all((each["targetRef"]["kind"], each["targetRef"]["name"]) in objects for each in policies.values())
    servers = policies["HealthCheckPolicy", "pool"]["default"]["config"]
    assert servers["httpHealthCheck"] == {"requestPath": "/health", "port": 5000}
    assert policies["HealthCheckPolicy", "pool-epp"]["default"]["config"]["grpcHealthCheck"]["port"] == 9103
    assert policies["GCPBackendPolicy", "pool"]["default"]["timeoutSec"] == 3600


def test_the_example_of_a_gateway_gives_a_configuration_that_the_picker_takes(namespace):
    objects = rendered(namespace, **yaml.safe_load((CHART.parent / "examples/gateway-values.yaml").read_text()))
    config = from_plain(yaml.safe_load(objects["ConfigMap", "pool-epp"]["data"]["config.yaml"]), Config)
    [container] = objects["StatefulSet", "pool-epp"]["spec"]["template"]["spec"]["containers"]
    for file in config.api_keys_file, config.pools[1].upstream.api_key_file:
        assert file.rpartition("/")[0] in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_the_chart_knows_the_current_settings_and_takes_a_file_of_the_first_release(namespace):
    assert VALUES_SCHEMA.read_text() == with_current_settings(VALUES_SCHEMA.read_text()), "Run: make generated"
    config = yaml.safe_load((CHART.parents[1] / "tests/epp/stored_formats/configuration_v1.yaml").read_text())
    objects = rendered(namespace, gateway=OPEN_GATEWAY, config=config)
    assert yaml.safe_load(objects["ConfigMap", "pool-epp"]["data"]["config.yaml"]) == config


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
        ({"pool": {"settings": {"traffic": {"algoritm": "Auto"}}}}, "'algoritm' not allowed"),
        ({"pool": {"settings": {"metrics": {"scheme": "htps"}}}}, "must be one of"),
        ({"config": {"tenants": [{"name": "a", "nominl": "1k"}]}}, "'nominl' not allowed"),
        ({"gateway": OPEN_GATEWAY, "config": {"pools": [{"endpoints": [{"adress": "a:1"}]}]}}, "'adress' not allowed"),
        ({"gateway": OPEN_GATEWAY}, "under config.pools"),
        ({"gateway": {"enabled": True}, "config": POOLS_OF_GATEWAY}, "Set apiKeysSecret.name"),
        ({"gateway": OPEN_GATEWAY, "config": POOLS_OF_GATEWAY, "leaderElection": True}, "takes no sidecar"),
        ({"leaderElection": True, "persistence": {"enabled": True}}, "Set store.url too"),
        ({"config": {"tenants": [{"name": "a", "nominal": "1k"}]}}, "Set store.url or persistence.enabled=true"),
        ({"apiKeysSecret": {"name": "keys"}}, "Set store.url or persistence.enabled=true"),
        ({"provider": {"name": "gke"}, "sidecar": {"type": "envoy"}}, "has a proxy of its own"),
        ({"podLabels": {"app.kubernetes.io/name": "x"}}, "Leave them out"),
        ({"store": {"url": "redis://:sesame@valkey"}}, "Use store.passwordSecret"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_fix(namespace, values, problem):
    assert problem in helm(namespace, "template", "pool", CHART, **values).stderr
