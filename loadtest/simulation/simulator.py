"""Runs a workload through the real routing code and simulated engines, on a virtual clock.

Routing is told only what it would be in production: prompt bytes, first tokens, how replies ended, and late scrapes.
"""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random
from typing import Literal

from loadtest.engine.model import Engine, Job, Profile
from loadtest.report.scoring import Record
from loadtest.workloads.synthetic import STATED_MAX_TOKENS, Turn, Workload
from routing.config.pool import PoolSettings
from routing.model.endpoint import EndpointSpec, Load
from routing.model.health import Verdict
from routing.model.request import Outcome, Refusal, Request, Usage
from routing.model.reservation import Reservation
from routing.policies.registry import PolicyFactory
from routing.replication import HEARTBEAT_S, Replication
from routing.router import Router
from routing.scheduling.pool import PoolSnapshot

ENGINE_BLOCK_TOKENS = 64
SCRAPE_DELAY_S = 0.02
ATTEMPTS = 3  # The picker's choice, and the two fallbacks of `epp gateway`.


@dataclass(frozen=True)
class Change:
    """`add` ignores `endpoint`. A killed endpoint stays listed, and refuses connections."""

    at_s: float
    action: Literal["slow", "kill", "add"]
    endpoint: int = 0  # Counted from 0.
    slowdown: float = 2.0


@dataclass(frozen=True)
class Scenario:
    """The fleet, and what routing gets to see of it."""

    endpoints: int = 4
    profile: Profile = field(default_factory=Profile)
    changes: tuple[Change, ...] = ()
    labels: tuple[Mapping[str, str], ...] = ()  # Endpoints take these in turn.
    streamed: bool = True
    usage_in_streams: bool = False
    session_ids: bool = False
    reports_cache: bool = True  # Its size, use and hits, in scrapes.
    replicas: int = 1
    replica_delay_s: float = 0.005


@dataclass(frozen=True)
class Strategy:
    """A way to route. With no `policy`, the settings' algorithm is used."""

    settings: PoolSettings = field(default_factory=lambda: PoolSettings("simulated"))
    policy: PolicyFactory | None = None
    scrape_interval_s: float = 0.5


def simulate(workload: Workload, scenario: Scenario, strategy: Strategy, seed: int = 1) -> list[Record]:
    """A record for each request sent, in the order of sending."""
    return _Simulation(workload, scenario, strategy, seed).run()


class _Timeline:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = count()

    def now(self) -> float:
        return self.now_s

    def at(self, at_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (max(at_s, self.now_s), next(self._serials), action))

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now_s + seconds, action)

    def step(self) -> None:
        self.now_s, _, action = heapq.heappop(self._events)
        action()


class _Alarm:
    """One pending wake-up, which can be brought forward."""

    def __init__(self, timeline: _Timeline, action: Callable[[], None]) -> None:
        self._timeline = timeline
        self._action = action
        self.at_s = math.inf

    def no_later_than(self, at_s: float) -> None:
        if at_s < self.at_s:
            self.at_s = at_s
            self._timeline.at(at_s, self._ring)

    def _ring(self) -> None:
        if self.at_s <= self._timeline.now_s:
            self.at_s = math.inf
            self._action()


@dataclass(slots=True, eq=False)
class _Call:
    turn: Turn
    number: int  # Among its user's turns.
    record: Record
    reservation: Reservation | None = None


