"""What `epp bench` can measure."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from loadtest.bench.bodies import TURNS_A_CONVERSATION
from loadtest.model_server.server import DEFAULT_MODEL

KB, MB = 1000, 1000_000
Measure = Literal["request", "chunk", "latency", "stall", "idle"]


@dataclass(frozen=True)
class Case:
    measure: Measure = "request"
    body_bytes: int = KB
    turns: int = TURNS_A_CONVERSATION
    clients: int = 32
    tokens: int = 0  # Of each streamed reply. 0: a whole reply.
    step_s: float = 0.025
    endpoints: int = 4
    tls: bool = False
    scraped: bool = False  # The metrics page is read ten times a second meanwhile.
    billed: bool = False  # Ours has keys, salts, a quota, a budget, exact usage and tracing. A peer keeps its defaults.
    pool: dict[str, Any] = field(default_factory=dict)  # Settings of ours, so no peer runs this case.


def _chunks(streams: int, step_s: float = 0.025, **settings: Any) -> Case:
    return Case("chunk", clients=streams, tokens=10**9, step_s=step_s, **settings)


def _queue(waiting: int) -> Case:
    return Case(clients=waiting, pool={"limits": {"maxConcurrentRequests": 2, "maxQueueSize": waiting}})


def _algorithm(name: str, **traffic: Any) -> Case:
    return Case(pool={"traffic": {"algorithm": name, **traffic}})


_REWRITE = {"modelRewrites": [{"targets": [{"modelRewrite": DEFAULT_MODEL + "-v2"}]}]}
_AGENT = Case(body_bytes=400 * KB, clients=256, tokens=1000, step_s=0.01)

HEADLINE = {
    "1KB": Case(),
    "400KB": Case(body_bytes=400 * KB, clients=8),
    "chunk": _chunks(256),
    "agent": _AGENT,
    "latency-1KB": Case("latency"),
    "latency-400KB": Case("latency", 400 * KB, clients=8),
}
CASES = HEADLINE | {
    "billed-1KB": Case(billed=True),
    "billed-400KB": Case(body_bytes=400 * KB, clients=8, billed=True),
    "billed-chunk": _chunks(256, billed=True),
    "billed-agent": replace(_AGENT, billed=True),
    "1KB-alone": Case(clients=1),
    "1KB-tls": Case(tls=True),
    "1KB-scraped": Case(scraped=True),
    "1KB-1000-endpoints": Case(endpoints=1000),
    "40KB": Case(body_bytes=40 * KB, clients=16),
    "400KB-cold": Case(body_bytes=400 * KB, clients=8, turns=1),
    "400KB-tls": Case(body_bytes=400 * KB, clients=8, tls=True),
    "4MB": Case(body_bytes=4 * MB, clients=2),
    "8MB": Case(body_bytes=8 * MB, clients=2),
    "stall-8MB": Case("stall", 8 * MB, turns=1, clients=1, step_s=0.001),
    "chunk-1": _chunks(1, 0.005),
    "chunk-16": _chunks(16, 0.01),
    "chunk-tls": _chunks(256, tls=True),
    "chunk-10000": _chunks(10_000, 1),
    "idle-4": Case("idle"),
    "idle-100": Case("idle", endpoints=100),
    "Scored": _algorithm("Scored"),
    "RoundRobin": _algorithm("RoundRobin"),
    "LeastRequest": _algorithm("LeastRequest"),
    "Random": _algorithm("Random"),
    "ConsistentHash": _algorithm(
        "ConsistentHash", consistentHash={"type": "Header", "headers": [{"name": "x-request-id"}]}
    ),
    "queue-200": _queue(200),
    "queue-2000": _queue(2000),
    "rewrite-1KB": Case(pool=_REWRITE),
    "rewrite-400KB": Case(body_bytes=400 * KB, clients=8, pool=_REWRITE),
    "rewrite-chunk": _chunks(256, pool=_REWRITE),
}
