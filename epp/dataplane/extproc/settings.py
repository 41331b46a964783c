"""The few settings that exchanges read. A reload changes them for open exchanges too."""

from collections.abc import Collection

from epp.config.model import Config, PoolConfig
from epp.dataplane.extproc.headers import TENANT
from epp.dataplane.extproc.upstreams import Upstreams

OWN_ENVOY_FALLBACKS = 2  # Other proxies may take only one address.


class ExchangeSettings:
    def __init__(
        self, config: Config, gateway: bool = False, envoy_token: str | None = None, allow_origins: Collection[str] = ()
    ) -> None:
        self._flags_origins = allow_origins
        self.gateway = gateway  # The proxy is our own Envoy, which is also told the pool's cluster and the model.
        self.envoy_clusters: dict[str, str] = {}  # By pool.
        self.salts_cache: dict[str, bool] = {}  # By pool.
        self.primary_ports: dict[str, int | None] = {}  # By pool.
        self.upstreams = Upstreams(envoy_token)
        self._stream_usage: dict[str, bool | None] = {}  # By pool.
        self.configure(config, config.pools)

    def configure(self, config: Config, pools: Collection[PoolConfig]) -> None:
        """`pools` are those that serve, with what their sources add to the configuration."""
        self._fallbacks = config.fallbacks
        self.reveal_endpoint = config.reveal_endpoint
        self.ignore_subset_hint = config.ignore_subset_hint
        self.origins = config.cors.origins.union(self._flags_origins)
        self.conformance = config.conformance
        self.tenant_headers = (*TENANT, *(name.lower() for name in config.tenant_headers))
        # A removed pool keeps its entry: a request that it took may not be forwarded yet.
        self.envoy_clusters |= {pool.name: pool.envoy_cluster for pool in pools}
        self.salts_cache |= {pool.name: pool.cache_salt for pool in pools}
        self.primary_ports |= {pool.name: pool.primary_port for pool in pools}
        self._stream_usage |= {pool.name: pool.stream_usage for pool in pools}
        self._has_tenants = bool(config.tenants)

    def wants_usage(self, pool: str, has_key: bool) -> bool:
        chosen = self._stream_usage.get(pool)
        return has_key or self._has_tenants if chosen is None else chosen

    def fallbacks_for(self, is_own_envoy: bool) -> int:
        if self._fallbacks is not None:
            return self._fallbacks
        return OWN_ENVOY_FALLBACKS if is_own_envoy else 0
