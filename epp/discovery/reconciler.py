"""The one way by which a reload or a change of endpoints takes effect: merge, prepare, commit.

Each pool's last listing is merged with the current configuration into a `Fleet`. Parts that need time then prepare for
it, and all parts commit to it with no await in between, so no request sees half of a change.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import structs

from epp.common.errors import ConfigError
from epp.common.problems import ProblemLatch
from epp.config.model import Config, PoolConfig
from epp.discovery.fleet import Fleet, ListedPool, Listing, Source
from epp.discovery.ranks import Ranks
from epp.discovery.secured import with_credentials

RETRY_S = 2.0
# How long a reload waits for its new sources, so that settings and endpoints that were edited together apply together.
FIRST_LISTING_WAIT_S = 1.0

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Follower:
    """One running source."""

    source: object  # The `PoolConfig.source` that it was started for.
    listing: Listing | None = None
    listed: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)


@dataclass(frozen=True, slots=True)
class _Serving:
    """One pool, before its overrides are applied."""

    config: PoolConfig
    listing: Listing

    def merged(self) -> ListedPool:
        overrides = self.listing.overrides
        config = overrides.apply(self.config) if overrides else self.config
        has_unread_settings = overrides is not None and overrides.has_unread_settings
        return ListedPool(config, self.listing.endpoints, self.listing.credentials, has_unread_settings)


class Reconciler:
    def __init__(self, config: Config, source: Source, ranks: Ranks | None = None) -> None:
        self.config = config  # The latest, which may not be committed yet.
        self.synced = asyncio.Event()  # The first fleet is committed.
        self._source = source
        self._followers: dict[str, _Follower] = {}
        self._serving: dict[str, _Serving] = {}
        self._changed = asyncio.Event()
        self._ranks = ranks or Ranks()
        self._ranks.on_change = self._changed.set
        self._preparers: list[Callable[[Fleet], Awaitable[None]]] = []
        self._committers: list[Callable[[Fleet], None]] = []
        self._after_commit: list[Callable[[Fleet], None]] = []

    def on_prepare(self, prepare: Callable[[Fleet], Awaitable[None]]) -> None:
        """For what must be done before an endpoint can be picked, such as telling the proxy of it."""
        self._preparers.append(prepare)

    def on_commit(self, commit: Callable[[Fleet], None]) -> None:
        """Parts commit in the order in which they were added."""
        self._committers.append(commit)

    def after_commit(self, follow: Callable[[Fleet], None]) -> None:
        """For a part that no request needs. Each has a turn of the event loop to itself."""
        self._after_commit.append(follow)

    def configure(self, config: Config) -> None:
        self.config = config
        self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                config = self.config
                await _first_listings(self._start_sources(config, tasks))
                if config is self.config:  # Otherwise another reload came meanwhile, and is next.
                    self._changed.clear()
                fleet = self._merge(config)
                # With only some of its first pools, the router would take the others' models for unknown ones.
                if fleet.is_complete or not fleet.is_first:
                    await self._apply(fleet)
                await self._changed.wait()

    def _start_sources(self, config: Config, tasks: asyncio.TaskGroup) -> list[_Follower]:
        started = []
        for pool in config.pools:
            running = self._followers.get(pool.name)
            if running and running.source == pool.source:
                continue
            if running:
                running.task.cancel()
            follower = self._followers[pool.name] = _Follower(pool.source)
            follower.task = tasks.create_task(self._follow(pool, follower))
            started.append(follower)
        return started

    async def _follow(self, pool: PoolConfig, follower: _Follower) -> None:
        problem = ProblemLatch()
        while True:
            try:
                async for listing in with_credentials(self._source, pool):
                    problem.clear()
                    if listing != follower.listing:
                        follower.listing = listing
                        follower.listed.set()
                        self._changed.set()
                return
            except ConfigError as cause:
                if not self.synced.is_set():
                    raise
                if problem.update(str(cause)):
                    log.error("Pool %s keeps the endpoints that it has. %s", pool.name, cause)
            await asyncio.sleep(RETRY_S)

    def _merge(self, config: Config) -> Fleet:
        is_complete = all(self._followers[pool.name].listing for pool in config.pools)
        serving = {pool.name: known for pool in config.pools if (known := self._last_known(pool))}
        if not is_complete:
            # A removed pool serves on, and is followed, until whatever may replace it has been listed.
            for name, earlier in self._serving.items():
                if name not in serving:
                    serving[name] = _Serving(earlier.config, self._followers[name].listing or earlier.listing)
        self._serving = serving
        for name in self._followers.keys() - serving.keys() - {pool.name for pool in config.pools}:
            self._followers.pop(name).task.cancel()
        pools = self._ranks.split({name: pool.merged() for name, pool in serving.items()})
        return Fleet(config, pools, is_first=not self.synced.is_set(), is_complete=is_complete)

    def _last_known(self, pool: PoolConfig) -> _Serving | None:
        if listing := self._followers[pool.name].listing:
            return _Serving(pool, listing)
        if earlier := self._serving.get(pool.name):
            # The new source has not answered. The old one's servers get the new settings, but keep their protocol.
            return _Serving(structs.replace(pool, app_protocol=earlier.config.app_protocol), earlier.listing)
        return None

    async def _apply(self, fleet: Fleet) -> None:
        for prepare in _find_servers, *self._preparers:
            await asyncio.sleep(0)
            await prepare(fleet)
        await asyncio.sleep(0)
        for commit in self._committers:
            commit(fleet)
        for follow in self._after_commit:
            await asyncio.sleep(0)
            follow(fleet)
        self.synced.set()


async def _find_servers(fleet: Fleet) -> None:
    """Several parts ask for each as they commit, when no stream can move."""
    for pool in fleet.pools.values():
        for spec in pool.endpoints:
            pool.server(spec)


async def _first_listings(followers: list[_Follower]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(FIRST_LISTING_WAIT_S):
            for follower in followers:
                await follower.listed.wait()
