"""Puts the parts together, runs them, and stops them in order."""

import asyncio
import logging
import random
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from epp.common import interpreter
from epp.common.errors import ConfigError
from epp.config.loading import current
from epp.config.model import Config, PoolConfig
from epp.config.options import Options
from epp.config.policies import find_policy
from epp.config.store import Store
from epp.config.watched_file import WatchedFile
from epp.dataplane.auth.keys import Authenticator
from epp.dataplane.auth.keys_file import KeyFollower
from epp.dataplane.bodies.reader import BodyReader, body_thread
from epp.dataplane.extproc.events import Events
from epp.dataplane.extproc.exchange import Exchange
from epp.dataplane.extproc.second_pass import SecondPasses
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.extproc.upload import BodyBudget
from epp.dataplane.transport.server import ExtProcServer
from epp.discovery.fleet import Fleet, Source
from epp.discovery.models import Models
from epp.discovery.ranks import Ranks
from epp.discovery.reconciler import Reconciler
from epp.discovery.resolver import Resolver
from epp.discovery.sources import Sources
from epp.drains.commands import DrainCommands
from epp.drains.keeper import DrainKeeper
from epp.rollouts.service import Rollouts
from epp.state.file_store import FileStore, default_state_dir
from epp.state.keeper import StateKeeper
from epp.state.picker_file import PickerFile, file_name, picker_name
from epp.state.store import StateStore
from epp.telemetry.capture.recorder import Recorder
from epp.telemetry.observability import Observability
from epp.usage.ledger import Ledger
from epp.usage.ledger_file import LedgerFile
from epp.usage.service import LedgerService, no_ledger
from routing.router import Router
from routing.scheduling.pool import PoolSnapshot

if TYPE_CHECKING:
    from epp.kube.cluster import Cluster

# Runs for as long as the picker does, and is cancelled after the last stream has drained.
Service = Callable[[], Coroutine[None, None, None]]

log = logging.getLogger(__name__)


class _Timer(NamedTuple):
    at_s: float
    handle: asyncio.TimerHandle


