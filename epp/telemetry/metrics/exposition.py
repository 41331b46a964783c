"""One family of metrics as a collector for prometheus-client, which writes its text. This runs off the event loop."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, cast

from prometheus_client import Metric, generate_latest
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

# The event loop needs the GIL for each of its callbacks, and would wait 5 ms for the interpreter to take it from this
# thread. So the thread gives it up after this many lines.
LINES_PER_GIL_HOLD = 50


@dataclass(frozen=True, slots=True)
class FamilyCollector:
    kind: str
    name: str
    help: str
    labels: tuple[str, ...]
    series: Mapping[tuple[str, ...], Any]  # Numbers or histograms, by their labels' values.

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        # The library appends `_total` to a counter's name.
        name = self.name.removesuffix("_total") if self.kind == "counter" else self.name
        family = Metric(name, self.help, self.kind)
        family.samples = cast(list[Sample], _releasing_the_gil(self._samples()))  # It is iterated once.
        yield family

    def _samples(self) -> Iterator[Sample]:
        for values, value in self.series.items():
            labels = dict(zip(self.labels, map(_encodable, values), strict=True))
            if self.kind != "histogram":
                yield Sample(self.name, labels, value)
                continue
            for bound, count in zip(_le_values(value.bounds), accumulate(value.counts), strict=True):
                yield Sample(f"{self.name}_bucket", labels | {"le": bound}, count)
            yield Sample(f"{self.name}_sum", labels, value.total)
            yield Sample(f"{self.name}_count", labels, value.count)


def _releasing_the_gil(samples: Iterator[Sample]) -> Iterator[Sample]:
    for count, sample in enumerate(samples, 1):
        yield sample
        if count % LINES_PER_GIL_HOLD == 0:
            time.sleep(1e-6)


def _encodable(label_value: object) -> str:
    """A lone surrogate in a client's text would fail the whole page."""
    return str(label_value).encode(errors="replace").decode()


@cache
def _le_values(bounds: tuple[float, ...]) -> list[str]:
    """As Go writes them, since dashboards match `le` as text: 0.5, 2 and not 2.0, 1.048576e+06."""
    return [*(floatToGoString(bound).removesuffix(".0") for bound in bounds), "+Inf"]  # type: ignore[no-untyped-call]
