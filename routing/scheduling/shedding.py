"""Refuses requests of negative priority early, so that the room that is left goes to the others."""

from collections.abc import Sequence

from routing.admission.saturation import by_scrapes
from routing.config.pool import Saturation
from routing.config.shedding import Gradual
from routing.model.outcome import Reason, Refusal
from routing.model.request import Ticket
from routing.model.views import EndpointView
from routing.policies.interface import PoolView


def shed(pool: PoolView, ticket: Ticket, endpoints: Sequence[EndpointView]) -> Refusal | None:
    """It may draw at random, so ask once for a request."""
    if ticket.priority >= 0 or ticket.request.bodyless or not endpoints:
        return None
    for rule in pool.settings.traffic.shedding:
        if pool.rng.random() < _probability(pool, rule, endpoints):
            message = f"Pool {pool.settings.name} is filling, and sheds some requests of this priority."
            return Refusal(Reason.SATURATED, message, retry_after_s=1)
    return None


def _probability(pool: PoolView, rule: Gradual, endpoints: Sequence[EndpointView]) -> float:
    limits = Saturation(rule.queue_depth, rule.kv_cache_use)
    saturation = by_scrapes(limits, endpoints, pool.held_requests / len(endpoints), pool.clock())
    return float(rule.factor * saturation**rule.power)
