"""The ways in which a simulated model server can go wrong."""

import asyncio
import random
from dataclasses import dataclass, field
from typing import Literal

Fault = Literal[
    "error",  # Answers 500.
    "bad_gateway",  # Answers 502.
    "busy",  # Answers 503.
    "rate_limited",  # Answers 429.
    "unauthorized",  # Answers 401, on its model list too, as vLLM does when its --api-key is not given.
    "forbidden",  # Answers 403.
    "garbage",  # Answers 200 with bytes that are no JSON.
    "reset",  # Closes the connection before its headers.
    "reset_after_headers",  # Closes it between its headers and the first byte of the body.
    "cut",  # Closes it after a stream's first token, or halfway through any other reply.
    "crash",  # Closes every connection and its port, until it is started again.
    "hang",  # Sends no headers.
    "hang_after_headers",  # Sends its headers and no body.
    "stall",  # Sends nothing after a stream's first token.
    "asleep",  # As vLLM after POST /sleep: a stream gets its headers, requests are parked, and /metrics says so.
    "kv_cache_full",  # Serves as usual, but reports its KV cache 99% full whatever is running.
]
# What /metrics does meanwhile: tell the truth, repeat the page as it was when the fault began, or never answer.
Metrics = Literal["live", "frozen", "silent"]

REFUSALS: dict[Fault | None, tuple[int, str]] = {
    "error": (500, "The engine failed."),
    "bad_gateway": (502, "The engine cannot be reached."),
    "busy": (503, "The queue is full."),
    "rate_limited": (429, "Too many requests."),
    "unauthorized": (401, "Unauthorized"),
    "forbidden": (403, "Forbidden"),
}


@dataclass(frozen=True, slots=True)
class Condition:
    """A server's state from one call of `fail` to the next."""

    fault: Fault | None = None
    share: float = 1
    marker: str = ""
    metrics: Metrics = "live"
    frozen_page: str = ""
    over: asyncio.Event = field(default_factory=asyncio.Event)

    def fault_for(self, body: bytes, rng: random.Random) -> Fault | None:
        return self.fault if rng.random() < self.share and self.marker.encode() in body else None
