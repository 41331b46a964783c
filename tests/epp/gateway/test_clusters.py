"""What Envoy is told of the pools, and when the picker may go on. The test plays Envoy's part of xDS."""

import asyncio

import httpx
import pytest

from epp.config.model import Config, PoolConfig
from epp.discovery.fleet import Fleet, ListedPool
from epp.gateway.clusters import KEPT_FOR_S, Clusters
from epp.gateway.xds import XdsServer
from tests.support.routing import address, endpoints


def fleet_of(name, endpoint):
    pool = PoolConfig(name, endpoints=())
    return Fleet(Config((pool,)), {name: ListedPool(pool, tuple(endpoints(1, endpoint)))})


async def poll(xds, accepted=""):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(xds), base_url="http://xds") as client:
        return (await client.post("/v3/discovery:clusters", json={"version_info": accepted})).json()


async def test_what_has_left_stays_with_envoy_for_a_while_and_goes_with_a_later_change():
    async def known_after(name, endpoint, at_s):
        nonlocal now_s
        now_s = at_s
        updating = asyncio.create_task(clusters.update(fleet_of(name, endpoint)))
        if not at_s:  # Envoy starts only after the first.
            await updating
        told = {cluster["name"]: str(cluster) for cluster in (await poll(xds))["resources"]}
        updating.cancel()
        return {name: [n for n in range(3) if f"'{address(n)[:-5]}'" in text] for name, text in told.items()}

    now_s, xds = 0, XdsServer()
    clusters = Clusters(xds, lambda: now_s)
    assert await known_after("a", 0, at_s=0) == {"a-http": [0]}
    assert await known_after("a", 1, at_s=100) == {"a-http": [0, 1]}
    assert await known_after("b", 2, at_s=101) == {"a-http": [0, 1], "b-http": [2]}
    assert await known_after("b", 2, at_s=100 + KEPT_FOR_S) == {"a-http": [1], "b-http": [2]}
    assert await known_after("b", 2, at_s=200) == {"b-http": [2]}


@pytest.mark.parametrize("accepts", [True, False])
async def test_a_change_waits_for_envoys_word_and_is_not_sent_twice(accepts, caplog):
    xds = XdsServer()
    clusters = Clusters(xds, lambda: 0)
    await clusters.update(fleet_of("a", 0))  # Envoy has not started, so there is nobody to wait for.
    first = await poll(xds)
    updating = asyncio.create_task(clusters.update(fleet_of("a", 1)))
    second = await poll(xds, first["version_info"])
    await asyncio.wait([updating], timeout=0.1)
    assert not updating.done()

    held = asyncio.create_task(poll(xds, (second if accepts else first)["version_info"]))
    await updating
    await asyncio.wait([held], timeout=0.1)
    assert (held.done(), "rejected" in caplog.text) == (False, not accepts)
    held.cancel()
