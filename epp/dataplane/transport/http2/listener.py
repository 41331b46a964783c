"""The default transport: gRPC over our own streams and flow control, with h2 for the rest of the connection."""

import asyncio
import contextlib

from epp.common.sockets import BACKLOG, listen
from epp.config.options import Tls
from epp.dataplane.transport.calls import Methods, PortUsage
from epp.dataplane.transport.http2.connection import Connection
from epp.dataplane.transport.tls import server_context

READ_BYTES = 512 * 2**10


class H2Listener:
    def __init__(self, methods: Methods, usage: PortUsage) -> None:
        self._methods = methods
        self._usage = usage
        self._connections: set[Connection] = set()

    async def start(self, host: str, port: int, flag: str, tls: Tls | None) -> int:
        context = server_context(tls, alpn=["h2"]) if tls else None
        inbox = memoryview(bytearray(READ_BYTES))
        listening = listen(host, port, flag)
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._methods, self._usage, self._connections, inbox),
            sock=listening,
            ssl=context,
            backlog=BACKLOG,
        )
        return int(listening.getsockname()[1])

    async def stop(self, timeout_s: float) -> None:
        self._server.close()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while connections := list(self._connections):  # A TLS handshake may finish meanwhile.
                        for connection in connections:
                            connection.drain()
                        for connection in connections:
                            await connection.closed.wait()
        finally:
            for connection in list(self._connections):
                connection.abort()
