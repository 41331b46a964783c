"""What a model server reports of itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

STALE_AFTER_S = 10.0


@dataclass(frozen=True, slots=True)
class Load:
    """One scrape."""

    queued_requests: int
    running_requests: int
    kv_cache_used_fraction: float | None = None
    kv_cache_tokens: int | None = None
    # Counters since the engine started.
    prompt_tokens_total: float | None = None
    cache_queried_tokens_total: float | None = None
    cache_hit_tokens_total: float | None = None  # In the GPU's cache.
    process_started_at: float | None = None
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    max_adapters: int = 0
    generated_tokens_total: float | None = None  # Only from an engine that counts each token as it is made.
    asleep: bool = False  # It has put its weights and cache away, and parks requests.
    counts_at_finish: bool = False  # The cache's counters rise when a request ends, not when it leaves the queue.
    offload_tokens: int | None = None  # The size of the tier in CPU memory.
    # Hits from anywhere but the GPU. In vLLM these include blocks that a prefiller or a peer sent.
    external_hit_tokens_total: float | None = None
    offload_hit_tokens_total: float | None = None  # The part of those that came from CPU memory.
    offload_load_seconds_total: float | None = None  # Spent copying offloaded blocks to the GPU.
    keeps_billing_line: bool = False  # See `Prompt.billing_key`.
    # Of a server with several data-parallel ranks: each one's own figures, in the order of the engine's numbers.
    ranks: Mapping[int, "Load"] = field(default_factory=dict)
    may_omit_ranks: bool = False  # The server may have more, on other nodes.

    @property
    def hit_rate(self) -> float | None:
        """Since the engine started, in any tier."""
        if not self.cache_queried_tokens_total or self.cache_hit_tokens_total is None:
            return None
        return (self.cache_hit_tokens_total + (self.external_hit_tokens_total or 0)) / self.cache_queried_tokens_total

    def follows_restart(self, earlier: "Load") -> bool:
        if earlier.prompt_tokens_total is None:
            return self.process_started_at != earlier.process_started_at
        # SGLang and TensorRT-LLM leave the counter out until a request has finished.
        return (self.prompt_tokens_total or 0) < earlier.prompt_tokens_total
