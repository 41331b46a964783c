"""`epp drain` and `epp undrain`, as the admin port answers them."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from epp.common.turns import in_turns
from epp.config.model import parse_endpoint
from epp.drains.keeper import DrainKeeper
from epp.drains.saved import Drain, State
from epp.state.store import StoreError
from epp.telemetry.admin.server import AdminServer
from epp.telemetry.admin.troubles import Section, Trouble
from epp.telemetry.admin.words import listed
from routing.model.address import canonical, join_address
from routing.model.endpoint import Endpoint
from routing.router import Router

MAX_DRAINS = 1000
# vLLM answers a background request before its engine has it, and its metrics count it only from the next step.
COUNTED_WITHIN_S = 2.0


class _Command(msgspec.Struct, forbid_unknown_fields=True):
    address: str


class Progress(msgspec.Struct):
    """What stands between one drain and stopping its servers."""

    name: str
    in_flight: int  # Of all the replicas that this one hears from.
    may_be_retried: int  # On it, by this replica. They were routed before the drain, and have no answer yet.
    in_engine: int  # By its metrics. It includes background responses, and requests that came by another way.
    awaited_replicas: list[str] | None  # None while the others cannot be heard.
    emptied_pools: list[str]  # Those with no endpoint left in service, and no fallback.
    problem: str | None  # With the store.
    safe: bool


class DrainCommands:
    def __init__(self, router: Router, keeper: DrainKeeper, unix_time: Callable[[], float]) -> None:
        self._router = router
        self._keeper = keeper
        self._unix_time = unix_time

    def publish(self, admin: AdminServer) -> None:
        admin.route("/api/drains", self._list)
        admin.route("/api/drains/drain", self._drain, "POST")
        admin.route("/api/drains/undrain", self._undrain, "POST")
        admin.add_note("drained", self._note)
        admin.add_section("drains", self._section)

    async def _section(self) -> Section:
        drains = await self._progress_of(list(self._keeper.state.drains))
        problem = self._keeper.problem.current if drains else None
        return Section(drains, [Trouble("warning", f"Drains cannot be read or saved. {problem}")] if problem else [])

    async def _list(self, request: Request) -> list[Progress]:
        names = request.query_params.getlist("name")
        return await self._progress_of([name for name in self._keeper.state.drains if not names or name in names])

    async def _drain(self, request: Request) -> list[Progress]:
        typed = await _name_in(request)
        endpoints = self._keeper.endpoints_by_name()[typed]
        if not endpoints and typed not in self._keeper.state.drains:
            raise HTTPException(404, f"No endpoint is called {typed!r}. `epp status` lists them.")
        # Kubernetes gives a pod's address to another pod later, which must not inherit the drain.
        names = sorted({e.spec.name if e.spec.incarnation and e.spec.name else typed for e in endpoints} or {typed})
        await self._change(partial(self._with, names))
        return await self._progress_of(names)

    async def _undrain(self, request: Request) -> list[str]:
        """Gives the drains that it ended, which may be wider than what was asked for."""
        typed = await _name_in(request)
        endpoints = self._keeper.endpoints_by_name()[typed]
        names = {typed}.union(*(endpoint.spec.known_as for endpoint in endpoints))
        ended: list[str] = []

        def without(state: State) -> State:
            ended[:] = [name for name in state.drains if name in names]
            return State({name: drain for name, drain in state.drains.items() if name not in names})

        await self._change(without)
        if not ended and not endpoints:
            drained = listed(self._keeper.state.drains) or "none"
            raise HTTPException(404, f"No endpoint or drain is called {typed!r}. The drains are: {drained}.")
        return ended

    async def _change(self, edit: Callable[[State], State]) -> None:
        try:
            await self._keeper.change(edit)
        except StoreError as cause:
            raise HTTPException(503, f"Other replicas would not hear of it, so nothing is changed. {cause}") from None

    def _with(self, names: list[str], state: State) -> State:
        drains = state.drains | {name: Drain(self._unix_time()) for name in names if name not in state.drains}
        for name in self._unlisted(state)[: max(0, len(drains) - MAX_DRAINS)]:
            del drains[name]
        if len(drains) > MAX_DRAINS:
            raise HTTPException(409, f"There can be {MAX_DRAINS:,} drains at most. Undrain some.")
        return State(drains)

    async def _progress_of(self, names: list[str]) -> list[Progress]:
        by_name = self._keeper.endpoints_by_name() if names else {}
        retries = self._keeper.possible_retries() if names else Counter()
        still_drained = (name async for name in in_turns(names) if name in self._keeper.state.drains)
        return [self._progress(name, by_name[name], retries) async for name in still_drained]

    def _progress(self, name: str, endpoints: list[Endpoint], retries: Counter[str]) -> Progress:
        now_s = self._router.clock()
        in_flight = sum(len(endpoint.attempts) for endpoint in endpoints)
        may_be_retried = sum(retries[address] for address in {endpoint.address for endpoint in endpoints})
        in_engine = sum(_in_engine(endpoint, now_s) for endpoint in endpoints)
        awaited = self._keeper.awaited_replicas(name)
        pools = [pool for pool in self._router.pools.values() if not pool.members.drained.isdisjoint(endpoints)]
        return Progress(
            name=name,
            in_flight=in_flight,
            may_be_retried=may_be_retried,
            in_engine=in_engine,
            awaited_replicas=awaited,
            emptied_pools=[pool.name for pool in pools if not (pool.members.in_service or pool.settings.fallback_to)],
            problem=self._keeper.problem.current,
            safe=not (in_flight or may_be_retried or in_engine) and awaited == [],
        )

    def _note(self, pool: str) -> str | None:
        """Shown with the first pool. These would otherwise be forgotten until their server came back."""
        if not self._keeper.state.drains or pool != next(iter(self._router.pools), None):
            return None
        unlisted = listed(self._unlisted(self._keeper.state))
        return f"not in any pool now: {unlisted}" if unlisted else None

    def _unlisted(self, state: State) -> list[str]:
        by_name = self._keeper.endpoints_by_name()
        return [name for name in state.drains if name not in by_name]


async def _name_in(request: Request) -> str:
    """Takes an address or a URL however it is spelled, a host, or a name. A rank stands for its whole server."""
    try:
        typed = msgspec.json.decode(await request.body(), type=_Command).address
    except ValueError as cause:
        raise HTTPException(400, f"Not a drain command: {cause}.") from None
    typed = re.sub(r"#\d+$", "", typed.strip())
    with suppress(ValueError):
        url = parse_endpoint(typed)
        return join_address(url.host, url.port)
    return canonical(typed)


def _in_engine(endpoint: Endpoint, now_s: float) -> int:
    if not (load := endpoint.load) or not endpoint.health.reachable:
        return 0
    counted = load.running_requests + load.queued_requests
    if endpoint.scraped_at_s < endpoint.backgrounded_at_s + COUNTED_WITHIN_S:
        return max(1, counted)
    # A server that has hung must become safe to stop, so old counts lapse, unless a background response may be in them.
    return counted if endpoint.fresh_load(now_s) or endpoint.backgrounded_at_s > -inf else 0
