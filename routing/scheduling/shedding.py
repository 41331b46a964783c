"""Refuses requests of negative priority early, so that the room that is left goes to the others."""

from collections.abc import Sequence

from routing.config.pool import Saturation
from routing.config.shedding import Gradual, MissesObjective
from routing.model.outcome import Reason, Refusal
from routing.model.request import Ticket
from routing.model.views import EndpointView
from routing.policies.headroom import has_objective, headrooms
from routing.policies.interface import PoolView
from routing.policies.signals import Signals
from routing.queue.saturation import by_scrapes

_COLD_KV_CACHE_USE = 0.02  # The Go EPP's.


def shed(pool: PoolView, ticket: Ticket, endpoints: Sequence[EndpointView]) -> Refusal | None:
    """It may draw at random, so ask once for a request."""
    if ticket.priority >= 0 or ticket.request.bodyless or not endpoints:
        return None
    for rule in pool.settings.traffic.shedding:
        if isinstance(rule, Gradual) and pool.rng.random() < _probability(pool, rule, endpoints):
            why = "is filling, and sheds some requests of this priority"
        elif isinstance(rule, MissesObjective) and _is_hopeless(Signals(pool, ticket, endpoints), rule):
            why = "would miss this request's latency objective, and sheds this priority"
        else:
            continue
        return Refusal(Reason.SATURATED, f"Pool {pool.settings.name} {why}.", retry_after_s=1)
    return None


def _is_hopeless(signals: Signals, rule: MissesObjective) -> bool:
    """An endpoint that is idle, nearly empty or silent may do better than its prediction, so it gets the chance."""
    if not has_objective(signals.ticket, rule) or not all(signals.loads) or not all(signals.running_requests):
        return False
    return min(signals.kv_cache_use) >= _COLD_KV_CACHE_USE and not any(room.is_met for room in headrooms(signals, rule))


def _probability(pool: PoolView, rule: Gradual, endpoints: Sequence[EndpointView]) -> float:
    limits = Saturation(rule.queue_depth, rule.kv_cache_use)
    saturation = by_scrapes(limits, endpoints, pool.held_requests / len(endpoints), pool.clock())
    return float(rule.factor * saturation**rule.power)
