"""What replicas tell each other of their ledgers.

A row belongs to one writer, which only ever adds to it. So of two copies the one with more requests is the newer, and
a row can be sent any number of times.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from epp.usage.tally import Counts, Group


class Row(NamedTuple):
    group: Group
    writer: str
    counts: Counts


class Position(NamedTuple):
    """How far a ledger has read the store, which numbers its changes."""

    reader: str
    change: int


class Received(NamedTuple):
    rows: Sequence[Row]
    change: int  # The last one's number.
    has_more: bool


class StoreAwayError(Exception):
    pass


class UsageStore(Protocol):
    kept_days: int

    async def exchange(self, rows: Sequence[Row], position: Position, first_day: str) -> Received | None:
        """Gives the store `rows`, and takes some changes after `position`. It forgets days before `first_day`.

        None if the store has lost something since this reader's last exchange. Raises StoreAwayError.
        """

    async def close(self) -> None: ...


def new_name() -> str:
    return secrets.token_hex(8)
