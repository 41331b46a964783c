"""The metrics page. Figures are copied on the event loop, which owns them, and rendered on a thread."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from epp.telemetry.metrics.aliases import alias_of
from epp.telemetry.metrics.snapshot import Histogram, Kind, Labels, Series, Snapshot

__all__ = ["Histogram", "Labels", "Metrics", "Reading", "Samples"]

SAMPLES_PER_TURN = 200  # Read in one turn of the event loop. One gauge has a sample for each request in flight.

Samples = Iterator[tuple[Labels, float]]


# One figure (None: unknown), or figures by their labels' values. Those with the same labels are added up.
Reading = float | None | Mapping[Any, float] | Iterable[tuple[Labels, float | Histogram]]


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
        self._loaders: list[Callable[[], object]] = []
        # Its own, so that concurrent scrapes neither contend for the GIL nor fill the pool that reads large bodies.
        self._thread = ThreadPoolExecutor(1, "metrics")

    def gauge(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        self._families[name] = _Family("gauge", name, help, read, labels)

    def counter(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        """`name` ends in `_total`."""
        self._families[name] = _Family("counter", name, help, read, labels)

    def histogram(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        self._families[name] = _Family("histogram", name, help, read, labels)

    def load_first(self, load: Callable[[], object]) -> None:
        """It runs on the thread before each page, so what it caches costs neither start-up nor the event loop."""
        self._loaders.append(load)

    async def page(self) -> AsyncIterator[bytes]:
        """In pieces, so that a page of many megabytes is never in memory whole."""
        for load in self._loaders:
            await asyncio.get_running_loop().run_in_executor(self._thread, load)
        batch: list[Snapshot] = []
        async for snapshot in self._snapshots():
            batch.append(snapshot)
            if sum(len(each.series) for each in batch) >= SAMPLES_PER_TURN:
                yield await self._render(batch)
                batch = []
        yield await self._render(batch)

    async def _snapshots(self) -> AsyncIterator[Snapshot]:
        for family in list(self._families.values()):
            series = await _summed(_samples_in(family.read()))
            yield Snapshot(family.kind, family.name, family.help, family.labels, series)
            if alias := alias_of(family.name):
                indexes = alias.label_indexes(family.labels)
                series = await _summed(_keeping_labels(series, indexes.values()))
                yield Snapshot(family.kind, alias.name, family.help, tuple(indexes), series)
            await asyncio.sleep(0)

    async def _render(self, snapshots: list[Snapshot]) -> bytes:
        def render() -> bytes:
            # Imported by the first scrape, since prometheus-client would lengthen start-up.
            from epp.telemetry.metrics import exposition

            return exposition.render(snapshots)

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


async def _summed(samples: Iterable[tuple[Labels, float | Histogram]]) -> Series:
    """Sums the samples that have the same labels. Histograms are copied."""
    series: Series = {}
    for count, (labels, value) in enumerate(samples, 1):
        if labels in series:
            series[labels] = series[labels] + value
        else:
            series[labels] = value.copy() if isinstance(value, Histogram) else value
        if count % SAMPLES_PER_TURN == 0:
            await asyncio.sleep(0)
    return series
