"""Frees large tables a step at a time. Clearing one of a million blocks would stop every stream for 40 ms."""

from typing import Any

ENTRIES_A_STEP = 20_000  # More than a part of a batch stores, so that what is discarded cannot pile up.


class Discarded:
    def __init__(self) -> None:
        self._tables: list[dict[Any, Any]] = []

    def __len__(self) -> int:
        return sum(map(len, self._tables))

    def add(self, *tables: dict[Any, Any]) -> None:
        """Nothing else may use them from now on."""
        self._tables += [table for table in tables if table]

    def free_some(self) -> None:
        left = ENTRIES_A_STEP
        while self._tables and len(self._tables[-1]) <= left:
            left -= len(self._tables.pop())
        if self._tables:
            pop = self._tables[-1].popitem
            for _ in range(left):
                pop()
