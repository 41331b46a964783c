import asyncio
import socket
import time
from collections import defaultdict

import pytest
from msgspec.structs import replace

from epp.config.loading import load_config
from epp.config.model import Config
from epp.config.options import Options
from epp.picker import Picker
from routing.config.schema import from_plain
from routing.model.request import Reason
from routing.scheduling.pool import PoolSnapshot
from tests.support.observed import ANY_PORTS, Page, eventually, picker_of, started
from tests.support.routing import Sent, chat, endpoints


class Told(Picker):
    """The test says when each pool is listed, and with how many endpoints."""

    def __init__(self, *names):
        self.lists = defaultdict(asyncio.Queue)
        super().__init__(Options(**ANY_PORTS), config_with(*names))

    async def _watch_pool(self, pool):
        while True:
            yield PoolSnapshot(pool, tuple(endpoints(await self.lists[pool.name].get())))


def config_with(*names):
    pools = [{"name": name, "models": [name], "endpoints": [], "metrics": {"enabled": False}} for name in names]
    return from_plain({"pools": pools}, Config)


async def test_it_routes_and_is_ready_only_once_every_pool_is_listed_and_until_it_stops():
    picker = Told("a", "b")
    running = asyncio.create_task(picker.run())
    picker.lists["a"].put_nowait(1)
    await eventually(picker.lists["a"].empty)
    await asyncio.sleep(0.05)
    assert (picker.is_ready(), Sent(picker.router, chat(model="b")).decision.reason) == (False, Reason.NO_ENDPOINTS)
    picker.lists["b"].put_nowait(1)
    await eventually(picker.is_ready)
    picker.stopping.set()
    assert not picker.is_ready()
    await running


async def test_a_removed_pool_is_followed_for_as_long_as_it_serves():
    (picker := Told("old")).lists["old"].put_nowait(1)
    async with started(picker):
        picker.fleet.configure(config_with("new"))
        await eventually(lambda: "new" in picker.lists)
        picker.lists["old"].put_nowait(2)
        await eventually(lambda: len(picker.router.pools["old"].endpoints) == 2, timeout_s=10)
        picker.lists["new"].put_nowait(1)
        await eventually(lambda: list(picker.router.pools) == ["new"])


async def test_a_stall_of_the_event_loop_shows_in_the_metrics():
    async with picker_of({"name": "chat", "endpoints": []}) as picker:
        await asyncio.sleep(0.1)
        time.sleep(0.4)
        await asyncio.sleep(0.1)
        page = Page(b"".join([piece async for piece in picker.metrics.page()]).decode())
        assert page("epp_loop_lag_seconds") >= 0.25


async def test_a_reload_while_names_cannot_be_resolved_keeps_their_last_addresses(monkeypatch):
    def no_answer(*_):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    async with picker_of({"name": "chat", "endpoints": ["localhost:8001"], "metrics": {"enabled": False}}) as picker:
        monkeypatch.setattr(socket, "getaddrinfo", no_answer)
        changed = replace(picker.config.pools[0], models=("llama",))
        picker.fleet.configure(replace(picker.config, pools=(changed,)))
        await eventually(lambda: picker.router.pools["chat"].settings == changed)
        assert list(picker.router.pools["chat"].endpoints) == ["127.0.0.1:8001"]


async def test_a_change_of_store_is_said_to_need_a_restart_until_it_is_undone(tmp_path, caplog):
    (file := tmp_path / "epp.yaml").write_text(plain := "pools: [{name: chat, endpoints: []}]\n")
    async with started(Picker(Options(**ANY_PORTS), load_config(file))) as picker:
        file.write_text(plain + "store: {url: 'redis://127.0.0.1:1', group: test}")
        await eventually(lambda: picker.config.store)
        file.write_text(plain)
        await eventually(lambda: not picker.config.store)
    assert caplog.text.count("takes effect at the next start") == 1


async def test_a_pool_that_a_reload_brings_with_keys_is_never_open(tmp_path):
    (tmp_path / "keys.yaml").write_text("version: 1")
    (file := tmp_path / "epp.yaml").write_text("pools: [{name: open, endpoints: []}]")
    async with started(Picker(Options(**ANY_PORTS), load_config(file))) as picker:
        guarded = []
        picker.fleet.after_change.append(lambda: guarded.append(bool(picker.context.keyring)))
        file.write_text("{pools: [{name: private, endpoints: []}], apiKeysFile: keys.yaml}")
        await eventually(lambda: "private" in picker.router.pools)
    assert set(guarded) == {True}


@pytest.mark.parametrize("name", ["private", "renamed"])
async def test_endpoints_that_a_reload_removes_with_their_keys_keep_them_while_they_serve(tmp_path, name):
    (tmp_path / "keys.yaml").write_text("version: 1")
    (file := tmp_path / "epp.yaml").write_text("{pools: [{name: private, endpoints: []}], apiKeysFile: keys.yaml}")
    async with started(Picker(Options(**ANY_PORTS), load_config(file))) as picker:
        file.write_text(f"pools: [{{name: {name}, endpointsFile: not-yet.yaml}}]")
        await eventually(lambda: not picker.config.api_keys_file)
        assert (list(picker.router.pools), bool(picker.context.keyring)) == (["private"], True)
        (tmp_path / "not-yet.yaml").write_text("endpoints: []")
        await eventually(lambda: not picker.context.keyring)
