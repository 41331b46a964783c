"""Which model a request is really sent to."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from routing.config.pool import ModelRewrite

_ANY_MODEL = ""


class Rule(NamedTuple):
    name: str
    weights: Counter[str]  # By target model.


class Rewrites:
    """An exact match comes before a catch-all, and the first rule before later ones."""

    def __init__(self, rewrites: Sequence[ModelRewrite]) -> None:
        self.rules: dict[str, Rule] = {}  # By the model that they match.
        for rewrite in rewrites:
            weights: Counter[str] = Counter()
            for target in rewrite.targets:
                weights[target.model_rewrite] += 1 if target.weight is None else target.weight
            for model in [match.model.value for match in rewrite.matches] or [_ANY_MODEL]:
                self.rules.setdefault(model, Rule(rewrite.name, weights))

    def rule_for(self, model: str) -> Rule | None:
        return (self.rules.get(model) or self.rules.get(_ANY_MODEL)) if model else None
