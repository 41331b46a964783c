"""The weighted blend that the Go EPP's configurations describe: filter, score from 0 to 1, sum by weight, pick."""

from collections.abc import Callable, Sequence
from itertools import compress, count
from math import log
from operator import mul
from random import Random
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_hexdigest

from routing.config.scored import DEFAULT_WEIGHTS, Below, Picker, PrefixAffinity, Scorer, Scoring
from routing.model.bounded_dict import BoundedDict
from routing.model.endpoint import Endpoint, Load
from routing.model.request import Reason, Refusal
from routing.model.reservation import Choice, Reservation, Ticket
from routing.policies.interface import LeastRequest, Policy
from routing.policies.scored.signals import Signals

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

REMEMBERED_SESSIONS = 100_000
# Beyond this times the mean of the picker's requests, plus `affinityMargin`, a cached prefix earns an endpoint nothing.
AFFINITY_LOAD_FACTOR = 1.25


class Memory:
    """What two of the scorers keep from one request to the next."""

    def __init__(self) -> None:
        self.turns = count()
        self.last_cold_turn: WeakKeyDictionary[Endpoint, int] = WeakKeyDictionary()
        self.sessions: BoundedDict[str, str] = BoundedDict(
            REMEMBERED_SESSIONS
        )  # A session id's token to its endpoint's.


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
    tokens = zip(signals.pending_tokens, signals.uncached_tokens, strict=True)
    return [1 - min(1, (pending + uncached) / settings.full_tokens) for pending, uncached in tokens]


def prefix(signals: Signals, settings: Scoring, memory: Memory) -> list[float]:
    # The Go EPP has no such bound. There a hot prefix's 3 outweighs the longest queue's 2, and pins one endpoint.
    # The mean alone would let many holders starve one endpoint that holds nothing yet.
    active = signals.active_requests
    bound = min(AFFINITY_LOAD_FACTOR * sum(active) / len(active), 2 * min(active)) + settings.affinity_margin
    weight, length = settings.match_length_weight, signals.prompt_tokens / settings.match_length_scale_tokens
    return [
        (1 - weight) * share + weight * min(1, share * length) ** 2 if requests <= bound else 0
        for share, requests in zip(signals.matched_share, active, strict=True)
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
    token = sent if settings.session.carries == "Token" else memory.sessions.get(_token(sent))
    return [float(token == _token(endpoint.address)) for endpoint in signals.endpoints]


SCORERS: dict[Scorer, Callable[[Signals, Scoring, Memory], list[float]]] = {
    "queue": queue,
    "kvCache": kv_cache,
    "prefix": prefix,
    "lora": lora,
    "coldSpread": cold_spread,
    "activeRequests": active_requests,
    "runningRequests": running_requests,
    "tokenLoad": token_load,
    "loadAware": load_aware,
    "session": session,
}

# Each turns a total into the key that is ranked by, highest first.
PICKERS: dict[Picker, Callable[[float, Random], float]] = {
    "MaxScore": lambda total, rng: round(total, 9),  # Equal sums tie, in whatever order they were added.
    "WeightedRandom": lambda total, rng: log(1 - rng.random()) / total if total else float("-inf"),
    "Random": lambda total, rng: 0,
}


def below(signals: Signals, limits: Below) -> list[bool]:
    figures: list[tuple[float | None, Sequence[float]]] = [
        (limits.queued_requests, signals.queued_requests),
        (limits.running_requests, signals.running_requests),
        (limits.active_requests, signals.active_requests),
        (limits.pending_tokens, signals.pending_tokens),
        (limits.kv_cache_use, signals.kv_cache_use),
    ]
    keep = [all(limit is None or of[n] < limit for limit, of in figures) for n in range(len(signals.endpoints))]
    return keep if any(keep) or limits.if_none == "Refuse" else [True] * len(keep)


def prefix_affinity(signals: Signals, affinity: PrefixAffinity) -> list[bool]:
    sticky = [share >= affinity.threshold for share in signals.matched_share]
    if any(sticky) and signals.pool.rng.random() >= affinity.exploration:
        extra_tokens = min(compress(signals.pending_tokens, sticky)) - min(signals.pending_tokens)
        if not affinity.max_penalty or extra_tokens / affinity.prefill_tokens_per_second <= affinity.max_penalty:
            return sticky
    return [True] * len(sticky)


def blend(
    signals: Signals, settings: Scoring, memory: Memory, narrowed: list[tuple[str, Sequence[Endpoint]]]
) -> Choice | None:
    """None if the filters leave no endpoint. The choice is taken to be booked."""
    for rule in settings.filters:
        keep = below(signals, rule) if isinstance(rule, Below) else prefix_affinity(signals, rule)
        if not any(keep):
            return None
        if not all(keep):
            signals = Signals(signals.pool, signals.ticket, list(compress(signals.endpoints, keep)))
            narrowed.append((f"left out by the {type(rule).__name__} filter", signals.endpoints))
    weights, rng = settings.weights or DEFAULT_WEIGHTS, signals.pool.rng
    scores = zip(*(SCORERS[name](signals, settings, memory) for name in weights), strict=True)
    figures = [(sum(map(mul, weights.values(), row)), *row) for row in scores]
    key = PICKERS[settings.picker]
    order = sorted(range(len(figures)), key=lambda n: (key(figures[n][0], rng), rng.random()), reverse=True)
    ranked = [signals.endpoints[n] for n in order]
    if "coldSpread" in weights and not any(signals.matched_share):
        memory.last_cold_turn[ranked[0]] = next(memory.turns)
    return Choice(ranked, "Scored", ("score", *weights), [figures[n] for n in order])


class Scored(Policy):
    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool)
        self._memory = Memory()

    @property
    def _settings(self) -> Scoring:
        return self.pool.settings.traffic.scored or _USUAL

    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice | Refusal:
        if choice := blend(Signals(self.pool, ticket, candidates), self._settings, self._memory, ticket.narrowed):
            return choice
        if ticket.request.bodyless:
            return LeastRequest(self.pool).choose(ticket, candidates, may_hold)
        return Refusal(Reason.SATURATED, f"No endpoint of pool {self.pool.name} is below the filters' limits.")

    def booked(self, reservation: Reservation) -> None:
        if "session" not in self._settings.weights or reservation.is_prefill:
            return
        header, token = self._settings.session.header.lower(), _token(reservation.endpoint.address)
        if self._settings.session.carries == "Token":
            reservation.ticket.session_header = header, token
        elif session_id := reservation.ticket.request.headers.get(header):
            self._memory.sessions.remember(_token(session_id), token)

    def moved(self, reservation: Reservation, chosen: Endpoint) -> None:
        self.booked(reservation)

    @property
    def shortlists(self) -> bool:  # type: ignore[override]
        """A sample would lose a session's endpoint, or the few that have an adapter loaded."""
        return not self._settings.weights.keys() & {"session", "lora"}


_USUAL = Scoring()


def _least_is_best(counts: Sequence[float]) -> list[float]:
    least, most = min(counts), max(counts)
    return [(most - count) / (most - least) if most > least else 1 for count in counts]


def _token(text: str) -> str:
    return xxh3_64_hexdigest(text.encode())
