"""`python -m loadtest.model_server`: simulated servers as a process of their own."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Annotated

import uvloop
from cyclopts import App

from epp.documents import ConfigError
from epp.gateway.parameters import PortNumber
from loadtest.model_server.server import DEFAULT_MODEL, ModelServer
from loadtest.options import ABOVE_ZERO, DEFAULT_ENGINE, read_profile


def main(
    *ports: PortNumber,
    model: str = DEFAULT_MODEL,
    speed: Annotated[float, ABOVE_ZERO] = 1,
    profile: str = DEFAULT_ENGINE,
    flush_ms: float = 0,
) -> None:
    """Run a simulated model server on each loopback port, and print its address.

    Parameters
    ----------
    ports
        0 is any free one.
    model
        The name that they serve.
    speed
        Simulated seconds to a real one.
    profile
        The model and hardware to simulate: a profile's name, or its file.
    flush_ms
        Write tokens only this often, which costs less CPU.
    """

    async def serve() -> None:
        simulated = read_profile(profile)
        async with AsyncExitStack() as servers:
            for port in ports or [0]:
                server = ModelServer([model], profile=simulated, speed=speed, flush_s=flush_ms / 1e3, port=port)
                await servers.enter_async_context(server.running())
                print(server.address, flush=True)
            await asyncio.Event().wait()

    try:
        with suppress(KeyboardInterrupt):
            uvloop.run(serve())
    except (ConfigError, OSError) as cause:
        raise SystemExit(str(cause)) from None


if __name__ == "__main__":
    App(name="python -m loadtest.model_server", default_command=main)()
