"""Each filter says which candidates to keep."""

from collections.abc import Sequence
from itertools import compress
from random import Random

from routing.config.scored import Below, Filter, MeetsObjective, Near, Prediction, PrefixAffinity, Scoring
from routing.policies.headroom import first_byte_s, headrooms
from routing.policies.scored.topology import LEVELS, distances
from routing.policies.signals import Signals


def kept_by(rule: Filter, signals: Signals, settings: Scoring, rng: Random) -> list[bool]:
    match rule:
        case Below():
            return _below(signals, rule)
        case PrefixAffinity():
            return _prefix_affinity(signals, rule, settings.latency, rng)
        case MeetsObjective():
            explores = rng.random() < rule.exploration
            return _or_all([room.is_met != explores for room in headrooms(signals, settings.latency)])
        case Near():
            farthest = LEVELS.index(rule.within)
            return _or_all([distance <= farthest for distance in distances(signals, settings.topology_labels)])


def _or_all(keep: list[bool]) -> list[bool]:
    return keep if any(keep) else [True] * len(keep)


def _below(signals: Signals, limits: Below) -> list[bool]:
    figures: list[tuple[float | None, Sequence[float]]] = [
        (limits.queued_requests, signals.queued_requests),
        (limits.running_requests, signals.running_requests),
        (limits.active_requests, signals.active_requests),
        (limits.pending_tokens, signals.pending_tokens),
        (limits.kv_cache_use, signals.kv_cache_use),
    ]
    keep = [all(limit is None or of[n] < limit for limit, of in figures) for n in range(len(signals.endpoints))]
    return keep if limits.if_none == "Refuse" else _or_all(keep)


def _prefix_affinity(signals: Signals, affinity: PrefixAffinity, prediction: Prediction, rng: Random) -> list[bool]:
    sticky = [share >= affinity.threshold for share in signals.matched_share_with(affinity.offloaded_weight)]
    if any(sticky) and rng.random() >= affinity.exploration:
        if affinity.penalty_from == "Prediction":
            delays_s = first_byte_s(signals, prediction)
        else:
            delays_s = [tokens / affinity.prefill_tokens_per_second for tokens in signals.pending_tokens]
        if not affinity.max_penalty or min(compress(delays_s, sticky)) - min(delays_s) <= affinity.max_penalty:
            return sticky
    return [True] * len(sticky)
