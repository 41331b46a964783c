"""An SQLite file with a stored format. Every call blocks, and opens the file afresh, so it may be moved or deleted."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from sqlite3 import Connection


class StateFileError(Exception):
    pass


class Writing(NamedTuple):
    connection: "Connection"
    is_new: bool  # The file holds nothing that was saved before.


@dataclass(frozen=True)
class Database:
    path: Path
    version: int  # In `PRAGMA user_version`.
    schema: Sequence[str]

    def select(self, query: str, *parameters: object) -> list[Any]:
        """A file that does not exist has no rows."""
        with explained():
            if not self.path.exists():
                return []
            with self._transaction("DEFERRED") as connection:
                return [] if self._is_blank(connection) else connection.execute(query, parameters).fetchall()

    @contextmanager
    def writing(self) -> Iterator[Writing]:
        """All of it is saved, or nothing."""
        with explained():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))  # SQLite would let anyone read it.
            with self._transaction("IMMEDIATE") as connection:
                if is_new := self._is_blank(connection):
                    for statement in self.schema:
                        connection.execute(statement)
                    connection.execute(f"PRAGMA user_version = {self.version}")
                yield Writing(connection, is_new)

    @contextmanager
    def _transaction(self, kind: str) -> Iterator["Connection"]:
        import sqlite3  # Not at start-up: there may be no file yet.

        existing = f"{self.path.absolute().as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(existing, isolation_level=None, uri=True)) as connection:
                connection.execute(f"BEGIN {kind}")
                yield connection
                connection.execute("COMMIT")
        except sqlite3.Error as cause:
            raise StateFileError(str(cause)) from cause

    def _is_blank(self, connection: "Connection") -> bool:
        """Raises for a file that is neither blank nor of our version."""
        [version] = connection.execute("PRAGMA user_version").fetchone()
        if version == self.version:
            return False
        if version or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StateFileError(f"its format is version {version}, and this release reads version {self.version}")
        return True


@contextmanager
def explained() -> Iterator[None]:
    """Turns any trouble with a file, or with what it holds, into a StateFileError."""
    try:
        yield
    except (OSError, ValueError, TypeError, OverflowError, RecursionError) as cause:
        raise StateFileError(str(cause)) from cause
