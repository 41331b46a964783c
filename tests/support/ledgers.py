"""A ledger and its service, over a router whose clock the test moves. That clock is also its Unix time."""

import asyncio
from contextlib import asynccontextmanager, suppress

from epp.config.model import Config
from epp.discovery import fleet as discovery
from epp.usage.ledger import Ledger
from epp.usage.ledger_file import LedgerFile
from epp.usage.report import Query
from epp.usage.service import LedgerService
from routing.config.schema import from_plain
from routing.model.outcome import Outcome, Usage
from tests.support.routing import Fleet, chat

NOON_S = 1_800_014_400  # On 2027-01-15.
DAY_S = 86_400


class Replica:
    def __init__(self, path, store, tenants, at_s, bounds, intervals):
        self.fleet = Fleet(1, tenants, traffic={"algorithm": "RoundRobin"})
        self.fleet.now = at_s
        self.ledger = Ledger(
            path if isinstance(path, LedgerFile) else LedgerFile(path), lambda: self.fleet.now, **bounds
        )
        self.fleet.router.observers.append(self.ledger)
        self.service = LedgerService(self.ledger, self.fleet.router.quotas, store, **intervals)

    def serve(self, tokens=10, tenant="shop", key="web", model="llama"):
        reservation = self.fleet.reservation(chat(tenant=tenant, key_name=key, model=model))
        reservation.release(Outcome(200, True, Usage(tokens, 0)))

    def spent(self, tenant="shop"):
        return self.fleet.router.quotas.budgets[tenant].spent

    async def rows(self):
        page = await self.service.page(Query())
        rows = page.rows
        while page.next:
            page = await self.service.page(Query(after=page.next))
            rows += page.rows
        return rows

    async def tokens(self):
        return sum(row["input_tokens"] for row in await self.rows())


@asynccontextmanager
async def replica(path, store=None, tenants=(), at_s=NOON_S, bounds=None, **intervals):
    """Leaving it is a clean stop."""
    made = Replica(path, store, tenants, at_s, bounds or {}, {"save_every_s": 0.01, **intervals})
    config = from_plain({"pools": [{"name": "chat", "endpoints": [], "models": ["llama"]}], "tenants": tenants}, Config)
    first = discovery.Fleet(config, {"chat": discovery.ListedPool(config.pools[0], ())}, is_first=True)
    running = asyncio.create_task(made.service.run())
    await asyncio.sleep(0)  # A task that is cancelled before its first step runs no `finally`.
    await made.service.prepare(first)
    made.service.commit(first)
    try:
        yield made
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