class _Server:
    def __init__(self, spec: EndpointSpec, simulation: "_Simulation") -> None:
        self.spec = spec
        self.engine = Engine(simulation.scenario.profile, ENGINE_BLOCK_TOKENS)
        self.alive = True
        self._simulation = simulation
        self._timeline = simulation.timeline
        self._steps_end = _Alarm(self._timeline, self._finish)
        self._began_s: float | None = None

    def accept(self, job: Job) -> None:
        self.engine.add(job)
        if self._began_s is None:
            self._begin()
        else:
            self.interrupt()

    def interrupt(self) -> None:
        if self._began_s is not None:
            self._steps_end.no_later_than(self._began_s + self.engine.interrupt(self._timeline.now_s - self._began_s))

    def kill(self) -> None:
        self.alive, engine = False, self.engine
        for job in [*engine.waiting, *engine.prefilling, *engine.decoding]:
            engine.abort(job)
            self._simulation.end(job.owner, Outcome(None if job.first_step is None else 200), "endpoint died")

    def load(self) -> Load:
        engine, cache = self.engine, self._simulation.scenario.reports_cache
        return Load(
            len(engine.waiting),
            engine.running_requests,
            kv_cache_used_fraction=engine.kv_cache_used_fraction if cache else None,
            kv_cache_tokens=engine.profile.kv_cache_tokens if cache else None,
            prompt_tokens_total=engine.prompt_tokens_total,
            cache_queried_tokens_total=engine.cache_queried_tokens_total if cache else None,
            cache_hit_tokens_total=engine.cache_hit_tokens_total if cache else None,
        )

    def _begin(self) -> None:
        seconds = self.engine.begin()
        self._began_s = None if seconds is None else self._timeline.now_s
        if seconds is not None:
            self._steps_end.no_later_than(self._timeline.now_s + seconds)

    def _finish(self) -> None:
        progress = self.engine.finish()
        self._begin()
        for job in progress.started:
            self._simulation.first_token(job)
        for job in progress.finished:
            self._simulation.finished(job)


