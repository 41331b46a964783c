"""Keeps every endpoint's load fresh, within a budget. Reservations show new load at once, so scrapes can lag."""

import asyncio
import logging
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from epp.common.problems import ProblemLatch
from epp.config.model import PoolConfig
from epp.discovery.fleet import Fleet
from epp.discovery.scrape.probe import NoMetrics, NotConnected, PortClosed, Probe
from epp.engines.metrics import ScrapeError
from epp.upstream.server import Server
from routing.model.endpoint import Endpoint
from routing.model.load import STALE_AFTER_S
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
    pool: Pool
    endpoint: Endpoint
    config: PoolConfig
    server: Server
    probe: Probe | None = None
    has_metrics: bool = True
    started_at_s: float = -math.inf
    scrape: asyncio.Task[None] | None = None
    problem: ProblemLatch = field(default_factory=ProblemLatch)

    def is_due(self, now_s: float, idle_gap_s: float) -> bool:
        waited_s = now_s - self.started_at_s
        if self.scrape or waited_s < self.config.metrics.interval:
            return False
        if waited_s >= idle_gap_s or self.endpoint.attempts:
            return True
        load = self.endpoint.load
        return bool(load and not self.problem.current and (load.queued_requests or load.running_requests))


class Scraper:
    def __init__(
        self,
        router: Router,
        rng: random.Random,
        open_probe: Callable[[PoolConfig, Server], Probe] = Probe,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._router = router
        self._rng = rng
        self._open_probe = open_probe
        self._sleep = sleep
        self._targets: dict[Endpoint, _Target] = {}
        self._departed: list[_Target] = []
        self._without_metrics: set[str] = set()  # Pools of which the log has said so.
        self.failures: Counter[tuple[str]] = Counter()  # By pool.

    def commit(self, fleet: Fleet) -> None:
        failures = {(name,): self.failures[name,] for name in self._router.pools}
        self.failures.clear()  # In place, since the metrics page holds it.
        self.failures.update(failures)
        earlier = self._targets
        self._targets = {}
        for pool in self._router.pools.values():
            config = fleet.pools[pool.name].config
            for endpoint in pool.endpoints.values():
                kept = earlier.get(endpoint)
                server = fleet.pools[pool.name].server(endpoint.spec)
                if kept and (kept.config.metrics, kept.server) == (config.metrics, server):
                    self._targets[endpoint] = earlier.pop(endpoint)
                elif config.metrics.enabled:
                    self._targets[endpoint] = _Target(pool, endpoint, config, server)
        for target in earlier.values():
            if target.scrape:
                target.scrape.cancel()
            if not target.endpoint.health.reachable:
                target.pool.reached(target.endpoint, True)  # No later scrape of this port would bring it back.
        self._departed += earlier.values()

    def scrapes(self, endpoint: Endpoint) -> bool:
        return endpoint in self._targets and self._targets[endpoint].has_metrics

    def problem_of(self, endpoint: Endpoint) -> str | None:
        target = self._targets.get(endpoint)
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
        endpoint = target.endpoint
        probe = target.probe = target.probe or self._open_probe(target.config, target.server)
        try:
            pool.scraped(endpoint, await probe.read())
        except NoMetrics as error:
            target.has_metrics = False
            target.problem.clear()
            pool.reached(endpoint, True)
            if pool.name not in self._without_metrics:
                self._without_metrics.add(pool.name)
                log.info("Pool %s is taken for a provider or a gateway. At %s, %s", pool.name, probe.url, error)
        except ScrapeError as error:
            self.failures[pool.name,] += 1
            if isinstance(error, PortClosed):
                pool.reached(endpoint, False)
            elif not isinstance(error, NotConnected):
                pool.reached(endpoint, True)
            if target.problem.update(str(error)):
                effect = "judged by its requests in flight" if endpoint.health.reachable else "set aside"
                log.warning("Cannot scrape %s, so the endpoint is %s: %s", probe.url, effect, error)
        except Exception:
            log.exception("Scraping %s failed", probe.url)  # Whatever an endpoint sends, routing goes on.
        else:
            target.has_metrics = True
            if target.problem.clear():
                log.info("Scraping %s again", probe.url)
        finally:
            target.scrape = None
