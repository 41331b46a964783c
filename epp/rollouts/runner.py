"""Drives one pool's rollout. Every replica runs this: each change is saved by compare-and-swap, and all follow it.

Giving a canary more traffic needs the store. Taking traffic away does not.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module

from epp.common.problems import ProblemLatch
from epp.rollouts.saved_state import SavedState
from epp.state.store import StateStore, StoreError
from routing.config.pool import Split
from routing.config.rollout import Canary, Rollout
from routing.model.endpoint import EndpointSpec
from routing.rollout import state_machine as rollout
from routing.rollout.measures import Measures
from routing.rollout.state_machine import NotAllowed, Run, State
from routing.scheduling.pool import Pool

TICK_S = 1.0
SAVE_ATTEMPTS = 5
# A listed endpoint may still be loading its model. It counts once it is scraped, or has had time to refuse a scrape.
UNSCRAPED_FOR_S = 5.0
LISTING_LAG_S = 180.0  # Between replicas. A change to a mounted ConfigMap can take over a minute to reach a pod.

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        name: str,
        settings: Rollout,
        store: StateStore,
        earlier_endpoints: Sequence[EndpointSpec],
        earlier_split: Split | None = None,
        *,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,  # For the times in the stored state, which replicas share.
    ) -> None:
        """The earlier endpoints and split are what the pool routed by before it had a `rollout`."""
        self._clock = clock
        self.wall_clock = wall_clock
        self.name = name
        self.settings = settings
        self.state: State | None = None
        self._problem = ProblemLatch()
        self.measures = Measures(name, clock)
        self.pool: Pool | None = None  # The router makes it after the state is first loaded.
        self._saved = SavedState(store)
        # By location. On a return to an earlier store, the state that we left there must not pass for a newer one.
        self._saved_at = {store.location: self._saved}
        self._listed_canary: str | None = None
        self._earlier_endpoints = earlier_endpoints
        self._endpoints = earlier_endpoints
        self._earlier_split = earlier_split
        self._namespace: str | None = None
        self._changing = asyncio.Lock()
        self._started_at_s = self._clock()
        self._sampled_at_s = float("-inf")
        self._window: object = None  # Whenever this changes, the measures start again.

    @property
    def problem(self) -> str | None:
        return self._problem.current

    @property
    def plan(self) -> Canary:
        return self.settings.plan

    def expect(self, settings: Rollout, endpoints: Sequence[EndpointSpec], namespace: str | None = None) -> None:
        """Takes new settings and endpoints before the router does, so that no new revision is picked unweighted."""
        self.settings = settings
        self._endpoints = endpoints
        self._namespace = namespace
        if not self._earlier_endpoints or not rollout.reaches(self._stopgap(), endpoints):
            self._earlier_endpoints = endpoints
        self.steer()

    async def load(self) -> str | None:
        """Reads the stored state, or saves the first. Gives the problem, if any, which the first tick will log."""
        await self.attempt(lambda state: state)
        problem = self.problem
        self._problem.clear()
        return problem

    def attach(self, pool: Pool | None) -> None:
        self.pool = pool
        self.steer()

    async def use(self, store: StateStore) -> None:
        """Moves the state if the pool's new source comes with another store, since the next start will look there."""
        if (saved := self._saved_at.setdefault(store.location, SavedState(store))) is not self._saved:
            async with self._changing:
                self._saved = saved
            await self.attempt(lambda state: state)

    def steer(self) -> None:
        if not (pool := self.pool):
            return
        if state := self.state:
            routable = (endpoint.spec for endpoint in pool.members.answering.endpoints)
            split = rollout.split_of(state, rollout.revisions(state.label, routable), self.settings.last_resort)
        else:
            split = self._stopgap()
        if split != pool.members.split:
            pool.steer(split)

    def _stopgap(self) -> Split:
        """The split to route by until a state is loaded."""
        return rollout.stopgap(self.settings, self._earlier_endpoints, self._earlier_split)

    def present(self, state: State) -> Counter[str]:
        return rollout.revisions(state.label, self._endpoints)

    async def run(self) -> None:
        while True:
            await self.tick()
            await asyncio.sleep(TICK_S)

    async def tick(self) -> None:
        await self.attempt(self.advance)
        if judge := await self._sample():
            await self.attempt(lambda state: self.advance(judge(state)))

    async def attempt(self, decide: Callable[[State], State]) -> None:
        """As `change`, but a failure becomes `problem`."""
        try:
            await self.change(decide)
        except (StoreError, NotAllowed) as cause:
            problem = f"{str(cause).rstrip('.')}."
            if self._problem.update(problem) and self.pool:
                log.error("The `rollout` of pool %s cannot go on: %s", self.name, problem)
        else:
            self._problem.clear()

    async def change(self, decide: Callable[[State], State]) -> None:
        """Raises StoreError, or NotAllowed if no first state can be made or `decide` refuses."""
        async with self._changing:
            try:
                for _ in range(SAVE_ATTEMPTS):
                    await self._follow()
                    if not (state := self._current()):
                        return
                    decided = decide(state)
                    if decided == self._saved.state or await self._saved.save(decided):
                        self._adopt(decided)
                        return
            except StoreError:
                if state := self.state:
                    decided = decide(state)
                    self._adopt(state if _gives_traffic(state, decided) else decided)
                raise
            raise StoreError("other replicas kept changing the state. Try again")

    async def _follow(self) -> None:
        known = self._saved.state
        await self._saved.load()
        if (stored := self._saved.state) and stored != known:
            self._adopt(rollout.keeping_rollbacks(stored, self.state) if self.state else stored)

    def _current(self) -> State | None:
        if self.state and self.settings.revision_label in (None, self.state.label):
            return self.state
        # Unless told which revision is stable, the first state takes the one that served before.
        goes_by_earlier = self.settings.stable_revision is None and not self.state
        endpoints = self._earlier_endpoints if goes_by_earlier else self._endpoints
        return rollout.begin(self.settings, endpoints) if endpoints else None

    def _adopt(self, state: State) -> None:
        earlier = self.state
        self.state = state
        self.steer()
        if (line := rollout.describe(state, self.plan)) != (earlier and rollout.describe(earlier, self.plan)):
            alarming = rollout.phase_of(state, self.plan) in ("Failed", "RolledBack")
            log.log(logging.WARNING if alarming else logging.INFO, "Rollout of pool %s: %s", self.name, line)
        self._move_window(state)

    def _move_window(self, state: State) -> None:
        run = state.run
        analysis = rollout.running_analysis(state, self.plan)
        is_past_delay = run and analysis and self.wall_clock() >= run.since + analysis.initial_delay
        window = state.label, state.stable, run and (run.revision, run.since, run.concluded_at), is_past_delay
        if window != self._window:
            self._window = window
            self.measures.open_window(state.label, state.stable, run.revision if run else None)

    def _lags(self, state: State) -> bool:
        """Whether another replica began this canary, and its endpoints may still be on their way to this one."""
        if not (run := state.run):
            return False
        if run.revision in self.present(state):
            self._listed_canary = run.revision
        return run.revision != self._listed_canary and self.wall_clock() < run.since + LISTING_LAG_S

    def advance(self, state: State) -> State:
        if self._lags(state):
            return state
        now_s = self._clock()
        ready = [
            endpoint.spec
            for endpoint in (self.pool.members.answering.endpoints if self.pool else ())
            if not endpoint.health.ejected
            and (endpoint.load or now_s >= max(endpoint.joined_at_s, self._started_at_s) + UNSCRAPED_FOR_S)
        ]
        # Just after a start nothing is known to be ready, which must not undo or time out a step.
        if not ready and now_s < self._started_at_s + UNSCRAPED_FOR_S:
            return state
        return rollout.advance(
            state, self.plan, self.present(state), rollout.revisions(state.label, ready), self.wall_clock()
        )

    async def _sample(self) -> Callable[[State], State] | None:
        """If a sample is due, takes it, and gives the change that it calls for."""
        state = self.state
        pool = self.pool
        plan = self.plan
        now_s = self._clock()
        if not (state and pool and (run := state.run) and (analysis := rollout.running_analysis(state, plan))):
            return None
        if self._lags(state):
            return None
        waited_s = now_s - self._sampled_at_s
        if any(metric.measure for metric in analysis.metrics):
            waited_s = min(waited_s, now_s - self.measures.opened_at_s)
        overdue_s = min(self.wall_clock() - rollout.sample_due_at(run, analysis), waited_s - analysis.interval)
        if overdue_s < 0:
            return None
        results = self.measures.results(analysis, pool.members.answering.endpoints, pool.running)
        if rollout.verdict_of(results) is None and overdue_s < 2 * TICK_S:
            return None  # A replica that saw more of the traffic may know better.
        self._sampled_at_s = now_s
        if queries := [metric for metric in analysis.metrics if metric.query]:
            # Its HTTP client would slow every start, and loading it on the event loop would pause every stream.
            await asyncio.to_thread(import_module, "epp.rollouts.promql")
            from epp.rollouts.promql import query_all

            results += await query_all(plan.prometheus, queries, self._placeholders(state, run))

        def judge(latest: State) -> State:
            still_ours = latest.run == run and rollout.running_analysis(latest, self.plan) == analysis
            return rollout.sampled(latest, self.plan, results, self.wall_clock()) if still_ours else latest

        return judge

    def _placeholders(self, state: State, run: Run) -> dict[str, str | None]:
        labels = self._endpoints[0].labels if self._endpoints else {}
        service = labels.get("ome.io/inferenceservice", self.name)
        component = labels.get("component", "engine")
        return {
            "CanaryRevision": run.revision,
            "StableRevision": state.stable,
            "CanaryService": f"{service}-{component}-rev-{run.revision}",
            "StableService": f"{service}-{component}-rev-{state.stable}",
            "ISVCName": service,
            "Component": component,
            "Namespace": self._namespace,
        }


def _gives_traffic(before: State, after: State) -> bool:
    if after.stable != before.stable:
        return True
    return after.run is not None and after.run.traffic > (before.run.traffic if before.run else 0)
