import asyncio
from contextlib import asynccontextmanager

import pytest

from epp.config.model import PoolConfig
from epp.discovery.fleet import ListedPool
from epp.kube import mirror
from epp.kube.annotation import Annotation
from epp.kube.api import PAGE_OBJECTS, ApiError
from epp.kube.discovery import GATHER_CHANGES_S, Discovery
from epp.kube.objects import PODS
from routing.config.schema import from_plain
from tests.support.kube import (
    ALPHA_GROUP,
    CRD_SOURCES,
    LEAST_RIGHTS,
    POOL_GROUP,
    crd,
    pool_crd,
    upstream_crd,
)
from tests.support.observed import eventually


class Followed:
    def __init__(self, api, config, annotation, intervals):
        self.api = api
        self.config = from_plain({"name": "pool", **config}, PoolConfig)
        self.discovery = Discovery(api, self.config, annotation, intervals)
        self.snapshots = []

    async def run(self):
        async for listing in self.discovery.listings():
            self.snapshots.append(ListedPool(listing.overrides.apply(self.config), listing.endpoints))

    async def shows(self, condition):
        await eventually(lambda: self.snapshots and condition(self.snapshots[-1]))
        return self.snapshots[-1]

    async def has(self, *addresses):
        return await self.shows(lambda snapshot: {spec.address for spec in snapshot.endpoints} == set(addresses))


@pytest.fixture
def follow(namespace, connect):
    annotation = Annotation()

    @asynccontextmanager
    async def follow(environment=None, intervals=mirror.DEFAULT_INTERVALS, page_objects=PAGE_OBJECTS, **config):
        source = {} if "pods" in config else {"inferencePool": "pool"}
        api = connect(environment or namespace.environment(), page_objects=page_objects)
        followed = Followed(api, source | config, annotation, intervals)
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(followed.run())
            yield followed
            task.cancel()

    return follow


async def test_only_ready_matching_pods_that_are_not_leaving_are_endpoints(namespace, follow):
    namespace.pool()
    for number, name in enumerate(["stays", "leaves", "relabelled", "fails"], 1):
        namespace.pod(name, f"127.0.0.{number}")
    namespace.pod("starting", "127.0.0.5", ready=False)
    namespace.pod("other", "127.0.0.6", {"app": "other"})
    async with follow(namespace.environment(namespace.account(LEAST_RIGHTS))) as pool:
        await pool.has(*(f"127.0.0.{number}:8000" for number in (1, 2, 3, 4)))
        assert len(pool.snapshots[0].endpoints) == 4, "nothing is published before the pods are listed"
        namespace.delete("v1", "Pod", "leaves", grace_s=300)
        namespace.pod("relabelled", "127.0.0.3", {"app": "other"})
        namespace.pod("fails", "127.0.0.4", ready=False)
        namespace.pod("starting", "127.0.0.5")
        await pool.has("127.0.0.1:8000", "127.0.0.5:8000")


async def test_each_active_port_is_an_endpoint_that_keeps_its_rank(namespace, follow):
    namespace.pool(8000, 8001, 8002)
    older = f"{POOL_GROUP}/active-ports"
    namespace.pod("all", "::1")
    namespace.pod("some", "127.0.0.2", annotations={"llm-d.ai/active-ports": "8002, 9999,x", older: "8000"})
    namespace.pod("older", "127.0.0.3", annotations={older: "8001"})
    namespace.pod("none", "127.0.0.4", annotations={"llm-d.ai/active-ports": "", older: "8000"})
    async with follow() as pool:
        snapshot = await pool.has("[::1]:8000", "[::1]:8001", "[::1]:8002", "127.0.0.2:8002", "127.0.0.3:8001")
        assert {"some-rank-2", "older-rank-1"} < {spec.name for spec in snapshot.endpoints}
        namespace.pool(8001)
        await pool.has("[::1]:8001", "127.0.0.3:8001")


