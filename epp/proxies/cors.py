"""Lets allowed pages read Envoy's own answers, and has their preflights answered even while the picker is down.

Envoy refuses no origin. The picker does that, and also answers an origin that a rendered file does not know of.
"""

from collections.abc import Collection, Iterable

from epp.config.cors import ANY_ORIGIN, LOOPBACK_ORIGINS
from epp.config.model import Config
from epp.dataplane.auth.origins import preflight_headers, readable_by
from epp.proxies.messages import Json, extension, set_header, typed

_FILTER = "envoy.filters.http.cors"
PREFLIGHT = {
    "prefix": "/",
    "headers": [
        {"name": ":method", "string_match": {"exact": "OPTIONS"}},
        {"name": "access-control-request-method", "present_match": True},
    ],
}


def allowed_origins(config: Config, from_flags: Collection[str] = ()) -> frozenset[str]:
    """Besides loopback."""
    return frozenset([ANY_ORIGIN]) if config.api_keys_file else config.cors.origins.union(from_flags)


def http_filter() -> Json:
    """It adds the headers to Envoy's errors on routes to model servers."""
    return extension(_FILTER, "filters.http.cors.v3.Cors")


def filter_policy(origins: Collection[str]) -> Json:
    """A virtual host's `typed_per_filter_config`."""
    kind = "extensions.filters.http.cors.v3.CorsPolicy"
    return {_FILTER: typed(kind, allow_origin_string_match=_matchers(origins), expose_headers="*")}


def for_pages(preflight: Json, answers: Iterable[Json], origins: Collection[str]) -> list[Json]:
    """The filter skips routes with a `direct_response`. These copies match allowed origins, and add the headers."""
    granted = preflight_headers("%REQ(access-control-request-headers)%")
    readable = [_adding(readable_by("%REQ(origin)%"), route) for route in (_adding(granted, preflight), *answers)]
    return [_only_from(origin, route) for origin in _matchers(origins) for route in readable]


def _matchers(origins: Collection[str]) -> list[Json]:
    """One for each listed origin, since Envoy limits the size of a pattern."""
    if ANY_ORIGIN in origins:
        return [{"safe_regex": {"regex": ".+"}}]
    return [{"safe_regex": {"regex": LOOPBACK_ORIGINS}}, *({"exact": origin} for origin in sorted(origins))]


def _adding(headers: Iterable[tuple[str, str]], route: Json) -> Json:
    added = [*route.get("response_headers_to_add", ()), *(set_header(name, value) for name, value in headers)]
    return route | {"response_headers_to_add": added}


def _only_from(origin: Json, route: Json) -> Json:
    headers = [{"name": "origin", "string_match": origin}, *route["match"].get("headers", ())]
    return route | {"match": route["match"] | {"headers": headers}}
