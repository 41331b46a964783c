"""Conversations of real text, whose bytes per token vary as an agent's do: pieces of Python's standard library."""

import sysconfig
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import httpx

from loadtest.model_server.server import DEFAULT_MODEL


def source_text(rng: Random, characters: int) -> str:
    """It opens with a number of its own, so that no two pieces share a prefix."""
    start = rng.randrange(len(_corpus()) - characters)
    return f"\n{rng.getrandbits(48)}\n{_corpus()[start : start + characters]}"


@cache
def _corpus() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(errors="replace") for file in files)


class Talk:
    def __init__(self, system: str = "") -> None:
        self.messages = [{"role": "system", "content": system}] if system else []

    @property
    def turns(self) -> int:
        return sum(message["role"] == "user" for message in self.messages)

    async def say(self, client: httpx.AsyncClient, text: str, reply_tokens: int) -> httpx.Response:
        self.messages.append({"role": "user", "content": text})
        body: dict[str, Any] = {"model": DEFAULT_MODEL, "messages": self.messages, "max_tokens": reply_tokens}
        response = (await client.post("/v1/chat/completions", json=body)).raise_for_status()
        self.messages.append({"role": "assistant", "content": response.json()["choices"][0]["message"]["content"]})
        return response
