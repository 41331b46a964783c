"""A request's prompt as the engine sees it: four bytes to a token."""

from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from loadtest.model_server.paced_engine import BLOCK_TOKENS
from loadtest.workloads.prompts import BYTES_PER_TOKEN

_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")


def prompt_text(body: dict[str, Any]) -> bytes:
    text = "".join(_texts([body.get(name) for name in _TEXT_FIELDS])).encode()
    return text + b" " * (-len(text) % BYTES_PER_TOKEN)


def token_ids(text: bytes) -> list[int]:
    return memoryview(text).cast("I").tolist()


def block_hashes(text: bytes, salt: str) -> list[int]:
    """Each block's hash is seeded with the one before, so equal hashes mean an equal prefix."""
    size = BLOCK_TOKENS * BYTES_PER_TOKEN
    digest = xxh3_64_intdigest(salt.encode())
    return [digest := xxh3_64_intdigest(text[at : at + size], digest) for at in range(0, len(text) - size + 1, size)]


def _texts(value: object) -> Iterator[str]:
    """Roles and media cost nothing, so that a workload's token counts come back exactly."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, int):
        yield f"{value % 0x10000:04x}"
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([value.get(name) for name in ("content", "text", "output", "function", "description")])
