"""The proxy and the picker on the virtual clock. Every call of the simulator into `routing` is made here.

Routing is told only what it would be in production: prompt bytes, first tokens, how replies ended, and late scrapes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

from msgspec.structs import replace

from epp.config.policies import find_policy
from epp.dataplane.extproc.headers import REQUEST_ID, request_from
from loadtest.engine.model import Job
from loadtest.simulation.clients import Call, HangUp
from loadtest.simulation.scenario import Scenario
from loadtest.simulation.server import Callbacks, Server
from loadtest.simulation.timeline import Alarm, Timeline
from loadtest.workloads.model import STATED_MAX_TOKENS
from loadtest.workloads.sdk import Failure
from routing.config.pool import PoolSettings
from routing.kv_cache.events.changes import Change
from routing.model.endpoint import EndpointSpec
from routing.model.health import Verdict
from routing.model.outcome import Outcome, Refusal, Usage
from routing.model.request import Request
from routing.policies.interface import PolicyFactory
from routing.replication import HEARTBEAT_S, Replication
from routing.router import Router
from routing.scheduling.pool import Pool, PoolSnapshot
from routing.scheduling.reservation import Reservation

SCRAPE_DELAY_S = 0.02
ATTEMPTS = 3  # The picker's choice, and the two fallbacks of `epp gateway`.


@dataclass(frozen=True)
class Strategy:
    """A way to route. With no `policy`, the settings' algorithm is used."""

    settings: PoolSettings = field(default_factory=lambda: PoolSettings("simulated"))
    policy: PolicyFactory | None = None
    scrape_interval_s: float = 0.5

    def find_policy(self, algorithm: str) -> PolicyFactory:
        return self.policy or find_policy(algorithm)


@dataclass(slots=True, eq=False)
class _Exchange:
    call: Call
    reservation: Reservation | None = None
    abort: Callable[[], None] | None = None  # Takes it out of the server that has it.


