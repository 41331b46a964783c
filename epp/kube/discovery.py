"""One pool on Kubernetes: mirrors the objects that describe it, and makes a listing whenever they change."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from epp.common.problems import ProblemLatch
from epp.config.model import PoolConfig
from epp.discovery.fleet import Listing
from epp.kube.annotation import Annotation
from epp.kube.api import Api, Kind, label_selector
from epp.kube.mirror import DEFAULT_INTERVALS, Intervals, Mirror, T
from epp.kube.objects import OBJECTIVES, OME_SERVICES, PODS, POOLS, REWRITES, OmeService, Pod, PoolRule
from epp.kube.overrides import KubeOverrides
from routing.config.pool import ModelRewrite
from routing.config.schema import from_plain
from routing.model.endpoint import EndpointSpec

GATHER_CHANGES_S = 0.05  # Between listings, so that a burst of pod events makes one.
OME_SERVICE_LABEL = "ome.io/inferenceservice"
STALE_CRD = "The InferencePool CRD is older than v1.4.0: it drops `appProtocol`, so gateways use HTTP/1.1."
STALE_CRD_FIX = "Apply the CRDs of Gateway API Inference Extension v1.4.0 or later, then apply the pool again."

log = logging.getLogger(__name__)


class Discovery:
    def __init__(
        self, api: Api, config: PoolConfig, annotation: Annotation, intervals: Intervals = DEFAULT_INTERVALS
    ) -> None:
        self._api = api
        self._intervals = intervals
        self._namespace = config.namespace or api.default_namespace
        self._pod_selector = config.pods
        self._pool_name = config.inference_pool
        self._annotation = annotation
        self._annotation_text: str | None = None  # Still applies after the InferencePool is deleted.
        self._changed = asyncio.Event()
        self._mirrors: dict[Kind[Any], Mirror[Any]] = {}
        self._warnings: set[str] = set()  # Of the last listing.
        self._problems = ProblemLatch()
        self._has_served = False

    def seconds_since_sync(self) -> float:
        essential = [mirror.synced_at_s for kind, mirror in self._mirrors.items() if kind in (PODS, POOLS)]
        return time.monotonic() - min(essential, default=time.monotonic())

    async def listings(self) -> AsyncIterator[Listing]:
        try:
            while True:
                self._changed.clear()
                self._warnings.clear()
                if listing := self._listing():
                    self._has_served = True
                    yield listing
                for warning in self._problems.update(*sorted(self._warnings)):
                    log.warning("%s", warning)
                await asyncio.sleep(GATHER_CHANGES_S)
                await self._changed.wait()
        finally:
            for mirror in self._mirrors.values():
                mirror.task.cancel()

    def _listing(self) -> Listing | None:
        """None while something is being listed for the first time."""
        basics = KubeOverrides(self._namespace, self._annotation, self._annotation_text)
        if selected := self._pod_selector:
            pods = self._follow(PODS, labelSelector=selected.selector)
            return None if pods is None else Listing(_endpoints(pods, selected.ports), basics)
        name = str(self._pool_name)
        pools = self._follow(POOLS, fieldSelector=f"metadata.name={name}")
        if pools is None:
            return None
        if not pools:
            self._stop_following(PODS)
            self._warnings.add(f"There is no InferencePool {self._namespace}/{name}. `epp doctor` may tell why.")
            return Listing((), basics) if self._has_served else None
        pool = pools[0]
        labels = pool.spec.selector.match_labels
        pods = self._follow(PODS, labelSelector=label_selector(labels))
        # A listing waits for only one attempt at each optional kind, so that attempt is made once the API server is up.
        objectives = self._rules(OBJECTIVES, name)
        rewrites = self._rules(REWRITES, name)
        ome_services = self._ome_services(labels)
        if pods is None or objectives is None or rewrites is None or ome_services is None:
            return None
        if pool.spec.app_protocol is None:
            self._warnings.add(f"{STALE_CRD} {STALE_CRD_FIX}")
        self._annotation_text = pool.metadata.annotations.settings
        overrides = KubeOverrides(
            self._namespace,
            self._annotation,
            self._annotation_text,
            pool.spec.app_protocol,
            objectives={rule.metadata.name: rule.spec.priority for rule in objectives},
            model_rewrites=tuple(self._model_rewrites(rewrites)),
            ome_weights=_ome_weights(ome_services[0], labels.get("component", "engine")) if ome_services else {},
        )
        return Listing(_endpoints(pods, pool.ports), overrides)

    def _follow(self, kind: Kind[T], **query: str) -> list[T] | None:
        mirror = self._mirrors.get(kind)
        if mirror is None or mirror.query != query:
            self._stop_following(kind)
            optional = kind not in (PODS, POOLS)
            mirror = self._mirrors[kind] = Mirror(
                self._api, kind, self._namespace, self._changed.set, optional, self._intervals, **query
            )
        if mirror.task.done():
            mirror.task.result()  # A fault of ours must stop the picker, not leave it with a frozen copy.
        return list(mirror.objects.values()) if mirror.loaded else None

    def _stop_following(self, kind: Kind[T]) -> None:
        if mirror := self._mirrors.pop(kind, None):
            mirror.task.cancel()

    def _rules(self, kinds: list[Kind[PoolRule]], pool: str) -> list[PoolRule] | None:
        groups = [self._follow(kind) for kind in kinds]
        if None in groups:
            return None
        rules = {rule.metadata.name: rule for group in groups for rule in group or () if rule.applies_to(pool)}
        return sorted(rules.values(), key=lambda rule: (rule.metadata.creation_timestamp, rule.metadata.name))

    def _ome_services(self, labels: dict[str, str]) -> list[OmeService] | None:
        if OME_SERVICE_LABEL in labels:
            return self._follow(OME_SERVICES, fieldSelector=f"metadata.name={labels[OME_SERVICE_LABEL]}")
        self._stop_following(OME_SERVICES)
        return []

    def _model_rewrites(self, rewrites: list[PoolRule]) -> list[ModelRewrite]:
        rules = []
        for rewrite in rewrites:
            for rule in rewrite.spec.rules:
                targets = rule.get("targets", [])
                # The CRD lets some targets go without a weight. The Go EPP never draws those.
                if any("weight" in target for target in targets):
                    targets = [{"weight": 0} | target for target in targets]
                try:
                    rules.append(from_plain(rule | {"name": rewrite.metadata.name, "targets": targets}, ModelRewrite))
                except msgspec.ValidationError as cause:
                    self._warnings.add(f"Skipping a rule of InferenceModelRewrite {rewrite.metadata.name}: {cause}.")
        return rules


def _endpoints(pods: list[Pod], ports: tuple[int, ...]) -> tuple[EndpointSpec, ...]:
    return tuple(endpoint for pod in pods for endpoint in pod.endpoints(ports))


def _ome_weights(service: OmeService, component: str) -> dict[str, float]:
    """OME names a revision `<service>-<component>-rev-<hash>`, and shortens a long name at its start."""
    status = service.status.components.get(component)
    return {
        target.revision_name.rpartition("-rev-")[2]: target.percent
        for target in (status.traffic if status else ())
        if target.percent > 0 and "-rev-" in target.revision_name
    }
