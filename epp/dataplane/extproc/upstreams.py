"""What a proxy needs, beside an address, to reach a server: its name, its base path and its key.

An Envoy of ours gets them as metadata, by address, and applies them anew at each attempt. So a key goes only to the
servers that it was read for. Whoever plays a proxy's part can read a key, and `may_have_key` says who may.
"""

import hmac
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from google.protobuf.struct_pb2 import Struct

from epp.dataplane.auth.keys import KEY_HEADERS
from epp.dataplane.extproc import headers as names
from epp.dataplane.stream import Stream
from epp.upstream.access import AccessProblems
from epp.upstream.server import Server
from routing.model.endpoint import Endpoint
from routing.model.outcome import Reason, Refusal
from routing.model.request import Request
from routing.model.views import EndpointView
from routing.scheduling.reservation import Reservation

# With the pool's key, the last two would let a client choose whom a provider bills.
CLIENT_CREDENTIALS = (*KEY_HEADERS, "api-key", "openai-organization", "openai-project")
KEY_REFUSED = Refusal(
    Reason.UPSTREAM_KEY_REFUSED, "The model server refused the gateway's own key, not yours. See `epp status`."
)
WORDS_WITHHELD = Refusal(
    Reason.UPSTREAM_KEY_REFUSED, "The model server refused the request. Its reply may quote a key, and is withheld."
)

log = logging.getLogger(__name__)


class _Known(NamedTuple):
    server: Server
    # Each is a Struct with one field. Several, joined, are one Struct.
    with_key: bytes
    without_key: bytes


class Upstreams:
    def __init__(self, envoy_token: str | None = None) -> None:
        self._envoy_token = (envoy_token or "").encode()
        self.problems = AccessProblems()
        # An endpoint that has left keeps its entry for as long as a request holds it.
        self._known: WeakKeyDictionary[EndpointView, _Known] = WeakKeyDictionary()
        self._any_known = False  # A weak dictionary is slow to ask, even when it is empty.
        self._shared_key: str | None = None
        self._logged: set[str] = set()

    def commit(self, servers: Mapping[Endpoint, Server]) -> None:
        for endpoint, server in servers.items():
            if server.is_bare:
                self._known.pop(endpoint, None)
            elif self.server_of(endpoint) != server:
                self._known[endpoint] = _Known(
                    server, _metadata(server, server.credentials.api_key), _metadata(server, None)
                )
        self._any_known = bool(self._known)
        keys = {None if server.has_tls else server.credentials.api_key for server in servers.values()}
        self._shared_key = keys.pop() if len(keys) == 1 else None

    def server_of(self, endpoint: EndpointView) -> Server | None:
        """None if its address is all that a proxy needs."""
        known = self._any_known and self._known.get(endpoint)
        return known.server if known else None

    def metadata(self, endpoints: Iterable[EndpointView], request: Request, proxy: Stream) -> bytes:
        if not self._any_known:
            return b""
        known = filter(None, map(self._known.get, endpoints))
        return b"".join(k.with_key if self.may_have_key(k.server, request, proxy) else k.without_key for k in known)

    def with_tls_like(self, first: EndpointView) -> Callable[[EndpointView], bool] | None:
        """For the Envoy of `epp render envoy`, which settles a request's TLS and SNI before its first attempt."""
        if not self._any_known:
            return None

        def tls_name(endpoint: EndpointView) -> str | None:
            server = self.server_of(endpoint)
            return server.host if server and server.has_tls else None

        wanted = tls_name(first)
        return lambda endpoint: tls_name(endpoint) == wanted

    def may_have_key(self, server: Server, request: Request, proxy: Stream) -> bool:
        """Whether the server has a key, and this proxy is to be handed it."""
        if not server.credentials.api_key:
            return False
        if not (objection := self._objection(server, request, proxy)):
            return True
        if objection not in self._logged:
            self._logged.add(objection)
            log.warning("A proxy is not handed the servers' key, so it must add that itself: %s", objection)
        return False

    def refuses_our_key(self, reservation: Reservation, status: int, proxy: Stream) -> bool:
        """Given the response's status. Also notes the attempts before the last."""
        server = self.server_of(reservation.endpoint)
        if not server or not self.may_have_key(server, reservation.ticket.request, proxy):
            return False
        record = reservation.record
        attempts = (*zip(record.failed_on, record.failed_with, strict=True), (reservation.endpoint, status))
        for endpoint, answer in attempts:
            if answer == 401:
                self.problems.refused(endpoint, self.server_of(endpoint) or server, answer)
        if status < 300:
            self.problems.admitted(reservation.endpoint)
        return status == 401

    def _objection(self, server: Server, request: Request, proxy: Stream) -> str | None:
        if self._envoy_token:
            shown = request.headers.get(names.ENVOY_TOKEN, "").encode()
            return None if hmac.compare_digest(shown, self._envoy_token) else "it is not the gateway's Envoy"
        if not (server.credentials.settings.key_to_remote_proxies or proxy.is_local()):
            return "it does not call over loopback. See `upstream.keyToRemoteProxies`"
        # Another proxy may send a request to a server that we did not name, or in the clear.
        if not request.own_envoy and (server.has_tls or server.credentials.api_key != self._shared_key):
            return "it is not from `epp render envoy`, and not every server has this key over plain HTTP"
        return None


def _metadata(server: Server, key: str | None) -> bytes:
    """As the script in `epp.proxies.addressing` reads it."""
    fields = {"scheme": server.scheme, "authority": server.authority, "api": server.api_path, "root": server.root}
    if key:
        fields["authorization"] = f"Bearer {key}"
    table = Struct()
    table.update({server.address: fields})
    return table.SerializeToString()
