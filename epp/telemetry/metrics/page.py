"""The metrics page, in Prometheus's text format. It is written a little at a time, so that streams flow meanwhile."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import accumulate
from typing import Any, Literal

from epp.telemetry.metrics.aliases import older_name

SLICE_S = 0.001

Labels = tuple[str, ...]
Samples = Iterator[tuple[Labels, float]]
Kind = Literal["counter", "gauge", "histogram"]


class Histogram:
    """Several times cheaper than prometheus-client's, which locks, and searches its buckets one by one."""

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

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self.bounds)
        both.counts = [mine + theirs for mine, theirs in zip(self.counts, other.counts, strict=True)]
        both.total = self.total + other.total
        return both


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
    """Whoever has a figure says here how to read it. It is read only when the page is asked for."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}

    def gauge(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        self._families[name] = _Family("gauge", name, help, read, labels)

    def counter(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        self._families[name] = _Family("counter", name, help, read, labels)

    def histogram(self, name: str, help: str, read: Callable[[], Reading], labels: Labels = ()) -> None:
        self._families[name] = _Family("histogram", name, help, read, labels)

    async def page(self) -> AsyncIterator[bytes]:
        lines, pause_at_s = [], time.monotonic() + SLICE_S
        for family in list(self._families.values()):
            for line in _lines(family):
                lines.append(line)
                if time.monotonic() > pause_at_s:
                    yield "".join(lines).encode(errors="replace")
                    await asyncio.sleep(0)
                    lines, pause_at_s = [], time.monotonic() + SLICE_S
        yield "".join(lines).encode(errors="replace")


def _lines(family: _Family) -> Iterator[str]:
    reading = family.read()
    if isinstance(reading, Mapping):
        reading = reading.items()
    elif isinstance(reading, int | float):
        reading = [((), reading)]
    if isinstance(reading, Collection):
        reading = list(reading)  # It may change during a pause.
    series: dict[Labels, Any] = {}
    yield from _add_up(reading or (), series)
    yield from _written(family, family.name, family.labels, series)
    if alias := older_name(family.name, family.labels):
        name, kept = alias
        fewer: dict[Labels, Any] = {}
        yield from _add_up(((tuple(values[n] for n in kept.values()), v) for values, v in series.items()), fewer)
        yield from _written(family, name, tuple(kept), fewer)


def _add_up(samples: Iterable[tuple[Labels, Any]], into: dict[Labels, Any]) -> Iterator[str]:
    for labels, value in samples:
        into[labels] = into[labels] + value if labels in into else value
        yield ""  # A chance to pause.


def _written(family: _Family, name: str, labels: Labels, series: dict[Labels, Any]) -> Iterator[str]:
    yield f"# HELP {name} {family.help}\n# TYPE {name} {family.kind}\n"
    for values, value in series.items():
        pairs = [f'{label}="{_escaped(str(text))}"' for label, text in zip(labels, values, strict=True)]
        braced = f"{{{','.join(pairs)}}}" if pairs else ""
        if isinstance(value, Histogram):
            start, counts = f"{name}_bucket{{{','.join([*pairs, 'le='])}", list(accumulate(value.counts))
            bounds = _written_bounds(value.bounds)
            buckets = "".join([f'{start}"{bound}"}} {count}\n' for bound, count in zip(bounds, counts, strict=True)])
            yield f"{buckets}{name}_sum{braced} {value.total}\n{name}_count{braced} {counts[-1]}\n"
        else:
            yield f"{name}{braced} {value + 0}\n"  # True is 1.


@cache
def _written_bounds(bounds: tuple[float, ...]) -> list[str]:
    """As Go writes them, since `le` is compared as text: 0.5, 2, 1.048576e+06."""
    large = [f"{Decimal(bound).normalize():e}".replace("e+", "e+0") for bound in bounds if bound >= 1e6]
    return [*(f"{bound:g}" for bound in bounds if bound < 1e6), *large, "+Inf"]


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
