"""The one configuration model. Flags, the Go EPP's files and Kubernetes objects are all translated to it."""

import ipaddress
import re
from collections import Counter
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta

from epp.config.capture import DataCapture
from epp.config.cors import Cors
from epp.config.policies import find_policy
from epp.config.scrape import AppProtocol, KvEvents, Port, Scrape
from epp.config.store import Store
from epp.config.upstream import Upstream
from routing.config.pool import PoolSettings, Tenant
from routing.config.pool_links import check_links
from routing.config.schema import HeaderName, Name, Quantity, Settings
from routing.model.address import REMEMBERED_ADDRESSES, BaseUrl, join_address, split_address

DEFAULT_PORTS = {"http": 80, "https": 443}
_BASE_PATH = re.compile(r"(/(?!\.\.?(/|$))([\w.~:=+@,-]|%[0-9A-Fa-f]{2})+)*", re.ASCII)
_NUMBERS = re.compile(r"(([0-9]*|0x[0-9a-f]*)\.)*([0-9]*|0x[0-9a-f]*)")
_API_PATH = re.compile(r"/(chat/completions|completions|embeddings|responses|messages|v1/models)$")


@lru_cache(maxsize=REMEMBERED_ADDRESSES)
def parse_endpoint(written: str) -> BaseUrl:
    """Takes an address, or the base URL that a client would be given."""
    scheme, separator, rest = written.strip().rpartition("://")
    scheme = scheme.lower()
    address, slash, path = rest.partition("/")
    path = (slash + path).rstrip("/")
    if "@" in address or "?" in written:  # It is not quoted, since either may hold a secret.
        raise ValueError("an endpoint's address takes no user, password or query. A key goes in `upstream.apiKeyFile`")
    if separator and scheme not in DEFAULT_PORTS:
        raise ValueError(f"{written!r} uses {scheme or 'no scheme'}, but model servers are reached over HTTP or HTTPS")
    if not _BASE_PATH.fullmatch(path):
        raise ValueError(f"{written!r} has a path with an empty part, `..`, or a character that must be escaped")
    if _API_PATH.search(path):
        raise ValueError(f"{written!r} has the path of one API. Give the base URL, which usually ends in /v1")
    if scheme and ":" not in address.rpartition("]")[2]:
        address = f"{address}:{DEFAULT_PORTS[scheme]}"
    host, port = split_address(join_address(*split_address(address)))
    # The system's resolver would take 10.0.1 and 0xa.1 for 10.0.0.1, and 10.0.0.010 for 10.0.0.8.
    if _NUMBERS.fullmatch(host):
        try:
            ipaddress.IPv4Address(host)
        except ValueError:
            raise ValueError(f"{written!r} is not an address: IPv4 is four numbers to 255, no leading zeros") from None
    return BaseUrl(scheme, host, port, path)


class EndpointConfig(Settings, frozen=True):
    address: str
    labels: dict[str, str] = {}
    name: str = ""

    def __post_init__(self) -> None:
        parse_endpoint(self.address)


def listed_endpoints(written: tuple[str | EndpointConfig, ...]) -> list[EndpointConfig]:
    endpoints = [EndpointConfig(entry) if isinstance(entry, str) else entry for entry in written]
    urls = [parse_endpoint(endpoint.address) for endpoint in endpoints]
    advice = "keep one, or give each base path a pool of its own" if len({url.path for url in urls}) > 1 else "keep one"
    _refuse_repeats("endpoint", [join_address(url.host, url.port) for url in urls], advice)
    return endpoints


class PodSelector(Settings, frozen=True):
    """Pods by label, with no InferencePool object."""

    selector: Name
    ports: Annotated[tuple[Port, ...], Meta(min_length=1, max_length=8)]


# The fields of PoolConfig that name a source of endpoints, and their keys. discovery/sources.py has a source for each.
SOURCE_KEYS = {
    "endpoints": "endpoints",
    "endpoints_file": "endpointsFile",
    "inference_pool": "inferencePool",
    "pods": "pods",
}


