"""`python -m loadtest.kv_events`: what KV events gain and cost, on real vLLM."""

import asyncio
import json
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from typing import Annotated, Literal
from urllib.parse import urlsplit

import httpx
import psutil

from epp.common.errors import ConfigError
from epp.config.options import LOOPBACK
from loadtest.arguments import ABOVE_ZERO, run_module
from loadtest.harness import peers
from loadtest.harness.ports import free_port
from loadtest.harness.processes import child, cpu_clock, exit_on_sigterm
from loadtest.kv_events import accuracy, cpu
from loadtest.model_server.server import DEFAULT_MODEL
from loadtest.timed_vllm.install import Installation
from loadtest.timed_vllm.servers import timed_vllm

GOOD_ERROR = 0.03
_GO_EPP_HITS = "kvcache_index_lookup_hits_total"


def main(
    what: Literal["accuracy", "cpu"],
    /,
    *,
    requests: Annotated[int | None, ABOVE_ZERO] = None,
    clients: Annotated[int, ABOVE_ZERO] = 2,
    seed: int = 1,
    go_epp: str | None = None,
) -> None:
    """Measure `epp gateway` before one real vLLM server, with its KV events followed and not.

    Parameters
    ----------
    what
        The predicted cache hit against the reported one, or the CPU for a prompt of 100,000 tokens.
    requests
        For each row. 300 for accuracy and 30 for cpu, unless given.
    clients
        How many requests are in flight at once, for accuracy.
    go_epp
        The Go EPP's binary, to measure its precise mode too. A second vLLM server renders its prompts.
    """
    if go_epp:
        peers.check_go_epp_is_confined()
    exit_on_sigterm()
    profile = accuracy.PROFILE if what == "accuracy" else cpu.PROFILE
    port = free_port()
    ports = [port, 0] if go_epp and what == "cpu" else [port]
    # With port 0, vLLM binds only its own address, which is loopback here.
    topic = f"{cpu.TOPIC}{LOOPBACK}:{port}@{DEFAULT_MODEL}"
    publishing = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "topic": topic}
    flags = f"--kv-events-config={json.dumps(publishing)}", "--enable-scale-out"
    with timed_vllm(Installation.in_user_cache(), ports, profile, DEFAULT_MODEL, flags) as fleet:
        engine = fleet.addresses[0]
        for events in True, False:
            with _ours(engine, events) as gateway:
                label = f"events {'on' if events else 'off'}"
                if what == "accuracy":
                    asyncio.run(_print_errors(label, gateway, engine, requests or 300, clients, seed))
                else:
                    clocks = {"picker": cpu_clock([psutil.Process(gateway.processes[0].pid)])}
                    asyncio.run(_print_costs(label, gateway.url, engine, clocks, requests or 30, seed))
        if go_epp and what == "cpu":
            _go_epp_costs(go_epp, fleet.addresses, fleet.pids[1], requests or 30, seed)


@contextmanager
def _ours(engine: str, events: bool) -> Iterator[peers.Running]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"pools": [{"name": "main", "kvEvents": {"enabled": events}}]}, file)
        file.flush()
        with peers.router("epp", file.name, [engine], 0, DEFAULT_MODEL) as running:
            yield running


def _client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, trust_env=False, timeout=120)


async def _print_errors(
    label: str, gateway: peers.Running, engine: str, requests: int, at_once: int, seed: int
) -> None:
    admin_url = f"http://{LOOPBACK}:{gateway.admin_port}"
    async with _client(gateway.url) as front, _client(admin_url) as admin, _client(f"http://{engine}") as direct:
        await accuracy.reset_cache(direct)
        await asyncio.sleep(2)  # For the picker to find the events.
        for trouble in accuracy.TROUBLES:
            rng = Random(f"{seed} {trouble.name}")
            errors = await accuracy.errors(accuracy.Clients(front, admin, direct), trouble, requests, at_once, rng)
            sizes = sorted(map(abs, errors))
            within = sum(size <= GOOD_ERROR for size in sizes) / len(sizes)
            print(
                f"{label:11} {trouble.name:18} {within:6.1%} of {len(sizes)} within 3 points; mean error "
                f"{100 * statistics.mean(sizes):.1f}, p99 {100 * sizes[int(0.99 * (len(sizes) - 1))]:.1f}",
                flush=True,
            )


async def _print_costs(label: str, url: str, engine: str, clocks: cpu.Clocks, requests: int, seed: int) -> None:
    async with _client(url) as client, _client(f"http://{engine}") as direct:
        await accuracy.reset_cache(direct)
        await asyncio.sleep(2)
        costs = await cpu.costs(client, clocks, requests, Random(seed))
    for kind, by_process in costs._asdict().items():
        print(f"{label:11} {kind:10}", *(f"{name} {ms:.2f} ms" for name, ms in by_process.items()), flush=True)


def _go_epp_costs(program: str, addresses: list[str], renderer_pid: int, requests: int, seed: int) -> None:
    engine, renderer = addresses
    [source] = httpx.get(f"http://{engine}/kv_event_sources", trust_env=False).json().values()
    config = cpu.go_epp_precise(f"http://{renderer}", urlsplit(source["endpoint"]).port or 0)
    grpc_port = free_port()
    metrics_port = free_port()
    port = free_port()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("wb"))
        picker = peers.go_epp_command(program, [engine], folder, grpc_port, metrics_port, tls=False, config=config)
        commands = picker, peers.envoy_command(port, grpc_port, tls=False)
        running = peers.Running(port, [stack.enter_context(child(each, stdout=log, stderr=log)) for each in commands])
        if not peers.answers(running, DEFAULT_MODEL):
            raise ConfigError(f"the Go EPP did not start:\n{(folder / 'log').read_text(errors='replace')[-2000:]}")
        clocks = {
            "picker": cpu_clock([psutil.Process(running.processes[0].pid)]),
            "renderer": cpu_clock([psutil.Process(renderer_pid)]),
        }
        asyncio.run(_print_costs("Go EPP", running.url, engine, clocks, requests, seed))
        page = httpx.get(f"http://{LOOPBACK}:{metrics_port}/metrics", trust_env=False).text
        hits = [line for line in page.splitlines() if _GO_EPP_HITS in line and not line.startswith("#")]
        if not any(float(line.split()[-1]) for line in hits):
            raise ConfigError("the Go EPP's index had no hit, so it was not in its precise mode. Discard its figures.")


if __name__ == "__main__":
    run_module("loadtest.kv_events", main)
