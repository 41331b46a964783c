"""Requests from web pages. A page has its user's place in the network, so with no API keys its origin is its key."""

import re
from collections.abc import Collection, Mapping

from epp.config.cors import ANY_ORIGIN, LOOPBACK_ORIGINS
from epp.dataplane.local_replies import LocalReply
from routing.model.outcome import Reason, Refusal

PREFLIGHT_MAX_AGE_S = 600
_LOOPBACK = re.compile(LOOPBACK_ORIGINS)

Headers = tuple[tuple[str, str], ...]


def is_allowed(origin: str, listed: Collection[str]) -> bool:
    return origin in listed or ANY_ORIGIN in listed or bool(_LOOPBACK.fullmatch(origin))


def readable_by(origin: str) -> Headers:
    """The headers that let a page read a response. None allows cookies."""
    return ("access-control-allow-origin", origin), ("access-control-expose-headers", "*"), ("vary", "origin")


def preflight_headers(asked_for: str) -> Headers:
    return (
        ("access-control-allow-methods", "GET, POST, PUT, PATCH, DELETE"),
        ("access-control-allow-headers", asked_for),  # By name, since `*` does not cover `authorization`.
        ("access-control-max-age", str(PREFLIGHT_MAX_AGE_S)),
    )


def preflight_answer(headers: Mapping[str, str]) -> LocalReply | None:
    """For an origin that is allowed. None: it is no preflight."""
    if not _is_preflight(headers):
        return None
    return LocalReply(200, "preflight", b"", preflight_headers(headers.get("access-control-request-headers") or "*"))


def refusal_of_origin(headers: Mapping[str, str], proxy_may_allow: bool) -> Refusal | None:
    """For an origin that is not allowed. `proxy_may_allow`: the proxy may have a CORS policy that we cannot see."""
    # A matching `host` would not show this: a site can point its own name at us. Browsers set this header only for
    # HTTPS and loopback, where that fails.
    if headers.get("sec-fetch-site") == "same-origin":
        return None
    if proxy_may_allow and not (_is_preflight(headers) or _runs_with_no_preflight(headers)):
        return None
    message = (
        f"Pages from {headers['origin'][:200]!r} may not use this gateway. "
        "Add the origin to cors.allowOrigins or --allow-origin, or turn API keys on."
    )
    return Refusal(Reason.ORIGIN_NOT_ALLOWED, message)


def _is_preflight(headers: Mapping[str, str]) -> bool:
    return headers.get(":method") == "OPTIONS" and "access-control-request-method" in headers


def _runs_with_no_preflight(headers: Mapping[str, str]) -> bool:
    """Whether another site's page could run a model this way unasked: by a WebSocket, or a POST that is not JSON."""
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    is_own_page = headers["origin"].partition("://")[2] == headers.get(":authority")
    return not is_own_page and (
        "sec-websocket-version" in headers or (headers.get(":method") == "POST" and not is_json)
    )
