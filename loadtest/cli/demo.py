"""`epp demo`: the gateway over simulated model servers, telling where each request went and why."""

import asyncio
import json
import random
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import httpx
import uvloop

from epp.cli.gateway import DEFAULT_FLAGS, Flags, run_gateway
from epp.cli.parameters import Switch
from epp.common.logs import printable
from epp.config.model import Config, EndpointConfig, PoolConfig
from epp.config.options import Options
from epp.gateway.gateway import Gateway
from epp.telemetry.admin.reasons import where_and_why
from loadtest.cli.demo_rollout import Canary, show_rollout
from loadtest.model_server.server import DEFAULT_MODEL, ModelServer
from loadtest.workloads.prompts import Transcript
from routing.model.observers import RequestObserver
from routing.model.record import RequestRecord

SERVERS = 4
USERS = 8
TURNS = 6
LINES_PER_S = 20  # Requests that end faster than this, as under a load test, get no line.


def demo(*, traffic: Switch = False, rollout: Canary | None = None, flags: Flags = DEFAULT_FLAGS) -> None:
    """Run the gateway over simulated model servers.

    Parameters
    ----------
    traffic
        Hold some conversations with it, to watch on the live page.
    rollout
        Roll out a second revision that is healthy, failing or slow, under traffic.
    """
    uvloop.run(show_rollout(rollout, flags) if rollout else _run(traffic, flags))


async def _run(traffic: bool, flags: Flags) -> None:
    async def show(gateway: Gateway) -> None:
        print(_introduction(gateway), flush=True)
        async with asyncio.TaskGroup() as tasks:
            narrator = _Narrator()
            gateway.picker.router.observers.append(narrator)
            tasks.create_task(narrator.run())
            if traffic:
                tasks.create_task(_send_traffic(gateway))

    async with AsyncExitStack() as running:
        servers = [await running.enter_async_context(ModelServer().running()) for _ in range(SERVERS)]
        endpoints = tuple(EndpointConfig(server.address, name=f"server-{n}") for n, server in enumerate(servers, 1))
        pool = PoolConfig("demo", (DEFAULT_MODEL,), endpoints=endpoints)
        # Simulated usage must not reach the ledger of a real gateway on the same port.
        state_dir = flags.state_dir or Path(running.enter_context(tempfile.TemporaryDirectory()))
        await run_gateway(Config((pool,), reveal_endpoint=True), replace(flags, state_dir=state_dir), show)


def _introduction(gateway: Gateway) -> str:
    question = "Tell me about the fox and the owl, and how they sat out all day by the old lighthouse."
    body = {"model": DEFAULT_MODEL, "stream": True, "messages": [{"role": "user", "content": question}]}
    admin_port = gateway.picker.admin.port
    flag = "" if admin_port == Options().admin_port else f" --admin-port {admin_port}"
    return f"""
Simulated model servers are behind it. Send this twice: the second goes to the server that has the prompt cached.

  curl {gateway.url}/v1/chat/completions -H 'content-type: application/json' \\
    -d '{json.dumps(body)}'

Each request gets a line below, and `epp explain{flag} ID` says more. Ctrl-C stops the demo.
"""


class _Narrator(RequestObserver):
    def __init__(self) -> None:
        self._ended: asyncio.Queue[RequestRecord] = asyncio.Queue(LINES_PER_S)

    def ended(self, record: RequestRecord) -> None:
        if record.endpoint and not self._ended.full():
            self._ended.put_nowait(record)

    async def run(self) -> None:
        while True:
            # Printing blocks while the terminal is paused, so it must not happen on the gateway's event loop.
            await asyncio.to_thread(print, _line(await self._ended.get()), flush=True)
            await asyncio.sleep(1 / LINES_PER_S)


def _line(record: RequestRecord) -> str:
    return printable(f"{record.id} -> {where_and_why(record)}")


async def _send_traffic(gateway: Gateway) -> None:
    """Each user asks several questions about a document of its own, then takes another."""

    async def converse(client: httpx.AsyncClient, user: int) -> None:
        rng = random.Random(user)
        instructions = Transcript().then("instructions", 100, "system")
        for document in count():
            transcript = instructions.then((user, document), rng.randint(2000, 8000))
            for turn in range(TURNS):
                await asyncio.sleep(rng.uniform(0, 3))
                if gateway.picker.stopping.is_set():
                    return
                tokens = rng.randint(50, 200)
                body = {"model": DEFAULT_MODEL, "messages": transcript.messages(), "max_tokens": tokens}
                streamed = {"stream": True, "stream_options": {"include_usage": True}}
                with suppress(httpx.TransportError):
                    await client.post("/v1/chat/completions", json=body | streamed)
                transcript = transcript.then(turn, tokens, "assistant").then(turn, 50)

    async with httpx.AsyncClient(base_url=gateway.url, timeout=60, verify=False, trust_env=False) as client:
        await asyncio.gather(*(converse(client, user) for user in range(USERS)))
