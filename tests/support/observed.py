"""The picker's metrics and admin port: over a router that the test drives, or in a picker on the test's loop."""

import asyncio
import time
from contextlib import asynccontextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from epp.config.model import Config, PoolConfig
from epp.config.options import Options
from epp.discovery.fleet import Fleet, ListedPool
from epp.picker import Picker
from epp.telemetry.observability import Observability
from routing.config.schema import from_plain
from tests.support.exchange import Desk

ANY_PORTS = {"grpc_port": 0, "health_port": None, "metrics_port": 0, "admin_port": 0, "shutdown_delay_s": 0}


class Page:
    """A metrics page, as Prometheus's own client reads it."""

    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def series(self, metric, /, **labels):
        return [s for s in self.samples if s.name == metric and labels.items() <= s.labels.items()]

    def __call__(self, metric, /, **labels):
        """The sum of the matching series, or None if there is none."""
        found = self.series(metric, **labels)
        return sum(sample.value for sample in found) if found else None


class Observed(Desk):
    """A desk that is watched as the picker watches its own."""

    def __init__(self, specs=2, config=None, options=None, check_token=None, **settings):
        super().__init__(specs, config, **settings)
        options = Options(**ANY_PORTS | (options or {}))
        parts = self.fleet.router, self.authenticator, self.budget, self.events
        self.observability = Observability(options, self.config, *parts, lambda: True, check_token)
        self._settings = settings
        self.update()

    def update(self, specs=None):
        self.fleet.update(specs)
        pool = from_plain({"name": "chat", "endpoints": [], **self._settings}, PoolConfig)
        specs = tuple(endpoint.spec for endpoint in self.fleet.pool.endpoints.values())
        fleet = Fleet(self.config, {"chat": ListedPool(pool, specs)})
        for commit in self.observability.commit, *self.observability.endpoint_followers:
            commit(fleet)

    async def page(self):
        return Page(b"".join([piece async for piece in self.observability.metrics.page()]).decode())

    @asynccontextmanager
    async def admin(self):
        async with self.observability.listening(), httpx.AsyncClient(base_url=self.observability.admin.url) as client:
            yield client


def picker_of(*pools):
    return started(Picker(Options(**ANY_PORTS), from_plain({"pools": pools}, Config)))


@asynccontextmanager
async def started(picker):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(picker.run())
        await picker.reconciler.synced.wait()
        try:
            yield picker
        finally:
            picker.stopping.set()


async def eventually(condition, timeout_s=30):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()) and time.monotonic() < deadline_s:
        await asyncio.sleep(0.02)
    assert result, f"still {result!r} after {timeout_s} s"
    return result
