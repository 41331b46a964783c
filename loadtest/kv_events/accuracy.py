"""The hit that the picker predicted for each request, against the one that the engine reported."""

import asyncio
from dataclasses import dataclass
from itertools import count
from random import Random

import httpx

from loadtest.engine.model import Profile
from loadtest.kv_events.talks import Talk, source_text

# Quick steps, since only the cache matters. It holds about two thirds of the conversations.
PROFILE = Profile(
    step_ms=1,
    memory_bound_token_us=0,
    compute_bound_token_us=2,
    prefill_attention_ns=0,
    decode_attention_ns=0,
    kv_cache_tokens=131_072,
)
TALKS = 16
SYSTEM_PROMPTS = 3
MAX_TURNS = 12
BYPASSING_SHARE = 0.3  # For each request through the picker, the chance of one straight to the engine.
RESET_EVERY = 100  # Requests.


@dataclass(frozen=True)
class Trouble:
    name: str
    bypasses: bool = False
    resets: bool = False


TROUBLES = Trouble("eviction"), Trouble("bypassing traffic", bypasses=True), Trouble("cache resets", resets=True)


@dataclass(frozen=True)
class Clients:
    gateway: httpx.AsyncClient
    admin: httpx.AsyncClient
    engine: httpx.AsyncClient


async def errors(clients: Clients, trouble: Trouble, requests: int, at_once: int, rng: Random) -> list[float]:
    """For each request, the predicted share of its prompt less the reported one."""
    systems = [source_text(rng, rng.randrange(6000, 14_000)) for _ in range(SYSTEM_PROMPTS)]
    idle = [Talk(rng.choice(systems)) for _ in range(TALKS)]
    found: list[float] = []
    numbers = count(1)

    async def client() -> None:
        while (number := next(numbers)) <= requests:
            if trouble.resets and number % RESET_EVERY == RESET_EVERY // 2:
                await reset_cache(clients.engine)
            if trouble.bypasses and rng.random() < BYPASSING_SHARE:
                await Talk().say(clients.engine, source_text(rng, rng.randrange(10_000, 60_000)), 8)
            talk = idle.pop(rng.randrange(len(idle)))
            characters = rng.randrange(500, 5000) if talk.turns else rng.randrange(5000, 30_000)
            response = await talk.say(clients.gateway, source_text(rng, characters), rng.randrange(16, 96))
            idle.append(talk if talk.turns < MAX_TURNS else Talk(rng.choice(systems)))
            why = await clients.admin.get("/api/explain", params={"id": response.headers["x-request-id"]})
            usage = response.json()["usage"]
            reported = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
            found.append(why.raise_for_status().json()["expected_cached"] - reported)

    await asyncio.gather(*(client() for _ in range(min(at_once, TALKS))))
    return found


async def reset_cache(engine: httpx.AsyncClient) -> None:
    """vLLM refuses while a request runs, unless it is told to start those again."""
    (await engine.post("/reset_prefix_cache", params={"reset_running_requests": "true"})).raise_for_status()
