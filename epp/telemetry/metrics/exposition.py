"""A snapshot of our metrics as a collector for prometheus-client, which writes the text. It runs off the event loop."""

import time
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, count
from typing import cast

from prometheus_client import Metric, generate_latest
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

from epp.telemetry.metrics.snapshot import Histogram, Snapshot

# The event loop needs the GIL for each of its callbacks, and would wait 5 ms for the interpreter to take it from this
# thread. So the thread gives it up after this many lines.
LINES_PER_GIL_HOLD = 50


def render(snapshots: Sequence[Snapshot]) -> bytes:
    return generate_latest(_Collector(snapshots))


class _Collector:
    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._snapshots = snapshots
        self._line_numbers = count(1)

    def collect(self) -> Iterator[Metric]:
        for snapshot in self._snapshots:
            # The library appends `_total` to a counter's name.
            name = snapshot.name.removesuffix("_total") if snapshot.kind == "counter" else snapshot.name
            family = Metric(name, snapshot.help, snapshot.kind)
            family.samples = cast(list[Sample], self._releasing_the_gil(_samples(snapshot)))  # It is iterated once.
            yield family

    def _releasing_the_gil(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        for sample in samples:
            yield sample
            if next(self._line_numbers) % LINES_PER_GIL_HOLD == 0:
                time.sleep(1e-6)


def _samples(snapshot: Snapshot) -> Iterator[Sample]:
    name = snapshot.name
    for label_values, value in snapshot.series.items():
        labels = dict(zip(snapshot.labels, map(_encodable, label_values), strict=True))
        if isinstance(value, Histogram):
            for bound, at_most in zip(_le_values(value.bounds), accumulate(value.counts), strict=True):
                yield Sample(f"{name}_bucket", labels | {"le": bound}, at_most)
            yield Sample(f"{name}_sum", labels, value.total)
            yield Sample(f"{name}_count", labels, value.count)
        else:
            yield Sample(name, labels, value)


def _encodable(label_value: object) -> str:
    """A lone surrogate in a client's text would fail the whole page."""
    return str(label_value).encode(errors="replace").decode()


@cache
def _le_values(bounds: tuple[float, ...]) -> list[str]:
    """As Go writes them, since dashboards match `le` as text: 0.5, 2 and not 2.0, 1.048576e+06."""
    return [*(floatToGoString(bound).removesuffix(".0") for bound in bounds), "+Inf"]  # type: ignore[no-untyped-call]
