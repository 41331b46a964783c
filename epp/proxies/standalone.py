"""`epp render envoy`: one static file for an Envoy that the user runs beside `epp serve`.

Such an Envoy is never told of changes, so it connects to whatever addresses the picker names. All that it takes from
the configuration is the body limit, and which protocol each endpoint speaks.
"""

import re
from collections.abc import Sequence

from epp.common.errors import ConfigError
from epp.config.model import BodyLimits, Config, PoolConfig, listed_endpoints, parse_endpoint
from epp.config.scrape import AppProtocol
from epp.dataplane.extproc.headers import DESTINATION, LB_NAMESPACE
from epp.proxies import envoy_config as envoy
from epp.proxies.envoy_config import Listener
from epp.proxies.messages import Json
from routing.model.address import is_ip, join_address

_CLUSTERS: dict[AppProtocol, str] = {"http": "models-http", "kubernetes.io/h2c": "models-h2c"}


def bootstrap(listener: Listener, to_picker: Json, config: Config | None, protocol: AppProtocol | None) -> Json:
    limit = int((config.limits if config else BodyLimits()).max_body_bytes)
    usual = protocol or _unlisted_protocol(config)
    listed = _listed_protocols(config.pools if config else ())
    # A route for each address, since Envoy limits the size of a pattern.
    routes = [
        envoy.forward(limit, _first_choice_is(address), cluster=_CLUSTERS[spoken])
        for address, spoken in listed.items()
        if spoken != usual
    ]
    routes.append(envoy.forward(limit, cluster=_CLUSTERS[usual]))
    clusters = [envoy.original_dst_cluster(_CLUSTERS[spoken], spoken) for spoken in sorted({usual, *listed.values()})]
    public = listener.serving({"route_config": listener.route_config(routes)}, original_dst=True)
    if listener.body_mode == "BUFFERED":
        public["per_connection_buffer_limit_bytes"] = limit
    return envoy.bootstrap(public, [to_picker, *clusters])


def _listed_ips(pool: PoolConfig) -> list[str]:
    """Empty unless every endpoint is listed by its IP address."""
    parsed = [parse_endpoint(endpoint.address) for endpoint in listed_endpoints(pool.endpoints or ())]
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
