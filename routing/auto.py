"""The default policy: weigh the prefill that a placement needs by the requests that would share the endpoint."""

from routing.endpoint import Endpoint, requests_in_flight
from routing.lease import Choice, Ticket
from routing.policy import Policy, cheapest_first
from routing.prompt import bytes_in

# Even a fully cached request costs something, so a hot prefix spreads once its holder is busy.
FLOOR_BYTES = 2048


class Auto(Policy):
    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice | None:
        pool = self.pool
        figures: list[tuple[float, ...]] = []
        for endpoint, requests in zip(candidates, requests_in_flight(candidates, pool.clock()), strict=True):
            cached = bytes_in(pool.index.held_blocks(endpoint, ticket.blocks))
            uncached = max(0, ticket.request.prompt.size_bytes - cached)
            figures.append(((uncached + FLOOR_BYTES) * (requests + 1), uncached, requests))
        return cheapest_first(pool, candidates, "Auto", ("cost", "uncached_bytes", "requests"), figures)
