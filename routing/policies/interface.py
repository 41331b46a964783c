"""What a policy is, and the ones that need no prompt."""

from typing import TYPE_CHECKING

from routing.model.endpoint import Endpoint, requests_in_flight
from routing.model.request import Refusal
from routing.model.reservation import Choice, Observer, Ticket

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool


class Policy(Observer):
    """Chooses among the endpoints that its pool found eligible, and hears that pool's events."""

    # In a large pool, a policy that weighs each candidate sees only the prompt's best holders and a random sample.
    shortlists = True

    def __init__(self, pool: "Pool") -> None:
        self.pool = pool

    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice | Refusal | None:
        """None holds the request, and is allowed only with `may_hold`. `candidates` is shared, and never empty."""
        raise NotImplementedError

    def handicap_s(self, ticket: Ticket) -> float:
        """How much later than its arrival a waiting request takes its place in line."""
        return 0.0


class RoundRobin(Policy):
    shortlists = False

    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool)
        self._turns: dict[str | None, int] = {}

    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice:
        turn = self._turns[ticket.side] = self._turns.get(ticket.side, -1) + 1
        at = turn % len(candidates)
        return Choice(candidates[at:] + candidates[:at], "RoundRobin")


class RandomChoice(Policy):
    shortlists = False

    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice:
        return Choice(self.pool.rng.sample(candidates, min(len(candidates), 8)), "Random")


class LeastRequest(Policy):
    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice:
        in_flight = requests_in_flight(candidates, self.pool.clock())
        return cheapest_first(self.pool, candidates, "LeastRequest", ("requests",), [(n,) for n in in_flight])


def cheapest_first(
    pool: "Pool", candidates: list[Endpoint], by: str, columns: tuple[str, ...], figures: list[tuple[float, ...]]
) -> Choice:
    """Ranks by the first figure of each row."""
    # Idle endpoints all tie. Taking the first would send every new prefix to the same one.
    random = pool.rng.random
    order = sorted(range(len(candidates)), key=lambda n: (figures[n][0], random()))
    return Choice([candidates[n] for n in order], by, columns, [figures[n] for n in order])
