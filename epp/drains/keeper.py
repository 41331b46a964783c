"""Keeps the router's drains the same as the stored ones, and tells other replicas when this one has nothing left."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from epp.common.problems import ProblemLatch
from epp.discovery.fleet import Fleet
from epp.drains.saved import SavedDrains, State
from epp.state.store import StateStore, StoreError
from routing.model.endpoint import Endpoint
from routing.router import Router

POLL_S = 1.0
RETRY_S = 10.0
MAX_REPLICAS = 256  # Named in one drain. Each start brings a new name, so the oldest must go.

log = logging.getLogger(__name__)


class Replicas(Protocol):
    @property
    def own_name(self) -> str: ...

    def others_that_serve(self) -> Collection[str] | None:
        """None while that is not known."""


class DrainKeeper:
    """With no `replicas` the store is this picker's alone, and a change that cannot be saved counts all the same."""

    def __init__(
        self,
        router: Router,
        store: StateStore,
        replicas: Replicas | None,
        *,
        poll_s: float = POLL_S,
        retry_s: float = RETRY_S,
    ) -> None:
        self.state = State()
        self.problem = ProblemLatch()
        self._router = router
        self._saved = SavedDrains(store)
        self._replicas = replicas
        self._poll_s = poll_s
        self._retry_s = retry_s
        self._changing = asyncio.Lock()
        self._is_unsaved = False

    async def prepare(self, fleet: Fleet) -> None:
        """So that not even the first request goes to a drained endpoint."""
        if fleet.is_first:
            await self._follow()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._retry_s if self.problem.current and not self.state.drains else self._poll_s)
            if self._replicas or self.problem.current:
                await self._follow()

    async def change(self, edit: Callable[[State], State]) -> None:
        """Raises StoreError if other replicas would not hear of it. `edit` runs again if one of them saves first."""
        async with self._changing:
            try:
                while not await self._save(edit):
                    pass
            except StoreError as cause:
                if self.problem.update(str(cause)):
                    log.warning("Drains cannot be read or saved, so this picker keeps those that it has. %s", cause)
                if self._replicas:
                    raise
                state = edit(self.state)
                self._is_unsaved |= state != self.state
                self._obey(state)
            else:
                self._is_unsaved = False
                self.problem.clear()

    def endpoints_by_name(self) -> defaultdict[str, list[Endpoint]]:
        """With those that were removed and still have requests."""
        by_name = defaultdict[str, list[Endpoint]](list)
        for pool in self._router.pools_in_use():
            for endpoint in (*pool.endpoints.values(), *pool.members.departed()):
                for name in endpoint.spec.known_as:
                    by_name[name].append(endpoint)
        return by_name

    def possible_retries(self) -> Counter[str]:
        """By address, this replica's requests that the proxy may yet retry there."""
        running = (record for pool in self._router.pools_in_use() for record in pool.running)
        unanswered = (record for record in running if record.first_token_at_s is None)
        return Counter(each.address for record in unanswered for each in record.offered if each is not record.endpoint)

    def awaited_replicas(self, name: str) -> list[str] | None:
        """The others that may still send to that drain's endpoints, or have requests there. None if it is not known."""
        others = self._replicas.others_that_serve() if self._replicas else ()
        return None if others is None else sorted(set(others).difference(self.state.drains[name].clear_on))

    async def _follow(self) -> None:
        with suppress(StoreError):
            await self.change(self._with_own_progress)

    async def _save(self, edit: Callable[[State], State]) -> bool:
        await self._saved.load()
        stored = self._saved.state
        # An undrain leaves a document behind. So if there is none, it was lost, and what is known here is put back.
        state = edit(self.state if stored is None or self._is_unsaved else stored)
        if state != (stored or State()) and not await self._saved.save(state):
            return False
        self._obey(state)
        return True

    def _with_own_progress(self, state: State) -> State:
        if not self._replicas:
            return state
        self._obey(state)  # Before saying so.
        own_name = self._replicas.own_name
        if not (awaiting := {name: each for name, each in state.drains.items() if own_name not in each.clear_on}):
            return state
        drains = dict(state.drains)
        by_name = self.endpoints_by_name()
        retries = self.possible_retries()
        for name, drain in awaiting.items():
            is_idle = all(attempt.from_replica for endpoint in by_name[name] for attempt in endpoint.attempts)
            if is_idle and not any(retries[endpoint.address] for endpoint in by_name[name]):
                drains[name] = replace(drain, clear_on=(*drain.clear_on, own_name)[-MAX_REPLICAS:])
        return State(drains)

    def _obey(self, state: State) -> None:
        for name in state.drains.keys() ^ self.state.drains.keys():
            log.info("%s is %s", name, "drained" if name in state.drains else "no longer drained")
        self.state = state
        self._router.set_drained(frozenset(state.drains))
