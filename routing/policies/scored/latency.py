"""The latency scorer. Only the best class of endpoints scores, and within it headroom decides."""

from collections.abc import Sequence

from routing.config.scored import Latency
from routing.policies.headroom import Headroom, headrooms
from routing.policies.signals import Signals

_LEAST_SCORE = 0.01  # So that a weighted draw may take any endpoint of the class.
_SAME_S = 1e-9


def latency_scores(signals: Signals, settings: Latency) -> list[float]:
    rooms = headrooms(signals, settings)
    classes = list(map(_class_of, rooms, signals.active_requests))
    best = min(classes)
    scored = {n: room for n, room in enumerate(rooms) if classes[n] == best}
    distances = _distances(list(scored.values()), settings)
    # Of endpoints that miss the objective, the nearest is always best.
    farthest_wins = settings.headroom == "Most" and any(room.is_met for room in scored.values())
    scores = [0.0] * len(rooms)
    for n, distance in zip(scored, distances, strict=True):
        scores[n] = min(1, _LEAST_SCORE + (distance if farthest_wins else 1 - distance))
    return scores


def _class_of(room: Headroom, active_requests: int) -> int:
    """From the best: it meets the objectives, is idle, misses only TPOT, misses only TTFT, or misses both."""
    ranks = room.is_met, not active_requests, room.ttft_s >= 0, room.tpot_s >= 0, True
    return ranks.index(True)


def _distances(rooms: Sequence[Headroom], settings: Latency) -> list[float]:
    """From the objectives, scaled to run from 0 to 1. A figure in which all are equal has no weight."""
    ttft = _scaled([abs(room.ttft_s) for room in rooms])
    tpot = _scaled([abs(room.tpot_s) for room in rooms])
    if not (ttft and tpot):
        return ttft or tpot or [0.5] * len(rooms)
    share = settings.tpot_weight and settings.tpot_weight / (settings.ttft_weight + settings.tpot_weight)
    return [(1 - share) * first + share * later for first, later in zip(ttft, tpot, strict=True)]


def _scaled(seconds: list[float]) -> list[float] | None:
    least = min(seconds)
    spread = max(seconds) - least
    return [(each - least) / spread for each in seconds] if spread > _SAME_S else None
