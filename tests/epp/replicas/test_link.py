"""The link to a real Valkey, through what stores and their client really do."""

import asyncio
import re
import signal
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop
from valkey import Valkey, ValkeyError
from valkey.asyncio.connection import Connection

from epp.config.model import Config
from epp.config.options import Options
from epp.config.store import Store
from epp.discovery.fleet import Listing
from epp.picker import Picker
from epp.replicas import replication_client as link_module
from epp.replicas.client import connect
from epp.replicas.replication_client import ReplicationClient
from epp.replicas.valkey_store import ValkeyStore
from epp.rollouts.saved_state import SavedState
from epp.state.store import StoreError
from loadtest.harness.ports import free_port
from routing.config.schema import from_plain
from tests.support.exchange import Desk
from tests.support.extproc import chat_body
from tests.support.kube import Wire
from tests.support.observed import ANY_PORTS, eventually, started
from tests.support.routing import endpoints
from tests.support.valkey import valkey

STREAM = "epp:test:events:1"


@pytest.fixture
def store():
    with valkey(port := free_port()) as process, Valkey("127.0.0.1", port) as admin:
        yield SimpleNamespace(
            port=port, process=process, admin=admin, settings=Store(f"redis://127.0.0.1:{port}", "test")
        )


@asynccontextmanager
async def linked(settings, desk=None, **limits):
    desk = desk or Desk()
    link = ReplicationClient(desk.fleet.router, desk.reader, settings, heartbeat_s=0.05, **limits)
    synced = asyncio.Event()
    synced.set()
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(link.run(synced))
        yield link
        task.cancel()


def hashes_at(desk):
    desk.post(chat_body("The same words. " * 100)).exchange.close()
    return desk.reservations[-1].ticket.request.prompt.turn_key


async def test_each_picker_hashes_prompts_its_own_way_until_it_hears_of_an_older_one(store):
    elder, newcomer = Desk(), Desk()
    known = hashes_at(elder)
    assert hashes_at(newcomer) != known
    async with linked(store.settings, newcomer), linked(store.settings, elder) as link:
        await eventually(lambda: link.replication.peers and hashes_at(newcomer) == known)
        assert hashes_at(elder) == known


async def test_a_picker_whose_pool_is_slow_to_be_listed_still_catches_up(store):
    async def slow(pool):
        await asyncio.sleep(0.5)
        yield Listing(tuple(endpoints(2)))

    pool = {"name": "chat", "endpoints": [], "metrics": {"enabled": False}}
    config = from_plain({"pools": [pool], "store": {"url": store.settings.url, "group": "test"}}, Config)
    async with linked(store.settings, elder := Desk()) as link:
        await eventually(lambda: link.connected)
        elder.fleet.reservation().issued("resp_1")
        async with started(Picker(Options(**ANY_PORTS), config, source=slow)) as newcomer:
            pool = newcomer.router.pools["chat"]
            await eventually(
                lambda: newcomer.router.responses.find("resp_1") and pool.bookings.count == 1, timeout_s=15
            )


async def test_what_happened_just_before_a_stop_still_reaches_the_others(store):
    async with linked(store.settings, staying := Desk()):
        async with linked(store.settings, leaving := Desk()) as link:
            await eventually(lambda: link.connected)
            leaving.fleet.reservation().issued("resp_1")
        await eventually(lambda: staying.fleet.router.responses.find("resp_1"), timeout_s=15)


async def test_an_id_that_was_issued_while_the_store_refused_writes_is_shared_afterwards(store):
    async with linked(store.settings, hearing := Desk()), linked(store.settings, issuing := Desk()) as link:
        await eventually(lambda: link.replication.peers)
        await asyncio.sleep(0.3)  # Until each has told the other all that it knew.
        store.admin.config_set("min-replicas-to-write", 1)
        issuing.fleet.serve().issued("resp_1")
        await eventually(lambda: link.connected is False)
        await asyncio.sleep(0.3)
        store.admin.config_set("min-replicas-to-write", 0)
        await eventually(lambda: hearing.fleet.router.responses.find("resp_1"))


async def test_after_a_failover_writes_follow_the_address_to_the_new_primary(store):
    address = SimpleNamespace(port=store.port)
    await (wire := Wire(address)).open()
    with valkey(port := free_port()), Valkey("127.0.0.1", port) as promoted:
        async with linked(Store(f"redis://127.0.0.1:{wire.port}", "test")) as link:
            await eventually(lambda: link.connected)
            address.port = port
            promoted.config_set("repl-diskless-sync-delay", 600)  # Loading a copy would drop the clients by itself.
            store.admin.replicaof("127.0.0.1", port)  # It keeps its clients, and refuses their writes.
            await eventually(lambda: promoted.xlen(STREAM) > 3 and link.connected, timeout_s=15)
    wire.cut()


