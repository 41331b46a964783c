"""Counts attempts against endpoints and their caches, for this replica and for the others."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from routing.health.pool_health import PoolHealth
from routing.kv_cache.cache_model import CacheModel
from routing.model.endpoint import Attempt, Endpoint
from routing.model.observers import PASSED_OVER, AttemptObserver, tell
from routing.model.outcome import Outcome


class Bookings:
    """`on_room` hears of each event that may let a waiting request go."""

    def __init__(
        self, clock: Callable[[], float], cache: CacheModel, health: PoolHealth, on_room: Callable[[], None]
    ) -> None:
        self.count = 0  # Those on endpoints that have left too.
        self._clock = clock
        self._cache = cache
        self._health = health
        self._on_room = on_room
        self._observers: Sequence[AttemptObserver] = ()

    def report_to(self, observers: Sequence[AttemptObserver]) -> None:
        self._observers = observers

    def book(self, attempt: Attempt) -> None:
        self._add(attempt)
        tell(self._observers, "booked", attempt)

    def move(self, earlier: Attempt, endpoint: Endpoint, side: str | None) -> Attempt:
        """Load and cache follow the endpoint that serves. Nobody tells us when it began, so the time stays."""
        attempt = replace(earlier, endpoint=endpoint, side=side)
        self._remove(earlier, PASSED_OVER)
        self._learn(earlier, PASSED_OVER)
        self._add(attempt)
        tell(self._observers, "moved", earlier, attempt)
        return attempt

    def first_token(self, attempt: Attempt) -> None:
        attempt.endpoint.first_token(attempt, self._clock())
        if attempt.endpoint in self._cache.of:
            self._health.first_token(attempt)
            self._cache.learn_from_first_token(attempt)
        tell(self._observers, "first_token", attempt)
        self._on_room()

    def issued(self, attempt: Attempt, response_id: str) -> None:
        tell(self._observers, "issued", attempt, response_id)

    def release(self, attempt: Attempt, outcome: Outcome, never_began: bool = False) -> None:
        """With `never_began`, the endpoint gets no credit for the prompt."""
        self._remove(attempt, PASSED_OVER if never_began else outcome)
        if attempt.ticket.request.background and not outcome.turned_down:
            attempt.endpoint.backgrounded_at_s = self._clock()
        self._on_room()
        tell(self._observers, "released", attempt, outcome)
        self._learn(attempt, outcome)

    def _add(self, attempt: Attempt) -> None:
        self.count += 1
        attempt.hit = self._cache.pin(attempt)
        attempt.cached_bytes = attempt.hit.cached_bytes
        attempt.endpoint.add(attempt)
        if attempt.ticket.request.bodyless:  # It takes no GPU, so it teaches nothing.
            return
        self._cache.learn_from_booking(attempt)
        self._health.backlogs.booked(attempt)
        if not (attempt.is_prefill or attempt.from_replica):  # We would not hear how such a probe went.
            attempt.endpoint.health.booked(self._clock())

    def _remove(self, attempt: Attempt, outcome: Outcome) -> None:
        self.count -= 1
        attempt.endpoint.remove(attempt)
        self._health.backlogs.ended(attempt)
        self._cache.unpin(attempt, outcome, self._clock())

    def _learn(self, attempt: Attempt, outcome: Outcome) -> None:
        if not attempt.ticket.request.bodyless:
            self._cache.learn_from_reply(attempt, outcome)
