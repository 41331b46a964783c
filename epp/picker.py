"""Puts the parts together, runs them, and stops them in order."""

import asyncio
import gc
import logging
import random
import signal
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import cached_property, partial
from typing import TYPE_CHECKING

from epp.config import Config, PoolConfig
from epp.documents import ConfigError
from epp.extproc.context import Context
from epp.extproc.exchange import Exchange
from epp.fleet import Fleet
from epp.listed_source import watch_listed
from epp.options import Options
from epp.transport.server import ExtProcServer
from epp.watched_file import WatchedFile
from routing.pool import PoolSnapshot
from routing.router import Router

if TYPE_CHECKING:
    from epp.kube.cluster import Cluster

# Runs for as long as the picker does, and is cancelled after the last stream has drained.
Service = Callable[[], Coroutine[None, None, None]]

log = logging.getLogger(__name__)


class Picker:
    def __init__(self, options: Options, config: Config | WatchedFile[Config]) -> None:
        self.options = options
        self._config_file = config if isinstance(config, WatchedFile) else None
        config = config.value if isinstance(config, WatchedFile) else config
        self.router = Router(time.monotonic, random.Random(), self._wake_at)
        self.context = Context(self.router, config)
        self.fleet = Fleet(self.router, config, self._watch_pool)
        self.server = ExtProcServer(options, partial(Exchange, self.context), self.is_ready)
        self.services: list[Service] = [self.fleet.run, self._follow_config]
        self.listening = asyncio.Event()
        self.stopping = asyncio.Event()
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._election = self.cluster.election(config, options.leader_service) if options.leader_election else None
        if self._election:
            self.services.append(partial(self._election.run, self.fleet.synced, self.stopping))

    @property
    def config(self) -> Config:
        return self.context.config

    @cached_property
    def cluster(self) -> "Cluster":
        from epp.kube.cluster import Cluster

        return Cluster()

    def is_ready(self) -> bool:
        is_standby = self._election and not self._election.may_be_ready
        return self.fleet.synced.is_set() and not self.stopping.is_set() and not is_standby

    async def run(self) -> None:
        """Serves until `stopping` is set, then drains."""
        try:
            async with asyncio.TaskGroup() as tasks:
                await self.server.start()
                running = [tasks.create_task(service()) for service in self.services]
                self.listening.set()
                await self.stopping.wait()
                log.info("Stopping, with %d streams open", self.context.open_exchanges)
                self.router.drain()
                await asyncio.sleep(self.options.shutdown_delay_s)
                await self.server.drain(self.options.drain_timeout_s)
                for task in running:
                    task.cancel()
        except* ConfigError as errors:
            raise _first(errors) from None

    async def run_as_process(self) -> None:
        for stop_signal in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(stop_signal, self.stopping.set)
        # Requests leave no cycles behind, so the collector has little to find, and each run of it stalls every stream.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        await self.run()

    def _watch_pool(self, pool: PoolConfig) -> AsyncIterator[PoolSnapshot]:
        return self.cluster.watch_pool(pool) if pool.on_kubernetes else watch_listed(pool)

    async def _follow_config(self) -> None:
        if self._config_file:
            async for config in self._config_file.changes():
                self.context.config = config
                self.fleet.configure(config)

    def _wake_at(self, at_s: float) -> None:
        if self._timer is None or at_s < self._timer[0]:
            if self._timer:
                self._timer[1].cancel()
            self._timer = at_s, asyncio.get_running_loop().call_later(max(0, at_s - time.monotonic()), self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.router.tick()


def _first(errors: BaseException) -> BaseException:
    return _first(errors.exceptions[0]) if isinstance(errors, BaseExceptionGroup) else errors
