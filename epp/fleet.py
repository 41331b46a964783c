"""Follows each pool's source of endpoints, and gives the router the whole picture whenever a part of it changes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import cast

from epp.config import Config, PoolConfig
from routing.pool import Pool, PoolSnapshot
from routing.router import Router

# Yields the pool whenever it changes, with settings that may add what the source knows, such as `appProtocol`.
Source = Callable[[PoolConfig], AsyncIterator[PoolSnapshot]]


def config_of(pool: Pool | PoolSnapshot) -> PoolConfig:
    """The router's pools are all made from a PoolConfig, of which it knows only a part."""
    return cast(PoolConfig, pool.settings)


class Fleet:
    def __init__(self, router: Router, config: Config, source: Source) -> None:
        self._router = router
        self._config = config
        self._source = source
        self._snapshots: dict[str, PoolSnapshot] = {}
        self._changed = asyncio.Event()
        self.synced = asyncio.Event()  # Every pool has been listed once.
        # Awaited before the router hears of a change, so that a proxy can learn of an endpoint before it is picked.
        self.before_change: list[Callable[[Mapping[str, PoolSnapshot]], Awaitable[None]]] = []
        self.after_change: list[Callable[[], None]] = []

    def configure(self, config: Config) -> None:
        self._config = config
        self._changed.set()

    async def run(self) -> None:
        followers: dict[str, tuple[PoolConfig, asyncio.Task[None]]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                wanted = {pool.name: pool for pool in self._config.pools}
                for name in [name for name, (pool, _) in followers.items() if wanted.get(name) != pool]:
                    followers.pop(name)[1].cancel()
                for name in wanted.keys() - followers.keys():
                    followers[name] = wanted[name], tasks.create_task(self._follow(wanted[name]))
                # A changed pool serves on from its last snapshot until its new source has spoken.
                self._snapshots = {name: self._snapshots[name] for name in wanted if name in self._snapshots}
                if self._snapshots:
                    await self._publish(dict(self._snapshots), complete=len(self._snapshots) == len(wanted))
                await self._changed.wait()

    async def _follow(self, pool: PoolConfig) -> None:
        async for snapshot in self._source(pool):
            if snapshot != self._snapshots.get(pool.name):
                self._snapshots[pool.name] = snapshot
                self._changed.set()

    async def _publish(self, snapshots: dict[str, PoolSnapshot], complete: bool) -> None:
        for prepare in self.before_change:
            await prepare(snapshots)
        self._router.update(list(snapshots.values()), self._config.tenants)
        for listener in self.after_change:
            listener()
        if complete:
            self.synced.set()
