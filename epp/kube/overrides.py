"""What Kubernetes objects add to a pool's configuration."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import structs

from epp.config.model import PoolConfig
from epp.config.scrape import AppProtocol
from epp.kube.annotation import Annotation
from routing.config.pool import ModelRewrite, Objective, Split

OME_REVISION_LABEL = "ome.io/revision-hash"


@dataclass(frozen=True, slots=True)
class KubeOverrides:
    namespace: str
    annotation: Annotation
    annotation_text: str | None = None
    app_protocol: AppProtocol | None = None
    objectives: Mapping[str, int] = field(default_factory=dict)
    model_rewrites: tuple[ModelRewrite, ...] = ()
    ome_weights: Mapping[str, float] = field(default_factory=dict)  # By revision. They replace our own rollout.

    @property
    def has_unread_settings(self) -> bool:
        return self.annotation.has_unread_settings

    def apply(self, pool: PoolConfig) -> PoolConfig:
        pool = structs.replace(
            self.annotation.apply(pool, self.annotation_text),
            namespace=self.namespace,
            app_protocol=self.app_protocol or pool.app_protocol,
            objectives={**pool.objectives, **self._objectives_over(pool)},
            model_rewrites=(*self.model_rewrites, *pool.model_rewrites),
        )
        if not self.ome_weights:
            return pool
        key = pool.traffic.split.key if pool.traffic.split else None
        traffic = structs.replace(pool.traffic, split=Split(OME_REVISION_LABEL, dict(self.ome_weights), key))
        return structs.replace(pool, traffic=traffic, rollout=None)

    def _objectives_over(self, pool: PoolConfig) -> dict[str, int | Objective]:
        """An InferenceObjective has only a priority, so a class keeps the times that the configuration gives it."""
        merged: dict[str, int | Objective] = {}
        for name, priority in self.objectives.items():
            written = pool.objectives.get(name)
            merged[name] = structs.replace(written, priority=priority) if isinstance(written, Objective) else priority
        return merged
