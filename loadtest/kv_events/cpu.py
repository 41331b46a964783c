"""The CPU that routing takes for prompts of 100,000 tokens, where the caches are known exactly."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from random import Random
from typing import NamedTuple

import httpx
from msgspec.structs import replace

from loadtest.kv_events import accuracy
from loadtest.kv_events.talks import Talk, source_text
from loadtest.model_server.server import DEFAULT_MODEL

PROFILE = replace(accuracy.PROFILE, kv_cache_tokens=466_944)
TOKENS = 100_000
CHARACTERS = 350_000  # About that many tokens. Figures are scaled to it.
WARM_UP_REQUESTS = 6  # They fill the cache, so that each later block evicts one.
IDLE_S = 5.0
TOPIC = "kv@"
Clocks = Mapping[str, Callable[[], float]]


class Costs(NamedTuple):
    """Milliseconds of CPU for each request, by process."""

    cold: dict[str, float]  # Every token is stored, and as many are evicted.
    next_turn: dict[str, float]


async def costs(client: httpx.AsyncClient, clocks: Clocks, requests: int, rng: Random) -> Costs:
    """What a process uses when idle, mostly to scrape, is left out."""
    talks: list[Talk] = []

    async def cold() -> httpx.Response:
        talks[:] = [Talk()]
        return await talks[0].say(client, source_text(rng, CHARACTERS), 2)

    async def next_turn() -> httpx.Response:
        return await talks[0].say(client, source_text(rng, 300), 2)

    async def cost_of(send: Callable[[], Awaitable[httpx.Response]]) -> dict[str, float]:
        began_s = time.monotonic()
        before = {name: clock() for name, clock in clocks.items()}
        tokens = sum([(await send()).json()["usage"]["prompt_tokens"] for _ in range(requests)])
        seconds = time.monotonic() - began_s
        used = {name: clock() - before[name] - idle[name] * seconds for name, clock in clocks.items()}
        return {name: 1e3 * used_s * TOKENS / tokens for name, used_s in used.items()}

    for _ in range(WARM_UP_REQUESTS):
        await cold()
    await asyncio.sleep(1)
    at_rest = {name: clock() for name, clock in clocks.items()}
    await asyncio.sleep(IDLE_S)
    idle = {name: (clock() - at_rest[name]) / IDLE_S for name, clock in clocks.items()}
    return Costs(await cost_of(cold), await cost_of(next_turn))


def go_epp_precise(renderer: str, events_port: int) -> dict[str, object]:
    """The Go EPP's precise prefix producer, with a plain blend after it."""
    producer = "precise-prefix-cache-producer"
    events = {"topicFilter": TOPIC, "discoverPods": True, "podDiscoveryConfig": {"socketPort": events_port}}
    precise = {
        "tokenProcessorConfig": {"blockSizeTokens": 64},
        "indexerConfig": {"kvBlockIndexConfig": {"enableMetrics": True}},
        "kvEventsConfig": events,
    }
    return {
        "plugins": [
            {"type": "token-producer", "parameters": {"modelName": DEFAULT_MODEL, "vllm": {"url": renderer}}},
            {"type": "endpoint-notification-source"},
            {"type": producer, "parameters": precise},
            {"type": "prefix-cache-scorer", "parameters": {"prefixMatchInfoProducerName": producer}},
            {"type": "queue-scorer"},
        ],
        "schedulingProfiles": [
            {"name": "default", "plugins": [{"pluginRef": "prefix-cache-scorer"}, {"pluginRef": "queue-scorer"}]}
        ],
        "dataLayer": {
            "sources": [{"pluginRef": "endpoint-notification-source", "extractors": [{"pluginRef": producer}]}]
        },
    }
