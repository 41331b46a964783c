"""Which servers turn the picker away, for `epp status` and the log."""

import logging
from typing import NamedTuple
from weakref import WeakKeyDictionary

from epp.upstream.server import Server
from routing.model.views import EndpointView

log = logging.getLogger(__name__)


class AccessProblem(NamedTuple):
    health: str | None  # In place of "healthy". None: it may serve clients all the same.
    detail: str


class AccessProblems:
    def __init__(self) -> None:
        self._current: WeakKeyDictionary[EndpointView, AccessProblem] = WeakKeyDictionary()
        self._logged: WeakKeyDictionary[EndpointView, tuple[Server, str]] = WeakKeyDictionary()

    def of(self, endpoint: EndpointView) -> AccessProblem | None:
        return self._current.get(endpoint)

    def admitted(self, endpoint: EndpointView) -> None:
        self._current.pop(endpoint, None)

    def refused(self, endpoint: EndpointView, server: Server, status: int) -> None:
        if path := server.credentials.settings.api_key_file:
            self._note(endpoint, server, "key refused", f"it answered {status} to the key in {path}")
        else:
            detail = f"it answered {status} to no key. Set `upstream.apiKeyFile`, unless clients bring their own"
            self._current[endpoint] = AccessProblem(None, detail)

    def tls_failed(self, endpoint: EndpointView, server: Server, cause: str) -> None:
        self._note(endpoint, server, "TLS failed", f"{cause}. Check `upstream.caFile`, `certFile` and the name")

    def _note(self, endpoint: EndpointView, server: Server, health: str, detail: str) -> None:
        self._current[endpoint] = AccessProblem(health, detail)
        # Once for each set of credentials, since a key may be good for some paths only.
        if self._logged.get(endpoint) != (server, health):
            self._logged[endpoint] = (server, health)
            log.warning("Cannot use %s at %s: %s", server.url("/v1/").rstrip("/"), server.address, detail)
