"""How the ranks behind a port are found."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest

from epp.config.model import Config
from loadtest.harness.ports import free_port
from loadtest.model_server.server import ModelServer
from routing.config.schema import from_plain
from tests.support.observed import eventually, picker_of


def pool(*addresses, metrics=(), **settings):
    return {"name": "chat", "endpoints": addresses, "metrics": {"interval": 0.05, **dict(metrics)}, **settings}


def ranks(picker):
    return [(endpoint.rank, endpoint.rank_index) for endpoint in picker.router.pools["chat"].endpoints.values()]


class Sglang:
    """Its page shows the ranks on its own node. With `total` None, /server_info wants a key."""

    def __init__(self, shown, total):
        self.shown = shown
        self.total = total
        self.scrapes = 0
        self.connections = set()

    def answer(self, path, connection):
        if path == b"/server_info" and self.total:
            return 200, json.dumps({"dp_size": 1, "internal_states": [{}] * self.total})
        if path != b"/metrics":
            return 401, '{"error": "Unauthorized"}'
        self.scrapes += 1
        self.connections.add(connection)
        caches = [f'sglang:max_total_num_tokens{{dp_rank="{rank}"}} 1000\n' for rank in range(self.shown)]
        return 200, 'sglang:num_queue_reqs{dp_rank="0"} 3\nsglang:num_running_reqs{dp_rank="0"} 1\n' + "".join(caches)

    async def serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, OSError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                status, body = self.answer(request.split()[1], writer)
                writer.write(f"HTTP/1.1 {status} X\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        writer.close()

    @asynccontextmanager
    async def running(self):
        listener = await asyncio.start_server(self.serve, "127.0.0.1", 0)
        self.port = listener.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        try:
            yield self
        finally:
            listener.close()


async def test_ranks_follow_the_server_through_a_restart_and_a_reload():
    port = free_port()
    async with picker_of(pool(f"127.0.0.1:{port}")) as picker:
        endpoints = picker.router.pools["chat"].endpoints.values()
        async with ModelServer(port=port, ranks=range(4, 7)).running() as server:
            await eventually(lambda: ranks(picker) == [(4, 0), (5, 1), (6, 2)])
            assert {endpoint.load.kv_cache_tokens for endpoint in endpoints} == {server.engine.profile.kv_cache_tokens}
        await eventually(lambda: all(endpoint.health.ejected for endpoint in endpoints))
        async with ModelServer(port=port, ranks=range(5, 7)).running():
            await eventually(lambda: ranks(picker) == [(5, 0), (6, 1)])
            assert not any(endpoint.health.ejected for endpoint in endpoints)
            picker.reload(from_plain({"pools": [pool(f"127.0.0.1:{port}", dataParallel=False)]}, Config))
            await eventually(lambda: ranks(picker) == [(None, None)])


async def test_sglangs_ranks_share_one_scrape_and_one_that_has_logged_nothing_is_idle():
    async with Sglang(shown=3, total=3).running() as server, picker_of(pool(server.address)) as picker:
        await eventually(lambda: len(ranks(picker)) == 3)
        scrapes = server.scrapes
        await eventually(lambda: server.scrapes > scrapes + 3)
        assert [e.load.queued_requests for e in picker.router.pools["chat"].endpoints.values()] == [3, 0, 0]
        assert len(server.connections) == 1


async def test_ranks_that_sglang_has_retired_are_left_out():
    async with Sglang(shown=4, total=2).running() as server, picker_of(pool(server.address)) as picker:
        await eventually(lambda: ranks(picker) == [(0, 0), (1, 1)])


@pytest.mark.parametrize(("total", "why"), [(4, "show 2 of its 4"), (None, "/server_info did not")])
async def test_sglang_stays_whole_unless_its_page_is_known_to_show_every_rank(total, why, caplog):
    async with Sglang(shown=2, total=total).running() as server, picker_of(pool(server.address)) as picker:
        await eventually(lambda: server.scrapes > 3)
        assert ranks(picker) == [(None, None)]
    assert caplog.text.count(why) == 1


async def test_ports_stay_whole_where_a_rank_could_reach_a_server_that_lacks_it():
    prefill = {"prefill": {"selector": [{"key": "role", "values": ["prefill"]}]}}
    async with Sglang(shown=2, total=2).running() as server:
        shared_page = pool(server.address, f"127.0.0.1:{free_port()}", metrics={"port": server.port})
        for settings in pool(server.address, traffic=prefill), shared_page:
            server.scrapes = 0
            async with picker_of(settings) as picker:
                await eventually(lambda: server.scrapes > 5)
                assert set(ranks(picker)) == {(None, None)}
