import asyncio
import time

from epp.config import Config
from epp.options import Options
from epp.picker import Picker
from routing.endpoint import EndpointSpec
from routing.pool import PoolSnapshot
from routing.schema import from_plain
from tests.support.observed import ANY_PORTS, Page, eventually, picker_of
from tests.support.processes import free_port


async def test_it_is_ready_only_once_every_pool_is_listed_and_until_it_stops():
    listed = {"a": asyncio.Event(), "b": asyncio.Event()}

    class Slow(Picker):
        async def _watch_pool(self, pool):
            await listed[pool.name].wait()
            yield PoolSnapshot(pool, (EndpointSpec(f"127.0.0.1:{free_port()}"),))
            await asyncio.Event().wait()

    pools = [{"name": name, "models": [name], "endpoints": [], "metrics": {"enabled": False}} for name in listed]
    picker = Slow(Options(**ANY_PORTS), from_plain({"pools": pools}, Config))
    running = asyncio.create_task(picker.run())
    listed["a"].set()
    await eventually(lambda: "a" in picker.router.pools)
    assert not picker.is_ready()
    listed["b"].set()
    await eventually(picker.is_ready)
    picker.stopping.set()
    assert not picker.is_ready()
    await running


async def test_a_stall_of_the_event_loop_shows_in_the_metrics():
    async with picker_of({"name": "chat", "endpoints": []}) as picker:
        await asyncio.sleep(0.1)
        time.sleep(0.4)
        await asyncio.sleep(0.1)
        page = Page(b"".join([piece async for piece in picker.metrics.page()]).decode())
        assert page("epp_loop_lag_seconds") >= 0.25
