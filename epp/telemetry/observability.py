"""All that watches the picker and its engines, put together: scrapes, KV events, the metrics and admin ports."""

import asyncio
import random
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

from epp.common.http_port import serving
from epp.config.model import Config
from epp.config.options import Options
from epp.dataplane.auth.keys import Authenticator
from epp.dataplane.extproc.events import Events
from epp.dataplane.extproc.upload import BodyBudget
from epp.dataplane.transport.tls import server_context
from epp.discovery.fleet import Fleet
from epp.discovery.ranks import Ranks
from epp.discovery.scrape.scraper import Scraper
from epp.kv_events.reader import KvEventsReader
from epp.telemetry.admin.decisions import REMEMBERED_DECISIONS, Decisions
from epp.telemetry.admin.explanation import explanation
from epp.telemetry.admin.server import AdminServer
from epp.telemetry.admin.status.endpoints import Endpoints
from epp.telemetry.admin.status.report import Status
from epp.telemetry.metrics.counts import RequestCounts
from epp.telemetry.metrics.flows import Flows
from epp.telemetry.metrics.page import Metrics
from epp.telemetry.metrics.pools import publish_endpoints, publish_pools
from epp.telemetry.metrics.port import TokenCheck, metrics_app
from epp.telemetry.metrics.process import LoopLag, publish_process
from epp.telemetry.metrics.requests import publish_requests
from epp.upstream.access import AccessProblems
from routing.router import Router


class Observability:
    def __init__(
        self,
        options: Options,
        config: Config,
        router: Router,
        authenticator: Authenticator,
        budget: BodyBudget,
        events: Events,
        is_ready: Callable[[], bool],
        check_token: TokenCheck | None = None,
        access: AccessProblems | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`check_token` is asked only with `Options.metrics_auth`."""
        self._options = options
        self._router = router
        self._fleet = Fleet(config)
        self._check_token = check_token or _nobody_can_check
        self.scraper = Scraper(router, random.Random(), ranks=ranks)
        self._kv_events = KvEventsReader(router)
        self.endpoint_followers = self.scraper.commit, self._kv_events.commit  # Each is called after `commit`.
        self._lag = LoopLag()
        self._counts = RequestCounts(router, Flows(router, authenticator))
        self._decisions = Decisions(router)
        router.observers += [self._counts, self._decisions]

        self.metrics = metrics = Metrics()
        self.metrics_port = options.metrics_port
        publish_requests(metrics, router, self._counts, lambda: self._fleet)
        publish_pools(metrics, router)
        publish_endpoints(metrics, router)
        publish_process(metrics, events, budget, self._lag)
        metrics.counter("epp_scrape_failures_total", "Failed scrapes.", self.scraper.failures.items, ("pool",))
        metrics.counter(
            "epp_kv_event_batches_total", "Batches of KV events.", self._kv_events.batches.items, ("pool", "result")
        )

        self._tracer = None
        if options.tracing:
            from epp.telemetry.tracing.tracer import open_tracer

            self._tracer = open_tracer(options.tracing, router.clock)
        if self._tracer:
            events.begin_trace = self._tracer.begin
            router.observers.append(self._tracer)
            self._tracer.publish(metrics)

        self.admin = AdminServer(options)
        endpoints = Endpoints(self.scraper, self._kv_events, access or AccessProblems())
        self._status = Status(
            router, endpoints, self._counts, self._decisions, self.admin.notes, self.admin.sections, is_ready
        )
        self.admin.route("/api/status", self._report)
        self.admin.route("/api/explain", self._explain)

    def commit(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._counts.commit(fleet)
        self._decisions.commit()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        options = self._options
        async with AsyncExitStack() as ports:
            await ports.enter_async_context(self.admin.listening())
            if options.metrics_port is not None:
                app = metrics_app(self.metrics, self._check_token if options.metrics_auth else None)
                port = serving(app, options.host, options.metrics_port, "--metrics-port", _metrics_tls(options))
                self.metrics_port = await ports.enter_async_context(port)
            yield

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.scraper.run())
            tasks.create_task(self._kv_events.run())
            tasks.create_task(self._lag.run())
            if self._tracer:
                tasks.create_task(self._tracer.run())

    async def _report(self, _: Request) -> object:
        return await self._status.report()

    async def _explain(self, request: Request) -> object:
        if decision := await self._decisions.find(request.query_params.get("id", "")):
            return explanation(decision, self._router.clock())
        raise HTTPException(
            404,
            f"This picker has no such request in progress or among the last {REMEMBERED_DECISIONS:,}. "
            "The id is the x-request-id header, or a trace id; with several replicas, ask each.",
        )


async def _nobody_can_check(_: str) -> int:
    return 503


def _metrics_tls(options: Options) -> ssl.SSLContext | None:
    if not options.metrics_tls:
        return None
    return server_context(options.metrics_tls, ["http/1.1"], options.metrics_client_ca)
