"""What a report holds. Its JSON form is these structs, field for field."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import msgspec

from loadtest.engine.model import Profile
from loadtest.report.capacity import capacity
from loadtest.report.scoring import Record, Score, cache_hit_fraction, quantile, score
from loadtest.workloads.model import Source, Workload

Origin = Literal["simulated", "measured"]
TIME_SLICES = 24
ALL_ENDPOINTS = "all"


class Timeline(msgspec.Struct):
    """One endpoint, in equal slices of the time from the start to the end of the scored window."""

    in_flight: list[float]  # The mean count of requests, including those that waited in the router for it.
    cache_hit_fraction: list[float | None]


class Run(msgspec.Struct):
    name: str  # The policy or the target.
    origin: Origin
    load: float
    seed: int
    score: Score
    ttft_percentiles_s: list[float]  # From the 0th to the 100th.
    endpoints: dict[str, Timeline]
    warnings: list[str] = []
    variant: str | None = None  # Where the name stands for the best of several settings.

    @classmethod
    def of(
        cls,
        name: str,
        origin: Origin,
        load: float,
        seed: int,
        workload: Workload,
        records: Sequence[Record],
        profile: Profile,
    ) -> "Run":
        scored = score(workload, records, profile.cold_prefill_s)
        from_s, until_s = scored.from_s, scored.until_s
        ttfts = sorted(record.ttft_s for record in records if record.succeeded and from_s <= record.sent_s <= until_s)
        percentiles = [quantile(ttfts, percent / 100) or 0 for percent in range(101)] if ttfts else []
        by_endpoint = defaultdict(list)
        for record in records:
            if record.endpoint or record.succeeded:
                by_endpoint[record.endpoint or ALL_ENDPOINTS].append(record)
        timelines = {endpoint: _timeline(by_endpoint[endpoint], until_s or 1) for endpoint in sorted(by_endpoint)}
        return cls(name, origin, load, seed, scored, percentiles, timelines)


class Row(msgspec.Struct):
    """The runs that differ only in their seed."""

    name: str
    load: float
    runs: list[Run]

    def mean(self, figure: str) -> float | None:
        known = [value for run in self.runs if (value := getattr(run.score, figure)) is not None]
        return fmean(known) if known else None


class Capacity(msgspec.Struct):
    load: float | None  # None: lower than any load tried.
    reached: bool  # False: the highest load tried still passed.


class Report(msgspec.Struct, kw_only=True):
    version: int = 1
    workload: str
    load_unit: str
    setup: str
    capacity: dict[str, Capacity]  # By name, for those that ran at several loads.
    runs: list[Run]

    @classmethod
    def of(cls, source: Source, setup: str, runs: list[Run]) -> "Report":
        report = cls(workload=source.name, load_unit=source.unit, setup=setup, capacity={}, runs=runs)
        for name in report.names:
            good = {row.load: row.mean("good_fraction") or 0 for row in report.rows_of(name)}
            if len(good) > 1:
                report.capacity[name] = Capacity(load := capacity(good), reached=load != max(good))
        return report

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(run.name for run in self.runs))

    @property
    def rows(self) -> list[Row]:
        rows: dict[tuple[float, str], Row] = {}
        for run in sorted(self.runs, key=lambda run: run.load):
            rows.setdefault((run.load, run.name), Row(run.name, run.load, [])).runs.append(run)
        return list(rows.values())

    def rows_of(self, name: str) -> list[Row]:
        return [row for row in self.rows if row.name == name]

    @property
    def origin(self) -> str:
        return " and ".join(sorted({run.origin for run in self.runs}))


def _timeline(records: list[Record], until_s: float) -> Timeline:
    slice_s = until_s / TIME_SLICES
    in_flight = [0.0] * TIME_SLICES
    served: list[list[Record]] = [[] for _ in range(TIME_SLICES)]
    for record in records:
        start, end = record.sent_s / slice_s, min(TIME_SLICES, record.ended_s / slice_s)
        for at in range(int(start), min(TIME_SLICES, int(end) + 1)):
            in_flight[at] += min(end, at + 1) - max(start, at)
        if record.succeeded and start < TIME_SLICES:
            served[int(start)].append(record)
    reports_cache = cache_hit_fraction(records) is not None
    hits = [(cache_hit_fraction(some) or 0) if some and reports_cache else None for some in served]
    return Timeline(in_flight, hits)
