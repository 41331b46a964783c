"""What a report holds. Its JSON form is these structs, field for field."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import msgspec

from loadtest.engine.model import Profile
from loadtest.report.capacity import CAPACITY_GOOD_FRACTION, capacity
from loadtest.report.scoring import Record, Score, cache_hit_fraction, class_scores, quantile, score
from loadtest.workloads.model import Source, Workload

Origin = Literal["simulated", "measured"]
TIME_SLICES = 24
ALL_ENDPOINTS = "all"
NO_ENDPOINT = "unanswered"
_MAX_LOST_TIME_FRACTION = 0.25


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
    classes: dict[str, Score] = {}  # For a mix, by name.
    stopped: bool = False  # Before its end, so that requests which were stuck had no time to count in full.
    repeat: int = 1  # Runs started on Locust's page with one name and load are numbered, and never averaged.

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
        ttfts = sorted(
            record.ttft_s for record in records if record.succeeded and scored.from_s <= record.sent_s <= scored.until_s
        )
        percentiles = [quantile(ttfts, percent / 100) or 0 for percent in range(101)] if ttfts else []
        by_endpoint = defaultdict(list)
        for record in records:
            by_endpoint[record.endpoint or (ALL_ENDPOINTS if record.succeeded else NO_ENDPOINT)].append(record)
        timelines = {
            endpoint: _timeline(by_endpoint[endpoint], scored.until_s or 1) for endpoint in sorted(by_endpoint)
        }
        classes = class_scores(workload, records, profile.cold_prefill_s)
        warnings = _stall_warnings(workload, records, scored, profile)
        return cls(name, origin, load, seed, scored, percentiles, timelines, warnings, classes=classes)


class Row(msgspec.Struct):
    """The runs that differ only in their seed."""

    name: str
    load: float
    runs: list[Run]

    @property
    def label(self) -> str:
        repeat = self.runs[0].repeat
        return self.name if repeat == 1 else f"{self.name}, run {repeat}"

    @property
    def stopped(self) -> bool:
        return any(run.stopped for run in self.runs)

    @property
    def classes(self) -> list[str]:
        return sorted({name for run in self.runs for name in run.classes})

    def of_class(self, name: str) -> "Row":
        runs = [msgspec.structs.replace(run, score=run.classes[name]) for run in self.runs if name in run.classes]
        return Row(self.name, self.load, runs)

    def mean(self, figure: str) -> float | None:
        """Over the runs that scored a request. Unknown if it is in any of them, since that one may be the worst.

        `batch.goodput` is the goodput of the class `batch`.
        """
        class_name, _, figure = figure.rpartition(".")
        runs = self.of_class(class_name).runs if class_name else self.runs
        values = [getattr(run.score, figure) for run in runs if run.score.requests]
        return fmean(values) if values and None not in values else None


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
            good: dict[float, float] = {}
            for row in report.rows_of(name):
                if not row.stopped and (fraction := row.mean("good_fraction")) is not None:
                    good[row.load] = min(fraction, good.get(row.load, 1))  # Of repeated runs, the worst.
            if len(good) > 1:
                report.capacity[name] = Capacity(load := capacity(good), reached=load != max(good))
        return report

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(run.name for run in self.runs))

    @property
    def loads(self) -> list[float]:
        return sorted({run.load for run in self.runs})

    @property
    def rows(self) -> list[Row]:
        rows: dict[tuple[float, str, int], Row] = {}
        for run in sorted(self.runs, key=lambda run: run.load):
            rows.setdefault((run.load, run.name, run.repeat), Row(run.name, run.load, [])).runs.append(run)
        return list(rows.values())

    def rows_of(self, name: str) -> list[Row]:
        return [row for row in self.rows if row.name == name]

    @property
    def origin(self) -> str:
        return " and ".join(sorted({run.origin for run in self.runs}))


def _stall_warnings(workload: Workload, records: Sequence[Record], scored: Score, profile: Profile) -> list[str]:
    """A closed loop's user sends nothing while it is stuck, so a long stall costs it only one good request."""
    looping = {number for number, user in enumerate(workload.users) if user.loops}
    if not looping or scored.good_fraction < CAPACITY_GOOD_FRACTION:
        return []
    lost_s = sum(
        max(0, min(record.ended_s, scored.until_s) - max(record.sent_s, scored.from_s))
        for record in records
        if record.user in looping and not record.is_good(profile.cold_prefill_s)
    )
    scored_s = len(looping) * (scored.until_s - scored.from_s)
    if lost_s <= _MAX_LOST_TIME_FRACTION * scored_s:
        return []
    return [f"few requests were not good, but users spent {lost_s / scored_s:.0%} of the scored time in them."]


def _timeline(records: list[Record], until_s: float) -> Timeline:
    slice_s = until_s / TIME_SLICES
    in_flight = [0.0] * TIME_SLICES
    served: list[list[Record]] = [[] for _ in range(TIME_SLICES)]
    for record in records:
        start = record.sent_s / slice_s
        end = min(TIME_SLICES, record.ended_s / slice_s)
        for at in range(int(start), min(TIME_SLICES, int(end) + 1)):
            in_flight[at] += min(end, at + 1) - max(start, at)
        if record.succeeded and start < TIME_SLICES:
            served[int(start)].append(record)
    reports_cache = cache_hit_fraction(records) is not None
    hits = [(cache_hit_fraction(some) or 0) if some and reports_cache else None for some in served]
    return Timeline(in_flight, hits)
