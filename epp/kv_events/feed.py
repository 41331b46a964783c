"""One engine's batches, put in order and handed to its pool's cache model."""

from collections import Counter, deque
from collections.abc import Iterator

from epp.kv_events.decoding import Batch, Sieve
from routing.kv_cache.events.changes import Change, Cleared
from routing.model.endpoint import Endpoint
from routing.scheduling.pool import Pool


class Feed:
    def __init__(self, pool: Pool, endpoint: Endpoint, counts: Counter[tuple[str, str]]) -> None:
        """`counts` is of batches, by pool and by what became of them."""
        self.pool = pool
        self.endpoint = endpoint
        self._counts = counts
        self._sieve = Sieve()
        self._interruptions = 0  # The engine's, when the sieve was made.
        self._last_sequence: int | None = None
        self._last_time_s = 0.0
        self._rank: int | None = None

    def first_missing(self, sequence: int) -> int | None:
        """If batches are missing before this one. A late start is not a gap."""
        last = self._last_sequence
        return last + 1 if last is not None and sequence > last + 1 else None

    def take(self, sequence: int, parts: deque[Batch]) -> Iterator[None]:
        """Pauses between the batch's parts, and lets go of each."""
        batch = parts[-1]
        events = self.pool.cache.events
        last = self._last_sequence
        if last is not None and batch.rank != self._rank:  # Ranks that share an endpoint count their batches apart.
            return
        self._rank = batch.rank
        if self._interruptions != events.interruptions[self.endpoint]:  # A new process may have other blocks.
            self._interruptions = events.interruptions[self.endpoint]
            self._sieve = Sieve()
        changes: list[Change] = []
        if last is not None and sequence <= last:
            if batch.time_s <= self._last_time_s:
                self._counts[self.pool.name, "duplicate"] += 1
                return
            self._sieve = Sieve()  # A new process counts from 0 again.
            changes.append(Cleared())
        elif last is not None and sequence > last + 1:
            self._counts[self.pool.name, "lost"] += sequence - last - 1
            events.missed(self.endpoint)
        self._last_sequence = sequence
        self._last_time_s = batch.time_s
        self._counts[self.pool.name, "applied"] += 1
        while parts:
            events.apply(self.endpoint, [*changes, *self._sieve.changes(parts.popleft())], self.pool.clock())
            changes.clear()
            if parts:
                yield
