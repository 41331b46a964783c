"""The ledger in SQLite. Every call blocks, and raises StateFileError for any trouble."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple

from epp.common.database import Database, explained
from epp.usage.sharing import Position, Received, Row, new_name
from epp.usage.tally import COUNTS, Counts, Group

if TYPE_CHECKING:
    from sqlite3 import Connection

VERSION = 1
_SCHEMA = (
    "CREATE TABLE usage (day TEXT NOT NULL, tenant TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL,"
    " writer TEXT NOT NULL, requests INTEGER NOT NULL, input_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,"
    " output_tokens INTEGER NOT NULL, estimated_requests INTEGER NOT NULL, estimated_input_tokens INTEGER NOT NULL,"
    " estimated_output_tokens INTEGER NOT NULL, shared INTEGER NOT NULL,"
    " PRIMARY KEY (day, tenant, key, model, writer)) WITHOUT ROWID",
    "CREATE INDEX unshared ON usage (day) WHERE shared = 0",
    "CREATE TABLE position (reader TEXT NOT NULL, change INTEGER NOT NULL)",  # At most one row.
)
_GROUP = ", ".join(Group._fields)
_ROW = f"{_GROUP}, writer, {', '.join(COUNTS)}"
_UPSERT = f"INSERT INTO usage ({_ROW}, shared) VALUES ({'?, ' * 12}?) ON CONFLICT ({_GROUP}, writer) DO UPDATE SET"
_ADD = f"{_UPSERT} shared = 0, {', '.join(f'{count} = {count} + excluded.{count}' for count in COUNTS)}"
_TAKE_IF_NEWER = (
    f"{_UPSERT} shared = 1, {', '.join(f'{count} = excluded.{count}' for count in COUNTS)}"
    " WHERE excluded.requests >= requests"
)
_SUMS = (
    f"SELECT {_GROUP}, {', '.join(f'sum({count})' for count in COUNTS)} FROM usage"
    f" WHERE ({_GROUP}) > (?, ?, ?, ?) AND day <= ? GROUP BY {_GROUP} ORDER BY {_GROUP} LIMIT ?"
)
_TOKENS_BY_TENANT = (
    "SELECT tenant, sum(input_tokens + output_tokens + estimated_input_tokens + estimated_output_tokens) FROM usage"
    " WHERE day = ? GROUP BY tenant"
)
_SUMS_BY_TENANT = (
    f"SELECT tenant, {', '.join(f'sum({count})' for count in COUNTS)} FROM usage WHERE day = ? GROUP BY tenant"
)
_UNSHARED = f"SELECT {_ROW} FROM usage INDEXED BY unshared WHERE shared = 0 AND day >= ? ORDER BY day DESC LIMIT ?"
_POSITION = "SELECT reader, change FROM position"
_TenantRow = tuple[str, int, int, int, int, int, int, int]
_SumRow = tuple[str, str, str, str, int, int, int, int, int, int, int]
_WriterRow = tuple[str, str, str, str, str, int, int, int, int, int, int, int]


class LedgerFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = Database(path, VERSION, _SCHEMA)
        # Each run has rows of its own, so a file that was copied or restored never hides what another has counted.
        self._writer = new_name()
        self._beginning = Position(new_name(), 0)

    def add(self, tally: Mapping[Group, Counts]) -> None:
        with self._writing() as connection:
            connection.executemany(
                _ADD, ((*group, self._writer, *astuple(counts), False) for group, counts in tally.items())
            )

    def sums(self, after: Group, last_day: str, limit: int) -> dict[Group, Counts]:
        """Over all writers, in order."""
        found = self._select(_SumRow, _SUMS, *after, last_day, limit)
        return {Group(day, tenant, key, model): Counts(*counts) for day, tenant, key, model, *counts in found}

    def tokens_by_tenant(self, day: str) -> dict[str, int]:
        return dict(self._select(tuple[str, int], _TOKENS_BY_TENANT, day))

    def sums_by_tenant(self, day: str) -> dict[str, Counts]:
        return {tenant: Counts(*counts) for tenant, *counts in self._select(_TenantRow, _SUMS_BY_TENANT, day)}

    def unshared(self, first_day: str, limit: int) -> list[Row]:
        """Rows that the store lacks, the latest days first."""
        return [
            Row(Group(day, tenant, key, model), writer, Counts(*counts))
            for day, tenant, key, model, writer, *counts in self._select(_WriterRow, _UNSHARED, first_day, limit)
        ]

    def position(self) -> Position:
        return self._position_in(self._select(Position, _POSITION))

    def exchanged(self, position: Position, sent: Sequence[Row], received: Received | None) -> None:
        """Takes in the store's answer. With None, everything is to be sent and read again."""
        with self._writing() as connection:
            if self._position_in(connection.execute(_POSITION).fetchall()) != position:
                return  # The file was replaced meanwhile, or another process got there first.
            if received:
                rows = *sent, *received.rows
                connection.executemany(
                    _TAKE_IF_NEWER, ((*row.group, row.writer, *astuple(row.counts), True) for row in rows)
                )
                position = position._replace(change=received.change)
            else:
                connection.execute("UPDATE usage SET shared = 0")
                position = Position(new_name(), 0)
            connection.execute("DELETE FROM position")
            connection.execute("INSERT INTO position VALUES (?, ?)", position)

    def _select(self, row: Any, query: str, *parameters: object) -> list[Any]:
        """SQLite lets a cell hold any type, and sums text as if it were a number."""
        with explained():
            return msgspec.convert(self._database.select(query, *parameters), list[row])

    def _position_in(self, found: list[Any]) -> Position:
        return Position(*found[0]) if found else self._beginning

    @contextmanager
    def _writing(self) -> Iterator["Connection"]:
        with self._database.writing() as (connection, is_new):
            if is_new:  # The store may have this writer's rows from a file that was deleted, with higher counts.
                self._writer = new_name()
            yield connection
