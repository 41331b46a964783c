"""A model server, and what is known of its load.

The picker's own reservations are the fast signal. A scrape adds what they cannot show, and only while it is fresh:
unknown load is neither zero load nor full load.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from routing.model.address import split_address
from routing.model.health import Health

if TYPE_CHECKING:
    from routing.model.reservation import Reservation

STALE_AFTER_S = 10.0


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    address: str  # As `join_address` writes it.
    labels: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    incarnation: str = ""  # Changes when another process, with an empty cache, takes the address.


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
    cache_hit_tokens_total: float | None = None
    process_started_at: float | None = None
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    max_adapters: int = 0
    counts_at_finish: bool = False  # The cache's counters rise when a request ends, not when it leaves the queue.

    def follows_restart(self, earlier: "Load") -> bool:
        if earlier.prompt_tokens_total is None:
            return self.process_started_at != earlier.process_started_at
        # SGLang and TensorRT-LLM leave the counter out until a request has finished.
        return (self.prompt_tokens_total or 0) < earlier.prompt_tokens_total


class Endpoint:
    def __init__(self, spec: EndpointSpec, joined_at_s: float) -> None:
        self.spec = spec
        self.address = spec.address
        self.host, self.port = split_address(spec.address)
        self.joined_at_s = joined_at_s
        self.health = Health()
        self.reservations: dict[Reservation, None] = {}  # In booking order.
        self.load: Load | None = None
        self.scraped_at_s = float("-inf")
        self.unscraped_reservations: set[Reservation] = set()  # Booked since the last scrape, with no first token yet.
        self.pending_bytes = 0  # Of uncached prompt, in the reservations with no first token yet.
        self.foreign_requests = 0  # What the last scrape showed beyond the picker's reservations.

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"

    @property
    def name(self) -> str:
        return self.spec.name or self.address

    @property
    def reports_its_cache(self) -> bool:
        return bool(self.load and self.load.kv_cache_tokens)

    def scraped(self, load: Load, now_s: float) -> None:
        self.load = load
        self.scraped_at_s = now_s
        self.unscraped_reservations.clear()
        self.foreign_requests = max(0, load.queued_requests + load.running_requests - len(self.reservations))

    def fresh_load(self, now_s: float) -> Load | None:
        return self.load if now_s - self.scraped_at_s <= STALE_AFTER_S else None


def requests_in_flight(endpoints: list[Endpoint], now_s: float) -> list[int]:
    """Our requests plus others'. One with no fresh scrape is taken to be as busy as the busiest."""
    foreign = [e.foreign_requests if now_s - e.scraped_at_s <= STALE_AFTER_S else None for e in endpoints]
    unknown = max(filter(None, foreign), default=0)
    return [len(e.reservations) + (unknown if n is None else n) for e, n in zip(endpoints, foreign, strict=True)]
