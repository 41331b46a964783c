"""What the proxy is told of a pick: where to send the request, and which of its headers to set and to remove."""

from collections.abc import Collection
from typing import NamedTuple

from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.local_replies import header_safe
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
    offered = reservation.offer(1 + settings.fallbacks)
    headers = {}
    if names.REQUEST_ID not in request.headers:
        headers[names.REQUEST_ID] = request.id
    if prefiller := reservation.record.prefill_on:
        headers[names.PREFILLER] = prefiller.address
    if settings.gateway:
        headers[names.POOL] = settings.envoy_clusters[str(reservation.ticket.pool)]
        headers[names.MODEL_NAME] = header_safe(request.model)
    if len(offered) > 1:
        headers[names.MAX_RETRIES] = str(len(offered) - 1)
    if content_length is not None and "content-length" in request.headers:
        headers["content-length"] = str(content_length)
    unwanted = names.CONTROL.union(withheld) if withheld else names.CONTROL
    remove = sorted(unwanted.intersection(request.headers).difference(headers, [names.DESTINATION]))
    return Destination(",".join([endpoint.address for endpoint in offered]), list(headers.items()), remove)
