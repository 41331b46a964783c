"""Which model a request is really sent to."""

from collections import Counter
from collections.abc import Sequence
from random import Random

from routing.config.pool import ModelRewrite
from routing.model.reservation import Ticket
from routing.scheduling.callers import StickyDraw

_ANY_MODEL = ""


class Rewrites:
    def __init__(self, rng: Random) -> None:
        self.draw = StickyDraw("rewrite:", rng)
        self.rules: dict[str, tuple[str, Counter[str]]] = {}

    def configure(self, rules: Sequence[ModelRewrite]) -> None:
        self.rules = {}
        for rule in rules:
            weights: Counter[str] = Counter()
            for target in rule.targets:
                weights[target.model_rewrite] += 1 if target.weight is None else target.weight
            for model in [match.model.value for match in rule.matches] or [_ANY_MODEL]:
                self.rules.setdefault(model, (rule.name, weights))

    def rule_for(self, model: str) -> tuple[str, Counter[str]] | None:
        return self.rules.get(model) or self.rules.get(_ANY_MODEL)

    def apply(self, ticket: Ticket, earlier_model: str | None) -> None:
        """An exact match comes before a catch-all, the first rule before later ones, and any rule before the header."""
        request = ticket.request
        ticket.model = request.model
        if not request.model:
            return
        if rule := self.rule_for(request.model):
            ticket.rewrite_name, weights = rule
            # A chain of stored responses keeps its target, unless the client now asks for another model.
            kept = earlier_model if earlier_model in weights else None
            ticket.model = kept or self.draw.choose(ticket, weights) or request.model
        elif request.model_override:
            ticket.model = request.model_override
