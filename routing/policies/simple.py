"""The policies that need no prompt."""

from routing.model.load import STALE_AFTER_S
from routing.model.placement import Choice
from routing.policies.interface import Policy, PoolView, Query

RANDOM_CHOICES = 8  # The first, and as many fallbacks as can be configured.


class RoundRobin(Policy):
    shortlists = False

    def __init__(self, pool: PoolView) -> None:
        super().__init__(pool)
        self._turns: dict[str | None, int] = {}  # By side.

    def choose(self, query: Query) -> Choice:
        candidates = query.candidates
        turn = self._turns[query.side] = self._turns.get(query.side, -1) + 1
        at = turn % len(candidates)
        return Choice([*candidates[at:], *candidates[:at]], "RoundRobin")


class RandomChoice(Policy):
    shortlists = False

    def choose(self, query: Query) -> Choice:
        return Choice(self.pool.rng.sample(query.candidates, min(len(query.candidates), RANDOM_CHOICES)), "Random")


class LeastRequest(Policy):
    """Counts our attempts and others' requests. An endpoint with no fresh scrape has as many of those as any."""

    def choose(self, query: Query) -> Choice:
        now_s = self.pool.clock()
        foreign = {e: e.foreign_requests for e in query.candidates if now_s - e.scraped_at_s <= STALE_AFTER_S}
        most_foreign = max(foreign.values(), default=0)
        in_flight = [(len(e.attempts) + foreign.get(e, most_foreign),) for e in query.candidates]
        return self.cheapest_first(query.candidates, in_flight, ("requests",))
