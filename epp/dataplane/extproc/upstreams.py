"""What a proxy needs, beside an address, to reach a server: its name, its base path and its key.

An Envoy of ours gets them as metadata, by address, and applies them anew at each attempt. So a key goes only to the
servers that it was read for. Another proxy may send a request anywhere, or in the clear. It gets a key only if every
server has that same one, over plain HTTP.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from google.protobuf.struct_pb2 import Struct

from epp.common.problems import ProblemLatch
from epp.dataplane.auth.keys import KEY_HEADERS
from epp.dataplane.extproc import headers as names
from epp.upstream.access import AccessProblems
from epp.upstream.server import Server
from routing.model.endpoint import Endpoint
from routing.model.outcome import Reason, Refusal
from routing.model.views import EndpointView
from routing.scheduling.reservation import Reservation

# With the pool's key, the last two would let a client choose whom a provider bills.
CLIENT_CREDENTIALS = (*KEY_HEADERS, "api-key", "openai-organization", "openai-project")
KEY_REFUSED = Refusal(
    Reason.UPSTREAM_KEY_REFUSED, "The model server refused the gateway's own key, not yours. See `epp status`."
)

log = logging.getLogger(__name__)


class _Known(NamedTuple):
    server: Server
    metadata: bytes  # A Struct with one field. Several, joined, are one Struct.


class Upstreams:
    def __init__(self) -> None:
        self.problems = AccessProblems()
        # An endpoint that has left keeps its entry for as long as a request holds it.
        self._known: WeakKeyDictionary[EndpointView, _Known] = WeakKeyDictionary()
        self._shared_key: str | None = None
        self._withholding = ProblemLatch()

    def commit(self, servers: Mapping[Endpoint, Server]) -> None:
        for endpoint, server in servers.items():
            if server.is_bare:
                self._known.pop(endpoint, None)
            elif self.server_of(endpoint) != server:
                self._known[endpoint] = _Known(server, _metadata(server))
        keys = {None if server.has_tls else server.credentials.api_key for server in servers.values()}
        self._shared_key = keys.pop() if len(keys) == 1 else None

    def server_of(self, endpoint: EndpointView) -> Server | None:
        """None if its address is all that a proxy needs."""
        known = self._known.get(endpoint)
        return known.server if known else None

    def metadata(self, endpoints: Iterable[EndpointView]) -> bytes:
        if not self._known:
            return b""
        return b"".join([known.metadata for endpoint in endpoints if (known := self._known.get(endpoint))])

    def with_tls_like(self, first: EndpointView) -> Callable[[EndpointView], bool] | None:
        """For the Envoy of `epp render envoy`, which settles a request's TLS and SNI before its first attempt."""
        if not self._known:
            return None

        def tls_name(endpoint: EndpointView) -> str | None:
            server = self.server_of(endpoint)
            return server.host if server and server.has_tls else None

        wanted = tls_name(first)
        return lambda endpoint: tls_name(endpoint) == wanted

    def headers_under_serve(self, server: Server, is_own_envoy: bool) -> dict[str, str]:
        key = server.credentials.api_key
        if key and self._is_shared(server):
            return {"authorization": f"Bearer {key}"}
        if key and not is_own_envoy and self._withholding.update("withheld"):
            log.warning(
                "This proxy is not from `epp render envoy`, so it must add the servers' key itself. "
                "The picker does so only where every server has the same key, over plain HTTP"
            )
        return {names.SERVER_NAME: server.authority} if server.has_tls and is_own_envoy else {}

    def refuses_our_key(self, reservation: Reservation, status: int) -> bool:
        """Given the response's status. Also notes the attempts before the last."""
        server = self.server_of(reservation.endpoint)
        if not server or not server.credentials.api_key:
            return False
        if names.OWN_ENVOY not in reservation.ticket.request.headers and not self._is_shared(server):
            return False
        record = reservation.record
        attempts = (*zip(record.failed_on, record.failed_with, strict=True), (reservation.endpoint, status))
        for endpoint, answer in attempts:
            if answer == 401:
                self.problems.refused(endpoint, self.server_of(endpoint) or server, answer)
        if status < 300:
            self.problems.admitted(reservation.endpoint)
        return status == 401

    def _is_shared(self, server: Server) -> bool:
        return not server.has_tls and server.credentials.api_key == self._shared_key


def _metadata(server: Server) -> bytes:
    """As the script in `epp.proxies.addressing` reads it."""
    fields = {"scheme": server.scheme, "authority": server.authority, "api": server.api_path, "root": server.root}
    if key := server.credentials.api_key:
        fields["authorization"] = f"Bearer {key}"
    table = Struct()
    table.update({server.address: fields})
    return table.SerializeToString()
