import asyncio
import socket
import subprocess

import pytest

from epp.kube.doctor.examination import Examination
from loadtest.harness.ports import free_port
from tests.support.kube import ALPHA_GROUP, CRD_SOURCES, LEAST_RIGHTS, POOL_GROUP, crd, pool_crd, upstream_crd
from tests.support.processes import EPP, until
from tests.support.stack import H2C


@pytest.fixture
def picker_port(namespace, model):
    """A namespace with nothing wrong in it."""
    with socket.create_server(("127.0.0.1", 0)) as picker:
        port = picker.getsockname()[1]
        namespace.pool(model.port)
        namespace.account()
        picker_pod(namespace, "picker", port, "--metrics-endpoint-auth=false")
        service(namespace)
        yield port


def picker_pod(namespace, name, port, *flags):
    container = {"name": "main", "image": "none", "args": flags, "ports": [{"name": "grpc", "containerPort": port}]}
    namespace.pod(name, "127.0.0.1", {"app": "picker"}, serviceAccountName="picker", containers=[container])


def service(namespace, target="grpc", **spec):
    spec = {"selector": {"app": "picker"}, "ports": [{"port": 9002, "targetPort": target}]} | spec
    namespace.apply("v1", "Service", "picker", spec=spec)


@pytest.fixture
def examine(namespace, connect, picker_port):
    async def examine(token=None, account=None):
        findings = await Examination(connect(namespace.environment(token)), namespace.name, account).run(None)
        problems = [f"{finding.what} {finding.fix}" for finding in findings if finding.is_problem]
        return problems, [finding.what for finding in findings if not finding.is_problem]

    return examine


async def one_problem(examine, *words, **options):
    [problem], _ = await examine(**options)
    assert all(word in problem for word in words), problem


