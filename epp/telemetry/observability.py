"""All that watches the picker, put together: the scraper, the metrics port and the admin port."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

from epp.common.http_port import serving
from epp.config.options import Options
from epp.dataplane.extproc.context import Context
from epp.dataplane.transport.tls import server_context
from epp.discovery.scrape.scraper import Scraper
from epp.telemetry.admin.decisions import REMEMBERED_DECISIONS, Decisions
from epp.telemetry.admin.explanation import explanation
from epp.telemetry.admin.server import AdminServer
from epp.telemetry.admin.status import Status
from epp.telemetry.metrics.counts import RequestCounts
from epp.telemetry.metrics.page import Metrics
from epp.telemetry.metrics.pools import publish_endpoints, publish_pools
from epp.telemetry.metrics.port import TokenCheck, metrics_app
from epp.telemetry.metrics.process import LoopLag, publish_process
from epp.telemetry.metrics.requests import publish_requests


class Observability:
    def __init__(self, options: Options, context: Context, is_ready: Callable[[], bool]) -> None:
        router = context.router
        self._options, self._context = options, context
        self.scraper, self._lag = Scraper(router), LoopLag()
        self._counts, self._decisions = RequestCounts(context), Decisions(router)
        router.observers += [self._counts, self._decisions]
        context.turned_away += [self._counts.turned_away, self._decisions.turned_away]

        self.metrics = metrics = Metrics()
        self.metrics_port = options.metrics_port
        self.check_token: TokenCheck = _nobody_can_check  # Asked only with `Options.metrics_auth`.
        publish_requests(metrics, router, self._counts)
        publish_pools(metrics, router)
        publish_endpoints(metrics, router)
        publish_process(metrics, context, self._lag)
        metrics.counter("epp_scrape_failures_total", "Failed scrapes.", self.scraper.failures.items, ("pool",))

        self.admin = AdminServer(options)
        self._status = Status(router, self.scraper, self._counts, self._decisions, self.admin.notes, is_ready)
        self.admin.route("/api/status", self._report)
        self.admin.route("/api/explain", self._explain)

    def follow_fleet(self) -> None:
        self.scraper.follow_fleet()
        self._counts.follow_fleet()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        options = self._options
        async with AsyncExitStack() as ports:
            await ports.enter_async_context(self.admin.listening())
            if options.metrics_port is not None:
                app = metrics_app(self.metrics, self.check_token if options.metrics_auth else None)
                port = serving(app, options.host, options.metrics_port, "--metrics-port", _metrics_tls(options))
                self.metrics_port = await ports.enter_async_context(port)
            yield

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.scraper.run())
            tasks.create_task(self._lag.run())

    async def _report(self, _: Request) -> object:
        return self._status.report()

    async def _explain(self, request: Request) -> object:
        if decision := self._decisions.find(request.query_params.get("id", "")):
            return explanation(decision, self._context.router.clock())
        raise HTTPException(
            404,
            f"This picker has no such request in progress or among the last {REMEMBERED_DECISIONS:,}. "
            "The id is the x-request-id header; with several replicas, ask each.",
        )


async def _nobody_can_check(_: str) -> int:
    return 503


def _metrics_tls(options: Options) -> ssl.SSLContext | None:
    if not options.metrics_tls:
        return None
    return server_context(options.metrics_tls, ["http/1.1"], options.metrics_client_ca)