class Picker:
    def __init__(
        self,
        options: Options,
        config: Config | WatchedFile[Config],
        *,
        source: Source | None = None,
        body_reader: BodyReader | None = None,
        open_rollout_store: Callable[[PoolConfig], StateStore] | None = None,
    ) -> None:
        """Each keyword replaces the part that the picker would make."""
        self.options = options
        self._config_file = config if isinstance(config, WatchedFile) else None
        config = current(config)
        self.stopping = asyncio.Event()
        # Given the shutdown delay. New streams are taken until it returns. Most proxies can only be waited for.
        self.stop_proxy: Callable[[float], Awaitable[None]] | None = None
        self._timer: _Timer | None = None
        self._services: list[Service] = [self._follow_config]
        self.router = Router(time.monotonic, random.Random(), self._wake_at, find_policy, time.time)
        self._settings = ExchangeSettings(config, options.gateway, options.envoy_token, options.allow_origins)
        self.models = Models(self.router, options.gateway, self._settings.upstreams.problems)

        # What a request passes through.
        self.authenticator = Authenticator()
        self._keys = KeyFollower(self.authenticator, config.api_keys_file, options.keys_required)
        self._budget = BodyBudget(config.limits, time.monotonic, self._unsent_bytes)
        self._second_passes = SecondPasses(self.router, config.limits, self._wake_at)
        self._events = Events()
        body_reader = body_reader or BodyReader(body_thread())
        self.open_exchange = partial(
            Exchange,
            self.router,
            self.authenticator,
            self._budget,
            self._second_passes,
            body_reader,
            self._events,
            self._settings,
            self.models.answer if options.gateway else self.models.answer_unless_a_server_can,
        )
        self.server = ExtProcServer(options, self.open_exchange, self.is_ready)

        # Telemetry and rollouts.
        ranks = Ranks()
        self.observability = Observability(
            options,
            config,
            self.router,
            self.authenticator,
            self._budget,
            self._events,
            self.is_ready,
            lambda token: self.cluster.may_read_metrics(token),
            self._settings.upstreams.problems,
            ranks=ranks,
        )
        self.admin = self.observability.admin
        self.metrics = self.observability.metrics
        rollouts = Rollouts(self.router, open_rollout_store or self._rollout_store)
        rollouts.publish(self.admin, self.metrics)
        recorder = Recorder(self.router, self._events, lambda: body_reader.secret.value, random.Random())
        recorder.publish(self.metrics)

        # Reloads. The router commits first, since the others read its pools.
        sources = Sources(lambda pool: self.cluster.watch_pool(pool), Resolver())
        self.reconciler = Reconciler(config, source or sources.watch, ranks)
        self.reconciler.on_prepare(rollouts.prepare)
        self.reconciler.on_prepare(recorder.prepare)
        for commit in self._commit, rollouts.commit, recorder.commit, self.models.commit, self.observability.commit:
            self.reconciler.on_commit(commit)
        for follow in self.observability.endpoint_followers:
            self.reconciler.after_commit(follow)
        self._services += [self.reconciler.run, self._keys.run, self.observability.run, rollouts.run, recorder.run]
        self.add_service(self.models.run)

        # What outlasts a restart.
        if name := file_name(options):
            file = PickerFile(self._state_dir / name)
            keeper = StateKeeper(file, self.router.responses, self.router.quotas, time.time)
            self.reconciler.on_prepare(keeper.prepare)
            self.reconciler.on_commit(keeper.commit)
            self.add_service(keeper.run)
        if name := file_name(options, "usage"):
            self._keep_ledger(LedgerFile(self._state_dir / name), config.store)
        else:
            self.admin.route("/api/usage", no_ledger)
            self.admin.route("/api/usage/today", no_ledger)

        # Other replicas.
        self._election = self.cluster.election(config, options.leader_service) if options.leader_election else None
        if self._election:
            self.add_service(partial(self._election.run, self.reconciler.synced, self.stopping))
        self._replication = None
        if config.store:
            from epp.replicas.replication_client import ReplicationClient

            self._replication = ReplicationClient(self.router, body_reader, config.store)
            self._replication.publish(self.metrics)
            self.add_service(partial(self._replication.run, self.reconciler.synced))

        # Drains, which both outlast a restart and reach other replicas.
        drains = DrainKeeper(self.router, self._drain_store(config), self._replication or self._election)
        DrainCommands(self.router, drains, time.time).publish(self.admin)
        self.reconciler.on_prepare(drains.prepare)
        self.add_service(drains.run)

    @property
    def config(self) -> Config:
        return self.reconciler.config

    def add_service(self, service: Service) -> None:
        """Before `run`."""
        self._services.append(service)

    def reload(self, config: Config) -> None:
        if config.store != (self._replication.store if self._replication else None):
            log.warning("The change to `store` takes effect at the next start")
        if config.api_keys_file:  # Keys that a reload brings count at once, however long its endpoints take.
            self._keys.follow(config.api_keys_file)
        self.reconciler.configure(config)

    @cached_property
    def cluster(self) -> "Cluster":
        from epp.kube.cluster import Cluster

        cluster = Cluster()
        self.metrics.gauge(
            "epp_kubernetes_sync_age_seconds",
            "Seconds since the API server last told of the pool or its pods.",
            lambda: {(pool,): age_s for pool, age_s in cluster.seconds_since_sync().items()},
            labels=("pool",),
        )
        return cluster

    def is_ready(self) -> bool:
        is_standby = self._election and not self._election.may_be_ready
        return self.reconciler.synced.is_set() and not self.stopping.is_set() and not is_standby

    async def run(self) -> None:
        """Serves until `stopping` is set, then drains."""
        try:
            async with self.observability.listening(), asyncio.TaskGroup() as tasks:
                await self.server.start()
                running = [tasks.create_task(service()) for service in self._services]
                await self.stopping.wait()
                log.info("Stopping, with %d streams open", self._events.open_streams)
                self.router.drain(keeps_proxy=self.stop_proxy is not None)
                await self._stop_serving()
                for task in running:
                    task.cancel()
        except* ConfigError as errors:
            raise _first(errors) from None

    async def _stop_serving(self) -> None:
        options = self.options
        allowed_s = options.shutdown_delay_s + options.shutdown_timeout_s
        deadline_s = time.monotonic() + allowed_s
        with suppress(TimeoutError):
            async with asyncio.timeout(allowed_s):
                await (self.stop_proxy or asyncio.sleep)(options.shutdown_delay_s)
        await self.server.drain(max(0, deadline_s - time.monotonic()))

    async def run_as_process(self) -> None:
        def stop() -> None:
            self.stopping.set()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for open streams.

        for stop_signal in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(stop_signal, stop)
        interpreter.tune()
        self.add_service(interpreter.collect_young_garbage)
        self.add_service(partial(interpreter.collect_old_garbage, lambda: not self._events.open_streams))
        await self.run()

    def _commit(self, fleet: Fleet) -> None:
        pools = fleet.pools.values()
        self._budget.configure(fleet.config.limits)
        self._second_passes.configure(fleet.config.limits)
        self._settings.configure(fleet.config, [pool.config for pool in pools])
        snapshots = [PoolSnapshot(pool.config, pool.endpoints) for pool in pools]
        self.router.update(snapshots, fleet.config.tenants, partial(self._commit_servers, fleet))
        # Keys that a reload drops stay for as long as an endpoint that they guarded may serve.
        if fleet.is_complete and fleet.config is self.config:
            self._keys.follow(fleet.config.api_keys_file)

    def _commit_servers(self, fleet: Fleet) -> None:
        self._settings.upstreams.commit(
            {
                endpoint: fleet.pools[pool.name].server(endpoint.spec)
                for pool in self.router.pools.values()
                for endpoint in pool.endpoints.values()
            }
        )

    def _keep_ledger(self, file: LedgerFile, store: Store | None) -> None:
        shared = None
        if store:
            from epp.replicas.client import connect
            from epp.replicas.usage_store import ValkeyUsageStore

            shared = ValkeyUsageStore(connect(store), store)
        ledger = Ledger(file, time.time)
        self.router.observers.append(ledger)
        service = LedgerService(ledger, self.router.quotas, shared)
        service.publish(self.admin, self.metrics)
        self.reconciler.on_prepare(service.prepare)
        self.reconciler.on_commit(service.commit)
        self.add_service(service.run)

    def _unsent_bytes(self) -> int:
        return self.server.usage.unsent_bytes

    def _rollout_store(self, pool: PoolConfig) -> StateStore:
        if pool.on_kubernetes:
            return self.cluster.rollout_store(pool)
        if self._replication:
            from epp.replicas.valkey_store import ValkeyStore

            return ValkeyStore(self._replication.client, self._replication.store, pool.name)
        return FileStore(self._state_dir, pool.name)

    def _drain_store(self, config: Config) -> StateStore:
        if self._replication:
            from epp.replicas.valkey_store import ValkeyStore

            return ValkeyStore(self._replication.client, self._replication.store, "all", "drains")
        if self._election:
            return self.cluster.drain_store(config)
        return FileStore(self._state_dir, picker_name(self.options) or "any", "drains")

    @property
    def _state_dir(self) -> Path:
        config_path = self._config_file.path if self._config_file else None
        return self.options.state_dir or default_state_dir(config_path, self.options.grpc_port)

    async def _follow_config(self) -> None:
        if self._config_file:
            async for config in self._config_file.changes():
                self.reload(config)

    def _wake_at(self, at_s: float) -> None:
        if self._timer:
            if self._timer.at_s <= at_s:
                return
            self._timer.handle.cancel()
        delay_s = at_s - time.monotonic()
        if delay_s > 0:
            # uvloop rounds to milliseconds. Woken early, the queue would ask again at once, and spin until it is time.
            delay_s += 0.001
        self._timer = _Timer(at_s, asyncio.get_running_loop().call_later(delay_s, self._tick))

    def _tick(self) -> None:
        self._timer = None
        self._second_passes.tick()
        self.router.tick()


def _first(errors: BaseException) -> BaseException:
    return _first(errors.exceptions[0]) if isinstance(errors, BaseExceptionGroup) else errors
