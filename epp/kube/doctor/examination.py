"""What `epp doctor` looks for in a namespace. A check that cannot be made is reported, and the others go on."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from msgspec import structs

from epp.common.errors import ConfigError
from epp.config.model import PoolConfig
from epp.kube.access import TOKEN_CHECK_FIX
from epp.kube.annotation import annotated
from epp.kube.api import Api, ApiError, Fields, Kind, label_selector
from epp.kube.discovery import STALE_CRD, STALE_CRD_FIX
from epp.kube.doctor import pod_checks
from epp.kube.doctor.rights import (
    FOLLOW,
    TO_CHECK_TOKENS,
    Right,
    checks_tokens,
    keeps_to_its_sidecar,
    lacking,
    rights_needed,
)
from epp.kube.objects import (
    ALPHA_GROUP,
    ENDPOINT_SLICES,
    OBJECTIVES,
    PODS,
    POOLS,
    REWRITES,
    SERVICE_LABEL,
    SERVICES,
    InferencePool,
    Object,
    PodWithSpec,
    Service,
)

PROBED_ENDPOINTS = 64
PROBED_PICKERS = 5
NAMES_SHOWN = 5

T = TypeVar("T")


class _CacheStatus(Fields, frozen=True):
    node_status: dict[str, str] = {}


class _ModelCache(Object, frozen=True):
    status: _CacheStatus = _CacheStatus()


_WHOLE_PODS = Kind("v1", "pods", PodWithSpec)
_ALPHA_POOLS = Kind(f"{ALPHA_GROUP}/v1alpha2", "inferencepools", Object)
_MODEL_CACHES = Kind("serving.kserve.io/v1alpha1", "localmodelnamespacecaches", _ModelCache)


@dataclass(frozen=True, slots=True)
class Finding:
    what: str
    fix: str
    is_problem: bool = True  # False for a check that could not be made.


class Examination:
    def __init__(self, api: Api, namespace: str, account: str | None, configured: Sequence[PoolConfig] = ()) -> None:
        self._api = api
        self._namespace = namespace
        self._account = account
        self._configured = {pool.inference_pool: pool for pool in configured}
        self._findings: list[Finding] = []

    async def run(self, pool_name: str | None) -> list[Finding]:
        named = {"fieldSelector": f"metadata.name={pool_name}"} if pool_name else {}
        try:
            pools = await self._list(POOLS, **named)
        except ApiError as error:
            fix = " In the picker's own pod, give --pool-name." if error.status == 403 else ""
            raise ConfigError(f"Cannot list InferencePools: {error}.{fix}") from None
        with self._checking("the CRD"):
            await self._check_crd()
        with self._checking(f"pools of the group {ALPHA_GROUP}"):
            current = {pool.metadata.name for pool in pools}
            for name in sorted({pool.metadata.name for pool in await self._list(_ALPHA_POOLS, **named)} - current):
                self._problem(
                    f"Pool {name} is in the group {ALPHA_GROUP}, which v1.5.0 dropped and the picker does not read.",
                    f"Create it again as {POOLS.api_version}, with `selector.matchLabels`, `targetPorts` and "
                    "`endpointPickerRef`, and change the group in its HTTPRoute.",
                )
        if not pools:
            self._problem(
                f"There is no InferencePool{f' {pool_name}' if pool_name else ''} in the namespace {self._namespace}.",
                "Create one, or check --namespace and --pool-name.",
            )
        for pool in pools:
            await self._check_pool(pool)
        with self._checking("KServe's model caches"):
            await self._check_model_caches()
        return self._findings

    async def _check_crd(self) -> None:
        """Reads the OpenAPI document, since that needs no rights and reading the CRD does."""
        try:
            document = await self._api.read(f"/openapi/v3/apis/{POOLS.api_version}", dict[str, Any])
        except ApiError as error:
            if error.status != 404:
                raise
            document = {}
        schema = document.get("components", {}).get("schemas", {}).get("io.k8s.networking.inference.v1.InferencePool")
        if schema is None:
            self._problem(f"The CRD {POOLS} is not installed.", STALE_CRD_FIX)
        elif "appProtocol" not in schema.get("properties", {}).get("spec", {}).get("properties", {}):
            self._problem(STALE_CRD, STALE_CRD_FIX)

    async def _check_pool(self, pool: InferencePool) -> None:
        name = pool.metadata.name
        config = self._configured.get(name) or PoolConfig(name, inference_pool=name)
        config = structs.replace(config, app_protocol=pool.spec.app_protocol or "http")
        try:
            config = annotated(config, pool.metadata.annotations.settings)
        except ConfigError as cause:
            self._problem(f"The picker ignores the {cause}", f"Correct it with `kubectl edit inferencepool {name}`.")
        with self._checking(f"the pods of pool {name}"):
            await self._check_model_servers(pool, config)
        pickers = []
        with self._checking(f"the picker of pool {name}"):
            pickers = await self._check_picker(pool)
        with self._checking(f"the rights of pool {name}'s picker"):
            command_lines = {pod.spec.service_account_name: pod.command_lines for pod in pickers}
            accounts = [self._account] if self._account else sorted(command_lines)
            if not accounts:
                what = f"the rights of pool {name}'s picker, since none of its pods was found."
                self._not_checked(what, "Give --service-account.")
            for account in accounts:
                await self._check_rights(pool, config, account, command_lines.get(account, ""))

    async def _check_model_servers(self, pool: InferencePool, config: PoolConfig) -> None:
        name = pool.metadata.name
        selector = label_selector(pool.spec.selector.match_labels)
        pods = await self._list(PODS, labelSelector=selector)
        endpoints = [(pod.metadata.name, spec.address) for pod in pods for spec in pod.endpoints(pool.ports)]
        if not pods:
            self._problem(
                f"The selector of pool {name}, {selector}, matches no pod.",
                "Unless the model is scaled to zero, compare it with `kubectl get pods --show-labels`.",
            )
        elif not endpoints:
            self._problem(
                f"No pod of pool {name} is Ready with an active port: {_some([pod.metadata.name for pod in pods])}.",
                "See `kubectl describe pod`, and the annotation llm-d.ai/active-ports.",
            )
        probed = endpoints[:PROBED_ENDPOINTS]
        troubles = await asyncio.gather(*(pod_checks.check_model_server(config, address) for _, address in probed))
        self._report(f"Pool {name}", zip((pod for pod, _ in probed), troubles, strict=True))
        if len(endpoints) > len(probed):
            what = f"{len(endpoints) - len(probed)} endpoints of pool {name}, past the first {len(probed)}."
            self._not_checked(what, "`epp status` shows how each is scraped.")

    async def _check_picker(self, pool: InferencePool) -> list[PodWithSpec]:
        """Follows `endpointPickerRef` to its pods, and returns them."""
        reference = pool.spec.endpoint_picker_ref
        subject = f"The endpointPickerRef of pool {pool.metadata.name}"
        fix = "Give it the name and the port of the picker's Service."
        if reference is None or reference.kind != "Service":
            self._problem(f"{subject} names no Service, so no gateway will call the picker.", fix)
            return []
        service = await self._api.get(SERVICES, self._namespace, reference.name)
        if service is None or service.spec.type == "ExternalName":
            why = "is an ExternalName, and gateways refuse those" if service else "does not exist"
            self._problem(f"{subject} names the Service {reference.name}, which {why}.", fix)
            return []
        pods = await self._pods_behind(service)
        if pods and all(keeps_to_its_sidecar(pod.command_lines) for pod in pods):
            return pods  # No Gateway calls it. The pool has a reference only because older CRDs require one.
        ports = {port.port: port for port in service.spec.ports if port.protocol == "TCP"}
        number = reference.port.number if reference.port else 0
        if number not in ports:
            known = ", ".join(map(str, ports)) or "none"
            self._problem(f"{subject} names port {number}, but the TCP ports of its Service are: {known}.", fix)
        elif not (ready := [pod for pod in pods if pod.is_serving][:PROBED_PICKERS]):
            self._problem(
                f"{subject} names the Service {reference.name}, which has no Ready pod behind it.",
                "Check the Service's selector, and read the picker's log.",
            )
        else:
            target = ports[number].target_port
            troubles = [(pod.metadata.name, await pod_checks.check_picker(pod, target)) for pod in ready]
            self._report(f"Service {reference.name}", troubles)
        return pods

    async def _pods_behind(self, service: Service) -> list[PodWithSpec]:
        if service.spec.selector:
            return await self._list(_WHOLE_PODS, labelSelector=label_selector(service.spec.selector))
        slices = await self._list(ENDPOINT_SLICES, labelSelector=f"{SERVICE_LABEL}={service.metadata.name}")
        ips = {ip for found in slices for endpoint in found.endpoints or () for ip in endpoint.addresses}
        return [pod for ip in sorted(ips) for pod in await self._list(_WHOLE_PODS, fieldSelector=f"status.podIP={ip}")]

    async def _check_rights(self, pool: InferencePool, config: PoolConfig, account: str, flags: str) -> None:
        """`flags` is empty if no pod runs as the account."""
        name = pool.metadata.name
        lacked = partial(lacking, self._api, self._namespace, account)
        needed = rights_needed(self._namespace, pool, config, flags)
        for kind in OBJECTIVES + REWRITES:
            with self._checking(f"whether pool {name} has {kind}"):
                if any(rule.applies_to(name) for rule in await self._list(kind)):
                    needed.append(Right(kind, FOLLOW))
        if flags and checks_tokens(flags) and await lacked(TO_CHECK_TOKENS):
            self._problem(
                f"The service account {account} may not check tokens, so metrics are closed.", TOKEN_CHECK_FIX
            )
        for right in await lacked(needed):
            verbs = " or ".join(right.verbs)
            self._problem(
                f"The service account {account} may not {verbs} {right.kind}, which pool {name} needs.",
                f"Add to its Role: {right.as_rule}",
            )

    async def _check_model_caches(self) -> None:
        for cache in await self._list(_MODEL_CACHES):
            states = sorted(cache.status.node_status.items())
            if nodes := [f"{node} ({state or 'no status'})" for node, state in states if state != "NodeDownloaded"]:
                self._problem(
                    f"The model of LocalModelNamespaceCache {cache.metadata.name} is not yet on {_some(nodes)}.",
                    "Pods will be slow to start there. Wait for the download or, after an error, read its Job's log.",
                )

    async def _list(self, kind: Kind[T], **query: str) -> list[T]:
        """A kind that is not installed has no objects."""
        try:
            objects, _ = await self._api.list(kind, self._namespace, **query)
            return objects
        except ApiError as error:
            if error.status == 404:
                return []
            raise

    def _problem(self, what: str, fix: str) -> None:
        self._findings.append(Finding(what, fix))

    def _not_checked(self, what: str, fix: str) -> None:
        self._findings.append(Finding(what, fix, is_problem=False))

    def _report(self, subject: str, troubles: Iterable[tuple[str, pod_checks.Trouble | None]]) -> None:
        """One finding for all the pods that have the same trouble."""
        alike: defaultdict[pod_checks.Trouble, list[str]] = defaultdict(list)
        for pod, trouble in troubles:
            if trouble and pod not in alike[trouble]:
                alike[trouble].append(pod)
        for trouble, pods in alike.items():
            report = self._not_checked if trouble == pod_checks.UNREACHABLE else self._problem
            report(f"{subject}, pod {_some(pods)}: {trouble.what}.", trouble.fix)

    @contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            fix = "Run `epp doctor` as a user who has that right." if error.status == 403 else "Try again."
            self._not_checked(f"{what}: {error}.", fix)


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {len(names) - NAMES_SHOWN} more" if names[NAMES_SHOWN:] else "")
