"""Figures as people read them. None is unknown."""

from collections.abc import Collection
from itertools import islice

UNKNOWN = "-"
MAX_LISTED = 8


def seconds(value_s: float | None) -> str:
    if value_s is None:
        return UNKNOWN
    return f"{1000 * value_s:.0f} ms" if value_s < 1 else f"{value_s:.1f} s"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(islice(names, MAX_LISTED)) + more
