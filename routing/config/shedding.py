"""The settings of `traffic.shedding`: when to refuse a request of negative priority before its pool is saturated."""

from typing import Annotated

from msgspec import Meta

from routing.config.schema import Settings
from routing.config.scored import AboveZero, Prediction

Power = Annotated[float, Meta(gt=0, le=16)]  # A higher one could overflow.


class Gradual(Settings, frozen=True, tag=True):
    """Sheds with probability `factor * saturation ** power`, at limits of its own. The defaults are the Go EPP's."""

    queue_depth: AboveZero = 5
    kv_cache_use: Annotated[float, Meta(gt=0, le=1)] = 0.8
    power: Power = 5
    factor: AboveZero = 300


class MissesObjective(Prediction, frozen=True, tag=True):
    """Sheds a request if every endpoint is busy and is predicted to miss its latency objectives."""


Shedding = Gradual | MissesObjective
