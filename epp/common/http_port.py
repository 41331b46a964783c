"""An ASGI application on one port of the picker's own event loop."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.types import ASGIApp

from epp.common.sockets import listen

MAX_CONNECTIONS = 256
SHUTDOWN_S = 1


@asynccontextmanager
async def serving(
    app: ASGIApp, host: str, port: int, flag: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Gives the port. An empty host is every interface. `flag` is what would move the port, were it taken."""
    listener = listen(host, port, flag)
    async with serving_on(app, listener, tls):
        yield listener.getsockname()[1]


@asynccontextmanager
async def serving_on(app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None = None) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=SHUTDOWN_S,
    )
    config.load()
    config.ssl = tls
    # Not `serve`, which would take over the process's signals and wake ten times a second.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        yield
    finally:
        await server.shutdown()