def test_the_command_passes_a_sound_namespace_with_read_rights_and_fails_a_broken_one(namespace, picker_port):
    def run(*flags):
        done = subprocess.run([*EPP, "doctor", *flags], env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    read = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
    review = [{"apiGroups": ["authorization.k8s.io"], "resources": ["subjectaccessreviews"], "verbs": ["create"]}]
    environment = namespace.environment(namespace.account(read, "viewer", review))
    assert run() == (0, "Problems: 0. Not checked: 0.\n")
    status, output = run("--pool-name", "typo")
    assert status == 1
    assert f"PROBLEM: There is no InferencePool typo in the namespace {namespace.name}.\n  Fix: " in output


async def test_what_the_user_may_not_read_is_not_checked_and_is_no_problem(namespace, examine):
    problems, unchecked = await examine(namespace.token("picker"))
    assert not problems
    assert any("the picker of pool pool" in what and "forbidden" in what for what in unchecked)


@pytest.mark.parametrize("source", CRD_SOURCES)
async def test_a_stale_crd(server, examine, source):
    def publishes_app_protocol():
        return '"appProtocol"' in server.http.get(f"/openapi/v3/apis/{POOL_GROUP}/v1").text

    server.install(
        pool_crd(stale=True) if source == "own" else upstream_crd("gaie-v1.3.0", f"{POOL_GROUP}_inferencepools")
    )
    try:
        until(lambda: not publishes_app_protocol())
        await one_problem(examine, "drops `appProtocol`", "v1.4.0 or later")
    finally:
        server.install(pool_crd())
        until(publishes_app_protocol)


async def test_a_pool_only_in_the_dropped_group(server, namespace, examine):
    server.install(crd(f"{ALPHA_GROUP}/v1alpha2", "InferencePool"))
    for name in "pool", "old":
        namespace.apply(f"{ALPHA_GROUP}/v1alpha2", "InferencePool", name, spec={})
    await one_problem(examine, "Pool old is in the group", f"{POOL_GROUP}/v1")


async def test_a_pool_with_no_pod_to_serve_or_a_bad_annotation(namespace, model, examine):
    namespace.pool(model.port, selector={"app": "typo"})
    await one_problem(examine, "app=typo, matches no pod")
    namespace.pool(model.port, settings="traffic: {algorithm: Best}")
    await one_problem(examine, "'Best' is not installed")
    namespace.pool(model.port)
    namespace.pod("model", "127.0.0.1", ready=False)
    await one_problem(examine, "No pod of pool pool is Ready")


async def test_missing_rights_for_what_the_pool_uses(server, namespace, model, examine):
    namespace.account([LEAST_RIGHTS[0] | {"resources": ["inferencepools"]}], "other")
    await one_problem(examine, "other may not list or watch pods", "resources: [pods]", account="other")
    server.install(definition := crd("llm-d.ai/v1alpha2", "InferenceObjective"))
    namespace.apply("llm-d.ai/v1alpha2", "InferenceObjective", "chat", spec={"poolRef": {"name": "pool"}})
    await one_problem(examine, "picker may not list or watch inferenceobjectives.llm-d.ai")
    server.uninstall(definition)
    namespace.pool(model.port, settings="rollout: {}")
    problems, _ = await examine()
    assert ["configmaps" in problem for problem in problems] == [True, True]


async def test_a_picker_that_serves_only_its_sidecar_needs_no_ext_proc_port(namespace, examine):
    namespace.delete("v1", "Pod", "picker")
    picker_pod(namespace, "beside", free_port(), "--grpc-host=127.0.0.1", "--metrics-endpoint-auth=false")
    assert await examine() == ([], [])


async def test_missing_rights_for_what_the_pickers_flags_ask(namespace, picker_port, examine):
    namespace.delete("v1", "Pod", "picker")
    picker_pod(namespace, "elects", picker_port, "--ha-enable-leader-election", "--leader-service", "picker")
    problems, _ = await examine()
    lacked = ["check tokens", "create leases", "get or update leases", "get services", "create or patch endpointslices"]
    assert all(f"may not {what}" in problem for what, problem in zip(lacked, problems, strict=True))


async def test_a_picker_reference_that_leads_nowhere(namespace, model, examine):
    for reference, words in (
        ({"name": "typo", "port": {"number": 9002}}, "Service typo, which does not exist"),
        ({"name": "picker", "port": {"number": 9003}}, "port 9003, but the TCP ports of its Service are: 9002"),
        ({"name": "picker", "kind": "Backend"}, "names no Service"),
    ):
        namespace.pool(model.port, endpointPickerRef=reference)
        await one_problem(examine, words)
    namespace.pool(model.port)
    for spec, words in (
        ({"target": "typo"}, "no port is named typo"),
        ({"target": free_port()}, "nothing listens on port"),
        ({"selector": {"app": "typo"}}, "no Ready pod behind it"),
        ({"selector": None}, "no Ready pod behind it"),
        ({"type": "ExternalName", "externalName": "picker.invalid"}, "is an ExternalName"),
    ):
        service(namespace, **spec)
        await one_problem(examine, words)


async def test_a_closed_port_another_protocol_and_missing_metrics(namespace, examine):
    async def answer_in_http1(reader, writer):
        await reader.readline()
        writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    namespace.pod("second", "127.0.0.1")
    namespace.pool(port := free_port())
    await one_problem(examine, f"pod model, second: nothing listens on port {port}", "`targetPorts`")
    async with await asyncio.start_server(answer_in_http1, "127.0.0.1", port):
        await one_problem(examine, "metrics cannot be scraped: the answer was 404")
        namespace.pool(port, appProtocol=H2C)
        await one_problem(examine, f"speaks http, not {H2C}", "`appProtocol` to http")


async def test_nodes_that_lack_a_cached_model(server, namespace, examine):
    server.install(crd("serving.kserve.io/v1alpha1", "LocalModelNamespaceCache"))
    nodes = {"a": "NodeDownloaded", "b": "NodeDownloading", "c": ""}
    namespace.apply("serving.kserve.io/v1alpha1", "LocalModelNamespaceCache", "llama", status={"nodeStatus": nodes})
    await one_problem(examine, "llama is not yet on b (NodeDownloading), c (no status).")
