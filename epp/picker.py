"""Puts the parts together, runs them, and stops them in order."""

import asyncio
import gc
import logging
import random
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING

from epp.config.documents import ConfigError
from epp.config.loading import current
from epp.config.model import Config, PoolConfig
from epp.config.options import Options
from epp.config.watched_file import WatchedFile
from epp.dataplane.auth.keys_file import KeyFollower
from epp.dataplane.extproc.context import Context
from epp.dataplane.extproc.exchange import Exchange
from epp.dataplane.transport.server import ExtProcServer
from epp.discovery.fleet import Fleet
from epp.discovery.listed_source import Resolver, watch_listed
from epp.rollouts.file_store import FileStore, default_state_dir
from epp.rollouts.service import Rollouts
from epp.rollouts.store import StateStore
from epp.telemetry.capture.recorder import Recorder
from epp.telemetry.observability import Observability
from routing.router import Router
from routing.scheduling.pool import PoolSnapshot

if TYPE_CHECKING:
    from epp.kube.cluster import Cluster

# Runs for as long as the picker does, and is cancelled after the last stream has drained.
Service = Callable[[], Coroutine[None, None, None]]

log = logging.getLogger(__name__)


class Picker:
    def __init__(self, options: Options, config: Config | WatchedFile[Config]) -> None:
        self.options = options
        self._config_file = config if isinstance(config, WatchedFile) else None
        config = current(config)
        self.router = Router(time.monotonic, random.Random(), self._wake_at)
        self.context = Context(self.router, config)
        self.keys = KeyFollower(self.context)
        self._resolver = Resolver()
        self.fleet = Fleet(self.router, config, self._watch_pool)
        self.server = ExtProcServer(options, partial(Exchange, self.context), self.is_ready)
        self.context.unsent_bytes = lambda: self.server.usage.unsent_bytes
        self.context.run_aside = self._run_aside
        self._body_thread = ThreadPoolExecutor(1, "bodies")
        self.stopping = asyncio.Event()
        self._timer: tuple[float, asyncio.TimerHandle] | None = None

        rollouts = Rollouts(self.context, self.fleet, self._rollout_store)
        recorder = Recorder(self.context, self.fleet)
        self.observability = Observability(options, self.context, self.is_ready)
        self.admin, self.metrics = self.observability.admin, self.observability.metrics
        self.fleet.after_change += [self.observability.follow_fleet, self._follow_keys]
        rollouts.publish(self.admin, self.metrics)
        recorder.publish(self.metrics)
        self.services: list[Service] = [
            self.fleet.run,
            self._follow_config,
            self.keys.run,
            self.observability.run,
            rollouts.run,
            recorder.run,
        ]

        if options.metrics_auth:
            self.observability.check_token = self.cluster.may_read_metrics
        self._election = self.cluster.election(config, options.leader_service) if options.leader_election else None
        if self._election:
            self.services.append(partial(self._election.run, self.fleet.synced, self.stopping))
        self._link = None
        if config.store:
            from epp.replicas.replication_client import ReplicationClient

            self._link = ReplicationClient(self.context, config.store)
            self._link.publish(self.metrics)
            self.services.append(partial(self._link.run, self.fleet.synced))

    @property
    def config(self) -> Config:
        return self.context.config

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
        return self.fleet.synced.is_set() and not self.stopping.is_set() and not is_standby

    async def run(self) -> None:
        """Serves until `stopping` is set, then drains."""
        try:
            async with self.observability.listening(), asyncio.TaskGroup() as tasks:
                await self.server.start()
                running = [tasks.create_task(service()) for service in self.services]
                await self.stopping.wait()
                log.info("Stopping, with %d streams open", self.context.open_exchanges)
                self.router.drain()
                await asyncio.sleep(self.options.shutdown_delay_s)
                await self.server.drain(self.options.shutdown_timeout_s)
                for task in running:
                    task.cancel()
        except* ConfigError as errors:
            raise _first(errors) from None

    async def run_as_process(self) -> None:
        def stop() -> None:
            self.stopping.set()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for open streams.

        for stop_signal in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(stop_signal, stop)
        # Requests leave no cycles behind, so the collector has little to find, and each run of it stalls every stream.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        # glibc keeps twice its largest freed block (32 MiB at most) for reuse. Freeing one now spares large bodies
        # the page faults of fresh memory, a third of their cost.
        bytes(31 * 2**20)
        # How long the event loop waits for a thread to let go of the interpreter. Python's default is 5 ms.
        sys.setswitchinterval(0.0005)
        await self.run()

    def _watch_pool(self, pool: PoolConfig) -> AsyncIterator[PoolSnapshot]:
        return self.cluster.watch_pool(pool) if pool.on_kubernetes else watch_listed(pool, self._resolver)

    def _rollout_store(self, pool: PoolConfig) -> StateStore:
        if pool.on_kubernetes:
            return self.cluster.rollout_store(pool)
        if self._link:
            from epp.replicas.rollout_store import ValkeyStore

            return ValkeyStore(self._link.client, self._link.store, pool.name)
        config_path = self._config_file.path if self._config_file else None
        return FileStore(self.options.state_dir or default_state_dir(config_path, self.options.grpc_port), pool.name)

    async def _follow_config(self) -> None:
        if self._config_file:
            async for config in self._config_file.changes():
                if config.store != (self._link.store if self._link else None):
                    log.warning("The change to `store` takes effect at the next start")
                self.context.config = config
                self.fleet.configure(config)
                self._follow_keys()

    def _follow_keys(self) -> None:
        self.keys.follow_config(self.fleet.is_current)

    def _run_aside(self, work: Callable[[], object], then: Callable[[Callable[[], object]], None]) -> None:
        running = asyncio.get_running_loop().run_in_executor(self._body_thread, work)
        running.add_done_callback(lambda done: then(done.result))

    def _wake_at(self, at_s: float) -> None:
        if self._timer is None or at_s < self._timer[0]:
            if self._timer:
                self._timer[1].cancel()
            # uvloop rounds to milliseconds. Woken early, the queue would ask again at once, and spin until it is time.
            delay_s = at_s - time.monotonic()
            self._timer = at_s, asyncio.get_running_loop().call_later(delay_s + 0.001 * (delay_s > 0), self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.router.tick()


def _first(errors: BaseException) -> BaseException:
    return _first(errors.exceptions[0]) if isinstance(errors, BaseExceptionGroup) else errors
