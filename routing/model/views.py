"""Endpoints and attempts as policies and observers see them: the live objects, with no way to change them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from routing.model.hit import Hit
from routing.model.load import Load
from routing.model.request import Ticket


class EndpointView(Protocol):
    @property
    def id(self) -> str:
        """Unique in its pool: the address, or `address#rank` for one of several data-parallel ranks behind it."""

    @property
    def address(self) -> str: ...

    @property
    def rank(self) -> int | None:
        """The engine's number for it, if the address has several."""

    @property
    def rank_index(self) -> int | None:
        """Its place among those, from 0."""

    @property
    def siblings(self) -> Sequence["EndpointView"]:
        """The other ranks at its address."""

    @property
    def host(self) -> str: ...

    @property
    def port(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def attempts(self) -> Collection["AttemptView"]:
        """Those in flight, from any replica, in booking order."""

    @property
    def unscraped_attempts(self) -> Collection["AttemptView"]:
        """Those booked since the last scrape, with no first token yet."""

    @property
    def pending_bytes(self) -> int:
        """Uncached prompt in the attempts that have no first token yet."""

    @property
    def foreign_requests(self) -> int:
        """How many requests the last scrape showed beyond `attempts`."""

    @property
    def load(self) -> Load | None:
        """The last scrape, however old."""

    @property
    def scraped_at_s(self) -> float: ...

    @property
    def reports_its_cache(self) -> bool: ...

    def fresh_load(self, now_s: float) -> Load | None: ...


class AttemptView(Protocol):
    @property
    def ticket(self) -> Ticket: ...

    @property
    def endpoint(self) -> EndpointView: ...

    @property
    def side(self) -> str | None: ...

    @property
    def booked_at_s(self) -> float: ...

    @property
    def is_prefill(self) -> bool:
        """It computes the prompt, or encodes its media, for another endpoint to answer."""

    @property
    def from_replica(self) -> bool: ...

    @property
    def cached_bytes(self) -> int:
        """How much of the prompt the endpoint was expected to hold on its GPU."""

    @property
    def hit(self) -> Hit:
        """That, and what it was expected to load from elsewhere."""

    @property
    def pull_from(self) -> EndpointView | None:
        """The peer from which it is told to load the prefix."""

    @property
    def uncached_bytes(self) -> int: ...

    @property
    def first_token_at_s(self) -> float | None: ...
