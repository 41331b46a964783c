"""What the proxy is told of a pick: where to send the request, and which of its headers to set and to remove."""

from collections.abc import Collection
from typing import NamedTuple

from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.local_replies import header_safe
from routing.health.resending import Offer
from routing.scheduling.reservation import Reservation


class Destination(NamedTuple):
    addresses: str  # The chosen endpoint and then any fallbacks, with commas.
    headers: list[tuple[str, str]]
    remove: list[str]


def destination_of(
    reservation: Reservation, settings: ExchangeSettings, withheld: Collection[str], content_length: int | None
) -> Destination:
    """`content_length` replaces the request's, if it has one. The `withheld` headers go no further."""
    request = reservation.ticket.request
    is_own_envoy = names.OWN_ENVOY in request.headers
    offer = reservation.offer(1 + settings.fallbacks_for(is_own_envoy), resends=is_own_envoy)
    headers = _retry_headers(offer) if len(offer.endpoints) > 1 else {}
    if names.REQUEST_ID not in request.headers:
        headers[names.REQUEST_ID] = request.id
    if prefiller := reservation.record.prefill_on:
        headers[names.PREFILLER] = prefiller.address
    if encoders := reservation.record.encode_on:
        headers[names.ENCODERS] = ",".join([encoder.address for encoder in encoders])
    if settings.gateway:
        headers[names.POOL] = settings.envoy_clusters[str(reservation.ticket.pool)]
        headers[names.MODEL_NAME] = header_safe(request.model)
    if content_length is not None and "content-length" in request.headers:
        headers["content-length"] = str(content_length)
    unwanted = names.CONTROL.union(withheld) if withheld else names.CONTROL
    remove = sorted(unwanted.intersection(request.headers).difference(headers, [names.DESTINATION]))
    return Destination(",".join([endpoint.address for endpoint in offer.endpoints]), list(headers.items()), remove)


def _retry_headers(offer: Offer) -> dict[str, str]:
    """They add to the route's policy, which retries only what never reached a server."""
    headers = {names.MAX_RETRIES: str(len(offer.endpoints) - 1)}
    if offer.statuses:
        headers[names.RETRY_ON] = "retriable-status-codes,reset" if offer.after_reset else "retriable-status-codes"
        headers[names.RETRIABLE_STATUS_CODES] = ",".join(map(str, offer.statuses))
    if offer.first_byte_timeout_s:
        headers[names.FIRST_BYTE_TIMEOUT_MS] = str(round(1000 * offer.first_byte_timeout_s))
    return headers
