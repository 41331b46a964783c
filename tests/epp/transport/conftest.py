import asyncio
from collections import deque
from functools import partial

import grpc
import pytest
import uvloop

from epp.config.options import Options
from epp.dataplane.transport.calls import PortLimits
from epp.dataplane.transport.server import ExtProcServer
from loadtest.fuzz.raw_client import RawClient
from tests.support.exchange import Desk


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


class Rig(Desk):
    """A server over the real exchange and router, with one endpoint and a clock that the test moves."""

    def __init__(self, transport):
        super().__init__(1, traffic={"algorithm": "RoundRobin"})
        self.fleet.router.granted = deque(maxlen=0)  # A list would keep every reservation alive.
        self.transport = transport
        self.ready = True
        self.server = None
        self._channels, self._clients = [], []

    async def start(self, handler=None, limits=None, **options):
        options = Options(**{"grpc_port": 0, "health_port": 0, "transport": self.transport, **options})
        server = ExtProcServer(options, handler or self.open_exchange, lambda: self.ready, PortLimits(**limits or {}))
        await server.start()
        self.server = server
        return server

    def channel(self, port=None, credentials=None, **options):
        """Each has a connection of its own."""
        target = f"127.0.0.1:{port or self.server.port}"
        options = {"use_local_subchannel_pool": 1, "max_receive_message_length": -1, **options}
        options = [(f"grpc.{name}", value) for name, value in options.items()]
        secure = partial(grpc.aio.secure_channel, credentials=credentials) if credentials else None
        self._channels.append((secure or grpc.aio.insecure_channel)(target, options=options))
        return self._channels[-1]

    async def raw(self, **settings):
        self._clients.append(await RawClient.connect(self.server.port, **settings))
        return self._clients[-1]

    async def close(self):
        for client in self._clients:
            client.close()
        await asyncio.gather(*(channel.close() for channel in self._channels))
        if self.server:
            await self.server.drain(0)


@pytest.fixture(params=["h2", "grpcio"])
async def rig(request):
    rig = Rig(request.param)
    yield rig
    await rig.close()


@pytest.fixture
async def h2_rig():
    """For what only the default transport promises."""
    rig = Rig("h2")
    yield rig
    await rig.close()
