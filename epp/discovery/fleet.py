"""Follows each pool's source of endpoints, and gives the router the whole picture whenever a part of it changes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple, cast

from epp.config.documents import ConfigError
from epp.config.model import Config, PoolConfig
from routing.router import Router
from routing.scheduling.pool import Pool, PoolSnapshot

# Yields the pool whenever it changes, with settings that may add what the source knows, such as `appProtocol`.
Source = Callable[[PoolConfig], AsyncIterator[PoolSnapshot]]
RETRY_S = 2.0

log = logging.getLogger(__name__)


def config_of(pool: Pool | PoolSnapshot) -> PoolConfig:
    """The router's pools are all made from a PoolConfig, of which it knows only a part."""
    return cast(PoolConfig, pool.settings)


class _Listing(NamedTuple):
    source: PoolConfig
    snapshot: PoolSnapshot


class Fleet:
    def __init__(self, router: Router, config: Config, source: Source) -> None:
        self._router = router
        self._config = config
        self._source = source
        self._listings: dict[str, _Listing] = {}
        self._changed = asyncio.Event()
        self.synced = asyncio.Event()  # Every pool has been listed once.
        self.is_current = False  # Nothing of an earlier configuration still serves.
        # Awaited before the router hears of a change, so that a proxy can learn of an endpoint before it is picked.
        self.before_change: list[Callable[[Mapping[str, PoolSnapshot]], Awaitable[None]]] = []
        self.after_change: list[Callable[[], None]] = []

    def configure(self, config: Config) -> None:
        self._config, self.is_current = config, False
        self._changed.set()

    async def run(self) -> None:
        followers: dict[str, tuple[PoolConfig, asyncio.Task[None]]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                wanted = {pool.name: pool for pool in self._config.pools}
                sources = {name: listing.source for name, listing in self._listings.items()}
                if complete := all(sources.get(name) == pool for name, pool in wanted.items()):
                    self._listings = {name: self._listings[name] for name in wanted}
                # Even pools that were removed serve on, and are followed, until every new source has spoken.
                followed = wanted if complete else sources | wanted
                for name in [name for name, (pool, _) in followers.items() if followed.get(name) != pool]:
                    followers.pop(name)[1].cancel()
                for name in followed.keys() - followers.keys():
                    followers[name] = followed[name], tasks.create_task(self._follow(followed[name]))
                # With only some of its first pools, the router would take the others' models for unknown ones.
                if complete or self.synced.is_set():
                    await self._publish(complete)
                await self._changed.wait()

    async def _follow(self, pool: PoolConfig) -> None:
        while True:
            try:
                async for snapshot in self._source(pool):
                    if (pool, snapshot) != self._listings.get(pool.name):
                        self._listings[pool.name] = _Listing(pool, snapshot)
                        self._changed.set()
            except ConfigError as cause:
                if not self.synced.is_set():
                    raise
                log.error("Pool %s stays as it was. %s", pool.name, cause)
            await asyncio.sleep(RETRY_S)

    async def _publish(self, complete: bool) -> None:
        config, snapshots = self._config, {name: listing.snapshot for name, listing in self._listings.items()}
        for prepare in self.before_change:
            await prepare(snapshots)
        self._router.update(list(snapshots.values()), self._config.tenants)
        self.is_current = complete and config is self._config
        for listener in self.after_change:
            listener()
        self.synced.set()
