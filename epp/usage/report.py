"""The ledger's sums as the admin port gives them, a page at a time."""

import heapq
from collections.abc import Mapping
from datetime import date
from typing import Any

import msgspec

from epp.usage.tally import Counts, Group

PAGE_ROWS = 5000
LARGEST_TENANTS = 100  # On the live page.


class Query(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Days are in UTC, and both ends count."""

    since: date = date.min
    until: date = date.max
    after: str = ""  # The `next` of the page before.

    def start(self) -> Group:
        """The page has the groups after this one. Raises msgspec.DecodeError."""
        return msgspec.json.decode(self.after, type=Group) if self.after else Group(self.since.isoformat(), "", "", "")


class Page(msgspec.Struct):
    rows: list[dict[str, Any]]
    next: str | None
    incomplete: str | None = None  # Why the sums may be too low.
    notes: list[str] = []


def page_of(sums: Mapping[Group, Counts], limit: int) -> Page:
    """`sums` are in order, and there may be more if they number `limit`."""
    return Page(plain_rows(sums), msgspec.json.encode(max(sums)).decode() if len(sums) == limit else None)


def largest_tenants(day: str, sums: Mapping[str, Counts]) -> dict[str, Any]:
    largest = heapq.nlargest(LARGEST_TENANTS, sums, key=lambda tenant: sums[tenant].tokens)
    return {
        "day": day,
        "tenant_count": len(sums),
        "tokens": sum(counts.tokens for counts in sums.values()),
        "tenants": [{"name": tenant, **msgspec.structs.asdict(sums[tenant])} for tenant in largest],
    }


def plain_rows(sums: Mapping[Group, Counts]) -> list[dict[str, Any]]:
    return [group._asdict() | msgspec.structs.asdict(counts) for group, counts in sums.items()]
