"""Fetches a server's list of models. Engines guard it with their key, so it also shows whether ours is good."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from epp.upstream.access import AccessProblems
from epp.upstream.client import HOSTED_GAP_S, RequestFailed, TlsFailed, ask
from epp.upstream.server import Server
from routing.model.endpoint import Endpoint

TIMEOUT_S = 2.0


class _Answered(NamedTuple):
    server: Server
    at_s: float


class ModelLists:
    def __init__(self, access: AccessProblems, clock: Callable[[], float]) -> None:
        self._access = access
        self._clock = clock
        self._answered: WeakKeyDictionary[Endpoint, _Answered] = WeakKeyDictionary()

    async def fetch(self, endpoint: Endpoint, server: Server) -> bytes:
        """Empty if there is no news."""
        last = self._answered.get(endpoint)
        may_be_hosted = server.is_secured and endpoint.load is None
        if may_be_hosted and last and last.server == server and self._clock() < last.at_s + HOSTED_GAP_S:
            return b""
        try:
            answer = await ask(server, "/v1/models", timeout_s=TIMEOUT_S)
        except RequestFailed as cause:
            if isinstance(cause, TlsFailed):
                self._access.tls_failed(endpoint, server, str(cause))
            return b""
        if answer.status < 500:
            self._answered[endpoint] = _Answered(server, self._clock())
        if answer.status in (401, 403):
            self._access.refused(endpoint, server, answer.status)
        else:
            self._access.admitted(endpoint)
        return answer.body
