"""Keeps every endpoint's load fresh, within a budget. Reservations show new load at once, so scrapes can lag."""

import asyncio
import logging
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from epp.common.problems import ProblemLatch
from epp.common.ticks import next_tick
from epp.config.model import PoolConfig
from epp.discovery.fleet import Fleet
from epp.discovery.ranks import Process, Ranks
from epp.discovery.scrape.probe import NoMetrics, NotConnected, PortClosed, Probe
from epp.discovery.scrape.rank_count import RankCount
from epp.engines.metrics import ScrapeError
from epp.upstream.server import Server
from routing.model.endpoint import Endpoint
from routing.model.load import STALE_AFTER_S, Load
from routing.router import Router
from routing.scheduling.pool import Pool

TICK_S = 0.1
# For the whole fleet. Both are exceeded if an endpoint would otherwise go unscraped for longer than LONGEST_GAP_S.
SCRAPES_PER_S = 100
IDLE_SCRAPES_PER_S = 25
LONGEST_GAP_S = 0.7 * STALE_AFTER_S

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Target:
    """One port, whose page serves all the ranks behind it."""

    pool: Pool
    process: Process
    config: PoolConfig
    server: Server
    rank_count: RankCount
    load: Load | None = None
    probe: Probe | None = None
    has_metrics: bool = True
    started_at_s: float = -math.inf
    scrape: asyncio.Task[None] | None = None
    problem: ProblemLatch = field(default_factory=ProblemLatch)

    @property
    def endpoints(self) -> Sequence[Endpoint]:
        return self.pool.members.at(self.process.address)

    def tell(self, endpoint: Endpoint) -> None:
        """A rank that the page no longer shows is about to be removed."""
        if self.load and (load := self.load if endpoint.rank is None else self.load.ranks.get(endpoint.rank)):
            self.pool.scraped(endpoint, load)

    def reached(self, reachable: bool) -> None:
        for endpoint in self.endpoints:
            self.pool.reached(endpoint, reachable)

    def is_due(self, now_s: float, idle_gap_s: float) -> bool:
        waited_s = now_s - self.started_at_s
        if self.scrape or waited_s < self.config.metrics.interval:
            return False
        if waited_s >= idle_gap_s or any(endpoint.attempts for endpoint in self.endpoints):
            return True
        load = self.load
        return bool(load and not self.problem.current and (load.queued_requests or load.running_requests))


class Scraper:
    def __init__(
        self,
        router: Router,
        rng: random.Random,
        open_probe: Callable[[PoolConfig, Server], Probe] = Probe,
        sleep: Callable[[float], Awaitable[None]] = next_tick,
        ranks: Ranks | None = None,
    ) -> None:
        self._router = router
        self._rng = rng
        self._open_probe = open_probe
        self._sleep = sleep
        self._ranks = ranks or Ranks()
        self._targets: dict[Process, _Target] = {}
        self._target_of: dict[Endpoint, _Target] = {}
        self._departed: list[_Target] = []
        self._without_metrics: set[str] = set()  # Pools of which the log has said so.
        self.failures: Counter[tuple[str]] = Counter()  # By pool.

    def commit(self, fleet: Fleet) -> None:
        failures = {(name,): self.failures[name,] for name in self._router.pools}
        self.failures.clear()  # In place, since the metrics page holds it.
        self.failures.update(failures)
        earlier = self._targets
        self._targets = {}
        self._target_of = {}
        for pool in self._router.pools.values():
            config = fleet.pools[pool.name].config
            for endpoint in pool.endpoints.values():
                process = Process.of(pool.name, endpoint.spec)
                kept = earlier.get(process)
                server = fleet.pools[pool.name].server(endpoint.spec)
                if kept and (kept.config.metrics, kept.server) == (config.metrics, server):
                    self._targets[process] = earlier.pop(process)
                elif config.metrics.enabled and process not in self._targets:
                    rank_count = RankCount(server, self._router.clock)
                    self._targets[process] = _Target(pool, process, config, server, rank_count)
                if target := self._targets.get(process):
                    self._target_of[endpoint] = target
                    if not endpoint.load and not target.problem.current:  # The last page has only just shown this rank.
                        target.tell(endpoint)
        for target in earlier.values():
            if target.scrape:
                target.scrape.cancel()
            if not all(endpoint.health.reachable for endpoint in target.endpoints):
                target.reached(True)  # No later scrape of this port would bring it back.
        self._departed += earlier.values()

    def scrapes(self, endpoint: Endpoint) -> bool:
        return endpoint in self._target_of and self._target_of[endpoint].has_metrics

    def problem_of(self, endpoint: Endpoint) -> str | None:
        target = self._target_of.get(endpoint)
        return target.problem.current if target else None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as scrapes:
                while True:
                    await self._close_departed()
                    for target in self._due():
                        # Jitter of a tick either way, so that endpoints that joined together drift apart.
                        target.started_at_s = self._router.clock() - self._rng.uniform(-0.5, 1.5) * TICK_S
                        target.scrape = scrapes.create_task(self._scrape(target))
                    await self._sleep(TICK_S)
        finally:
            self._departed += self._targets.values()
            await self._close_departed()

    def _due(self) -> list[_Target]:
        now_s = self._router.clock()
        endpoints = len(self._targets)
        idle_gap_s = min(LONGEST_GAP_S, endpoints / IDLE_SCRAPES_PER_S)
        due = [target for target in self._targets.values() if target.is_due(now_s, idle_gap_s)]
        due.sort(key=lambda target: target.started_at_s)
        return due[: math.ceil(TICK_S * max(SCRAPES_PER_S, endpoints / LONGEST_GAP_S))]

    async def _close_departed(self) -> None:
        while self._departed:
            if probe := self._departed.pop().probe:
                await probe.close()

    async def _scrape(self, target: _Target) -> None:
        pool = target.pool
        probe = target.probe = target.probe or self._open_probe(target.config, target.server)
        try:
            load = target.load = await probe.read()
            for endpoint in target.endpoints:
                target.tell(endpoint)
            if self._ranks.are_wanted(target.process):
                self._ranks.found(target.process, await target.rank_count.ranks_in(load))
        except NoMetrics as error:
            target.has_metrics = False
            target.problem.clear()
            target.reached(True)
            if pool.name not in self._without_metrics:
                self._without_metrics.add(pool.name)
                log.info("Pool %s is taken for a provider or a gateway. At %s, %s", pool.name, probe.url, error)
        except ScrapeError as error:
            self.failures[pool.name,] += 1
            if isinstance(error, PortClosed):
                target.reached(False)
            elif not isinstance(error, NotConnected):
                target.reached(True)
            if target.problem.update(str(error)):
                is_reachable = all(endpoint.health.reachable for endpoint in target.endpoints)
                effect = "judged by its requests in flight" if is_reachable else "set aside"
                log.warning("Cannot scrape %s, so the endpoint is %s: %s", probe.url, effect, error)
        except Exception:
            log.exception("Scraping %s failed", probe.url)  # Whatever an endpoint sends, routing goes on.
        else:
            target.has_metrics = True
            if target.problem.clear():
                log.info("Scraping %s again", probe.url)
        finally:
            target.scrape = None
