"""Each platform's arguments and configuration start the picker on a real API server, and route through real Envoy."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from epp.cli.check import check
from epp.cli.importing import import_manifest
from loadtest.harness.ports import free_port
from tests.support import go_configs
from tests.support.certificates import write_pair
from tests.support.kube import LEAST_RIGHTS, POOL_GROUP, UPSTREAM_CRDS, api_server, upstream_crd
from tests.support.processes import EPP, listens, running, until
from tests.support.stack import Front, envoy, model_servers

EXAMPLES = Path(__file__).parents[2] / "deploy/examples"
LEASES = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"]}
IPS = ["127.0.0.2", "127.0.0.3"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kube")) as server:
        if UPSTREAM_CRDS.exists():
            server.install(upstream_crd("gaie-v1.5.0", f"{POOL_GROUP}_inferencepools"))
        yield server


@pytest.fixture(scope="module")
def servers():
    """On one port, as a pool's pods are."""
    port = free_port()
    with ExitStack() as started:
        yield [started.enter_context(model_servers(host=ip, port=port))[0] for ip in IPS]


@pytest.fixture
def namespace(cluster, servers):
    namespace = cluster.namespace()
    namespace.pool(int(servers[0].address.rpartition(":")[2]))
    return namespace


def add_pods(namespace, *roles):
    for number, ip in enumerate(IPS):
        namespace.pod(f"model-{number}", ip, {"llm-d.ai/role": roles[number]} if roles else None)


@contextmanager
def platform(namespace, arguments, tls=True, rights=LEAST_RIGHTS):
    """The arguments come first, unchanged. Those after them only move the listeners to free loopback ports."""
    grpc_port, metrics_port, port = free_port(), free_port(), free_port()
    moved = ["--host=127.0.0.1", "--grpc-health-port=0", "--admin-port=off"]
    command = [*EPP, *arguments, *moved, f"--grpc-port={grpc_port}", f"--metrics-port={metrics_port}"]
    environment = namespace.environment(namespace.account(rights)) | {"POD_NAME": "picker-0"}
    with (
        running(command, env=environment) as picker,
        envoy(grpc_port, port, tls=tls),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):
        picker.until(lambda: listens(grpc_port) and listens(metrics_port))
        yield Front(port, client, picker, None, None, metrics_port)


def pool_flags(namespace):
    return ["--pool-name", "pool", "--pool-namespace", namespace.name, "--zap-encoder", "json"]


def config_file(tmp_path, config):
    (file := tmp_path / "default-plugins.yaml").write_text(yaml.safe_dump(config))
    return ["--config-file", file]


def kserve(namespace, config, tls_flags=("",) * 4):
    ports = ["--grpc-port", "9002", "--grpc-health-port", "9003"]
    return [*pool_flags(namespace), *ports, *tls_flags, "--config-text", json.dumps(config)]


def kaito(namespace, tmp_path, config):
    switches = ["--secure-serving=false", "--tracing=false", "--metrics-endpoint-auth=false", "--v=1"]
    return [*pool_flags(namespace), *config_file(tmp_path, config), *switches]


def assert_routes_by_prefix(front, servers):
    def served_by(text):
        return front.chat(text).raise_for_status().headers["x-served-by"]

    def both_take_new_prompts():
        first.update({text: served_by(text) for text in (f"{len(first) + n} " * 1000 for n in range(24))})
        return set(first.values()) == {server.address for server in servers}

    front.picker.until(lambda: front.chat().is_success)
    # A scrape that caught a request in flight sends every new prompt to the other server, until the next scrape.
    first = {}
    until(both_take_new_prompts, timeout_s=5)
    assert {text: served_by(text + "and then?") for text in first} == first


@pytest.mark.parametrize("with_pool", [True, False], ids=["pool", "selector"])
def test_the_llm_d_chart(namespace, servers, tmp_path, with_pool):
    add_pods(namespace)
    by_pool = [*pool_flags(namespace), "--pool-group", POOL_GROUP, "--ha-enable-leader-election"]
    by_selector = ["--endpoint-selector", "app=model", "--endpoint-target-ports", servers[0].address.rpartition(":")[2]]
    rest = ["--grpc-health-port", "9003", "--v=2", "--tracing=false", "--metrics-endpoint-auth=false"]
    arguments = [*(by_pool if with_pool else by_selector), *config_file(tmp_path, go_configs.LLM_D_CHART), *rest]
    with platform(namespace, arguments, rights=[*LEAST_RIGHTS, LEASES]) as front:
        assert_routes_by_prefix(front, servers)