class PoolConfig(PoolSettings, frozen=True):
    endpoints: tuple[str | EndpointConfig, ...] | None = None
    endpoints_file: Name | None = None
    inference_pool: Name | None = None
    pods: PodSelector | None = None
    namespace: Name | None = None
    app_protocol: AppProtocol = "http"
    upstream: Upstream = Upstream()
    metrics: Scrape = Scrape()
    data_parallel: bool = True  # Each rank that a port's metrics show is an endpoint.
    kv_events: KvEvents = KvEvents()
    # Requests go to this port of the chosen host, where llm-d's sidecar passes them on to the chosen port.
    primary_port: Port | None = None
    cache_salt: bool = True  # With API keys. False is for servers that refuse a field they do not know.
    stream_usage: bool | None = None  # Ask for the usage of streams. Absent: where there are API keys or tenants.

    def __post_init__(self) -> None:
        super().__post_init__()
        find_policy(self.traffic.algorithm)
        if sum(getattr(self, field) is not None for field in SOURCE_KEYS) != 1:
            *others, last = (f"`{key}`" for key in SOURCE_KEYS.values())
            raise ValueError(f"give exactly one of {', '.join(others)} and {last}")
        schemes = {url.scheme or self.upstream.scheme for url in self.listed_urls}
        if self.on_kubernetes:
            schemes.add(self.upstream.scheme)
        if self.upstream.sets_tls and schemes == {"http"}:
            raise ValueError("`upstream` has TLS settings, but no endpoint is `https://`. Add `upstream.scheme: https`")
        if self.primary_port and (self.upstream != Upstream() or "https" in schemes):
            raise ValueError("`primaryPort` is for a sidecar that needs no TLS and no key: remove it or those")
        counted = self.queue.saturation.concurrent_requests or self.queue.saturation.concurrent_tokens
        if self.queue.flow_control and not self.metrics.enabled and not counted:
            raise ValueError(
                "`flowControl` would never hold: turn `metrics` on, or set `saturation.concurrentRequests`"
            )

    @property
    def source(self) -> tuple[object, ...]:
        """Where the endpoints and their credentials come from. While this stays equal, the source runs on."""
        return (self.namespace, self.upstream, *(getattr(self, field) for field in SOURCE_KEYS))

    @property
    def envoy_cluster(self) -> str:
        """The gateway has one for each protocol, so that a pool can change its protocol and endpoints in one step."""
        return f"{self.name}-{self.app_protocol.rpartition('/')[2]}"

    @property
    def listed_urls(self) -> list[BaseUrl]:
        return [parse_endpoint(endpoint.address) for endpoint in listed_endpoints(self.endpoints or ())]

    @property
    def uses_tls(self) -> bool:
        """As far as the configuration shows. An `endpointsFile` may list `https` too."""
        return self.upstream.sets_tls or any(url.scheme == "https" for url in self.listed_urls)

    @property
    def on_kubernetes(self) -> bool:
        return bool(self.inference_pool or self.pods)


class BodyLimits(Settings, frozen=True):
    max_body_bytes: Quantity = Quantity(64 * 2**20)
    max_buffered_bytes: Quantity = Quantity(512 * 2**20)


class Config(Settings, frozen=True):
    pools: Annotated[tuple[PoolConfig, ...], Meta(min_length=1)]
    version: Literal[1] = 1
    tenants: tuple[Tenant, ...] = ()
    tenant_headers: tuple[HeaderName, ...] = ()  # The first that is there names the tenant, if no fairness id does.
    api_keys_file: Name | None = None
    cors: Cors = Cors()
    limits: BodyLimits = BodyLimits()
    store: Store | None = None
    data_capture: DataCapture | None = None
    # Endpoints offered after the first. Absent: none, since some proxies take one address; two behind our Envoy.
    fallbacks: Annotated[int, Meta(ge=0, le=7)] | None = None
    reveal_endpoint: bool = False
    ignore_subset_hint: bool = False
    # The Gateway API conformance suite's two headers. One lets a client steer itself, so never in production.
    conformance: bool = False

    def __post_init__(self) -> None:
        _refuse_repeats("pool", [pool.name for pool in self.pools])
        _refuse_repeats("tenant", [tenant.name for tenant in self.tenants])
        check_links(self.pools)
        if len(unlimited := [pool.name for pool in self.pools if not pool.models]) > 1:
            raise ValueError(f"only one pool can take any model: give `models` to {' or '.join(unlimited)}")


def _refuse_repeats(what: str, names: list[str], advice: str = "keep one") -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"the {what} {name!r} is listed {times} times; {advice}")
