"""`python -m loadtest.model_server`: simulated servers as a process of their own."""

import asyncio
from contextlib import AsyncExitStack, suppress

import cyclopts
import uvloop

from loadtest.engine import PROFILES
from loadtest.model_server.server import DEFAULT_MODEL, ModelServer


def main(
    *ports: int, model: str = DEFAULT_MODEL, speed: float = 1, profile: str = "8b-h100", flush_ms: float = 0
) -> None:
    """Run a simulated model server on each loopback port, and print its address. Port 0 is any free one."""

    async def serve() -> None:
        async with AsyncExitStack() as servers:
            for port in ports or [0]:
                server = ModelServer([model], profile=PROFILES[profile], speed=speed, flush_s=flush_ms / 1e3, port=port)
                await servers.enter_async_context(server.running())
                print(server.address, flush=True)
            await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        uvloop.run(serve())


if __name__ == "__main__":
    cyclopts.run(main)
