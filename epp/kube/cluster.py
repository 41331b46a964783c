"""All that the picker wants of Kubernetes, over one client. Imported only when a pool is there."""

import os
from collections import defaultdict
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from epp.config.loading import DEFAULT_POOL
from epp.config.model import Config, PoolConfig
from epp.discovery.fleet import Listing
from epp.kube.access import MetricsGuard
from epp.kube.annotation import Annotation
from epp.kube.api import Api
from epp.kube.config_map_store import ConfigMapStore
from epp.kube.discovery import Discovery
from epp.kube.election import Election


class Cluster:
    def __init__(self) -> None:
        self.api = Api()
        self.may_read_metrics = MetricsGuard(self.api).status_for
        self._discoveries: WeakValueDictionary[str, Discovery] = WeakValueDictionary()
        # By namespace and InferencePool, so that the last good one outlives the renaming of a pool.
        self._annotations: defaultdict[tuple[str, str | None], Annotation] = defaultdict(Annotation)

    def watch_pool(self, pool: PoolConfig) -> AsyncIterator[Listing]:
        annotation = self._annotations[pool.namespace or self.api.default_namespace, pool.inference_pool]
        discovery = self._discoveries[pool.name] = Discovery(self.api, pool, annotation)
        return discovery.listings()

    def seconds_since_sync(self) -> dict[str, float]:
        return {pool: discovery.seconds_since_sync() for pool, discovery in self._discoveries.items()}

    def rollout_store(self, pool: PoolConfig) -> ConfigMapStore:
        return ConfigMapStore(self.api, *self._place_of(pool))

    def election(self, config: Config, service: str | None) -> Election:
        return Election(self.api, *self._own_place(config), service)

    def drain_store(self, config: Config) -> ConfigMapStore:
        return ConfigMapStore(self.api, *self._own_place(config), "drain")

    def _own_place(self, config: Config) -> tuple[str, str]:
        return self._place_of(next(pool for pool in config.pools if pool.on_kubernetes))

    def _place_of(self, pool: PoolConfig) -> tuple[str, str]:
        """The namespace of the objects that the picker keeps for a pool, and the name that it makes theirs from."""
        name = pool.inference_pool or pool.name.lower().replace("_", "-")
        if pool.pods and pool.name == DEFAULT_POOL and (pod := os.environ.get("POD_NAME")):
            name = pod.rsplit("-", 2)[0]  # The Deployment's, as in the Go EPP: flags give such a pool no name.
        return pool.namespace or self.api.default_namespace, name
