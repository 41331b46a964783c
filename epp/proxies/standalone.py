"""`epp render envoy`: one static file for an Envoy that the user runs beside `epp serve`.

Such an Envoy is never told of changes, so it connects to whatever addresses the picker names. All that it takes from
the configuration is the body limit, which protocol each endpoint speaks, the names of each pool's TLS files,
and the allowed origins.
"""

import re
from collections.abc import Sequence

from msgspec import structs

from epp.common.errors import ConfigError
from epp.config.model import BodyLimits, Config, PoolConfig
from epp.config.scrape import AppProtocol
from epp.dataplane.extproc.headers import DESTINATION, LB_NAMESPACE, POOL, SERVER_NAME, TLS_CLUSTER_SUFFIX
from epp.proxies import cors
from epp.proxies import envoy_config as envoy
from epp.proxies.envoy_config import Listener
from epp.proxies.messages import Json
from epp.proxies.upstream_tls import to_any_name
from routing.model.address import is_ip, join_address

_CLUSTERS: dict[AppProtocol, str] = {"http": "models-http", "kubernetes.io/h2c": "models-h2c"}


def bootstrap(listener: Listener, to_picker: Json, config: Config | None, protocol: AppProtocol | None) -> Json:
    limit = int((config.limits if config else BodyLimits()).max_body_bytes)
    usual = protocol or _unlisted_protocol(config)
    listed = _listed_protocols(config.pools if config else ())
    # The picker names a cluster only for TLS. If this file lacks it, the request fails and is not sent in the clear.
    routes = [envoy.forward(limit, {"headers": [{"name": POOL, "present_match": True}]}, cluster_header=POOL)]
    # A route for each address, since Envoy limits the size of a pattern.
    routes += [
        envoy.forward(limit, _first_choice_is(address), cluster=_CLUSTERS[spoken])
        for address, spoken in listed.items()
        if spoken != usual
    ]
    routes.append(envoy.forward(limit, cluster=_CLUSTERS[usual]))
    clusters = [envoy.original_dst_cluster(_CLUSTERS[spoken], spoken) for spoken in sorted({usual, *listed.values()})]
    clusters += [_tls_cluster(pool, protocol) for pool in (config.pools if config else ()) if pool.uses_tls]
    origins = cors.allowed_origins(config) if config else ()
    route_config = listener.route_config(routes, origins)
    public = listener.serving({"route_config": route_config}, original_dst=True)
    if listener.body_mode == "BUFFERED":
        public["per_connection_buffer_limit_bytes"] = limit
    return envoy.bootstrap(public, [to_picker, *clusters])


def _tls_cluster(pool: PoolConfig, protocol: AppProtocol | None) -> Json:
    if protocol and pool.inference_pool:  # Its own `appProtocol` will win over the file's.
        pool = structs.replace(pool, app_protocol=protocol)
    verifies = not pool.upstream.insecure_skip_verify
    named = {"auto_sni": True, "auto_san_validation": verifies, "override_auto_sni_header": SERVER_NAME}
    return envoy.original_dst_cluster(
        pool.envoy_cluster + TLS_CLUSTER_SUFFIX,
        pool.app_protocol,
        http={"upstream_http_protocol_options": named},
        transport_socket=to_any_name(pool.upstream, pool.app_protocol),
    )


def _listed_ips(pool: PoolConfig) -> list[str]:
    """Empty unless every endpoint is listed by its IP address."""
    parsed = pool.listed_urls
    return [join_address(url.host, url.port) for url in parsed] if all(is_ip(url.host) for url in parsed) else []


def _listed_protocols(pools: Sequence[PoolConfig]) -> dict[str, AppProtocol]:
    owners: dict[str, PoolConfig] = {}
    for pool in pools:
        for address in _listed_ips(pool):
            owner = owners.setdefault(address, pool)
            if owner.app_protocol != pool.app_protocol:
                raise ConfigError(
                    f"This Envoy has one `appProtocol` for each endpoint, and the pools {owner.name} and {pool.name} "
                    "share one but differ. Give them the same, or use `epp gateway`."
                )
    return {address: pool.app_protocol for address, pool in owners.items()}


def _first_choice_is(address: str) -> Json:
    value = {"string_match": {"safe_regex": {"regex": f"{re.escape(address)}(,.*)?"}}}
    return {"dynamic_metadata": [{"filter": LB_NAMESPACE, "path": [{"key": DESTINATION}], "value": value}]}


def _unlisted_protocol(config: Config | None) -> AppProtocol:
    if config is None:
        return "http"
    unlisted = [pool for pool in config.pools if not _listed_ips(pool)]
    if len({pool.app_protocol for pool in unlisted}) > 1:
        raise ConfigError(
            "This Envoy has one `appProtocol` for all endpoints that are not listed by IP address, and the pools "
            f"{', '.join(pool.name for pool in unlisted)} differ. List them, or use `epp gateway`."
        )
    return (unlisted or config.pools)[0].app_protocol
