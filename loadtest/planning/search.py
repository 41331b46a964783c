"""The fewest endpoints that meet an objective, found by doubling and then bisection."""

from collections.abc import Sequence

import msgspec

from loadtest.report.model import Row, Run
from loadtest.report.output import Threshold


class Trial(msgspec.Struct):
    """One policy on one fleet, with a run for each seed."""

    endpoints: int
    met: bool  # By the mean of the seeds.
    seeds_missed: list[int]
    figures: dict[str, float | None]  # The means of those that the objective names.
    runs: list[Run]

    @classmethod
    def of(cls, endpoints: int, runs: list[Run], objective: Sequence[Threshold]) -> "Trial":
        def row_of(some: list[Run]) -> Row:
            return Row(runs[0].name, runs[0].load, some)

        def meets(some: list[Run]) -> bool:
            return all(threshold.holds(row_of(some)) for threshold in objective)

        figures = {threshold.figure: row_of(runs).mean(threshold.figure) for threshold in objective}
        return cls(endpoints, meets(runs), [run.seed for run in runs if not meets([run])], figures, runs)


class Sizing(msgspec.Struct):
    """The search for one policy."""

    policy: str
    endpoints: int | None = None  # The fewest that met the objective. None: no fleet that was tried.
    trials: list[Trial] = []  # From the smallest fleet up.

    def add(self, trial: Trial) -> None:
        self.trials = sorted([*self.trials, trial], key=lambda one: one.endpoints)
        self.endpoints = next((one.endpoints for one in self.trials if one.met), None)

    def next_size(self, first: int, most: int) -> int | None:
        """None once a fleet has met the objective and the next smaller one has not, or the largest has not."""
        if not self.trials:
            return min(first, most)
        if self.endpoints is None:
            largest = self.trials[-1].endpoints
            return min(2 * largest, most) if largest < most else None
        missed = max((trial.endpoints for trial in self.trials if trial.endpoints < self.endpoints), default=0)
        return (missed + self.endpoints) // 2 if self.endpoints - missed > 1 else None


class FleetPlan(msgspec.Struct, kw_only=True):
    """Its JSON form is these structs, field for field."""

    version: int = 1
    workload: str
    load: float
    load_unit: str
    engine: str
    objective: list[Threshold]
    policies: list[Sizing]
    warnings: list[str]