async def test_a_store_that_the_stream_has_filled_is_made_room_in(store):
    filling = store.admin.pipeline()
    for _ in range(2 * link_module.KEPT_WHEN_FULL):
        filling.xadd(STREAM, {"batch": b"\x93\xa4gone\x00\x90", "padding": bytes(4000)}, id="1-*")
    filling.execute()
    store.admin.config_set("maxmemory", store.admin.info()["used_memory"] - 2**20)
    async with linked(store.settings) as link:
        await eventually(lambda: link.connected, timeout_s=15)


async def test_the_stream_expires_only_after_the_last_picker_has_gone(store):
    async with linked(store.settings, catch_up_s=2) as link:
        await eventually(lambda: link.connected)
        first = store.admin.xrange(STREAM, count=1)
        await asyncio.sleep(2.5)
        assert store.admin.xrange(STREAM, count=1) == first
    await eventually(lambda: not store.admin.exists(STREAM), timeout_s=10)


async def test_a_store_that_hangs_is_given_up_and_found_again(store, caplog):
    async with linked(store.settings, timeout_s=0.5) as link:
        await eventually(lambda: link.connected)
        store.process.send_signal(signal.SIGSTOP)
        await eventually(lambda: "routes on its own view: no answer" in caplog.text)
        store.process.send_signal(signal.SIGCONT)
        await eventually(lambda: link.connected)


def set_the_clock_back_an_hour(store):
    """As the stream sees it: ids keep the time of the newest entry until the clock has caught up."""
    store.admin.xadd(STREAM, {"from": "the old primary"}, id=f"{int(time.time() + 3600) * 1000}-5000")


async def reconnect(store, link):
    store.admin.client_kill_filter(_type="normal", skipme=True)
    await eventually(lambda: link.connected is False)
    await eventually(lambda: link.connected)


async def test_no_batch_counts_twice_after_the_stores_clock_goes_back(store, monkeypatch):
    set_the_clock_back_an_hour(store)
    async with linked(store.settings) as link:
        heard = []
        monkeypatch.setattr(link.replication, "receive", lambda batch: heard.append(batch.sequence))
        await eventually(lambda: len(heard) > 3)
        await reconnect(store, link)
    assert heard == sorted(set(heard))


async def test_a_stream_that_starts_again_with_lower_ids_is_read(store):
    set_the_clock_back_an_hour(store)
    async with linked(store.settings) as link:
        await eventually(lambda: link.connected)
        store.admin.flushall()
        await reconnect(store, link)


async def test_the_documented_user_may_do_all_that_is_needed_with_any_password(store, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "replicas.md").read_text()
    password = "sésame".encode("latin-1")
    command = re.search("ACL SETUSER .*", page)[0].encode().replace(b"PASSWORD", password)
    store.admin.execute_command(*command.split())
    (tmp_path / "password").write_bytes(password + b"\r\n")
    settings = Store(f"redis://epp@127.0.0.1:{store.port}/2", "chat-production", str(tmp_path / "password"))
    async with linked(settings) as link:
        await eventually(lambda: link.connected)
        rollout_store = ValkeyStore(link.client, settings, "chat")
        assert await rollout_store.save("state", None)
        assert (await rollout_store.load()).content == "state"


@pytest.mark.parametrize("path", ["/chat", "/1/2", "/-1"])
def test_a_path_that_is_no_database_number_is_refused(path):
    with pytest.raises(ValueError, match="database number"):
        Store(f"redis://valkey{path}", "test")


async def test_rollout_state_that_is_not_text_is_reported_as_damaged(store):
    store.admin.set("epp:test:rollout:chat", b"\xff")
    async with connect(store.settings) as client:
        with pytest.raises(StoreError, match="damaged"):
            await SavedState(ValkeyStore(client, store.settings, "chat")).load()


async def test_a_cluster_is_named_as_the_cause(caplog):
    with valkey(port := free_port(), "--cluster-enabled", "yes", "--cluster-port", free_port()):
        async with linked(Store(f"redis://127.0.0.1:{port}", "test")):
            await eventually(lambda: "Cluster mode is not supported" in caplog.text, timeout_s=15)


async def test_a_command_that_is_cancelled_at_any_moment_stays_cancelled(store):
    async with connect(store.settings) as client:
        for turns in range(12):
            await client.ping()
            command = asyncio.create_task(client.ping())
            for _ in range(turns):
                await asyncio.sleep(0)
            was_running = command.cancel()
            with suppress(asyncio.CancelledError):
                await command
            assert command.cancelled() == was_running


def test_a_reset_just_before_a_write_is_a_store_error_on_uvloop_too(store, monkeypatch):
    async def send_after_a_reset(connection, command, check_health=True, send=Connection.send_packed_command):
        connection._writer.transport.abort()
        await asyncio.sleep(0.01)
        await send(connection, command, check_health)

    async def ping_twice():
        async with connect(store.settings) as client:
            await client.ping()
            monkeypatch.setattr(Connection, "send_packed_command", send_after_a_reset)
            with pytest.raises(ValkeyError):
                await client.ping()

    uvloop.run(ping_twice())
