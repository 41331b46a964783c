"""The latency predictor's settings. The predictions are the picker's own, so its sidecars are never called."""

from typing import Any, Literal

from epp.config.go_epp.plugins import Plugin, Plugins
from routing.config.schema import Weight
from routing.config.scored import AboveZero, Latency


def prediction_of(plugins: Plugins) -> dict[str, Any]:
    """The fields of `Prediction`."""
    if not (producer := plugins.only("predicted-latency-producer")):
        return {}
    if not producer.get("predictInProduce", bool, True):
        producer.block("not supported: there is no model to train apart. Remove the plugin", "predictInProduce")
    return producer.given(streaming=("streamingMode", bool), tpot_factor=("sloBufferFactor", AboveZero))


def latency_of(plugins: Plugins, scorer: Plugin) -> Latency:
    strategy = scorer.get("headroomSelectionStrategy", Literal["", "least", "most"])
    return Latency(
        **prediction_of(plugins),
        **scorer.given(ttft_weight=("ttftWeight", Weight), tpot_weight=("tpotWeight", Weight)),
        headroom="Most" if strategy == "most" else "Least",
    )
