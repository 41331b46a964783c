"""Keeps a runner for each pool that has a `rollout`, and answers for them on the admin port."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request

from epp.common.errors import ConfigError
from epp.common.turns import in_turns
from epp.config.model import PoolConfig
from epp.discovery.fleet import Fleet, ListedPool
from epp.rollouts.leftovers import Leftovers
from epp.rollouts.runner import Runner
from epp.rollouts.status import Status, status_of, trouble_of
from epp.state.store import StateStore, StoreError
from epp.telemetry.admin.server import AdminServer
from epp.telemetry.admin.troubles import Section
from epp.telemetry.metrics.page import Metrics
from routing.config.roles import admitted
from routing.model.endpoint import EndpointSpec
from routing.rollout import state_machine as rollout
from routing.rollout.state_machine import NotAllowed, State
from routing.router import Router
from routing.scheduling.pool import Pool

log = logging.getLogger(__name__)


class Command(msgspec.Struct, forbid_unknown_fields=True):
    action: Literal["promote", "pause", "resume", "rollback"]
    pool: str | None = None
    force: str | None = None  # With `promote`: the revision to make stable at once.


class Rollouts:
    def __init__(self, router: Router, open_store: Callable[[PoolConfig], StateStore]) -> None:
        self._router = router
        self._open_store = open_store
        self._runners: dict[str, Runner] = {}
        self._leftovers = Leftovers(open_store)
        self._changed = asyncio.Event()

    def publish(self, admin: AdminServer, metrics: Metrics) -> None:
        admin.route("/api/rollouts", self._list)
        admin.route("/api/rollouts/command", self._command, "POST")
        admin.add_note("rollout", self._summary)
        admin.add_section("rollouts", self._section)
        metrics.gauge(
            "epp_rollout_phase",
            "1 for the phase that a pool's rollout is in.",
            lambda: {(name, status_of(runner).phase): 1 for name, runner in self._runners.items()},
            labels=("pool", "phase"),
        )

    async def run(self) -> None:
        running: dict[Runner, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while await self._changed.wait():
                self._changed.clear()
                wanted = {runner for runner in self._runners.values() if runner.pool}
                for runner in running.keys() - wanted:
                    running.pop(runner).cancel()
                running |= {runner: tasks.create_task(runner.run()) for runner in wanted - running.keys()}

    async def prepare(self, fleet: Fleet) -> None:
        """The state is loaded, and the weights are in force, before the router can pick a new endpoint."""
        for name, listed in fleet.pools.items():
            if not (settings := listed.config.rollout):
                await self._leftovers.look_for(listed)
                continue
            store = self._open_store(listed.config)
            if runner := self._runners.get(name):
                runner.expect(settings, _answering(listed), listed.config.namespace)
                await runner.use(store)
                continue
            pool = self._router.pools.get(name)
            serving = [endpoint.spec for endpoint in pool.members.answering.endpoints] if pool else []
            runner = Runner(name, settings, store, serving, pool.members.split if pool else None)
            runner.expect(settings, _answering(listed), listed.config.namespace)
            problem = await runner.load()
            if problem and _must_stop_for(listed, fleet):
                raise ConfigError(f"The `rollout` of pool {name} cannot run: {problem}")
            runner.attach(pool)
            self._runners[name] = runner
            self._router.observers.append(runner.measures)

    def commit(self, fleet: Fleet) -> None:
        for name, runner in list(self._runners.items()):
            pool = self._router.pools.get(name)
            if pool and fleet.pools[name].config.rollout:
                runner.attach(pool)
                continue
            runner.attach(None)
            self._router.observers.remove(self._runners.pop(name).measures)
            self._leftovers.states[name] = runner.state
        for name in self._leftovers.states.keys() - self._runners.keys():
            if pool := self._router.pools.get(name):
                self._steer_by_leftovers(pool, fleet.pools[name])
            else:
                del self._leftovers.states[name]
        self._changed.set()

    def _steer_by_leftovers(self, pool: Pool, listed: ListedPool) -> None:
        split = self._leftovers.split_for(listed, _answering(listed))
        if split and split != pool.members.split:
            serving = ", ".join(rollout.named(name) for name, weight in split.weights.items() if weight)
            log.warning("Pool %s has no `rollout`, but by the last one's state traffic goes to %s", pool.name, serving)
        pool.steer(split)

    def _summary(self, pool: str) -> str | None:
        return status_of(self._runners[pool]).summary if pool in self._runners else None

    async def _section(self) -> Section:
        statuses = await self._list()
        troubles = [trouble for status in statuses if (trouble := trouble_of(status))]
        return Section([replace(status, state=None) for status in statuses], troubles)

    async def _list(self, _: Request | None = None) -> list[Status]:
        return [status_of(runner) async for runner in in_turns(self._runners.values())]

    async def _command(self, request: Request) -> Status:
        try:
            command = msgspec.json.decode(await request.body(), type=Command)
        except ValueError as cause:
            raise HTTPException(400, f"Not a rollout command: {cause}.") from None
        runner = self._runner_for(command.pool)
        try:
            if not runner.state:
                raise NotAllowed(runner.problem or "the pool has had no endpoints yet")
            await runner.change(partial(_obey, command, runner))
        except NotAllowed as cause:
            raise HTTPException(409, f"Cannot {command.action} pool {runner.name}: {str(cause).rstrip('.')}.") from None
        except StoreError as cause:
            raise HTTPException(503, f"Not saved: {cause} On this replica: {status_of(runner).summary}") from None
        return status_of(runner)

    def _runner_for(self, pool: str | None) -> Runner:
        if not self._runners:
            raise HTTPException(404, "No pool has a `rollout` in its configuration.")
        if pool is None and len(self._runners) == 1:
            return next(iter(self._runners.values()))
        if pool not in self._runners:
            raise HTTPException(404, f"Give --pool one of those with a rollout: {', '.join(self._runners)}.")
        return self._runners[pool]


def _must_stop_for(listed: ListedPool, fleet: Fleet) -> bool:
    """A `rollout` that cannot run stops only start-up, and only if it is in the file and not in an annotation."""
    is_in_file = any(pool.rollout for pool in fleet.config.pools if pool.name == listed.config.name)
    if not (fleet.is_first and is_in_file):
        return False
    if fleet.config.store and listed.config.rollout:
        # A shared store may be back in a moment. Until then one revision serves, if it is plain which.
        with suppress(NotAllowed):
            rollout.begin(listed.config.rollout, _answering(listed))
            return False
    return True


def _answering(listed: ListedPool) -> list[EndpointSpec]:
    """A revision with only prefillers could serve nothing."""
    return [spec for spec in listed.endpoints if admitted(spec.labels, listed.config.traffic.answering)]


def _obey(command: Command, runner: Runner, state: State) -> State:
    match command.action:
        case "pause":
            return rollout.pause(state, runner.wall_clock())
        case "resume":
            return rollout.resume(state, runner.wall_clock())
        case "rollback":
            return rollout.roll_back(state, "an operator asked", runner.present(state))
        case "promote" if command.force is None:
            return runner.advance(rollout.promote(state, runner.plan, runner.wall_clock()))
    if command.force not in runner.present(state):
        raise NotAllowed(f"no endpoint has the revision {command.force!r}")
    return rollout.make_stable(state, command.force)
