"""Capacity: the load at which the share of good requests first falls below 90%."""

from collections.abc import Mapping
from typing import NamedTuple

CAPACITY_GOOD_FRACTION = 0.9


class _Bracket(NamedTuple):
    passed: float | None  # The highest load below `failed`. One that passes above it was luck.
    failed: float | None  # The lowest load at which too few are good.


def _bracket(good_fractions: Mapping[float, float]) -> _Bracket:
    failed = min((load for load, good in good_fractions.items() if good < CAPACITY_GOOD_FRACTION), default=None)
    passed = max((load for load in good_fractions if failed is None or load < failed), default=None)
    return _Bracket(passed, failed)


def capacity(good_fractions: Mapping[float, float]) -> float | None:
    """On a straight line between the two nearest loads. None: it is below the lowest load."""
    passed, failed = _bracket(good_fractions)
    if passed is None or failed is None:
        return passed
    margin = good_fractions[passed] - CAPACITY_GOOD_FRACTION
    return passed + (failed - passed) * margin / (good_fractions[passed] - good_fractions[failed])


def next_load(good_fractions: Mapping[float, float], precision: float, whole: bool, step: float = 2) -> float | None:
    """Moves the load by a factor of `step` until one passes and one fails, then bisects. None: close enough."""
    passed, failed = _bracket(good_fractions)
    if passed is None:
        load = min(good_fractions) / step
    elif failed is None:
        load = passed * step
    elif failed - passed > precision * passed:
        load = (passed + failed) / 2
    else:
        return None
    load = round(load, 0 if whole else 3)
    return None if load in good_fractions else load or None
