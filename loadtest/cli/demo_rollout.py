"""`epp demo --rollout`: a second revision appears under load, and earns all traffic or is rolled back."""

import asyncio
import random
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import httpx

from epp.cli.gateway import Flags, run_gateway
from epp.config.model import Config
from epp.gateway.gateway import Gateway
from loadtest.model_server.server import DEFAULT_MODEL, ModelServer
from routing.config.schema import from_plain

Canary = Literal["healthy", "failing", "slow"]

USERS = 24
REPLY_TOKENS = 100  # Long enough that the pace is the server's, and not that of a busy machine.
STABLE_ALONE_S = 2.0
_ANALYSIS = {
    "interval": "3s",
    "minRequests": 10,
    "failureLimit": 2,
    "metrics": [
        {"name": "errors", "measure": "ErrorRate", "operator": "LTE", "threshold": 0.05},
        {"name": "pace", "measure": "TimePerOutputToken", "relativeToStable": True, "operator": "LT", "threshold": 2},
    ],
}
_STEPS = [{"traffic": traffic, "pause": {"duration": "5s"}, "analysis": _ANALYSIS} for traffic in (25, 50, 100)]


async def show_rollout(canary: Canary, flags: Flags) -> None:
    async with AsyncExitStack() as running:
        servers = [await running.enter_async_context(ModelServer(flush_s=0.5).running()) for _ in range(4)]
        old = servers[:2]
        new = servers[2:]
        for server in new:
            server.fail("error" if canary == "failing" else None, share=0.3)
            server.engine.slowdown = 3 if canary == "slow" else 1

        async def show(gateway: Gateway) -> None:
            picker = gateway.picker
            print(
                f"\nSimulated servers of v1 are under load, and a {canary} v2 is about to join them. The log below\n"
                f"shows each step, and `epp rollout status --admin-port {picker.admin.port}` more. Ctrl-C stops it.\n",
                flush=True,
            )
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_send_traffic(gateway))
                await asyncio.sleep(STABLE_ALONE_S)
                picker.reload(_config(v1=old, v2=new))

        # Each demo starts afresh, whatever the last one rolled back.
        state_dir = Path(running.enter_context(tempfile.TemporaryDirectory()))
        await run_gateway(_config(v1=old), replace(flags, state_dir=state_dir), show)


def _config(**revisions: list[ModelServer]) -> Config:
    endpoints = [
        {"address": server.address, "name": f"{revision}-{number}", "labels": {"revision": revision}}
        for revision, servers in revisions.items()
        for number, server in enumerate(servers, 1)
    ]
    rollout = {"groups": [{"canary": {"steps": _STEPS}}]}
    pool = {"name": "demo", "models": [DEFAULT_MODEL], "endpoints": endpoints, "rollout": rollout}
    config: Config = from_plain({"pools": [pool], "revealEndpoint": True}, Config)
    return config


async def _send_traffic(gateway: Gateway) -> None:
    async def ask(client: httpx.AsyncClient) -> None:
        while not gateway.picker.stopping.is_set():
            messages = [{"role": "user", "content": f"What is special about the number {random.randrange(10**6)}?"}]
            with suppress(httpx.TransportError):
                body = {"model": DEFAULT_MODEL, "messages": messages, "max_tokens": REPLY_TOKENS, "stream": True}
                await client.post("/v1/chat/completions", json=body)
            await asyncio.sleep(random.uniform(0, 0.2))

    async with httpx.AsyncClient(base_url=gateway.url, timeout=60, verify=False, trust_env=False) as client:
        await asyncio.gather(*(ask(client) for _ in range(USERS)))
