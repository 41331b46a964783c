"""How much of a prompt an endpoint is expected not to compute, and where that comes from."""

from collections.abc import Mapping
from enum import Enum

from msgspec import Struct


class Source(Enum):
    """Where an engine loads KV blocks from, when they are not on its GPU."""

    CPU = "CPU memory"
    STORAGE = "storage"
    PEER = "a peer"


class Hit(Struct, frozen=True, gc=False):
    cached_bytes: int = 0  # On the GPU.
    loads: Mapping[Source, int] = {}  # The bytes that follow those.
    load_work: float = 0.0  # In the unit of `prefill_work`.
    is_known: bool = False  # The engine's KV events vouch for it. Otherwise it is an estimate.
    known_tokens: int | None = None  # `cached_bytes` in the engine's own count, where its events give that.
    stamp: str | None = None  # By which those events will name the request, if it is sent as its session id.

    @property
    def size_bytes(self) -> int:
        return self.cached_bytes + sum(self.loads.values()) if self.loads else self.cached_bytes


NO_HIT = Hit()