def test_the_llm_d_charts_session_token_comes_back_through_envoy(namespace, tmp_path):
    add_pods(namespace)
    with platform(
        namespace, [*pool_flags(namespace), *config_file(tmp_path, go_configs.LLM_D_PAYLOAD_AGNOSTIC)]
    ) as front:
        front.picker.until(lambda: front.chat().is_success)
        first = front.chat().headers
        again = [front.chat(headers={"x-session-token": first["x-session-token"]}) for _ in range(12)]
    assert {response.headers["x-served-by"] for response in again} == {first["x-served-by"]}


def test_kserve_with_its_tls_off_leaves_empty_arguments_and_guarded_metrics(namespace, servers):
    add_pods(namespace)
    with platform(namespace, kserve(namespace, go_configs.KSERVE)) as front:
        assert_routes_by_prefix(front, servers)
        assert httpx.get(f"http://127.0.0.1:{front.metrics_port}/metrics").status_code == 401


def test_kserve_with_prefill_names_the_prefiller_and_a_client_cannot(namespace, servers, tmp_path):
    add_pods(namespace, "prefill", "decode")
    prefiller, decoder = servers
    tls_flags = ["--enable-cert-reload=true", "--secure-serving=true", "--model-server-metrics-scheme=https"]
    arguments = kserve(namespace, go_configs.KSERVE_PREFILL, [*tls_flags, f"--cert-path={write_pair(tmp_path)}"])
    with platform(namespace, [*arguments, "--tracing=true"]) as front:
        front.picker.until(lambda: front.chat().is_success)
        for number in range(8):
            response = front.chat(str(number), headers={"x-prefiller-host-port": decoder.address})
            assert response.headers["x-served-by"] == decoder.address
            assert decoder.received.pop().headers["x-prefiller-host-port"] == prefiller.address


def test_kaito(namespace, servers, tmp_path):
    add_pods(namespace)
    with platform(namespace, kaito(namespace, tmp_path, go_configs.KAITO), tls=False) as front:
        assert_routes_by_prefix(front, servers)


def test_kaito_wakes_from_zero_on_the_queue_gauge(namespace, tmp_path):
    with (
        ThreadPoolExecutor() as clients,
        platform(namespace, kaito(namespace, tmp_path, go_configs.KAITO_FROM_ZERO), tls=False) as front,
    ):
        front.picker.until(lambda: front.metric("llm_d_epp_ready_endpoints") == 0)
        held = [clients.submit(front.chat) for _ in range(3)]
        until(lambda: front.metric("llm_d_epp_flow_control_queue_size") == 3)
        add_pods(namespace)
        assert [response.result().status_code for response in held] == [200] * 3


@pytest.mark.parametrize("example", sorted((EXAMPLES / "import").iterdir()), ids=lambda path: path.stem)
def test_an_imported_example_passes_check_and_its_pool_is_accepted(cluster, example, tmp_path, capsys):
    import_manifest(example, only="config")
    (tmp_path / "epp.yaml").write_text(capsys.readouterr().out)
    import_manifest(example, only="pool")
    pool = yaml.safe_load(capsys.readouterr().out)
    check(tmp_path / "epp.yaml")
    assert "is valid" in capsys.readouterr().err
    assert_accepted(cluster, pool)


def test_the_kaito_examples_pool_is_accepted(cluster):
    *_, pool = yaml.safe_load_all((EXAMPLES / "kaito.yaml").read_text())
    assert_accepted(cluster, pool)


def assert_accepted(cluster, pool):
    namespace = pool["metadata"].get("namespace", "default")
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
    stored = cluster.apply(pool, namespace)["spec"]
    assert (stored["selector"], stored["targetPorts"]) == (pool["spec"]["selector"], pool["spec"]["targetPorts"])
