"""What a policy is: a read-only view in, a ranked choice out. `routing.policy` is the public way to these names."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Protocol

from msgspec import Struct

from routing.config.pool import PoolSettings
from routing.kv_cache.views import CacheView
from routing.latency.model import LatencyModel
from routing.model.observers import AttemptObserver
from routing.model.outcome import Refusal
from routing.model.placement import Choice, Hold
from routing.model.request import Ticket
from routing.model.views import EndpointView


class PoolView(Protocol):
    @property
    def settings(self) -> PoolSettings: ...

    @property
    def endpoints(self) -> Mapping[str, EndpointView]:
        """By `id`. Not all are eligible for every request."""

    @property
    def cache(self) -> CacheView: ...

    @property
    def latency(self) -> LatencyModel: ...

    @property
    def held_requests(self) -> int:
        """How many wait by the policy's choice."""

    @property
    def clock(self) -> Callable[[], float]: ...

    @property
    def rng(self) -> Random: ...


class Query(Struct, frozen=True, gc=False):
    """One request, and where it may go."""

    ticket: Ticket
    candidates: Sequence[EndpointView]  # Never empty.
    side: str | None = None  # Of a split.
    may_hold: bool = False
    held: Hold | None = None  # What the policy answered when it last held this request.
    waited_s: float = 0.0  # With its earlier tries. It inherits the wait of any other line that it goes before.
    is_first: bool = False  # It has just arrived, and outranks all that wait by its priority or its tenant's share.


class Policy(AttemptObserver):
    """Ranks the endpoints that a request is eligible for. Each pool has its own, which hears that pool's events."""

    # In a large pool, a policy that weighs each candidate sees only the prompt's best holders and a random sample.
    shortlists = True
    # The size of each cache as a multiple of what its engine reports. None: learn it from the engine's hits.
    capacity_scale: float | None = None
    uses_latency_model = False  # Keeping `pool.latency` up to date costs time, so a policy must ask for it.

    def __init__(self, pool: PoolView) -> None:
        self.pool = pool

    def choose(self, query: Query) -> Choice | Hold | Refusal:
        """A `Hold` is allowed only if `query.may_hold`."""
        raise NotImplementedError

    def scraped(self, endpoint: EndpointView) -> None: ...

    def response_headers(self, endpoint: EndpointView) -> Sequence[tuple[str, str]]:
        """To add to a response from that endpoint."""
        return ()

    def cheapest_first(
        self,
        candidates: Sequence[EndpointView],
        figures: Sequence[Sequence[float]],
        columns: Sequence[str] = ("cost",),
        by: str | None = None,
    ) -> Choice:
        """Ranks by the first figure of each candidate's row. `epp explain` shows them all, under `columns`."""
        # Idle endpoints all tie. Taking the first would send every new prefix to the same one.
        random = self.pool.rng.random
        order = sorted(range(len(candidates)), key=lambda n: (figures[n][0], random()))
        return Choice([candidates[n] for n in order], by or type(self).__name__, columns, [figures[n] for n in order])


PolicyFactory = Callable[[PoolView], Policy]