class _Simulation:
    def __init__(self, workload: Workload, scenario: Scenario, strategy: Strategy, seed: int) -> None:
        self.scenario = scenario
        self.timeline = _Timeline()
        self._workload = workload
        self._strategy = strategy
        self._rng = Random(seed)
        self._servers: dict[str, _Server] = {}
        self._records: list[Record] = []
        self._until_s = workload.until_s
        self._awaited = set(range(len(workload.users)))  # Users that may yet add to the score.
        self._routers = [self._new_router() for _ in range(scenario.replicas)]
        self._replications: list[Replication] = []
        if scenario.replicas > 1:
            for router in self._routers:
                self._replicate(router)

    def run(self) -> list[Record]:
        self._add_servers(self.scenario.endpoints)
        for change in self.scenario.changes:
            self.timeline.at(change.at_s, partial(self._change, change))
        for number, user in enumerate(self._workload.users):
            self.timeline.at(user.start_s + user.turns[0].think_s, partial(self._send, number, 0))
        while self._awaited:
            self.timeline.step()
        return self._records

    def _new_router(self) -> Router:
        alarm = _Alarm(self.timeline, lambda: router.tick())
        router: Router = Router(
            self.timeline.now, Random(self._rng.random()), alarm.no_later_than, self._strategy.policy
        )
        return router

    def _replicate(self, router: Router) -> None:
        def publish() -> None:
            batch = replication.take_batch()
            for other in self._replications:
                self.timeline.after(self.scenario.replica_delay_s, partial(other.receive, batch))
            alarm.no_later_than(self.timeline.now_s + HEARTBEAT_S)

        alarm = _Alarm(self.timeline, publish)
        replication = Replication(router, str(len(self._replications)), partial(alarm.no_later_than, 0))
        self._replications.append(replication)
        router.observers.append(replication)
        alarm.no_later_than(0)

    def _add_servers(self, servers: int) -> None:
        labels = self.scenario.labels or ({},)
        for number in range(len(self._servers), len(self._servers) + servers):
            server = _Server(EndpointSpec(f"endpoint-{number}:8000", labels[number % len(labels)]), self)
            self._servers[server.spec.address] = server
            for router in self._routers:
                delay_s = self._rng.random() * self._strategy.scrape_interval_s
                self.timeline.after(delay_s, partial(self._scrape, router, server))
        specs = tuple(server.spec for server in self._servers.values())
        for router in self._routers:
            router.update([PoolSnapshot(self._strategy.settings, specs)])

    def _change(self, change: Change) -> None:
        if change.action == "add":
            self._add_servers(1)
            return
        server = list(self._servers.values())[change.endpoint]
        if change.action == "kill":
            server.kill()
        else:
            server.interrupt()
            server.engine.slowdown = change.slowdown

    def _scrape(self, router: Router, server: _Server) -> None:
        pool = router.pools[self._strategy.settings.name]
        endpoint = pool.endpoints[server.spec.address]
        if server.alive:
            self.timeline.after(SCRAPE_DELAY_S, partial(pool.scraped, endpoint, server.load()))
            self.timeline.after(self._strategy.scrape_interval_s, partial(self._scrape, router, server))
        else:
            self.timeline.after(SCRAPE_DELAY_S, partial(pool.reached, endpoint, False))

    def _send(self, user: int, number: int) -> None:
        now_s, turn = self.timeline.now_s, self._workload.users[user].turns[number]
        if now_s > self._until_s:
            self._awaited.discard(user)
        # After a closed loop's first user has finished, the others go on, as load for what is still to be scored.
        if now_s > self._workload.until_s:
            return
        call = _Call(turn, number, Record(user, now_s, turn.transcript.tokens))
        self._records.append(call.record)
        prompt, settings = turn.transcript.prompt(), self._strategy.settings
        request = Request(
            model=settings.models[0] if settings.models else "simulated",
            prompt=prompt,
            body_bytes=prompt.size_bytes,
            streamed=self.scenario.streamed,
            max_output_tokens=STATED_MAX_TOKENS,
            session=turn.session if self.scenario.session_ids else None,
        )
        self._rng.choice(self._routers).submit(request, partial(self._decided, call))

    def _decided(self, call: _Call, decision: Reservation | Refusal) -> None:
        if isinstance(decision, Refusal):
            self.end(call, Outcome(), decision.reason.value)
        else:
            call.reservation = decision
            # As in production, nothing comes back to routing from within its own decision.
            self.timeline.after(0, partial(self._forward, call, decision))

    def _forward(self, call: _Call, reservation: Reservation) -> None:
        """The proxy walks the picker's list until an endpoint takes the connection."""
        servers = (self._servers[endpoint.address] for endpoint in reservation.choice.ranked[:ATTEMPTS])
        server = next((server for server in servers if server.alive), None)
        if server is None:
            reservation.answered(Verdict.FAILED)
            self.end(call, Outcome(503, complete=True), "no endpoint answered")
            return
        reservation.served_by(server.spec.address)
        call.record.endpoint, call.record.side = server.spec.address, reservation.ticket.side
        transcript = call.turn.transcript
        job = Job(transcript.block_hashes(ENGINE_BLOCK_TOKENS), transcript.tokens, call.turn.output_tokens, call)
        try:
            server.accept(job)
        except ValueError:
            self.end(call, Outcome(400, complete=True), "too long for the engine")

    def first_token(self, job: Job) -> None:
        call = job.owner
        call.record.first_token_s = self.timeline.now_s
        call.reservation.answered(Verdict.SERVED)
        if self.scenario.streamed:
            call.reservation.first_token()

    def finished(self, job: Job) -> None:
        call, scenario = job.owner, self.scenario
        call.record.output_tokens, call.record.cached_tokens = job.output_tokens, job.cached_tokens
        usage = Usage()
        if scenario.usage_in_streams or not scenario.streamed:
            usage = Usage(job.prompt_tokens, job.output_tokens, job.cached_tokens if scenario.reports_cache else None)
        self.end(call, Outcome(200, True, usage, job.output_tokens if scenario.streamed else 0))

    def end(self, call: _Call, outcome: Outcome, error: str | None = None) -> None:
        now_s, record = self.timeline.now_s, call.record
        record.ended_s, record.error = now_s, error
        if call.reservation:
            call.reservation.release(outcome)
        turns = self._workload.users[record.user].turns
        if call.number + 1 < len(turns):
            self.timeline.after(turns[call.number + 1].think_s, partial(self._send, record.user, call.number + 1))
            return
        self._awaited.discard(record.user)
        if self._workload.closed_loop:
            self._until_s = min(self._until_s, now_s)
