"""`python -m loadtest.model_server`: simulated servers as a process of their own."""

import asyncio
from contextlib import AsyncExitStack
from typing import Annotated

import uvloop

from epp.cli.parameters import PortNumber
from epp.common.errors import ConfigError
from loadtest.arguments import ABOVE_ZERO, FROM_ZERO, run_module
from loadtest.engine.profile_files import DEFAULT_ENGINE, read_profile
from loadtest.model_server.server import DEFAULT_MODEL, ModelServer


def main(
    *ports: PortNumber,
    model: str = DEFAULT_MODEL,
    speed: Annotated[float, ABOVE_ZERO] = 1,
    engine: str = DEFAULT_ENGINE,
    flush_ms: Annotated[float, FROM_ZERO] = 0,
    ranks: Annotated[int, ABOVE_ZERO] = 1,
    kv_events: bool = False,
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
    engine
        8b-h100, 70b-4xa100, or a YAML file of your own constants.
    flush_ms
        Write tokens only this often, which costs less CPU.
    ranks
        Data-parallel engines behind each port.
    kv_events
        Publish KV events on free loopback ports, as vLLM does.
    """
    profile = read_profile(engine)

    async def serve() -> None:
        async with AsyncExitStack() as servers:
            for port in ports or [0]:
                server = ModelServer(
                    [model],
                    profile=profile,
                    speed=speed,
                    flush_s=flush_ms / 1e3,
                    port=port,
                    ranks=range(ranks),
                    kv_events=kv_events,
                )
                await servers.enter_async_context(server.running())
                print(server.address, flush=True)
            await asyncio.Event().wait()

    try:
        uvloop.run(serve())
    except OSError as cause:
        raise ConfigError(f"{cause.strerror}.") from None


if __name__ == "__main__":
    run_module("loadtest.model_server", main)
