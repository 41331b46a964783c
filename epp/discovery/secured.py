"""Adds a pool's credentials to each listing of its endpoints.

They travel together, so a reload that names other servers and another key never gives either the other's.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

from epp.config.model import PoolConfig
from epp.config.upstream import Upstream
from epp.discovery.fleet import Listing, Source
from epp.upstream.credentials import CredentialFiles


def with_credentials(source: Source, pool: PoolConfig) -> AsyncIterator[Listing]:
    return source(pool) if pool.upstream == Upstream() else _following_both(source, pool)


async def _following_both(source: Source, pool: PoolConfig) -> AsyncIterator[Listing]:
    files = await asyncio.to_thread(CredentialFiles, pool.upstream)
    listing: Listing | None = None
    changed = asyncio.Event()

    async def follow_source() -> None:
        nonlocal listing
        async for latest in source(pool):
            listing = latest
            changed.set()

    lister = asyncio.create_task(follow_source())
    lister.add_done_callback(lambda _: changed.set())
    watcher = asyncio.create_task(files.follow(changed.set))
    try:
        while True:
            await changed.wait()
            changed.clear()
            if listing:
                yield replace(listing, credentials=files.current)
            if lister.done():
                lister.result()
    finally:
        lister.cancel()
        watcher.cancel()
