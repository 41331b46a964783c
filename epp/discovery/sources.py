"""Where endpoints come from. A new source is a key of `PoolConfig`, and a generator here that `watch` starts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from epp.config.model import PoolConfig, listed_endpoints
from epp.discovery.endpoints_file import endpoints_file
from epp.discovery.fleet import Listing, Source
from epp.discovery.resolver import Resolver, host_names

RESOLVE_EVERY_S = 10.0


class Sources:
    def __init__(self, kubernetes: Source, resolver: Resolver) -> None:
        self._kubernetes = kubernetes
        self._resolver = resolver

    def watch(self, pool: PoolConfig) -> AsyncIterator[Listing]:
        if pool.on_kubernetes:
            return self._kubernetes(pool)
        if pool.endpoints_file:
            return self._from_file(pool.endpoints_file)
        return self._from_config(pool)

    async def _from_config(self, pool: PoolConfig) -> AsyncIterator[Listing]:
        endpoints = listed_endpoints(pool.endpoints or ())
        yield Listing(await self._resolver.specs(endpoints))
        while host_names(endpoints):
            await asyncio.sleep(RESOLVE_EVERY_S)
            yield Listing(await self._resolver.specs(endpoints))

    async def _from_file(self, path: str) -> AsyncIterator[Listing]:
        file = await asyncio.to_thread(endpoints_file, path)
        changed = asyncio.Event()

        async def follow_file() -> None:
            async for _ in file.changes():
                changed.set()

        follower = asyncio.create_task(follow_file())
        try:
            while True:
                changed.clear()
                endpoints = file.value
                yield Listing(await self._resolver.specs(endpoints))
                with suppress(TimeoutError):
                    async with asyncio.timeout(RESOLVE_EVERY_S if host_names(endpoints) else None):
                        await changed.wait()
        finally:
            follower.cancel()
