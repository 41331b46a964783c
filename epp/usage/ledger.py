"""The ledger as a whole: its file, and what has been counted and is not in the file yet.

The event loop counts. All that takes the disk blocks, and must be called on one other thread.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime
from itertools import chain
from threading import Lock

from epp.usage.ledger_file import LedgerFile
from epp.usage.tally import MAX_ROWS, MAX_UNLISTED_NAMES, Counts, Group, Names, Tally
from routing.model.observers import RequestObserver
from routing.model.record import RequestRecord

DAY_S = 86_400


class Ledger(RequestObserver):
    def __init__(
        self,
        file: LedgerFile,
        unix_time: Callable[[], float],
        *,
        max_rows: int = MAX_ROWS,
        max_unlisted_names: int = MAX_UNLISTED_NAMES,
    ) -> None:
        self.file = file
        self._unix_time = unix_time
        self._max_rows = max_rows
        self._tenants = Names(max_unlisted_names)
        self._models = Names(max_unlisted_names)
        self._day = ""
        self._day_began_at_unix_s = -float(DAY_S)
        self._lock = Lock()
        self._recent = Tally(max_rows)  # The event loop's, under the lock.
        self._unsaved = Tally(max_rows)  # The thread's.
        self._counted_requests = 0
        self._saved_requests = 0

    @property
    def unsaved_requests(self) -> int:
        return self._counted_requests - self._saved_requests

    def today(self) -> date:
        return datetime.fromtimestamp(self._unix_time(), UTC).date()

    def list_names(self, tenants: Iterable[str], models: Iterable[str]) -> None:
        self._tenants.listed = frozenset(tenants)
        self._models.listed = frozenset(models)

    def ended(self, record: RequestRecord) -> None:
        if not (cost := record.cost):
            return
        if not 0 <= self._unix_time() - self._day_began_at_unix_s < DAY_S:
            self._begin_day()
        tenant = record.tenant if record.key_name else self._tenants.admit(record.tenant)
        group = Group(self._day, tenant, record.key_name, self._models.admit(record.target_model))
        self._counted_requests += 1
        with self._lock:
            self._recent[group].add_request(cost)

    def save(self) -> None:
        """What cannot be saved is kept for the next time."""
        if unsaved := self.unsaved():
            self.file.add(unsaved)
            self._unsaved = Tally(self._max_rows)
            self._saved_requests += sum(counts.requests for counts in unsaved.values())

    def unsaved(self) -> Tally:
        fresh = Tally(self._max_rows)
        with self._lock:
            recent = self._recent
            self._recent = fresh
        for group, counts in recent.items():
            self._unsaved[group].add(counts)
        return self._unsaved

    def sums(self, after: Group, last_day: str, limit: int) -> dict[Group, Counts]:
        """The first `limit` groups after the one given, in order."""
        saved = self.file.sums(after, last_day, limit)
        unsaved = self.unsaved()
        wanted = (group for group in unsaved if group > after and group.day <= last_day and group not in saved)
        sums = {group: saved.get(group) or Counts() for group in heapq.nsmallest(limit, chain(saved, wanted))}
        for group in sums.keys() & unsaved.keys():
            sums[group].add(unsaved[group])
        return sums

    def tokens_by_tenant(self, day: str) -> Counter[str]:
        tokens = Counter(self.file.tokens_by_tenant(day))
        for group, counts in self.unsaved().items():
            if group.day == day:
                tokens[group.tenant] += counts.tokens
        return tokens

    def sums_by_tenant(self, day: str) -> dict[str, Counts]:
        sums = self.file.sums_by_tenant(day)
        for group, counts in self.unsaved().items():
            if group.day == day:
                sums.setdefault(group.tenant, Counts()).add(counts)
        return sums

    def _begin_day(self) -> None:
        self._day_began_at_unix_s = self._unix_time() // DAY_S * DAY_S
        self._day = datetime.fromtimestamp(self._day_began_at_unix_s, UTC).date().isoformat()
        self._tenants.begin_day()
        self._models.begin_day()
