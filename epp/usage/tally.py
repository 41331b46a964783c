"""Usage that is added up in memory. Past a bound it loses detail, but never a token."""

from typing import NamedTuple

from msgspec import Struct

from routing.model.outcome import Cost

OTHER = "(other)"
MAX_ROWS = 50_000
MAX_UNLISTED_NAMES = 10_000  # Of tenants, and again of models, in a day.


class Group(NamedTuple):
    day: str  # Like 2027-01-31, in UTC.
    tenant: str
    key: str  # Its name. Empty with API keys off.
    model: str


class Counts(Struct, array_like=True, gc=False):
    """It is part of two stored formats: the ledger's file, and its rows in the store."""

    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0
    estimated_input_tokens: int = 0
    estimated_output_tokens: int = 0

    @property
    def tokens(self) -> int:
        """What a budget counts."""
        return self.input_tokens + self.output_tokens + self.estimated_input_tokens + self.estimated_output_tokens

    def add_request(self, cost: Cost) -> None:
        self._add(1, 1 if cost.estimated_tokens else 0, cost)

    def add(self, other: "Counts") -> None:
        self._add(other.requests, other.estimated_requests, other)

    def _add(self, requests: int, estimated_requests: int, tokens: "Cost | Counts") -> None:
        self.requests += requests
        self.input_tokens += tokens.input_tokens
        self.cached_tokens += tokens.cached_tokens
        self.output_tokens += tokens.output_tokens
        self.estimated_requests += estimated_requests
        self.estimated_input_tokens += tokens.estimated_input_tokens
        self.estimated_output_tokens += tokens.estimated_output_tokens


COUNTS = Counts.__struct_fields__


class Tally(dict[Group, Counts]):
    """With `max_rows` in it, a new group loses its model. With twice as many, it loses its tenant and key too."""

    def __init__(self, max_rows: int = MAX_ROWS) -> None:
        super().__init__()
        self._max_rows = max_rows

    def __missing__(self, group: Group) -> Counts:
        if len(self) >= self._max_rows:
            group = group._replace(model=OTHER)
        if len(self) >= 2 * self._max_rows and group not in self:
            group = group._replace(tenant=OTHER, key="")
        return self.setdefault(group, Counts())


class Names:
    """Bounds the names that clients can bring into a day's ledger. Those that are configured always keep their own."""

    def __init__(self, max_unlisted: int = MAX_UNLISTED_NAMES) -> None:
        self.listed: frozenset[str] = frozenset()
        self._max_unlisted = max_unlisted
        self._unlisted: set[str] = set()

    def admit(self, name: str) -> str:
        if name in self.listed or name in self._unlisted:
            return name
        if len(self._unlisted) >= self._max_unlisted:
            return OTHER
        self._unlisted.add(name)
        return name

    def begin_day(self) -> None:
        self._unlisted.clear()