class Gateway:
    def __init__(self, scenario: Scenario, strategy: Strategy, timeline: Timeline, rng: Random) -> None:
        self.callbacks = Callbacks(self._first_token, self._finished, self._lost)
        self._scenario = scenario
        self._strategy = strategy
        self._timeline = timeline
        self._rng = rng
        self._request_ids = count()
        self._servers: dict[str, Server] = {}
        self._specs: list[EndpointSpec] = []
        self._routers = [self._new_router() for _ in range(scenario.replicas)]
        self._replications: list[Replication] = []
        if scenario.replicas > 1:
            for router in self._routers:
                self._replicate(router)

    def add(self, servers: list[Server]) -> None:
        """The servers must have been given this gateway's `callbacks`."""
        labels = self._scenario.labels or ({},)
        for number, server in enumerate(servers, len(self._specs)):
            address = f"endpoint-{number}:8000"
            self._specs.append(EndpointSpec(address, labels[number % len(labels)]))
            self._servers[address] = server
            for router in self._routers:
                delay_s = self._rng.random() * self._strategy.scrape_interval_s
                self._timeline.after(delay_s, partial(self._scrape, router, address))
        for router in self._routers:
            router.update([PoolSnapshot(self._strategy.settings, tuple(self._specs))])
        for address, server in self._servers.items() if self._scenario.kv_events else ():
            pools = [router.pools[self._strategy.settings.name] for router in self._routers]
            for pool in pools:
                pool.cache.events.follow(pool.endpoints[address])
            server.publish_to(partial(self._published, pools, address))

    def submit(self, call: Call) -> HangUp:
        exchange = _Exchange(call)
        router = self._rng.choice(self._routers)
        submission = router.submit(self._request_of(call), partial(self._decided, exchange))
        return partial(self._hang_up, exchange, partial(router.cancel, submission))

    def _request_of(self, call: Call) -> Request:
        """The headers are read by the picker's own code."""
        settings = self._strategy.settings
        request_class = call.record.request_class
        headers = call.headers | {REQUEST_ID: str(next(self._request_ids))}
        if self._scenario.session_ids and call.turn.session:
            headers["x-session-id"] = call.turn.session
        prompt = call.turn.transcript.prompt()
        # A class has the priority that the mix gives it, unless the pool has an objective of that name.
        has_own_priority = request_class.name and request_class.name not in settings.objectives
        return replace(
            request_from(headers),
            model=settings.models[0] if settings.models else "simulated",
            prompt=prompt,
            body_bytes=prompt.size_bytes,
            streamed=self._scenario.streamed,
            max_output_tokens=STATED_MAX_TOKENS,
            priority=request_class.priority if has_own_priority else None,
        )

    def _new_router(self) -> Router:
        alarm = Alarm(self._timeline, lambda: router.tick())
        router: Router = Router(
            self._timeline.now, Random(self._rng.random()), alarm.no_later_than, self._strategy.find_policy
        )
        return router

    def _replicate(self, router: Router) -> None:
        def publish() -> None:
            batch = replication.take_batch()
            for other in self._replications:
                self._timeline.after(self._scenario.replica_delay_s, partial(other.receive, batch))
            alarm.no_later_than(self._timeline.now_s + HEARTBEAT_S)

        alarm = Alarm(self._timeline, publish)
        replication = Replication(router, str(len(self._replications)), partial(alarm.no_later_than, 0))
        self._replications.append(replication)
        alarm.no_later_than(0)

    def _scrape(self, router: Router, address: str) -> None:
        server = self._servers[address]
        pool = router.pools[self._strategy.settings.name]
        endpoint = pool.endpoints[address]
        if server.alive:
            self._timeline.after(SCRAPE_DELAY_S, partial(pool.scraped, endpoint, server.load()))
            self._timeline.after(self._strategy.scrape_interval_s, partial(self._scrape, router, address))
        else:
            self._timeline.after(SCRAPE_DELAY_S, partial(pool.reached, endpoint, False))

    def _published(self, pools: list[Pool], address: str, change: Change) -> None:
        for pool in pools:
            pool.cache.events.apply(pool.endpoints[address], [change], self._timeline.now_s)

    def _decided(self, exchange: _Exchange, decision: Reservation | Refusal) -> None:
        if isinstance(decision, Refusal):
            # Retry-After is in whole seconds.
            retry_after_s = None if decision.retry_after_s is None else math.ceil(decision.retry_after_s)
            self._end(exchange, Outcome(), Failure(decision.reason.code, decision.status, retry_after_s))
        else:
            exchange.reservation = decision
            # As in production, nothing comes back to routing from within its own decision.
            self._timeline.after(0, partial(self._forward, exchange, decision))

    def _forward(self, exchange: _Exchange, reservation: Reservation) -> None:
        """The proxy walks the picker's list until an endpoint takes the connection."""
        if exchange.call.ended:
            return
        addresses = (endpoint.address for endpoint in reservation.choice.ranked[:ATTEMPTS])
        address = next((address for address in addresses if self._servers[address].alive), None)
        if address is None:
            reservation.answered(Verdict.FAILED)
            self._end(exchange, Outcome(503, complete=True), Failure("no endpoint answered", 503))
            return
        reservation.served_by(address)
        call = exchange.call
        call.record.endpoint = address
        call.record.side = reservation.record.side
        server = self._servers[address]
        session = reservation.stamp or reservation.ticket.request.engine_session
        try:
            job = server.accept(call.turn.transcript, call.turn.output_tokens, exchange, session)
        except ValueError:
            self._end(exchange, Outcome(400, complete=True), Failure("too long for the engine", 400))
            return
        exchange.abort = partial(server.abort, job)

    def _hang_up(self, exchange: _Exchange, cancel_wait: Callable[[], None]) -> None:
        cancel_wait()
        if exchange.abort:
            exchange.abort()
        if exchange.reservation:
            exchange.reservation.release(Outcome())

    def _first_token(self, job: Job) -> None:
        exchange = job.owner
        exchange.call.record.first_token_s = self._timeline.now_s
        exchange.reservation.answered(Verdict.SERVED)
        if self._scenario.streamed:
            exchange.call.streaming = True  # Until now a timeout is retried, even if headers had come.
            exchange.reservation.first_token()

    def _finished(self, job: Job) -> None:
        scenario = self._scenario
        record = job.owner.call.record
        record.output_tokens = job.output_tokens
        record.cached_tokens = job.cached_tokens
        usage = Usage()
        if scenario.usage_in_streams or not scenario.streamed:
            usage = Usage(job.prompt_tokens, job.output_tokens, job.cached_tokens if scenario.reports_cache else None)
        self._end(job.owner, Outcome(200, True, usage, job.output_tokens if scenario.streamed else 0))

    def _lost(self, job: Job) -> None:
        call = job.owner.call
        answered = call.record.first_token_s is not None
        failure = Failure("endpoint died", 200 if call.streaming else None)
        self._end(job.owner, Outcome(200 if answered else None), failure)

    def _end(self, exchange: _Exchange, outcome: Outcome, failure: Failure | None = None) -> None:
        if exchange.reservation:
            exchange.reservation.release(outcome)
        exchange.call.end(exchange.call, failure)
