import asyncio
import json
from contextlib import ExitStack

import pytest

from epp.kube import election
from loadtest.harness.ports import free_port
from tests.support.chart import Release, is_serving, pick
from tests.support.drains import epp
from tests.support.kube import LEAST_RIGHTS, Wire
from tests.support.observed import eventually
from tests.support.processes import EPP, in_a_loop, running, until

LEASES = [{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"]}]
SLICE = ("discovery.k8s.io/v1", "EndpointSlice", "pool-epp-leader")


def lease_of(namespace):
    return "coordination.k8s.io/v1", "Lease", f"epp-{namespace.name}-pool.llm-d.ai"


def wait_for_a_renewal(namespace):
    before = namespace.get(*lease_of(namespace))
    until(lambda: namespace.get(*lease_of(namespace)) != before)


class Replica:
    """Started as the Go EPP's chart and KServe start theirs, behind a Service that follows readiness."""

    def __init__(self, stack, environment):
        self.port, self._health_port, self.admin_port = free_port(), free_port(), free_port()
        flags = [
            *("--pool-name=pool", "--ha-enable-leader-election", "--secure-serving=false", "--host=127.0.0.1"),
            *(f"--grpc-port={self.port}", f"--grpc-health-port={self._health_port}"),
            *("--metrics-port=off", f"--admin-port={self.admin_port}", "--shutdown-delay=0"),
        ]
        self.process = stack.enter_context(running([*EPP, *flags], env=environment))

    def passes(self, service):
        return is_serving(f"127.0.0.1:{self._health_port}", service)


def test_a_drain_on_a_standby_waits_for_the_leader_and_stays_with_the_pod(namespace, model):
    namespace.pool(model.port)
    may_keep_drains = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "update"]}]
    environment = namespace.environment(namespace.account(LEAST_RIGHTS + LEASES + may_keep_drains))
    with ExitStack() as stack:
        leader = Replica(stack, environment)
        leader.process.until(lambda: leader.passes("readiness"))
        standby = Replica(stack, environment)
        standby.process.until(lambda: standby.passes("liveness") and pick("127.0.0.1", standby.port) == model.address)
        assert "safe to stop" in epp("drain", model.address, standby).stdout
        assert pick("127.0.0.1", leader.port) != model.address
        stored = json.loads(namespace.get("v1", "ConfigMap", "pool-drain-state")["data"]["state.json"])
        assert [name.endswith("-rank-0") for name in stored["state"]["drains"]] == [True]  # Not by its address.
        epp("undrain", model.address, leader)
        assert pick("127.0.0.1", leader.port) == model.address


def test_only_the_holder_is_ready_and_a_standby_takes_over_after_a_kill(namespace, model):
    namespace.pool(model.port)
    environment = namespace.environment(namespace.account(LEAST_RIGHTS + LEASES))
    with ExitStack() as stack:
        leader = Replica(stack, environment)
        leader.process.until(lambda: leader.passes("readiness"))
        standby = Replica(stack, environment)
        standby.process.until(lambda: standby.passes("liveness") and pick("127.0.0.1", standby.port) == model.address)
        namespace.apply(*lease_of(namespace), {"labels": {"team": "search"}})
        wait_for_a_renewal(namespace)
        assert namespace.get(*lease_of(namespace))["metadata"]["labels"] == {"team": "search"}
        assert not standby.passes("readiness")
        leader.process.kill()
        leader.process.wait()
        namespace.apply(*lease_of(namespace), spec={"leaseDurationSeconds": 1})  # To spare the wait.
        standby.process.until(lambda: standby.passes("readiness"))

        namespace.apply(*lease_of(namespace), spec={"holderIdentity": "another", "leaseDurationSeconds": 60})
        standby.process.wait(60)
        assert "another has taken the Lease" in standby.process.output


