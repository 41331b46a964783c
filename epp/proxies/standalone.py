"""`epp render envoy`: one static file for an Envoy that the user runs beside `epp serve`.

Such an Envoy is never told of changes. Endpoints that are listed now get a cluster for each pool, with retries.
Any other address that the picker names is connected to directly.
"""

import re

from epp.common.errors import ConfigError
from epp.config.model import BodyLimits, Config, PoolConfig, listed_endpoints, parse_endpoint
from epp.config.scrape import AppProtocol
from epp.dataplane.extproc.headers import DESTINATION, LB_NAMESPACE
from epp.proxies import envoy_config as envoy
from epp.proxies.envoy_config import Json, Listener
from routing.model.address import is_ip, join_address

_UNLISTED = "unlisted"


def bootstrap(listener: Listener, to_picker: Json, config: Config | None, protocol: AppProtocol | None) -> Json:
    limit = int((config.limits if config else BodyLimits()).max_body_bytes)
    routes, clusters = [], [to_picker]
    listed = [(pool, _listed_ips(pool)) for pool in (config.pools if config else ())]
    for pool, addresses in listed:
        if addresses:
            name = f"pool-{pool.name}"
            members = envoy.load_assignment(name, _with_neighbours(pool, set(addresses), listed))
            clusters.append(envoy.pool_cluster(name, pool.app_protocol, load_assignment=members))
            # A route for each address, since Envoy limits the size of a pattern.
            routes += [envoy.forward(limit, _first_choice_is(address), cluster=name) for address in addresses]
    direct = {"metadata_key": envoy.metadata_key(DESTINATION)}
    protocol = protocol or _unlisted_protocol(config)
    clusters.append(
        envoy.cluster(
            _UNLISTED, protocol, type="ORIGINAL_DST", lb_policy="CLUSTER_PROVIDED", original_dst_lb_config=direct
        )
    )
    routes.append(envoy.forward(limit, cluster=_UNLISTED))
    return envoy.bootstrap(listener.serving(routes, limit), clusters)


def _listed_ips(pool: PoolConfig) -> list[str]:
    """Empty unless every endpoint is listed by its IP address."""
    parsed = [parse_endpoint(endpoint.address) for endpoint in listed_endpoints(pool.endpoints or ())]
    return [join_address(host, port) for host, port in parsed] if all(is_ip(host) for host, _ in parsed) else []


def _with_neighbours(pool: PoolConfig, own: set[str], listed: list[tuple[PoolConfig, list[str]]]) -> list[str]:
    """A route knows only the first choice. Where pools share it, its cluster must hold the fallbacks of each."""
    neighbours = [(other, addresses) for other, addresses in listed if own.intersection(addresses)]
    for other, _ in neighbours:
        if other.app_protocol != pool.app_protocol:
            raise ConfigError(
                f"This Envoy has one `appProtocol` for each endpoint, and the pools {pool.name} and {other.name} share "
                "one but differ. Give them the same, or use `epp gateway`."
            )
    return sorted({address for _, addresses in neighbours for address in addresses})


def _first_choice_is(address: str) -> Json:
    value = {"string_match": {"safe_regex": {"regex": f"{re.escape(address)}(,.*)?"}}}
    return {"dynamic_metadata": [{"filter": LB_NAMESPACE, "path": [{"key": DESTINATION}], "value": value}]}


def _unlisted_protocol(config: Config | None) -> AppProtocol:
    if config is None:
        return "http"
    unlisted = [pool for pool in config.pools if not _listed_ips(pool)]
    if unlisted and config.fallbacks:
        raise ConfigError(
            f"This Envoy cannot try `fallbacks` in pool {unlisted[0].name}, whose endpoints are not listed by IP "
            "address. Remove `fallbacks`, or use `epp gateway`."
        )
    if len({pool.app_protocol for pool in unlisted}) > 1:
        raise ConfigError(
            "This Envoy has one `appProtocol` for all endpoints that are not listed by IP address, and the pools "
            f"{', '.join(pool.name for pool in unlisted)} differ. List them, or use `epp gateway`."
        )
    return (unlisted or config.pools)[0].app_protocol
