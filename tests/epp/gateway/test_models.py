"""The merged model list, and adapters, as learned from the pools' servers."""

import asyncio
import json
import random
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from epp.config.model import Config
from epp.discovery import models
from epp.discovery.fleet import Fleet, ListedPool
from epp.discovery.model_cards import MAX_MODELS, cards_in
from loadtest.harness.ports import free_port
from loadtest.model_server.server import ModelServer
from routing.config.schema import from_plain
from routing.model.endpoint import EndpointSpec
from routing.model.request import Request
from routing.router import Router
from routing.scheduling.pool import PoolSnapshot
from tests.support.stack import pool_of


@pytest.fixture
async def polling():
    """Starts the servers, and gives the router and its list once they have been asked."""

    async def start(*servers, also=(), asks_every_pool=True, spare=(), **settings):
        for server in servers:
            await running.enter_async_context(server.running())
        pool = pool_of(servers, **settings)
        config = from_plain({"pools": [pool | {"endpoints": [*also, *pool["endpoints"]]}, *spare]}, Config)
        router = Router(time.monotonic, random.Random(0), lambda _: None)
        specs = tuple(map(EndpointSpec, config.pools[0].endpoints))
        pools = [ListedPool(config.pools[0], specs), *(ListedPool(each, ()) for each in config.pools[1:])]
        router.update([PoolSnapshot(each.config, each.endpoints) for each in pools])
        follower = models.Models(router, asks_every_pool, poll_s=0.02)
        running.callback(asyncio.create_task(follower.run()).cancel)
        follower.commit(Fleet(config, {each.config.name: each for each in pools}))
        await follower.polled.wait()
        return SimpleNamespace(router=router, list_models=follower.answer)

    async with AsyncExitStack() as running:
        yield start


def listed(context):
    return [card["id"] for card in json.loads(context.list_models(Request(path="/v1/models"), None).body)["data"]]


async def comes_to_list(context, names):
    async with asyncio.timeout(20):
        while listed(context) != names:
            await asyncio.sleep(0.01)


async def test_a_pool_for_any_model_lists_what_its_servers_have_and_its_rewrites(polling):
    rewrite = {"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "a"}]}
    context = await polling(ModelServer(["a"]), ModelServer(["a", "b"]), modelRewrites=[rewrite])
    assert listed(context) == ["a", "b", "alias"]


async def test_a_model_that_a_fallback_pool_lists_too_is_described_by_the_pool_that_takes_it(polling):
    spare = [pool_of([], "spare", models=["a"])]
    context = await polling(ModelServer(["a"]), models=["a"], fallbackTo=[{"pool": "spare"}], spare=spare)
    assert json.loads(context.list_models(Request(path="/v1/models/a"), None).body)["max_model_len"]


async def test_an_adapter_routes_from_when_it_is_loaded_until_it_is_unloaded(polling):
    server = ModelServer(["base"])
    context = await polling(server, models=["base"])
    for adapters in ["sql"], []:
        server.adapters = adapters
        await comes_to_list(context, ["base", *adapters])
        assert bool(context.router.pool_for(Request(model="sql"))) == bool(adapters)


async def test_an_adapter_of_a_model_that_the_pool_does_not_offer_stays_hidden(polling):
    assert listed(await polling(ModelServer(["private", "public"], adapters=["sql"]), models=["public"])) == ["public"]


async def test_every_server_gets_its_turn_though_the_first_are_dead(polling):
    dead = [f"127.0.0.1:{free_port()}" for _ in range(models.ASKED_PER_POLL + 1)]
    context = await polling(ModelServer(["base"], adapters=["sql"]), also=dead, models=["base"])
    await comes_to_list(context, ["base", "sql"])


async def test_a_lone_pool_that_tells_nothing_answers_the_client_itself(polling):
    assert (await polling(also=[f"127.0.0.1:{free_port()}"])).list_models(Request(path="/v1/models"), None) is None


@pytest.mark.parametrize(("is_gateway", "names"), [(True, ["base", "sql"]), (False, ["base"])])
async def test_only_the_gateway_asks_servers_that_are_not_scraped(polling, is_gateway, names):
    server = ModelServer(["base"], adapters=["sql"])
    context = await polling(server, asks_every_pool=is_gateway, models=["base"], metrics={"enabled": False})
    assert listed(context) == names


async def test_polling_can_be_stopped_at_the_moment_of_a_change():
    follower = models.Models(Router(time.monotonic, random.Random(0), lambda _: None), asks_every_pool=True)
    fleet = Fleet(from_plain({"pools": [{"name": "chat", "endpoints": []}]}, Config))
    follower.commit(fleet)
    task = asyncio.create_task(follower.run())
    await follower.polled.wait()
    await asyncio.sleep(0.01)
    follower.commit(fleet)
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=10)
    assert task.cancelled()


@pytest.mark.parametrize("turns_before", range(4))
async def test_a_reload_in_the_middle_of_working_out_the_list_is_not_undone(monkeypatch, turns_before):
    def reload(names):
        config = from_plain({"pools": [pool_of([server], models=names)]}, Config)
        pool = ListedPool(config.pools[0], (EndpointSpec(server.address),))
        router.update([PoolSnapshot(pool.config, pool.endpoints)])
        follower.commit(Fleet(config, {pool.config.name: pool}))

    async def reloading_between(steps):
        for turn, step in enumerate(steps):
            yield step
            if turn == turns_before and not follower.polled.is_set():
                reload(["a", "b", "c", "added"])

    monkeypatch.setattr(models, "steps_in_turns", reloading_between)
    router = Router(time.monotonic, random.Random(0), lambda _: None)
    follower = models.Models(router, asks_every_pool=True)
    async with AsyncExitStack() as running:
        await running.enter_async_context((server := ModelServer(["a"])).running())
        running.callback(asyncio.create_task(follower.run()).cancel)
        reload(["a", "b", "c"])
        await follower.polled.wait()
        assert listed(SimpleNamespace(list_models=follower.answer)) == ["a", "b", "c", "added"]


async def test_different_models_in_one_pool_get_a_warning(polling, caplog):
    await polling(ModelServer(["a"]), ModelServer(["b"]))
    assert "no model in common" in caplog.text


async def test_a_long_list_is_read_in_turns_and_a_longer_one_not_at_all():
    def page(count):
        return json.dumps({"data": [{"id": f"adapter-{number}"} for number in range(count)]}).encode()

    others_ran = asyncio.Event()
    asyncio.get_running_loop().call_soon(others_ran.set)
    assert len(await cards_in(page(MAX_MODELS))) == MAX_MODELS
    assert others_ran.is_set()
    assert await cards_in(page(MAX_MODELS + 1)) is None
