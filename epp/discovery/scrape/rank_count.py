"""Which of the ranks on a metrics page make up the whole server.

SGLang's page has only the ranks on its own node. Naming only those would leave the other nodes idle, so it is asked.
"""

import logging
from collections.abc import Callable
from math import inf

import msgspec

from epp.common.problems import ProblemLatch
from epp.upstream.client import RequestFailed, ask
from epp.upstream.server import Server
from routing.model.load import Load

ASK_EVERY_S = 60.0

log = logging.getLogger(__name__)


class _ServerInfo(msgspec.Struct):
    internal_states: list[msgspec.Raw]  # One for each rank.


class RankCount:
    def __init__(self, server: Server, clock: Callable[[], float]) -> None:
        self._server = server
        self._clock = clock
        self._count: int | None = None
        self._asked_at_s = -inf
        self._asked_for: tuple[int, ...] = ()
        self._problem = ProblemLatch()

    async def ranks_in(self, load: Load) -> tuple[int, ...]:
        """Empty if the server must be taken whole."""
        shown = tuple(load.ranks)
        if not (shown and load.may_omit_ranks):
            return shown
        if shown != self._asked_for or self._clock() >= self._asked_at_s + ASK_EVERY_S:
            self._asked_at_s = self._clock()
            self._asked_for = shown
            self._count = await self._ask() or self._count
        if self._count and shown[: self._count] == tuple(range(self._count)):
            self._problem.clear()
            return shown[: self._count] if self._count > 1 else ()
        why = f"its metrics show {len(shown)} of its {self._count}" if self._count else "/server_info did not count its"
        if self._problem.update(why):
            log.warning("%s stays one endpoint: %s data-parallel ranks", self._server.address, why)
        return ()

    async def _ask(self) -> int | None:
        try:
            answer = await ask(self._server, "/server_info")
            return len(msgspec.json.decode(answer.body, type=_ServerInfo).internal_states)
        except (RequestFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
