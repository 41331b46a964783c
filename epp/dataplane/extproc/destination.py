"""What the proxy is told of a pick: where to send the request, and which of its headers to set and to remove."""

from collections.abc import Collection
from functools import lru_cache

from msgspec import Struct

from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.extproc.upstreams import CLIENT_CREDENTIALS
from epp.dataplane.local_replies import header_safe
from epp.dataplane.stream import Stream
from routing.health.resending import Offer
from routing.model.address import join_address
from routing.scheduling.reservation import Reservation

# Envoy would otherwise retry no 429 that another Envoy, in front of the server, has marked as its own rate limit.
_ON_STATUS = "retriable-status-codes,envoy-ratelimited"
_ON_STATUS_OR_RESET = f"{_ON_STATUS},reset"


class Destination(Struct, frozen=True, gc=False):
    addresses: str  # The chosen endpoint and then any fallbacks, with commas.
    headers: list[tuple[str, str]]
    remove: list[str]
    servers: bytes  # What each of them needs beside its address, for an Envoy of ours.


def destination_of(
    reservation: Reservation,
    settings: ExchangeSettings,
    withheld: Collection[str],
    content_length: int | None,
    proxy: Stream,
) -> Destination:
    """`content_length` replaces the request's, if it has one. The `withheld` headers go no further."""
    request = reservation.ticket.request
    record = reservation.record
    endpoint = reservation.endpoint
    pool = str(record.pool)
    is_own_envoy = request.own_envoy
    upstreams = settings.upstreams
    reachable = None if settings.gateway else upstreams.with_tls_like(endpoint)
    primary_port = settings.primary_ports.get(pool)
    # Another host's sidecar would refuse the header that names the rank, so there can be no fallback.
    fallbacks = 0 if primary_port else settings.fallbacks_for(is_own_envoy)
    offer = reservation.offer(1 + fallbacks, is_own_envoy, reachable)
    headers = _retry_headers(offer) if len(offer.endpoints) > 1 else {}
    if names.REQUEST_ID not in request.headers:
        headers[names.REQUEST_ID] = request.id
    if trace := request.trace:
        headers["traceparent"] = trace.traceparent
        if not trace.parent_id:  # A `tracestate` belongs to the trace that it came with.
            withheld = (*withheld, "tracestate")
    if prefiller := record.prefill_on:
        headers[names.PREFILLER] = prefiller.address
    if encoders := record.encode_on:
        headers[names.ENCODERS] = ",".join([encoder.address for encoder in encoders])
    if peer := record.pull_from:
        headers[names.KV_CACHE_SOURCE] = peer.address
    if stamp := reservation.stamp:
        headers[names.SESSION_ID] = stamp
    if primary_port:
        headers[names.RANK_ADDRESS] = endpoint.address
    addresses = []
    has_ranks = False
    for offered in offer.endpoints:
        addresses.append(offered.address)
        has_ranks |= offered.rank_index is not None
    if has_ranks and request.rank_index is None:
        headers |= _rank_headers(offer, is_own_envoy)
    if settings.gateway:
        headers[names.POOL] = settings.envoy_clusters[pool]
        headers[names.MODEL_NAME] = header_safe(request.model)
    if content_length is not None and "content-length" in request.headers:
        headers["content-length"] = str(content_length)
    if reservation.ticket.passed:  # What the client brought was meant for the pool that it asked for.
        withheld = (*withheld, *CLIENT_CREDENTIALS, names.RANK)
    if server := upstreams.server_of(endpoint):
        if server.credentials.api_key:
            # The key could not be masked in a compressed error.
            withheld = (*withheld, *CLIENT_CREDENTIALS, "accept-encoding")
            if not is_own_envoy and upstreams.may_have_key(server, request, proxy):
                headers["authorization"] = f"Bearer {server.credentials.api_key}"
        if server.has_tls and is_own_envoy and not settings.gateway:
            headers[names.POOL] = settings.envoy_clusters[pool] + names.TLS_CLUSTER_SUFFIX
            headers[names.SERVER_NAME] = server.authority
    remove = []
    if withheld or not names.CONTROL.isdisjoint(request.headers):
        unwanted = request.headers.keys() & withheld | names.CONTROL.intersection(request.headers)
        remove = sorted(unwanted.difference(headers, [names.DESTINATION]))
    if primary_port:
        addresses = [join_address(endpoint.host, primary_port)]
    servers = upstreams.metadata(offer.endpoints, request, proxy) if is_own_envoy else b""
    return Destination(",".join(addresses), list(headers.items()), remove, servers)


def _rank_headers(offer: Offer, is_own_envoy: bool) -> dict[str, str]:
    ranks = ["" if endpoint.rank_index is None else str(endpoint.rank_index) for endpoint in offer.endpoints]
    headers = {names.RANK: ranks[0]} if ranks[0] else {}
    if is_own_envoy and len(set(ranks)) > 1:
        headers[names.RANKS] = ",".join(ranks)
    return headers


@lru_cache
def _with_commas(statuses: tuple[int, ...]) -> str:
    return ",".join(map(str, statuses))


def _retry_headers(offer: Offer) -> dict[str, str]:
    """They add to the route's policy, which retries only what never reached a server."""
    headers = {names.MAX_RETRIES: str(len(offer.endpoints) - 1)}
    if offer.statuses:
        headers[names.RETRY_ON] = _ON_STATUS_OR_RESET if offer.after_reset else _ON_STATUS
        headers[names.RETRIABLE_STATUS_CODES] = _with_commas(offer.statuses)
    if offer.first_byte_timeout_s:
        headers[names.FIRST_BYTE_TIMEOUT_MS] = str(round(1000 * offer.first_byte_timeout_s))
    return headers
