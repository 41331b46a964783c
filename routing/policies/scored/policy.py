"""The weighted blend that the Go EPP's configurations describe: filter, score from 0 to 1, sum by weight, pick."""

from collections.abc import Callable, Sequence
from itertools import compress
from math import log
from operator import mul
from random import Random

from routing.config.scored import DEFAULT_WEIGHTS, Picker, Scoring
from routing.model.outcome import Reason, Refusal
from routing.model.placement import Choice, Narrowing
from routing.model.request import Ticket
from routing.model.views import AttemptView, EndpointView
from routing.policies.interface import Policy, PoolView, Query
from routing.policies.scored.filters import kept_by
from routing.policies.scored.scorers import SCORERS, Memory, session_token
from routing.policies.signals import Signals
from routing.policies.simple import LeastRequest

_DEFAULT_SCORING = Scoring()

# Each turns a total into the key that is ranked by, highest first.
PICKERS: dict[Picker, Callable[[float, Random], float]] = {
    "MaxScore": lambda total, rng: round(total, 9),  # Equal sums tie, in whatever order they were added.
    "WeightedRandom": lambda total, rng: log(1 - rng.random()) / total if total else float("-inf"),
    "Random": lambda total, rng: 0,
}


class Scored(Policy):
    def __init__(self, pool: PoolView) -> None:
        super().__init__(pool)
        self._memory = Memory()

    @property
    def shortlists(self) -> bool:  # type: ignore[override]
        return not self._settings.needs_every_endpoint

    @property
    def _settings(self) -> Scoring:
        return self.pool.settings.traffic.scored or _DEFAULT_SCORING

    def choose(self, query: Query) -> Choice | Refusal:
        if choice := self.blend(query.ticket, query.candidates, self._settings):
            return choice
        if query.ticket.request.bodyless:
            return LeastRequest(self.pool).choose(query)
        message = f"No endpoint of pool {self.pool.settings.name} is below the filters' limits."
        return Refusal(Reason.SATURATED, message, retry_after_s=1)

    def blend(
        self, ticket: Ticket, candidates: Sequence[EndpointView], settings: Scoring, decoder: EndpointView | None = None
    ) -> Choice | None:
        """None if the filters leave no endpoint. The choice is taken to be booked."""
        rng = self.pool.rng
        signals = Signals(self.pool, ticket, candidates, decoder)
        narrowed = []
        for rule in settings.filters:
            keep = kept_by(rule, signals, settings, rng)
            if not any(keep):
                return None
            if not all(keep):
                kept = list(compress(signals.endpoints, keep))
                narrowed.append(Narrowing(f"left out by the {type(rule).__name__} filter", signals.endpoints, kept))
                signals = Signals(self.pool, ticket, kept, decoder)
        weights = settings.weights or DEFAULT_WEIGHTS
        scores = list(zip(*(SCORERS[name](signals, settings, self._memory) for name in weights), strict=True))
        totals = [sum(map(mul, weights.values(), row)) for row in scores]
        key = PICKERS[settings.picker]
        order = sorted(range(len(totals)), key=lambda n: (key(totals[n], rng), rng.random()), reverse=True)
        ranked = [signals.endpoints[n] for n in order]
        if "coldSpread" in weights and not any(signals.matched_share):
            self._memory.last_cold_turn[ranked[0]] = next(self._memory.turns)
        if "media" in weights:
            self._memory.sent_media(ranked[0], ticket.request.prompt.media, settings.remembered_media)
        figures = [(totals[n], *scores[n]) for n in order]
        return Choice(ranked, "Scored", ("score", *weights), figures, narrowed=narrowed)

    def booked(self, attempt: AttemptView) -> None:
        settings = self._settings
        if "session" not in settings.weights or settings.session.carries != "Id" or attempt.is_prefill:
            return
        if session_id := attempt.ticket.request.headers.get(settings.session.header.lower()):
            self._memory.sessions.remember(session_token(session_id), session_token(attempt.endpoint.id))

    def response_headers(self, endpoint: EndpointView) -> Sequence[tuple[str, str]]:
        settings = self._settings
        if "session" not in settings.weights or settings.session.carries != "Token":
            return ()
        return [(settings.session.header.lower(), session_token(endpoint.id))]
