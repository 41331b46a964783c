"""Each scorer gives every candidate a score from 0 to 1. A new one is a function here, and a name in `Scorer`."""

from collections.abc import Callable, Sequence
from itertools import count
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_hexdigest

from routing.bounded_dict import BoundedDict
from routing.config.scored import Scorer, Scoring
from routing.model.load import Load
from routing.model.views import EndpointView
from routing.policies.scored.latency import latency_scores
from routing.policies.scored.topology import distances
from routing.policies.signals import Signals

REMEMBERED_SESSIONS = 100_000
# Beyond this times the mean of the picker's requests, plus `affinityMargin`, a cached prefix earns an endpoint nothing.
AFFINITY_LOAD_FACTOR = 1.25
# For one host, rack, zone and region, and for none of them. These are the Go EPP's.
_SCORE_AT_DISTANCE = 1, 0.2, 0.05, 0.02, 0


class Memory:
    """What some of the scorers keep from one request to the next."""

    def __init__(self) -> None:
        self.turns = count()
        self.last_cold_turn: WeakKeyDictionary[EndpointView, int] = WeakKeyDictionary()
        # By the token of a session's id, that of its endpoint.
        self.sessions: BoundedDict[str, str] = BoundedDict(REMEMBERED_SESSIONS)
        self.media: WeakKeyDictionary[EndpointView, BoundedDict[int, None]] = WeakKeyDictionary()

    def sent_media(self, endpoint: EndpointView, hashes: Sequence[int], limit: int) -> None:
        recent = self.media.get(endpoint)
        if recent is None or recent.limit != limit:
            recent = self.media[endpoint] = BoundedDict(limit)
        for item in hashes:
            recent.remember(item, None)


def queue(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return _least_is_best(signals.queued_requests)


def running_requests(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return _least_is_best(signals.running_requests)


def load_aware(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return [0.5 * (1 - min(1, queued / settings.full_queue)) for queued in signals.queued_requests]


def kv_cache(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return [1 - use for use in signals.kv_cache_use]


def active_requests(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    most = max(signals.active_requests)
    return [
        1 if active <= settings.idle_requests else settings.max_busy_score * (most - active) / most
        for active in signals.active_requests
    ]


def token_load(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    tokens = zip(signals.pending_tokens, signals.uncached_tokens_with(settings.offloaded_weight), strict=True)
    return [1 - min(1, (pending + uncached) / settings.full_tokens) for pending, uncached in tokens]


def prefix(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return _prefix_scores(signals, settings, settings.offloaded_weight)


def tiered_prefix(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return _prefix_scores(signals, settings, offloaded_weight=1)


def _prefix_scores(signals: Signals, settings: Scoring, offloaded_weight: float) -> list[float]:
    # An endpoint that is much busier than the rest earns nothing for its prefix. The Go EPP has no such bound, so there
    # a hot prefix (weight 3) outweighs the longest queue (weight 2). The bound also follows the least busy endpoint,
    # or many holders of a prefix would starve a new endpoint that holds nothing.
    active = signals.active_requests
    bound = min(AFFINITY_LOAD_FACTOR * sum(active) / len(active), 2 * min(active)) + settings.affinity_margin
    weight = settings.match_length_weight
    length = signals.prompt_tokens / settings.match_length_scale_tokens
    return [
        (1 - weight) * share + weight * min(1, share * length) ** 2 if requests <= bound else 0
        for share, requests in zip(signals.matched_share_with(offloaded_weight), active, strict=True)
    ]


def lora(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    def score(load: Load) -> float:
        if signals.ticket.model in load.running_adapters:
            return 1
        if len(load.running_adapters) + len(load.waiting_adapters) < load.max_adapters:
            return 0.8
        return 0.6 if signals.ticket.model in load.waiting_adapters else 0

    return [score(load) if load else 0 for load in signals.loads]


def cold_spread(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    """A prompt that nobody holds goes to the endpoint that has gone longest without one."""
    if any(signals.matched_share):
        return [0.5] * len(signals.endpoints)
    in_turn = sorted(signals.endpoints, key=lambda endpoint: memory.last_cold_turn.get(endpoint, -1))
    scores = {endpoint: 1 - rank / max(1, len(in_turn) - 1) for rank, endpoint in enumerate(in_turn)}
    return [scores[endpoint] for endpoint in signals.endpoints]


def session(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    sent = signals.ticket.request.headers.get(settings.session.header.lower(), "")
    token = sent if settings.session.carries == "Token" else memory.sessions.get(session_token(sent))
    return [float(token == session_token(endpoint.id)) for endpoint in signals.endpoints]


def media(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    """Engines keep encoded media apart from the KV cache, so an image counts wherever in a prompt it stands."""
    wanted = set(signals.ticket.request.prompt.media)
    sent = (memory.media.get(endpoint, ()) for endpoint in signals.endpoints)
    return [sum(item in recent for item in wanted) / max(1, len(wanted)) for recent in sent]


def topology(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return [_SCORE_AT_DISTANCE[distance] for distance in distances(signals, settings.topology_labels)]


def latency(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    return latency_scores(signals, settings.latency)


SCORERS: dict[Scorer, Callable[[Signals, Scoring, Memory], list[float]]] = {
    "queue": queue,
    "kvCache": kv_cache,
    "prefix": prefix,
    "tieredPrefix": tiered_prefix,
    "lora": lora,
    "coldSpread": cold_spread,
    "activeRequests": active_requests,
    "runningRequests": running_requests,
    "tokenLoad": token_load,
    "loadAware": load_aware,
    "session": session,
    "media": media,
    "topology": topology,
    "latency": latency,
}


def session_token(text: str) -> str:
    return xxh3_64_hexdigest(text.encode())


def _least_is_best(counts: Sequence[float]) -> list[float]:
    least = min(counts)
    most = max(counts)
    return [(most - count) / (most - least) if most > least else 1 for count in counts]
