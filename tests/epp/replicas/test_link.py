"""The link to a real Valkey, through what stores and their client really do."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import uvloop
from valkey import Valkey, ValkeyError
from valkey.asyncio.connection import Connection

from epp.replicas import link as link_module
from epp.replicas.client import connect
from epp.replicas.link import Link
from epp.replicas.settings import Store
from tests.support.kube import Wire
from tests.support.observed import eventually
from tests.support.processes import free_port
from tests.support.routing import Fleet
from tests.support.valkey import valkey

STREAM = "epp:test:events:1"


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(link_module, "HEARTBEAT_S", 0.05)


@pytest.fixture
def store():
    with valkey(port := free_port()) as process, Valkey("127.0.0.1", port) as admin:
        yield SimpleNamespace(
            port=port, process=process, admin=admin, settings=Store(f"redis://127.0.0.1:{port}", "test")
        )


@asynccontextmanager
async def linked(settings):
    link = Link(Fleet().router, settings)
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(link.run())
        yield link
        task.cancel()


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


async def test_a_store_that_hangs_is_given_up_and_found_again(store, monkeypatch, caplog):
    async with linked(store.settings) as link:
        await eventually(lambda: link.connected)
        with monkeypatch.context() as hurried:
            hurried.setattr("epp.replicas.client.TIMEOUT_S", 0.2)
            store.process.send_signal(signal.SIGSTOP)
            await eventually(lambda: "routes on its own view: no answer" in caplog.text)
        store.process.send_signal(signal.SIGCONT)
        await eventually(lambda: link.connected)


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
