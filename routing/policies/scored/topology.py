"""How far each candidate is from the decoder, by their labels. The nearer, the sooner a KV cache gets across."""

from typing import get_args

from routing.config.scored import Level, TopologyLabels
from routing.policies.signals import Signals

LEVELS: tuple[Level, ...] = get_args(Level)


def distances(signals: Signals, labels: TopologyLabels) -> list[int]:
    """The place in `LEVELS` of the nearest level that the two share, or one past its end."""
    of_decoder = signals.decoder.labels if signals.decoder else {}
    keys = [getattr(labels, level) for level in LEVELS]
    known = [(distance, key) for distance, key in enumerate(keys) if of_decoder.get(key)]
    return [
        next((distance for distance, key in known if endpoint.labels.get(key) == of_decoder[key]), len(LEVELS))
        for endpoint in signals.endpoints
    ]
