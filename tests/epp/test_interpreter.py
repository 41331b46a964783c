import asyncio
import gc
import sys
import weakref

import pytest

from epp.common.interpreter import GROWTH_WHEN_BUSY, collect_old_garbage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("is_idle", [True, False])
async def test_old_cycles_are_freed_sooner_when_no_stream_would_wait(is_idle):
    async def survives_growth(times):
        grown.extend(range(10**6, 10**6 + int(blocks * times) - sys.getallocatedblocks()))
        for _ in range(3):
            await asyncio.sleep(0)
        return cycle() is not None

    gc.disable()
    collector = asyncio.create_task(collect_old_garbage(lambda: is_idle, every_s=0))
    try:
        await asyncio.sleep(0)
        blocks, grown, cycle = sys.getallocatedblocks(), [], weakref.ref(Cycle())
        assert await survives_growth(1)
        assert await survives_growth(1.5) != is_idle
        assert is_idle or not await survives_growth(GROWTH_WHEN_BUSY + 0.1)
    finally:
        collector.cancel()
        gc.enable()