async def test_a_new_selector_swaps_the_pods_with_no_empty_moment(namespace, follow):
    namespace.pool()
    namespace.pod("old", "127.0.0.1")
    namespace.pod("new", "127.0.0.2", {"app": "next"})
    async with follow() as pool:
        await pool.has("127.0.0.1:8000")
        namespace.pool(selector={"app": "next"}, appProtocol="kubernetes.io/h2c")
        snapshot = await pool.has("127.0.0.2:8000")
        assert snapshot.config.app_protocol == "kubernetes.io/h2c"
        assert all(snapshot.endpoints for snapshot in pool.snapshots)


async def test_a_restart_is_a_new_incarnation_and_a_new_label_is_not(namespace, follow):
    namespace.pool()
    namespace.pod("a", "127.0.0.1")
    async with follow() as pool:
        [first] = (await pool.has("127.0.0.1:8000")).endpoints
        namespace.pod("a", "127.0.0.1", {"revision": "v2"}, {"note": "a line break that JSON leaves as is: \x85"})
        [relabelled] = (await pool.shows(lambda s: s.endpoints[0].labels.get("revision") == "v2")).endpoints
        assert relabelled.incarnation == first.incarnation
        namespace.pod("a", "127.0.0.1", restarts=1)
        await pool.shows(lambda snapshot: snapshot.endpoints[0].incarnation != first.incarnation)


async def test_a_selector_needs_no_pool_and_may_be_set_based(namespace, follow):
    for number, app in enumerate("abc", 1):
        namespace.pod(app, f"127.0.0.{number}", {"app": app})
    async with follow(page_objects=1, pods={"selector": "app in (a, c)", "ports": [80]}) as pool:
        snapshot = await pool.has("127.0.0.1:80", "127.0.0.3:80")
        assert snapshot.config.namespace == namespace.name


async def test_a_missing_pool_is_awaited_and_a_deleted_one_is_emptied(namespace, follow, caplog):
    namespace.pod("a", "127.0.0.1")
    async with follow() as pool:
        await eventually(lambda: f"There is no InferencePool {namespace.name}/pool" in caplog.text)
        assert not pool.snapshots
        namespace.pool()
        await pool.has("127.0.0.1:8000")
        namespace.delete(f"{POOL_GROUP}/v1", "InferencePool", "pool")
        await pool.has()


async def test_missing_rights_are_named_once_and_used_when_granted(namespace, follow, caplog):
    namespace.pool()
    token = namespace.account([LEAST_RIGHTS[0] | {"resources": ["inferencepools"]}])
    async with follow(namespace.environment(token)) as pool:
        await eventually(lambda: "list and watch pods" in caplog.text)
        await asyncio.sleep(2 * mirror.DEFAULT_INTERVALS.first_retry_s)
        assert not pool.snapshots
        namespace.account(LEAST_RIGHTS)
        await pool.has()
    assert caplog.text.count("list and watch pods") == 1


async def test_the_last_state_stands_while_cut_off_and_a_missed_deletion_is_found(
    server, namespace, follow, wire, caplog
):
    namespace.pool()
    namespace.pod("a", "127.0.0.1")
    namespace.pod("b", "127.0.0.2")
    async with follow(server.environment(namespace=namespace.name, url=wire.url)) as pool:
        await pool.has("127.0.0.1:8000", "127.0.0.2:8000")
        wire.cut()
        namespace.delete("v1", "Pod", "b")
        await eventually(lambda: "Cannot follow pods" in caplog.text and pool.discovery.seconds_since_sync() > 0.5)
        assert len(pool.snapshots[-1].endpoints) == 2
        await wire.open()
        await pool.has("127.0.0.1:8000")


async def test_a_404_from_whatever_stands_in_front_of_the_api_server_empties_no_pool(namespace, follow, caplog):
    async def not_found(*_, **__):
        raise ApiError("404 Not Found", 404)

    namespace.pool()
    namespace.pod("a", "127.0.0.1")
    async with follow(intervals=mirror.Intervals(relist_s=1)) as pool:
        await pool.has("127.0.0.1:8000")
        pool.api.list = not_found
        await eventually(lambda: all(f"Cannot follow {kind}" in caplog.text for kind in ("pods", "inferencepools")))
        await asyncio.sleep(2 * GATHER_CHANGES_S)
        assert all(snapshot.endpoints for snapshot in pool.snapshots)