def test_a_rolling_update_of_the_charts_replicas_finishes_with_no_failed_request(namespace, model):
    release = Release(namespace, pool={"ports": [model.port]}, replicas=2, leaderElection=True, tls={"enabled": False})
    pods = {}

    def behind_the_service():
        if found := namespace.get(*SLICE):
            assert [port["port"] for port in found["ports"]] == [release.ports["grpc"]]
            [endpoint] = found["endpoints"]
            pod = pods[endpoint["addresses"][0]]
            assert (endpoint["targetRef"]["name"], endpoint["nodeName"]) == (pod.name, f"node-{pod.name[-1]}")
            return pod
        return None

    with ExitStack() as stack:

        def start(number):
            pod = stack.enter_context(release.pod(number))
            pods[pod.ip] = pod
            pod.picker.until(lambda: pod.passes("readiness"))
            return pod

        old = [start(1)]
        assert until(behind_the_service) is old[0]
        written = namespace.get(*SLICE)
        old.append(start(2))
        wait_for_a_renewal(namespace)
        assert namespace.get(*SLICE) == written, "every change to it is work for every node"
        assert "selector" not in namespace.get("v1", "Service", "pool-epp-leader")["spec"]
        with in_a_loop(lambda: behind_the_service().pick()) as picks:
            # As the Deployment's strategy has it: an old pod stops only once a new one is ready.
            new = []
            for number, pod in enumerate(old, 3):
                new.append(start(number))
                assert len(new) > 1 or behind_the_service() is old[0], "being ready takes no traffic from the leader"
                pod.picker.terminate()
            assert [pod.picker.wait(60) for pod in old] == [0, 0]
            assert behind_the_service() in new
        assert set(picks) == {model.address}


async def test_the_leader_stays_through_an_outage_longer_than_its_lease(server, namespace, connect, wire, monkeypatch):
    monkeypatch.delenv("POD_NAME", raising=False)
    await (to_standby := Wire(server)).open()
    clients = [connect(server.environment(url=way.url)) for way in (wire, to_standby)]
    leader, standby = (
        election.Election(api, namespace.name, "pool", None, lease_duration_s=2, round_s=0.05) for api in clients
    )
    synced, stop_leader, stop_standby = asyncio.Event(), asyncio.Event(), asyncio.Event()
    synced.set()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(leader.run(synced, stop_leader))
        await eventually(lambda: leader.is_leader)
        tasks.create_task(standby.run(synced, stop_standby))
        await asyncio.to_thread(wait_for_a_renewal, namespace)
        wire.cut()
        await asyncio.sleep(0.2)  # The standby sees the last renewal.
        to_standby.cut()
        await asyncio.sleep(2.2)
        assert leader.may_be_ready
        await to_standby.open()
        await asyncio.sleep(0.2)
        await wire.open()
        for _ in range(3):
            await asyncio.to_thread(wait_for_a_renewal, namespace)
        assert (leader.is_leader, standby.is_leader) == (True, False)
        stop_leader.set()
        await eventually(lambda: standby.is_leader)
        stop_standby.set()
    to_standby.cut()


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        ({"selector": {"app": "picker"}, "ports": [{"port": 9002}]}, "has a selector"),
        ({"ports": [{"port": 9002, "targetPort": "grpc"}]}, "`targetPort` of Service picker a number"),
    ],
)
async def test_a_service_that_cannot_lead_to_the_leader_alone_is_named(
    namespace, connect, monkeypatch, caplog, spec, fix
):
    monkeypatch.setenv("POD_IP", "192.0.2.1")  # Only ever written down.
    namespace.apply("v1", "Service", "picker", spec=spec)
    leader = election.Election(connect(namespace.environment()), namespace.name, "pool", "picker")
    synced, stopping = asyncio.Event(), asyncio.Event()
    synced.set()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(leader.run(synced, stopping))
        await eventually(lambda: fix in caplog.text)
        stopping.set()


async def test_a_connection_that_hangs_does_not_cost_the_leader_its_lease(server, namespace, connect, wire):
    def renewed_at():
        return namespace.get(*lease_of(namespace))["spec"]["renewTime"]

    leader = election.Election(connect(server.environment(url=wire.url)), namespace.name, "pool", None)
    synced, stopping = asyncio.Event(), asyncio.Event()
    synced.set()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(leader.run(synced, stopping))
        await eventually(lambda: leader.is_leader)
        wire.silence()
        before = renewed_at()
        await eventually(lambda: renewed_at() != before, timeout_s=election.LEASE_DURATION_S)
        stopping.set()
