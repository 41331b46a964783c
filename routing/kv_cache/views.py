"""The caches as policies see them: what is held where, and what a placement would evict. Sizes are bytes of prompt."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Protocol

from routing.model.request import Ticket
from routing.model.views import EndpointView


class IdleRun(Protocol):
    """Consecutive cached blocks that no running request uses."""

    @property
    def blocks(self) -> Sized:
        """Empty for what is left of a reply, which no later prompt can match."""

    @property
    def size(self) -> int: ...

    @property
    def used_at_s(self) -> float: ...


class EndpointCacheView(Protocol):
    @property
    def capacity_bytes(self) -> int:
        """As the engine reports it."""

    @property
    def capacity_scale(self) -> float:
        """How many times larger than that its hits show it to be."""

    @property
    def size(self) -> int: ...

    @property
    def pinned_size(self) -> int:
        """What running requests use."""

    @property
    def idle(self) -> Iterable[IdleRun]:
        """In the order in which they would be evicted."""

    @property
    def offload(self) -> "EndpointCacheView | None":
        """The GPU and its lower tiers as one cache, or None if it has none. What only the GPU evicts is still here."""

    def match(self, chain: list[int]) -> tuple[int, int]:
        """How many of the chain's blocks are held, and how many of those are pinned."""


class CacheView(Protocol):
    @property
    def bytes_per_token(self) -> float: ...

    @property
    def reply_tokens(self) -> float:
        """The mean length of recent replies."""

    @property
    def of(self) -> Mapping[EndpointView, EndpointCacheView]: ...

    @property
    def load_work(self) -> float:
        """What loading one token from CPU memory costs, in the unit of `prefill_work`."""

    def held_bytes(self, endpoint: EndpointView, blocks: list[int]) -> int:
        """On the GPU."""

    def reachable_bytes(self, endpoint: EndpointView, blocks: list[int]) -> int:
        """On the GPU or in any tier below it."""

    def work_on(self, endpoint: EndpointView, ticket: Ticket) -> float:
        """The prompt's `prefill_work` there, with what lower tiers hold at the cost of loading it."""

    def best_holders(self, blocks: list[int]) -> Iterator[EndpointView]:
        """The endpoints that hold any of the chain, longest match first."""

    def best_holders_in_any_tier(self, blocks: list[int]) -> Iterator[EndpointView]:
        """The same, where lower tiers count too. An endpoint may come more than once."""

    def is_too_long(self, endpoint: EndpointView, prompt_bytes: int) -> bool:
        """Whether a prompt seems larger than the whole cache."""