async def test_a_watch_that_goes_quiet_is_replaced_on_the_timer(server, namespace, follow, wire):
    namespace.pod("a", "127.0.0.1")
    environment = server.environment(namespace=namespace.name, url=wire.url)
    async with follow(environment, mirror.Intervals(relist_s=1), pods={"selector": "app=model", "ports": [80]}) as pool:
        await pool.has("127.0.0.1:80")
        wire.silence()
        namespace.delete("v1", "Pod", "a")
        await pool.has()


async def test_a_watch_from_a_forgotten_version_gets_410_and_lists_again(server, namespace, connect):
    api, statuses = connect(namespace.environment()), []
    namespace.pod("a", "127.0.0.1")
    watch = api.watch

    async def watch_after_a_restart(*arguments):
        if not statuses:
            namespace.delete("v1", "Pod", "a")
            server.kill()
            await asyncio.to_thread(server.start)
        try:
            async for event in watch(*arguments):
                yield event
        except ApiError as error:
            statuses.append(error.status)
            raise

    api.watch = watch_after_a_restart
    pods = mirror.Mirror(api, PODS, namespace.name, lambda: None, optional=False)
    await eventually(lambda: statuses and not pods.objects, timeout_s=120)
    pods.task.cancel()
    assert statuses == [410]


@pytest.mark.parametrize("source", CRD_SOURCES)
async def test_objectives_and_rewrites_of_both_groups_apply_once_their_crds_exist(server, namespace, follow, source):
    def rule(group, kind, name, pool="pool", **spec):
        namespace.apply(f"{group}/v1alpha2", kind, name, spec={"poolRef": {"name": pool}, **spec})

    folders = {ALPHA_GROUP: "gaie-v1.5.0", "llm-d.ai": "llm-d-router"}
    objective, rewrite = "InferenceObjective", "InferenceModelRewrite"
    definitions = [
        crd(f"{group}/v1alpha2", kind) if source == "own" else upstream_crd(folder, f"{group}_{kind.lower()}s")
        for group, folder in folders.items()
        for kind in (objective, rewrite)
    ]
    namespace.pool()
    async with follow(objectives={"configured": 1}) as pool:
        await pool.has()
        for definition in definitions:
            server.install(definition)
        rule(ALPHA_GROUP, objective, "batch", priority=-1)
        rule(ALPHA_GROUP, objective, "chat", priority=5)
        rule("llm-d.ai", objective, "chat", priority=10)
        rule("llm-d.ai", objective, "plain")
        rule("llm-d.ai", objective, "elsewhere", pool="other", priority=3)
        mixed = [{"modelRewrite": "v1", "weight": 9}, {"modelRewrite": "never"}]
        rule("llm-d.ai", rewrite, "first", rules=[{}, {"matches": [{"model": {"value": "chat"}}], "targets": mixed}])
        rule(ALPHA_GROUP, rewrite, "second", rules=[{"targets": [{"modelRewrite": "v0"}]}])
        priorities = {"configured": 1, "batch": -1, "chat": 10, "plain": 0}
        snapshot = await pool.shows(lambda s: s.config.objectives == priorities and len(s.config.model_rewrites) == 2)
        first, second = snapshot.config.model_rewrites
        assert (first.name, second.name) == ("first", "second")
        assert [target.weight for target in first.targets] == [9, 0]
        for definition in definitions:
            server.uninstall(definition)
        await pool.shows(lambda s: s.config.objectives == {"configured": 1} and not s.config.model_rewrites)


