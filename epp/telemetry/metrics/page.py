"""The metrics page. Figures are copied on the event loop, which owns them, and rendered on a thread."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from epp.telemetry.metrics.aliases import alias_of

SAMPLES_PER_TURN = 200  # Read in one turn of the event loop. One gauge has a sample for each request in flight.

Labels = tuple[str, ...]
Samples = Iterator[tuple[Labels, float]]
Kind = Literal["counter", "gauge", "histogram"]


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


# One figure (None: unknown), or figures by their labels' values. Those with the same labels are added up.
Reading = float | None | Mapping[Any, float] | Iterable[tuple[Labels, float | Histogram]]
Series = dict[Labels, Any]  # All numbers, or all histograms.


@dataclass(frozen=True, slots=True)
class _Family:
    kind: Kind
    name: str
    help: str
    read: Callable[[], Reading]
    labels: Labels


class Metrics:
    """The registry. Each metric comes with a function that reads it, which is called only during a scrape."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        # Its own, so that concurrent scrapes neither contend for the GIL nor fill the pool that reads large bodies.
        self._thread = ThreadPoolExecutor(1, "metrics")

    def gauge(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        self._families[name] = _Family("gauge", name, help, read, labels)

    def counter(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        """`name` ends in `_total`."""
        self._families[name] = _Family("counter", name, help, read, labels)

    def histogram(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        self._families[name] = _Family("histogram", name, help, read, labels)

    async def page(self) -> AsyncIterator[bytes]:
        """One family at a time, so that a page of many megabytes is never in memory whole."""
        for family in list(self._families.values()):
            series = await _snapshot(_samples_in(family.read()))
            yield await self._render(family, family.name, family.labels, series)
            if alias := alias_of(family.name):
                indexes = alias.label_indexes(family.labels)
                summed = await _snapshot(_keeping_labels(series, indexes.values()))
                yield await self._render(family, alias.name, tuple(indexes), summed)

    async def _render(self, family: _Family, name: str, labels: Labels, series: Series) -> bytes:
        def render() -> bytes:
            # Imported by the first scrape, since prometheus-client would lengthen start-up.
            from epp.telemetry.metrics.exposition import FamilyCollector

            return FamilyCollector(family.kind, name, family.help, labels, series).render()

        return await asyncio.get_running_loop().run_in_executor(self._thread, render)


def _samples_in(reading: Reading) -> Iterable[tuple[Labels, float | Histogram]]:
    if reading is None:
        return []
    if isinstance(reading, int | float):
        return [((), reading)]
    # Collections are copied, since they may change between two turns of the loop.
    if isinstance(reading, Mapping):
        return list(reading.items())
    return list(reading) if isinstance(reading, Collection) else reading


def _keeping_labels(series: Series, indexes: Collection[int]) -> Iterator[tuple[Labels, float | Histogram]]:
    for labels, value in series.items():
        yield tuple(labels[index] for index in indexes), value


async def _snapshot(samples: Iterable[tuple[Labels, float | Histogram]]) -> Series:
    """Sums the samples by their labels. The result shares nothing that the event loop goes on changing."""
    series: Series = {}
    for count, (labels, value) in enumerate(samples, 1):
        if labels in series:
            series[labels] = series[labels] + value
        else:
            series[labels] = value.copy() if isinstance(value, Histogram) else value
        if count % SAMPLES_PER_TURN == 0:
            await asyncio.sleep(0)
    return series
