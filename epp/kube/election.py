"""Leader election on a Lease, the same one that the Go EPP uses, so the two take turns during a swap.

Traffic reaches the leader in one of two ways. Behind a Service with a selector, standbys report not ready. A Deployment
of such pods is never fully available, so it can only be recreated. Behind a Service with none, every replica is ready,
and the leader writes itself in as the Service's one endpoint.

Two leaders for a moment cost only cache hits. So a leader that cannot reach the API server goes on serving.
"""

import asyncio
import logging
import os
import socket
import time
import uuid
from collections.abc import Awaitable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from msgspec import structs

from epp.common.errors import ConfigError
from epp.kube.api import Api, ApiError, Fields, Kind
from epp.kube.objects import ENDPOINT_SLICES, SERVICE_LABEL, SERVICES, Service, Version
from routing.config.schema import to_plain

LEASE_DURATION_S = 8
ROUND_S = 1.5  # Well within the shutdown delay, so a standby takes over while the old leader still takes requests.
CALL_TIMEOUT_S = 3.0  # As in client-go, a call that hangs must leave time for another before the Lease runs out.

T = TypeVar("T")
log = logging.getLogger(__name__)


class _LeaseSpec(Fields, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class _Lease(Fields, frozen=True):
    metadata: Version
    spec: _LeaseSpec = _LeaseSpec()


LEASES = Kind("coordination.k8s.io/v1", "leases", _Lease)


def lease_name(namespace: str, pool: str) -> str:
    return f"epp-{namespace}-{pool}.llm-d.ai"


class Election:
    def __init__(
        self,
        api: Api,
        namespace: str,
        pool: str,
        service: str | None,
        *,
        lease_duration_s: int = LEASE_DURATION_S,
        round_s: float = ROUND_S,
    ) -> None:
        self.is_leader = False
        self._api = api
        self._namespace = namespace
        self._name = lease_name(namespace, pool)
        self._service = service
        self._lease_duration_s = lease_duration_s
        self._round_s = round_s
        # A pod's name lets its restarted container go on as leader at once.
        self._identity = os.environ.get("POD_NAME") or f"{socket.gethostname()}_{uuid.uuid4()}"
        self._pod_ip = os.environ.get("POD_IP", "")
        self._seen: _Lease | None = None
        self._unchanged_since_s = 0.0  # By our own clock, since the holder's clock may be skewed.
        if service and not self._pod_ip:
            raise ConfigError("--leader-service needs the variable POD_IP. Set it from the field `status.podIP`.")

    @property
    def may_be_ready(self) -> bool:
        return self.is_leader or self._service is not None

    @property
    def own_name(self) -> str:
        return self._identity

    def others_that_serve(self) -> list[str] | None:
        """The leader, if it is another. None while that is not known."""
        if self.is_leader:
            return []
        holder = self._seen and self._seen.spec.holder_identity
        return [holder] if holder else None

    async def run(self, synced: asyncio.Event, stopping: asyncio.Event) -> None:
        """Stands for election until `stopping` is set, and sets it when another replica takes the Lease away."""
        await synced.wait()
        problem = ""
        while not stopping.is_set():
            try:
                await self._round(stopping)
                problem = ""
            except ApiError as error:
                self._seen = None  # Restart the expiry timer: the holder could not renew during an outage either.
                if str(error) != problem:
                    problem = str(error)
                    advice = " Give the picker's service account that right." if error.status == 403 else ""
                    log.error("Leader election is stuck: %s.%s", error, advice)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._round_s):
                    await stopping.wait()
        with suppress(ApiError):
            await self._release()

    async def _round(self, stopping: asyncio.Event) -> None:
        asked_at_s = time.monotonic()  # Taken before the call: the holder may renew while a slow answer is on its way.
        lease = await self._read()
        spec = lease.spec if lease else _LeaseSpec()
        if lease != self._seen:
            self._seen = lease
            self._unchanged_since_s = time.monotonic()
        if spec.holder_identity not in ("", self._identity):
            if self.is_leader:
                # Proxies keep their connections to a replica that is merely not ready. Stopping moves them.
                log.error("%s has taken the Lease %s, so this replica stops", spec.holder_identity, self._name)
                self.is_leader = False
                stopping.set()
                return
            if asked_at_s - self._unchanged_since_s < spec.lease_duration_seconds:
                return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if spec.holder_identity != self._identity:
            spec = _LeaseSpec(self._identity, acquire_time=now, lease_transitions=spec.lease_transitions + bool(lease))
        renewed = structs.replace(spec, renew_time=now, lease_duration_seconds=self._lease_duration_s)
        if await self._write(lease, renewed):
            if not self.is_leader:
                log.info("Leading, as %s", self._identity)
            self.is_leader = True
            if self._service:
                await _in_time(self._become_the_endpoint(self._service))

    async def _release(self) -> None:
        self.is_leader = False
        lease = await self._read()
        if lease and lease.spec.holder_identity == self._identity:
            await self._write(lease, structs.replace(lease.spec, holder_identity="", lease_duration_seconds=1))

    async def _read(self) -> _Lease | None:
        return await _in_time(self._api.get(LEASES, self._namespace, self._name))

    async def _write(self, lease: _Lease | None, spec: _LeaseSpec) -> bool:
        version = lease.metadata.resource_version if lease else None
        return await _in_time(self._api.swap(LEASES, self._namespace, self._name, {"spec": to_plain(spec)}, version))

    async def _become_the_endpoint(self, name: str) -> None:
        service = await self._api.get(SERVICES, self._namespace, name)
        if service is None:
            raise ApiError(f"there is no Service {name}, which --leader-service names")
        if service.spec.selector:
            raise ApiError(f"the Service {name} has a selector, so standbys get traffic too. Remove it")
        if any(isinstance(port.target_port, str) for port in service.spec.ports):
            raise ApiError(f"an EndpointSlice takes no port names. Give each `targetPort` of Service {name} a number")
        await self._api.apply(
            ENDPOINT_SLICES, self._namespace, name, _endpoint_slice(service, self._pod_ip, self._namespace)
        )


async def _in_time(call: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            return await call
    except TimeoutError:
        raise ApiError(f"no answer from the API server in {CALL_TIMEOUT_S:g} s") from None


def _endpoint_slice(service: Service, ip: str, namespace: str) -> dict[str, object]:
    name = service.metadata.name
    endpoint: dict[str, object] = {"addresses": [ip], "conditions": {"ready": True}}
    # GKE's load balancers take only an endpoint that names its pod and its node.
    if pod := os.environ.get("POD_NAME"):
        endpoint["targetRef"] = {
            "kind": "Pod",
            "namespace": namespace,
            "name": pod,
            "uid": os.environ.get("POD_UID", ""),
        }
    if node := os.environ.get("NODE_NAME"):
        endpoint["nodeName"] = node
    return {
        "apiVersion": ENDPOINT_SLICES.api_version,
        "kind": "EndpointSlice",
        "metadata": {
            "name": name,
            "labels": {SERVICE_LABEL: name, "endpointslice.kubernetes.io/managed-by": "inference-picker"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.metadata.uid}],
        },
        "addressType": "IPv6" if ":" in ip else "IPv4",
        "endpoints": [endpoint],
        "ports": [
            {"name": port.name, "port": port.target_port, "protocol": port.protocol, "appProtocol": port.app_protocol}
            for port in service.spec.ports
        ],
    }
