import asyncio
import json
import socket
import time
from collections import defaultdict

import pytest
from msgspec.structs import replace

from epp.config.loading import load_config
from epp.config.model import Config
from epp.config.options import Options
from epp.discovery.fleet import Listing
from epp.discovery.resolver import Resolver
from epp.discovery.sources import Sources
from epp.picker import Picker
from loadtest.harness.ports import free_port
from routing.config.schema import from_plain
from routing.model.outcome import Reason
from tests.support.observed import ANY_PORTS, Page, eventually, picker_of, started
from tests.support.routing import Sent, chat, endpoints


class Told(Picker):
    """The test says when each pool is listed, and with how many endpoints."""

    def __init__(self, *names):
        self.lists = defaultdict(asyncio.Queue)
        super().__init__(Options(**ANY_PORTS), config_with(*names), source=self.listings)

    async def listings(self, pool):
        while True:
            yield Listing(tuple(endpoints(await self.lists[pool.name].get())))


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
        picker.reload(config_with("new"))
        await eventually(lambda: "new" in picker.lists)
        picker.lists["old"].put_nowait(2)
        await eventually(lambda: len(picker.router.pools["old"].endpoints) == 2, timeout_s=10)
        picker.lists["new"].put_nowait(1)
        await eventually(lambda: list(picker.router.pools) == ["new"])


def canary_at(percent, source):
    split = {"label": "revision", "weights": {"stable": 100 - percent, "canary": percent}}
    pool = {"name": "chat", "endpointsFile": source, "metrics": {"enabled": False}, "traffic": {"split": split}}
    return json.dumps({"pools": [pool]})


def revisions_served(picker):
    return {Sent(picker.router, chat()).decision.endpoint.spec.labels["revision"] for _ in range(60)}


@pytest.mark.parametrize("fault", ["broken", "deleted", "another that is missing"])
async def test_settings_apply_to_the_last_known_endpoints_while_their_source_is_down(tmp_path, fault):
    listed = [{"address": f"127.0.0.1:{free_port()}", "labels": {"revision": name}} for name in ("stable", "canary")]
    (source := tmp_path / "endpoints.yaml").write_text(json.dumps({"endpoints": listed}))
    (file := tmp_path / "epp.yaml").write_text(canary_at(50, source.name))
    async with started(Picker(Options(**ANY_PORTS), load_config(file))) as picker:
        assert revisions_served(picker) == {"stable", "canary"}
        if fault == "broken":
            source.write_text("endpoints: [")
        elif fault == "deleted":
            source.unlink()
        else:
            source = tmp_path / "missing.yaml"
        file.write_text(canary_at(0, source.name))
        await eventually(lambda: revisions_served(picker) == {"stable"}, timeout_s=10)


async def test_a_pool_whose_new_source_is_down_keeps_the_protocol_of_its_old_servers(tmp_path):
    async with picker_of({"name": "chat", "endpoints": []}) as picker:
        committed = []
        picker.reconciler.on_commit(lambda fleet: committed.append(fleet.pools["chat"].config.app_protocol))
        moved = {"name": "chat", "endpointsFile": str(tmp_path / "new.yaml"), "appProtocol": "kubernetes.io/h2c"}
        picker.reload(from_plain({"pools": [moved]}, Config))
        await eventually(lambda: committed == ["http"])
        (tmp_path / "new.yaml").write_text("endpoints: []")
        await eventually(lambda: committed == ["http", "kubernetes.io/h2c"])


@pytest.mark.parametrize("other", ["grpc_port", "health_port", "metrics_port"])
async def test_a_default_admin_port_gives_way_to_a_port_that_was_asked_for(other):
    port = free_port()
    options = Options(**ANY_PORTS | {other: port, "admin_port": port})
    async with started(Picker(options, config_with("chat"))) as picker:
        assert picker.admin.port not in (port, 0, None)


async def test_a_stall_of_the_event_loop_shows_in_the_metrics():
    async with picker_of({"name": "chat", "endpoints": []}) as picker:
        await asyncio.sleep(0.1)
        time.sleep(0.4)
        await asyncio.sleep(0.1)
        page = Page(b"".join([piece async for piece in picker.metrics.page()]).decode())
        assert page("epp_loop_lag_seconds") >= 0.25


async def test_a_reload_while_names_cannot_be_resolved_keeps_their_last_addresses():
    dns_is_up = True

    def getaddrinfo(*arguments, **options):
        if not dns_is_up:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return socket.getaddrinfo(*arguments, **options)

    pool = {"name": "chat", "endpoints": ["localhost:8001"], "metrics": {"enabled": False}}
    source = Sources(None, Resolver(getaddrinfo)).watch
    async with started(Picker(Options(**ANY_PORTS), from_plain({"pools": [pool]}, Config), source=source)) as picker:
        dns_is_up = False
        changed = replace(picker.config.pools[0], endpoints=("localhost:8001", "localhost:8002"))
        picker.reload(replace(picker.config, pools=(changed,)))
        await eventually(lambda: picker.router.pools["chat"].settings == changed)
        assert list(picker.router.pools["chat"].endpoints) == ["127.0.0.1:8001", "127.0.0.1:8002"]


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
        picker.reconciler.on_commit(lambda _: guarded.append(picker.authenticator.wants_key))
        file.write_text("{pools: [{name: private, endpoints: []}], apiKeysFile: keys.yaml}")
        await eventually(lambda: "private" in picker.router.pools)
    assert set(guarded) == {True}


@pytest.mark.parametrize("name", ["private", "renamed"])
async def test_endpoints_that_a_reload_removes_with_their_keys_keep_them_while_they_serve(tmp_path, name):
    (tmp_path / "keys.yaml").write_text("version: 1")
    (file := tmp_path / "epp.yaml").write_text("{pools: [{name: private, endpoints: []}], apiKeysFile: keys.yaml}")
    async with started(Picker(Options(**ANY_PORTS), load_config(file))) as picker:
        file.write_text(f"pools: [{{name: {name}, endpointsFile: not-yet.yaml}}]")
        committed = []
        picker.reconciler.on_commit(committed.append)
        await eventually(lambda: committed)
        assert (list(picker.router.pools), picker.authenticator.wants_key) == (["private"], True)
        (tmp_path / "not-yet.yaml").write_text("endpoints: []")
        await eventually(lambda: not picker.authenticator.wants_key)
