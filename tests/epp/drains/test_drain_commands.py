"""Drains through the admin port, and what becomes of them when their store is in trouble."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from epp.config.options import Options
from epp.discovery.fleet import Fleet as Listed
from epp.drains.commands import MAX_DRAINS, DrainCommands
from epp.drains.keeper import DrainKeeper
from epp.drains.saved import Drain, State
from epp.state.file_store import FileStore
from epp.telemetry.admin.server import AdminServer
from routing.model.endpoint import EndpointSpec
from tests.support.observed import ANY_PORTS, eventually
from tests.support.routing import OK, Fleet, address, chat


class Replica:
    def __init__(self, own_name, *others):
        self.own_name = own_name
        self.others = others

    def others_that_serve(self):
        return self.others


class Operator:
    def __init__(self, fleet, keeper, client):
        self.fleet = fleet
        self.keeper = keeper
        self._client = client

    async def ask(self, verb, typed):
        return await self._client.post(f"/api/drains/{verb}", json={"address": typed})

    async def progress(self):
        [only] = (await self._client.get("/api/drains")).json()
        return only

    @property
    def drained(self):
        return sorted(endpoint.address for endpoint in self.fleet.pool.members.drained)


@asynccontextmanager
async def picker(folder, replica=None, specs=2):
    fleet = Fleet(specs)
    keeper = DrainKeeper(fleet.router, FileStore(folder, "test", "drains"), replica, poll_s=0.01, retry_s=0.01)
    admin = AdminServer(Options(**ANY_PORTS))
    DrainCommands(fleet.router, keeper, lambda: 0.0).publish(admin)
    await keeper.prepare(Listed(None, is_first=True))
    following = asyncio.create_task(keeper.run())
    try:
        async with admin.listening(), httpx.AsyncClient(base_url=admin.url) as client:
            yield Operator(fleet, keeper, client)
    finally:
        following.cancel()


async def test_it_is_safe_once_neither_the_picker_nor_the_engine_has_a_request(tmp_path):
    async with picker(tmp_path, specs=1) as operator:
        stream = operator.fleet.reservation()
        [progress] = (await operator.ask("drain", f" http://{address(0)}/v1 ")).json()
        assert (progress["in_flight"], progress["safe"], progress["emptied_pools"]) == (1, False, ["chat"])
        stream.release(OK)
        operator.fleet.scrape(0, running=1)
        assert not (await operator.progress())["safe"]
        operator.fleet.scrape(0)
        assert (await operator.progress())["safe"]


@pytest.mark.parametrize("sent_by", ["a", "b"])
async def test_a_request_that_may_yet_be_retried_on_the_endpoint_is_awaited_until_its_first_token(tmp_path, sent_by):
    async with picker(tmp_path, Replica("a", "b")) as a, picker(tmp_path, Replica("b", "a")) as b:
        stream = {"a": a, "b": b}[sent_by].fleet.reservation()
        _, next_choice = stream.offer(3, resends=True).endpoints
        await a.ask("drain", next_choice.address)
        await eventually(lambda: b.drained)
        await asyncio.sleep(0.1)
        assert not (await a.progress())["safe"]
        stream.first_token()
        await eventually(lambda: a.keeper.awaited_replicas(next_choice.address) == [])
        assert (await a.progress())["safe"]


async def test_a_background_response_is_awaited_until_a_scrape_that_would_show_it_does_not(tmp_path):
    async with picker(tmp_path, specs=1) as operator:
        fleet = operator.fleet
        fleet.scrape(0)
        fleet.serve(chat(background=True))
        await operator.ask("drain", address(0))
        safe = []
        for seconds, running in (0.1, None), (0.1, 0), (3, 1), (60, None), (1, 0):
            fleet.advance(seconds)
            if running is not None:
                fleet.scrape(0, running=running)
            safe.append((await operator.progress())["safe"])
    assert safe == [False, False, False, False, True]


async def test_a_name_that_no_endpoint_has_is_refused_and_any_of_its_names_undrains_one(tmp_path):
    ports = [EndpointSpec("10.0.0.1:8000"), EndpointSpec("10.0.0.1:8001")]
    async with picker(tmp_path, specs=ports) as operator:
        for verb in "drain", "undrain":
            assert [(await operator.ask(verb, typed)).status_code for typed in ("10.0.0.9:8000", "", 5)] == [
                404,
                404,
                400,
            ]
        await operator.ask("drain", "10.0.0.1")
        assert len(operator.drained) == 2
        assert (await operator.ask("undrain", "10.0.0.1:8001")).json() == ["10.0.0.1"]
        assert not operator.drained


async def test_at_the_limit_the_oldest_drain_of_an_endpoint_that_is_gone_makes_room(tmp_path):
    async with picker(tmp_path) as operator:
        names = [address(0), *(f"pod-{number}" for number in range(MAX_DRAINS - 1))]
        await operator.keeper.change(lambda _: State(dict.fromkeys(names, Drain(0))))
        await operator.ask("drain", address(1))
        assert list(operator.keeper.state.drains) == [address(0), *names[2:], address(1)]


@pytest.mark.parametrize("content", ["{", '{"version": 2, "state": {}}'])
async def test_a_file_that_cannot_be_read_is_left_alone_and_the_drain_is_saved_once_it_can_be(tmp_path, content):
    file = tmp_path / "drains-test.json"
    file.write_text(content)
    async with picker(tmp_path) as operator:
        [progress] = (await operator.ask("drain", address(0))).json()
        assert (operator.drained, file.read_text(), str(file) in progress["problem"]) == ([address(0)], content, True)
        file.unlink()
        await eventually(lambda: not operator.keeper.problem.current)
    async with picker(tmp_path) as restarted:
        assert restarted.drained == [address(0)]


async def test_another_replica_is_awaited_until_it_obeys_and_has_nothing_left(tmp_path):
    async with picker(tmp_path, Replica("a", "b"), 1) as a, picker(tmp_path, Replica("b", "a"), 1) as b:
        stream = b.fleet.reservation()
        await a.ask("drain", address(0))
        await eventually(lambda: b.drained and b.keeper.awaited_replicas(address(0)) == [])
        assert (await a.progress())["awaited_replicas"] == ["b"]
        stream.release(OK)
        await eventually(lambda: a.keeper.awaited_replicas(address(0)) == [])
        assert (await a.progress())["safe"]


async def test_replicas_keep_their_drains_while_the_store_is_broken_and_put_them_back_if_it_is_lost(tmp_path):
    file = tmp_path / "drains-test.json"
    async with picker(tmp_path, Replica("a")) as operator:
        await operator.ask("drain", address(0))
        await eventually(lambda: operator.keeper.state.drains[address(0)].clear_on)
        file.write_text("{")
        assert ((await operator.ask("drain", address(1))).status_code, operator.drained) == (503, [address(0)])
        file.unlink()
        await eventually(lambda: file.exists() and address(0) in file.read_text())
