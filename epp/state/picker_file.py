"""One picker's response ids and quota levels, in SQLite. Every call blocks, and opens the file afresh."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from epp.common.database import Database, explained
from epp.config.options import Options
from routing.admission.quotas import Levels
from routing.affinity.stored_responses import StoredResponse
from routing.model.address import join_address

VERSION = 1  # In `PRAGMA user_version`.
_TABLES = (
    "CREATE TABLE responses (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,"
    " pool TEXT NOT NULL, address TEXT NOT NULL, model TEXT NOT NULL, owner TEXT, fell_back_from TEXT)",
    "CREATE TABLE quotas (saved_at_unix_s REAL NOT NULL, levels TEXT NOT NULL)",  # At most one row. `levels` is JSON.
)
_RESPONSES_AFTER = "SELECT * FROM responses WHERE number > ? ORDER BY number LIMIT ?"

Changes = Mapping[str, StoredResponse | None]  # None for an id that is forgotten.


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
    fell_back_from: str | None

    @property
    def stored(self) -> StoredResponse:
        return StoredResponse(self.pool, self.address, self.model, self.owner, self.fell_back_from)


def file_name(options: Options, kind: str = "picker") -> str | None:
    name = picker_name(options)
    return name and f"{kind}-{name}.sqlite3"


def picker_name(options: Options) -> str | None:
    """Pickers may share a folder, but not the address that they serve. None for a picker on port 0."""
    address = join_address(options.host, options.grpc_port) if options.grpc_port else options.public_address
    return address.replace(":", "_") if address else None


class PickerFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = Database(path, VERSION, _TABLES)

    def other_pickers(self) -> list[str]:
        """The names of those that have a database in the folder, if this one has none."""
        names = {path.stem.partition("-")[2] for path in self.path.parent.glob("*-*.sqlite3")}
        return [] if self.path.stem.partition("-")[2] in names else sorted(names)

    def folders_of_namesakes(self, home: Path) -> list[Path]:
        """The folders in `home` that have a database under this picker's name, if its own folder has none."""
        pattern = f"*-{glob.escape(self.path.stem.partition('-')[2])}.sqlite3"
        return [] if any(self.path.parent.glob(pattern)) else sorted({p.parent for p in home.glob(f"*/{pattern}")})

    def levels(self) -> SavedLevels | None:
        with explained():
            for saved_at_unix_s, levels in self._database.select("SELECT saved_at_unix_s, levels FROM quotas"):
                return SavedLevels(msgspec.convert(saved_at_unix_s, float), msgspec.json.decode(levels, type=Levels))
        return None

    def responses(self, after_number: int, count: int) -> list[SavedResponse]:
        with explained():
            return msgspec.convert(self._database.select(_RESPONSES_AFTER, after_number, count), list[SavedResponse])

    def save(self, changes: Changes, levels: SavedLevels | None) -> bool:
        """All of it or nothing. Says whether the file is new, and so holds nothing that was saved before."""
        with self._database.writing() as (database, is_new):
            database.executemany("DELETE FROM responses WHERE id = ?", [(name,) for name in changes])
            database.executemany(
                "INSERT INTO responses (id, pool, address, model, owner, fell_back_from) VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (name, new.pool, new.address, new.model, new.owner, new.fell_back_from)
                    for name, new in changes.items()
                    if new
                ],
            )
            if levels:
                database.execute("DELETE FROM quotas")
                row = levels.saved_at_unix_s, msgspec.json.encode(levels.levels).decode()
                database.execute("INSERT INTO quotas VALUES (?, ?)", row)
        return is_new