async def test_a_picker_that_starts_in_an_outage_has_its_objectives_from_the_first_snapshot(
    server, namespace, follow, wire, caplog
):
    eager = mirror.Intervals(first_retry_s=0.01, longest_retry_s=0.01)
    server.install(definition := crd("llm-d.ai/v1alpha2", "InferenceObjective"))
    namespace.apply("llm-d.ai/v1alpha2", "InferenceObjective", "chat", spec={"poolRef": {"name": "pool"}})
    namespace.pool()
    wire.cut()
    async with follow(server.environment(namespace=namespace.name, url=wire.url), eager) as pool:
        await eventually(lambda: "Cannot follow inferencepools" in caplog.text)
        await asyncio.sleep(1.5)  # Long enough for optional kinds to be tried only seldom.
        await wire.open()
        await pool.has()
    server.uninstall(definition)
    assert pool.snapshots[0].config.objectives == {"chat": 0}


async def test_a_bad_annotation_keeps_the_last_good_one_and_none_restores_the_configuration(namespace, follow, caplog):
    namespace.pool(settings="traffic: {algorithm: Auto}")
    async with follow(traffic={"algorithm": "Random"}) as pool:
        assert (await pool.has()).config.traffic.algorithm == "Auto"
        namespace.pool(settings="traffic: {algorithm: Best}")
        namespace.pod("a", "127.0.0.1")
        await eventually(lambda: "the algorithm 'Best' is not installed" in caplog.text)
        assert (await pool.has("127.0.0.1:8000")).config.traffic.algorithm == "Auto"
        namespace.pool()
        await pool.shows(lambda snapshot: snapshot.config.traffic.algorithm == "Random")
    assert caplog.text.count("Keeping the last good settings") == 1


async def test_the_last_good_annotation_outlives_a_reload(namespace, follow, caplog):
    namespace.pool(settings="traffic: {algorithm: Random}")
    async with follow() as pool:
        await pool.has()
    namespace.pool(settings="traffic: {algorithm: Best}")
    async with follow(warmUp="7s") as pool:
        settings = (await pool.has()).config
        await eventually(lambda: "Keeping the last good settings" in caplog.text)
    assert (settings.traffic.algorithm, settings.warm_up) == ("Random", 7)


async def test_omes_published_weights_replace_our_own_rollout(server, namespace, follow):
    def publish(**percents):
        traffic = [
            {"revisionName": f"my-rev-x-engine-rev-{name}", "percent": share} for name, share in percents.items()
        ]
        status = {"components": {"engine": {"traffic": traffic}, "router": {"traffic": []}}}
        namespace.apply("ome.io/v1beta1", "InferenceService", "my-rev-x", status=status)

    server.install(crd("ome.io/v1beta1", "InferenceService"))
    namespace.pool(selector={"ome.io/inferenceservice": "my-rev-x", "component": "engine"})
    publish(abc=90, def0=10)
    async with follow(rollout={}) as pool:
        await pool.has()
        settings = pool.snapshots[0].config
        assert settings.rollout is None
        assert settings.traffic.split.label == "ome.io/revision-hash"
        assert settings.traffic.split.weights == {"abc": 90, "def0": 10}
        publish(def0=100)
        await pool.shows(lambda snapshot: snapshot.config.traffic.split.weights == {"def0": 100})


@pytest.mark.parametrize("source", CRD_SOURCES)
async def test_a_stale_crd_is_warned_of_and_its_upgrade_is_followed(server, namespace, follow, caplog, source):
    stale, current = (
        pool_crd(stale=version == "v1.3.0")
        if source == "own"
        else upstream_crd(f"gaie-{version}", f"{POOL_GROUP}_inferencepools")
        for version in ("v1.3.0", "v1.5.0")
    )
    server.install(stale)
    try:
        await eventually(lambda: "appProtocol" not in namespace.pool()["spec"])
        async with follow() as pool:
            assert (await pool.has()).config.app_protocol == "http"
            await eventually(lambda: "CRD is older than v1.4.0" in caplog.text)
            server.install(current)
            await eventually(lambda: "appProtocol" in namespace.pool()["spec"])
            namespace.pool(appProtocol="kubernetes.io/h2c")
            await pool.shows(lambda snapshot: snapshot.config.app_protocol == "kubernetes.io/h2c")
    finally:
        server.install(pool_crd())
