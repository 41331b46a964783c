import asyncio
import json
import os
import ssl
import time
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import pytest

from epp.common.errors import ConfigError
from epp.kube.access import MetricsGuard
from epp.kube.api import RETRIES, ApiError
from epp.kube.config_map_store import ConfigMapStore
from epp.kube.objects import PODS
from epp.state.store import StoreError
from tests.support.certificates import write_pair
from tests.support.kube import MAY_READ_METRICS

MAY_REVIEW = [
    {
        "apiGroups": ["authentication.k8s.io", "authorization.k8s.io"],
        "resources": ["tokenreviews", "subjectaccessreviews"],
        "verbs": ["create"],
    }
]


async def test_several_kubeconfigs_are_merged_as_kubectl_does(namespace, connect, tmp_path):
    environment = namespace.environment()
    whole = json.loads(Path(environment["KUBECONFIG"]).read_text())
    (tmp_path / "first").write_text(json.dumps({"current-context": "test", "contexts": whole["contexts"]}))
    (tmp_path / "second").write_text(json.dumps(whole | {"current-context": "other", "contexts": None}))
    files = os.pathsep.join(str(tmp_path / name) for name in ("missing", "first", "second"))
    api = connect({"KUBECONFIG": files, "NAMESPACE": ""})
    assert api.default_namespace == namespace.name
    assert await api.get(PODS, namespace.name, "absent") is None


@pytest.mark.parametrize("content", [None, "", "[", "words", "kind: Config", "current-context: gone"])
async def test_an_unusable_kubeconfig_is_a_plain_error(connect, tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_text(content)
    with pytest.raises(ConfigError, match="point KUBECONFIG at a working kubeconfig"):
        connect({"KUBECONFIG": str(tmp_path / "config"), "NAMESPACE": ""})


async def test_a_rotated_token_file_is_read_again(namespace, connect, tmp_path):
    environment, token_file = namespace.environment(), tmp_path / "token"
    config = json.loads(Path(environment["KUBECONFIG"]).read_text())
    config["users"][0]["user"] = {"tokenFile": str(token_file)}
    Path(environment["KUBECONFIG"]).write_text(json.dumps(config))
    token_file.write_text("expired")
    api = connect(environment)
    with pytest.raises(Exception, match="Unauthorized"):
        await api.list(PODS, namespace.name)
    token_file.write_text(namespace.server.token + "\n")
    assert (await api.list(PODS, namespace.name))[0] == []


async def test_the_clusters_authority_is_verified_without_the_strictness_of_python_3_13(
    namespace, connect, monkeypatch, tmp_path
):
    contexts = []

    def as_in_python_3_13(create=ssl.create_default_context, **options):
        contexts.append(create(**options))
        contexts[-1].verify_flags |= ssl.VERIFY_X509_STRICT
        return contexts[-1]

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    monkeypatch.setattr(namespace.server, "ca_file", write_pair(tmp_path) / "tls.crt")
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        await connect(namespace.environment()).list(PODS, namespace.name)
    assert not contexts[0].verify_flags & ssl.VERIFY_X509_STRICT


async def test_of_replicas_that_save_one_version_exactly_one_wins(namespace, connect):
    store = ConfigMapStore(connect(namespace.environment()), namespace.name, "pool")
    assert await store.load() is None
    version = None
    for step in range(2):
        saved = await asyncio.gather(*(store.save(f"{step} by {replica}", version) for replica in range(4)))
        stored = await store.load()
        assert saved.count(True) == 1
        assert stored.content == f"{step} by {saved.index(True)}"
        version = stored.version
    namespace.delete("v1", "ConfigMap", "pool-rollout-state")
    assert not await store.save("late", version)


async def test_a_save_keeps_what_others_added_to_the_object(namespace, connect):
    store = ConfigMapStore(connect(namespace.environment()), namespace.name, "pool")
    assert await store.save("first", None)
    added = {"labels": {"team": "search"}, "annotations": {"backup": "daily"}}
    namespace.apply("v1", "ConfigMap", "pool-rollout-state", added, data={"note": "kept"})
    assert await store.save("second", (await store.load()).version)
    saved = namespace.get("v1", "ConfigMap", "pool-rollout-state")
    assert added.items() <= saved["metadata"].items()
    assert saved["data"] == {"note": "kept", "state.json": "second"}


async def test_the_store_leaves_another_config_map_of_its_name_alone(namespace, connect):
    namespace.apply("v1", "ConfigMap", "pool-rollout-state", data={"theirs": "kept"})
    store = ConfigMapStore(connect(namespace.environment()), namespace.name, "pool")
    with pytest.raises(StoreError, match="not the picker's"):
        await store.load()
    assert not await store.save("{}", None)


async def test_metrics_need_a_real_token_with_the_right_and_answers_are_remembered(namespace, connect):
    scraper = namespace.account([], "scraper", cluster_rules=MAY_READ_METRICS)
    picker = namespace.account(cluster_rules=MAY_REVIEW)
    guard = MetricsGuard(connect(namespace.environment(picker)))
    answers = [await guard.status_for(token) for token in (scraper, picker, "made up", "", "é")]
    assert answers == [200, 403, 401, 401, 401]
    namespace.delete("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", f"{namespace.name}-picker")
    assert await guard.status_for(scraper) == 200


async def test_watches_leave_room_for_other_calls_however_many_there_are(namespace, connect):
    namespace.pod("a", "127.0.0.1")
    api = connect(namespace.environment())
    async with AsyncExitStack() as watches:
        for _ in range(101):
            await anext(await watches.enter_async_context(aclosing(api.watch(PODS, namespace.name, "", 120))))
        assert await api.get(PODS, namespace.name, "a")


@pytest.fixture
async def scripted(server, connect):
    """A client of a server that gives the listed statuses and headers in turn, and then empty lists."""
    script = []

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        head = script.pop(0) if script else "200 OK"
        body = '{"metadata": {"resourceVersion": "7"}, "items": []}'
        writer.write(f"HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}".encode())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
        yield connect(server.environment(url=f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")), script


async def test_a_busy_server_is_asked_again_after_the_wait_that_it_names(scripted):
    api, script = scripted
    script += ["429 Busy\r\nretry-after: 1", "504 Timeout\r\nretry-after: 0"]
    started_at_s = time.monotonic()
    assert await api.list(PODS, "default") == ([], "7")
    assert time.monotonic() - started_at_s >= 1
    script.append("429 Busy\r\nretry-after: 0")
    assert [event async for event in api.watch(PODS, "default", "7", 1)] == []


@pytest.mark.parametrize(
    "heads",
    [["429 Busy\r\nretry-after: 0"] * (RETRIES + 1), ["500 Broken"], ["403 Forbidden\r\nretry-after: 0"]],
    ids=["busy for good", "no wait named", "not busy"],
)
async def test_other_refusals_reach_the_caller(scripted, heads):
    api, script = scripted
    script += heads
    with pytest.raises(ApiError, match=heads[0][:3]):
        await api.list(PODS, "default")
    assert not script
