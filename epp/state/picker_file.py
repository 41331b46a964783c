"""One picker's response ids and quota levels, in SQLite. Every call blocks, and opens the file afresh."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from epp.config.options import Options
from routing.admission.quotas import Levels
from routing.affinity.stored_responses import StoredResponse
from routing.model.address import join_address

VERSION = 1  # In `PRAGMA user_version`.
_TABLES = (
    "CREATE TABLE responses (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,"
    " pool TEXT NOT NULL, address TEXT NOT NULL, model TEXT NOT NULL, owner TEXT)",
    "CREATE TABLE quotas (saved_at_unix_s REAL NOT NULL, levels TEXT NOT NULL)",  # At most one row. `levels` is JSON.
)
_RESPONSES_AFTER = "SELECT * FROM responses WHERE number > ? ORDER BY number LIMIT ?"

Changes = Mapping[str, StoredResponse | None]  # None for an id that is forgotten.


class StateFileError(Exception):
    pass


class SavedLevels(NamedTuple):
    saved_at_unix_s: float
    levels: Levels


class SavedResponse(msgspec.Struct, array_like=True, gc=False):
    number: int  # They rise in the order of saving.
    id: str
    pool: str
    address: str
    model: str
    owner: str | None


def file_name(options: Options) -> str | None:
    """Pickers may share a folder, but not the address that they serve. None for a picker on port 0."""
    address = join_address(options.host, options.grpc_port) if options.grpc_port else options.public_address
    return f"picker-{address.replace(':', '_')}.sqlite3" if address else None


class PickerFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def levels(self) -> SavedLevels | None:
        with _explained():
            for saved_at_unix_s, levels in self._select("SELECT saved_at_unix_s, levels FROM quotas"):
                return SavedLevels(msgspec.convert(saved_at_unix_s, float), msgspec.json.decode(levels, type=Levels))
        return None

    def responses(self, after_number: int, count: int) -> list[SavedResponse]:
        with _explained():
            return msgspec.convert(self._select(_RESPONSES_AFTER, after_number, count), list[SavedResponse])

    def save(self, changes: Changes, levels: SavedLevels | None) -> bool:
        """All of it or nothing. Says whether the file is new, and so holds nothing that was saved before."""
        with _explained():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))  # SQLite would let anyone read it.
            with self._transaction("IMMEDIATE") as database:
                if is_new := _is_blank(database):
                    for table in _TABLES:
                        database.execute(table)
                    database.execute(f"PRAGMA user_version = {VERSION}")
                database.executemany("DELETE FROM responses WHERE id = ?", [(name,) for name in changes])
                database.executemany(
                    "INSERT INTO responses (id, pool, address, model, owner) VALUES (?, ?, ?, ?, ?)",
                    [(name, new.pool, new.address, new.model, new.owner) for name, new in changes.items() if new],
                )
                if levels:
                    database.execute("DELETE FROM quotas")
                    row = levels.saved_at_unix_s, msgspec.json.encode(levels.levels).decode()
                    database.execute("INSERT INTO quotas VALUES (?, ?)", row)
        return is_new

    def _select(self, query: str, *parameters: int) -> list[Any]:
        if not self.path.exists():
            return []
        with self._transaction("DEFERRED") as database:
            return [] if _is_blank(database) else database.execute(query, parameters).fetchall()

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        existing = f"{self.path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(existing, isolation_level=None, uri=True)) as database:
            database.execute(f"BEGIN {kind}")
            yield database
            database.execute("COMMIT")


def _is_blank(database: sqlite3.Connection) -> bool:
    """Raises for a file that is neither blank nor of our version."""
    [version] = database.execute("PRAGMA user_version").fetchone()
    if version == VERSION:
        return False
    if version or database.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise StateFileError(f"its format is version {version}, and this release reads version {VERSION}")
    return True


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, msgspec.DecodeError, TypeError, UnicodeError) as cause:
        raise StateFileError(str(cause)) from cause
