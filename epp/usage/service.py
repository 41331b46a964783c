"""Keeps the ledger saved and shared, and the budgets in step with it. No request waits for any of that."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from typing import TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from epp.common.database import StateFileError
from epp.common.problems import ProblemLatch
from epp.discovery.fleet import Fleet
from epp.telemetry.admin.server import AdminServer
from epp.telemetry.admin.troubles import Section, Trouble
from epp.telemetry.metrics.page import Metrics
from epp.usage.ledger import Ledger
from epp.usage.report import PAGE_ROWS, Page, Query, largest_tenants, page_of, plain_rows
from epp.usage.sharing import Position, Row, StoreAwayError, UsageStore, new_name
from routing.admission.quotas import Quotas
from routing.config.pool import Tenant

SAVE_EVERY_S = 0.5
RECOUNT_EVERY_S = 10.0
MAX_WAIT_S = 10.0  # For the disk and the store, as the picker starts and as it stops, and for a report.
ROWS_AT_ONCE = 500  # Bounds how long sharing keeps the event loop, and the store.

Spent = dict[date, Counter[str]]  # By the first day of a period that runs until now, and by tenant.
T = TypeVar("T")
log = logging.getLogger(__name__)


class LedgerService:
    def __init__(
        self,
        ledger: Ledger,
        quotas: Quotas,
        store: UsageStore | None = None,
        *,
        save_every_s: float = SAVE_EVERY_S,
        recount_every_s: float = RECOUNT_EVERY_S,
        max_wait_s: float = MAX_WAIT_S,
    ) -> None:
        self._ledger = ledger
        self._quotas = quotas
        self._store = store
        self._save_every_s = save_every_s
        self._recount_every_s = recount_every_s
        self._max_wait_s = max_wait_s
        self._thread = ThreadPoolExecutor(1, "ledger")  # Its own, so that a disk that hangs holds up nothing else.
        self._saving_problem = ProblemLatch()
        self._sharing_problem = ProblemLatch()
        self._reading_problem = ProblemLatch()
        self._sharing = asyncio.Lock()
        self._time_to_share = asyncio.Event()
        self._tenants: Sequence[Tenant] = ()
        self._tenants_changed = asyncio.Event()
        self._spent_at_start: Spent = {}

    def publish(self, admin: AdminServer, metrics: Metrics) -> None:
        admin.route("/api/usage", self._answer)
        admin.route("/api/usage/today", self._today)
        admin.add_section("usage_is_saved", self._section)
        metrics.gauge(
            "epp_usage_unsaved_requests",
            "Requests whose usage is not in the ledger's file yet.",
            lambda: self._ledger.unsaved_requests,
        )
        metrics.gauge(
            "epp_usage_saving",
            "0 while the ledger's file cannot be written.",
            lambda: int(not self._saving_problem.current),
        )

    async def prepare(self, fleet: Fleet) -> None:
        """With budgets, the picker is not ready until it knows what is spent."""
        if fleet.is_first and any(tenant.budget for tenant in fleet.config.tenants):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._max_wait_s):
                    await self._share()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._max_wait_s):
                    self._spent_at_start = await self._spent()

    def commit(self, fleet: Fleet) -> None:
        """After the router's."""
        tenants = fleet.config.tenants
        models = (model for pool in fleet.pools.values() for model in pool.config.models)
        self._ledger.list_names((tenant.name for tenant in tenants), models)
        self._recount(self._spent_at_start)
        self._spent_at_start = {}
        if tenants != self._tenants:
            self._tenants = tenants
            self._tenants_changed.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_recounting())
                tasks.create_task(self._keep_sharing())
                while True:
                    await asyncio.sleep(self._save_every_s)
                    await self._save()
                    self._time_to_share.set()
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop(), self._max_wait_s)
            if self._store:
                await self._store.close()

    async def page(self, query: Query) -> Page:
        """Raises StateFileError or TimeoutError if the file cannot be read."""
        start = query.start()
        missing = None if query.after else await self._catch_up()
        async with asyncio.timeout(self._max_wait_s / 2):
            sums = await self._off_the_loop(self._ledger.sums, start, query.until.isoformat(), PAGE_ROWS)
        page = await self._off_the_loop(page_of, sums, PAGE_ROWS)
        if query.after:
            return page
        if missing:
            page.incomplete = f"Other replicas' usage may be missing: {missing}"
        if problem := self._saving_problem.current:
            page.notes.append(f"The latest usage is only in memory, since {problem}")
        if self._store and start.day < (first_day := self._first_shared_day()):
            page.notes.append(f"Days before {first_day} have left the store, and are as this replica's file has them")
        return page

    async def _answer(self, request: Request) -> Page:
        try:
            with self._unreadable_as_503():
                return await self.page(msgspec.convert(dict(request.query_params), Query))
        except msgspec.DecodeError as cause:
            raise HTTPException(400, f"The query is wrong: {cause}") from None

    async def _today(self, _: Request) -> object:
        day = self._ledger.today().isoformat()
        with self._unreadable_as_503():
            async with asyncio.timeout(self._max_wait_s / 2):
                return await self._off_the_loop(lambda: largest_tenants(day, self._ledger.sums_by_tenant(day)))

    async def _section(self) -> Section:
        troubles = []
        if unsaved := self._saving_problem.current:
            troubles.append(Trouble("warning", f"The latest usage is only in memory, since {unsaved}."))
        if unshared := self._sharing_problem.current:
            troubles.append(Trouble("warning", f"Usage is not summed over replicas, since {unshared}."))
        return Section(not unsaved, troubles)

    @contextmanager
    def _unreadable_as_503(self) -> Iterator[None]:
        try:
            yield
        except (StateFileError, TimeoutError) as cause:
            why = str(cause) or "the disk does not answer"
            raise HTTPException(503, f"{self._ledger.file.path} cannot be read: {why}.") from None

    async def _save(self) -> None:
        if not self._ledger.unsaved_requests:
            return
        try:
            await self._off_the_loop(self._ledger.save)
        except StateFileError as cause:
            for problem in self._saving_problem.update(f"{self._ledger.file.path} cannot be written: {cause}"):
                log.warning("Usage is kept in memory until it can be saved, since %s. See --state-dir", problem)
        else:
            if self._saving_problem.clear():
                log.info("Usage is saved in %s again", self._ledger.file.path)

    async def _stop(self) -> None:
        await self._save()
        if self._ledger.unsaved_requests:
            await self._rescue()
        await self._share()

    async def _rescue(self) -> None:
        """The file will not take the last of the usage, so it goes to the store, or else to the log."""
        unsaved = await self._off_the_loop(self._ledger.unsaved)
        writer = new_name()
        rows = [Row(group, writer, counts) for group, counts in unsaved.items()]
        try:
            with suppress(StoreAwayError):
                while rows and self._store:
                    await self._store.exchange(rows[:ROWS_AT_ONCE], Position(writer, 0), self._first_shared_day())
                    del rows[:ROWS_AT_ONCE]
        finally:
            if rows:
                lost = plain_rows({row.group: row.counts for row in rows})
                log.error("This usage could not be saved in %s", self._ledger.file.path, extra={"usage": lost})

    async def _keep_sharing(self) -> None:
        while self._store:
            await self._time_to_share.wait()
            self._time_to_share.clear()
            await self._share()

    async def _catch_up(self) -> str | None:
        """Gives the reason if it could not."""
        try:
            async with asyncio.timeout(self._max_wait_s / 2):
                await self._share()
        except TimeoutError:
            return "this replica has not caught up with the store yet"
        return self._sharing_problem.current

    async def _share(self) -> None:
        if not self._store:
            return
        try:
            async with self._sharing:
                while await self._exchange(self._store):
                    pass
        except (StateFileError, StoreAwayError) as cause:
            where = self._ledger.file.path if isinstance(cause, StateFileError) else "the store"
            was_failing = self._sharing_problem.current
            self._sharing_problem.update(f"{where} failed: {cause}")
            if not was_failing:
                log.warning("Usage is not summed over replicas, since %s", self._sharing_problem.current)
        else:
            if self._sharing_problem.clear():
                log.info("Usage is summed over replicas again")

    async def _exchange(self, store: UsageStore) -> bool:
        """Says whether there is more to send or to read."""
        file = self._ledger.file
        first_day = self._first_shared_day()
        position = await self._off_the_loop(file.position)
        rows = await self._off_the_loop(file.unshared, first_day, ROWS_AT_ONCE)
        received = await store.exchange(rows, position, first_day)
        if rows or not received or received.change != position.change:
            await self._off_the_loop(file.exchanged, position, rows, received)
        return not received or received.has_more or len(rows) == ROWS_AT_ONCE

    def _first_shared_day(self) -> str:
        assert self._store
        return (self._ledger.today() - timedelta(days=self._store.kept_days - 1)).isoformat()

    async def _keep_recounting(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._recount_every_s):
                    await self._tenants_changed.wait()
            self._tenants_changed.clear()
            if self._quotas.budgets:
                self._recount(await self._spent())

    def _recount(self, spent: Spent) -> None:
        for first_day, by_tenant in spent.items():
            self._quotas.recount(first_day, by_tenant, has_replicas=not self._sharing_problem.current)

    async def _spent(self) -> Spent:
        """Today's and this month's. It is read a day at a time, so that saving is not held up."""
        today = self._ledger.today()
        this_month = Counter[str]()
        try:
            for day in range(1, today.day + 1):
                latest = await self._off_the_loop(self._ledger.tokens_by_tenant, today.replace(day=day).isoformat())
                this_month.update(latest)
        except StateFileError as cause:
            for problem in self._reading_problem.update(f"{self._ledger.file.path} cannot be read: {cause}"):
                log.warning("Budgets count only what was spent since the picker started, since %s", problem)
            return {}
        self._reading_problem.clear()
        return {today: latest, today.replace(day=1): this_month}

    async def _off_the_loop(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


async def no_ledger(_: Request) -> Page:
    raise HTTPException(404, "A picker on port 0 keeps no ledger, since the file is named by its port. Give it one.")
