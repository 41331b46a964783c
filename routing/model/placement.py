"""The answer to where a request can go right now."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from routing.model.outcome import Refusal
from routing.model.views import EndpointView


class Narrowing(NamedTuple):
    """One step that left some endpoints out."""

    why: str
    before: Sequence[EndpointView]
    after: Sequence[EndpointView]


class Choice(Struct, frozen=True, gc=False):
    """A ranking of endpoints. The figures are whatever the policy worked out anyway, kept to explain the pick."""

    ranked: Sequence[EndpointView]  # Best first; the rest are fallbacks.
    by: str
    columns: Sequence[str] = ()
    figures: Iterable[Sequence[float]] = ()  # A row for each of `ranked`. It may be read several times.
    expected_ttft_s: float | None = None
    narrowed: Sequence[Narrowing] = ()  # By the policy's own filters.


class Hold(Struct, frozen=True, gc=False):
    """A policy's wish to keep a request waiting. A subclass can carry notes for the next time that it is asked."""

    handicap_s: float = 0.0  # The request takes its place in line this much later than it arrived.
    reason: str = "a better placement"  # What it waits for. Use a few fixed phrases.
    # A request behind it, held for the same reason, is not asked about again while all that it wants is closed.
    wanted: frozenset[EndpointView] = frozenset()
    closed: frozenset[EndpointView] = frozenset()
    first_byte_s: float = 0.0  # How long its client would wait for a byte once it is sent.
    follows_its_prefix: bool = False  # It moves up when a request that shares most of its prompt leaves the queue.


class Wait(Enum):
    """What a request waits for."""

    CHOICE = "a better placement"
    SLOT = "an endpoint below maxConcurrentRequests"
    SATURATED = "the pool to be less saturated"
    EMPTY_POOL = "an endpoint to exist"
    SETTLING = "the proxy to learn of the pool's first endpoint"


class Standing(NamedTuple):
    """Of a request that waits."""

    place: int  # From 1.
    waiting: int
    waits_for: str
    expected_wait_s: float | None  # None: too few have gone before it to tell.


class Placement(Struct, frozen=True, gc=False):
    result: Choice | Wait | Refusal
    side: str | None = None
    side_was_empty: bool = False  # The request's own side could not serve, so it was given another.
    narrowed: Sequence[Narrowing] = ()
    hold: Hold | None = None  # The policy's latest, even if the request now waits for something else.


UNPLACED = Placement(Wait.CHOICE)
