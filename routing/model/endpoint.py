"""A model server, and the attempts that are booked on it.

The picker's own attempts are the fast signal of load. A scrape adds what they cannot show, and only while it is fresh:
unknown load is neither zero load nor full load.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from routing.model.address import BaseUrl, join_address, split_address
from routing.model.health import Health
from routing.model.hit import NO_HIT, Hit
from routing.model.load import STALE_AFTER_S, Load
from routing.model.request import Ticket

POD_RANK = "-rank-"  # Between a pod's name and the number of its port, as the Go EPP names endpoints.


def pod_of(endpoint_name: str) -> str:
    return endpoint_name.rpartition(POD_RANK)[0]


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    address: str  # As `join_address` writes it.
    labels: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    incarnation: str = ""  # Changes when another process, with an empty cache, takes the address.
    url: BaseUrl | None = None
    # Both are None unless several data-parallel ranks share the address. The first is the engine's number for the rank.
    # The second is its place among them, which a request names: under vLLM's hybrid balancing, rank 4 may be the first.
    rank: int | None = None
    rank_index: int | None = None

    @property
    def target_port_index(self) -> int | None:
        """Of a pod's endpoint: its port's place among the InferencePool's, active or not."""
        return rank_from(self.name.rpartition(POD_RANK)[2]) if self.incarnation else None

    @property
    def id(self) -> str:
        return with_rank(self.address, self.rank)

    @property
    def known_as(self) -> set[str]:
        """All that an operator may call its server: its address or host, resolved or as listed, its name or its pod."""
        names = {self.address, split_address(self.address)[0], self.name}
        if self.url:
            names |= {self.url.host, join_address(self.url.host, self.url.port)}
        if self.incarnation:
            names.add(pod_of(self.name))
        return names - {""}


def with_rank(name: str, rank: int | None) -> str:
    return name if rank is None else f"{name}#{rank}"


def rank_from(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


class Attempt(Struct, eq=False):
    """One request counted against one endpoint, until its stream ends. No timer expires it. See `AttemptView`."""

    ticket: Ticket
    endpoint: "Endpoint"
    side: str | None
    booked_at_s: float
    is_prefill: bool = False
    from_replica: bool = False
    cached_bytes: int = 0
    first_token_at_s: float | None = None
    hit: Hit = NO_HIT
    pull_from: "Endpoint | None" = None

    @property
    def uncached_bytes(self) -> int:
        return self.ticket.request.prompt.size_bytes - self.cached_bytes


class Endpoint:
    """See `EndpointView`."""

    def __init__(self, spec: EndpointSpec, joined_at_s: float) -> None:
        self.spec = spec
        self.id = spec.id
        self.address = spec.address
        self.rank = spec.rank
        self.rank_index = spec.rank_index
        self.siblings: Sequence[Endpoint] = ()
        self.host, self.port = split_address(spec.address)
        self.joined_at_s = joined_at_s
        self.health = Health()
        self.attempts: dict[Attempt, None] = {}
        self.unscraped_attempts: set[Attempt] = set()
        self.pending_bytes = 0
        self.foreign_requests = 0
        self.load: Load | None = None
        self.scraped_at_s = float("-inf")
        self.backgrounded_at_s = float("-inf")  # When it last took a response that goes on with no request open.

    def __repr__(self) -> str:
        return f"Endpoint({self.id})"

    @property
    def name(self) -> str:
        return with_rank(self.spec.name or self.address, self.rank)

    @property
    def labels(self) -> Mapping[str, str]:
        return self.spec.labels

    @property
    def reports_its_cache(self) -> bool:
        return bool(self.load and self.load.kv_cache_tokens)

    def fresh_load(self, now_s: float) -> Load | None:
        return self.load if now_s - self.scraped_at_s <= STALE_AFTER_S else None

    def scraped(self, load: Load, now_s: float) -> None:
        self.load = load
        self.scraped_at_s = now_s
        self.unscraped_attempts.clear()
        self.foreign_requests = max(0, load.queued_requests + load.running_requests - len(self.attempts))

    def add(self, attempt: Attempt) -> None:
        self.attempts[attempt] = None
        self.unscraped_attempts.add(attempt)
        self.pending_bytes += attempt.uncached_bytes

    def first_token(self, attempt: Attempt, now_s: float) -> None:
        attempt.first_token_at_s = now_s
        self.unscraped_attempts.discard(attempt)
        self.pending_bytes -= attempt.uncached_bytes

    def remove(self, attempt: Attempt) -> None:
        del self.attempts[attempt]
        if attempt.first_token_at_s is None:
            self.unscraped_attempts.discard(attempt)
            self.pending_bytes -= attempt.uncached_bytes
