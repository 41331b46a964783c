"""Metrics' values, and the copy of them that the event loop hands to the thread that writes the page."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Literal

Labels = tuple[str, ...]
Kind = Literal["counter", "gauge", "histogram"]
Series = dict[Labels, Any]  # All numbers or all histograms, by their labels' values.


class Histogram:
    """Several times cheaper to observe than prometheus-client's, which locks, and searches its buckets one by one."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def copy(self) -> "Histogram":
        copied = Histogram(self.bounds)
        copied.counts = self.counts.copy()
        copied.total = self.total
        return copied

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self.bounds)
        both.counts = [mine + theirs for mine, theirs in zip(self.counts, other.counts, strict=True)]
        both.total = self.total + other.total
        return both


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One family of series. It shares nothing that the event loop goes on changing."""

    kind: Kind
    name: str
    help: str
    labels: Labels
    series: Series
