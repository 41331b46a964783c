"""`python -m loadtest.targets TRACES`: Auto beside the best baseline on each measure, in the simulator.

Every baseline runs on the first seed, and the two best on each measure run on the others too. For agents, all do.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from epp.common.errors import ConfigError
from loadtest.arguments import SEVERAL, run_module
from loadtest.engine.profile_files import DEFAULT_ENGINE
from loadtest.harness.processes import worker_pool
from loadtest.report.capacity import CAPACITY_GOOD_FRACTION, capacity
from loadtest.report.output import MISSED_THRESHOLD
from loadtest.report.scoring import Score
from loadtest.simulation.scenario import Scenario
from loadtest.studies import goals
from loadtest.studies.cases import AGENTS, CONVERSATION, DOCUMENTS, SEEDS, STRATEGIES, TRACES, Case, Simulations
from loadtest.studies.fleets import WORKLOADS, Fleet
from loadtest.studies.saved import Saved
from loadtest.studies.sweep import RIVALS, Contender, Sweep
from loadtest.studies.verdicts import HEADING, Verdict
from loadtest.workloads.traces import open_source

Goal = Literal["never-worse", "no-collapse", "no-collapse-with-retries", "priority", "objectives", "released-gains"]

# Where the baselines' knee lies, against the 8B profile's. None stands for the other workloads.
LOAD_SCALES: dict[str, dict[str | None, float]] = {
    "8b-h100": {None: 1.0},
    "70b-4xa100": {AGENTS: 0.75, CONVERSATION: 0.143, None: 0.125},
}
CAPACITY_STEP = 1.1
CONTENDERS = 2  # On each measure.
SWEPT_FLEETS = 200


@dataclass(frozen=True)
class Measure:
    name: str
    of: Callable[[Score], float | None]
    higher_is_better: bool = True

    def value(self, scored: Score) -> float:
        """A figure that is unknown, because nothing was answered, is the worst there is."""
        if (figure := self.of(scored)) is None:
            return 0 if self.higher_is_better else math.inf
        return figure


GOODPUT = Measure("goodput", lambda s: s.goodput)
GOOD_FRACTION = Measure("good", lambda s: s.good_fraction)
FINISHED = Measure("finished/s", lambda s: s.finished_per_s)
HITS = Measure("cache hits", lambda s: s.cache_hit_fraction)
WORST_RATE = Measure("worst tenth's turns/h", lambda s: s.worst_tenth_turns_per_hour)
MEAN_TTFT = Measure("mean TTFT", lambda s: s.mean_ttft_s, higher_is_better=False)
P99_TTFT = Measure("p99 TTFT", lambda s: s.p99_ttft_s, higher_is_better=False)
LATENCY = Measure("mean latency", lambda s: s.mean_latency_s, higher_is_better=False)


CROWD = Case(AGENTS, 48, overloaded=True)
BUSY_AGENTS = Case(AGENTS, 32, overloaded=True)
BUSY_CONVERSATION = Case(CONVERSATION, 8, overloaded=True)
REPLICATED = [BUSY_AGENTS, BUSY_CONVERSATION]
OVERLOADED = [BUSY_AGENTS, CROWD, BUSY_CONVERSATION, Case(DOCUMENTS, 10, overloaded=True)]
KNEES = {Case(AGENTS, 24): 1.5, Case(CONVERSATION, 7): 1.2, Case(DOCUMENTS, 8): 1.2}  # To the capacity wanted.
WITH_ROOM = [
    *KNEES,
    Case(AGENTS, 16),
    Case(CONVERSATION, 5),
    Case("shared-prefix", 20),
    Case("hot-prefix", 20),
    Case("unique", 20),
    Case(CONVERSATION, 4, "mixed speeds"),
    Case("shared-prefix", 15, "one dies"),
]


class Study:
    """The rows of the table. Each target is a ratio of Auto's figure to the best baseline's."""

    def __init__(self, engine: str, score_of: Callable[[Case, str, int], Score], seeds: Sequence[int] = SEEDS) -> None:
        self._engine = engine
        self._score_of = cache(score_of)
        self._seeds = seeds

    def rows(self) -> Iterator[Verdict]:
        for case in OVERLOADED:
            yield self._against_best(case, GOODPUT, 2)
            yield self._against_best(case, P99_TTFT)
        yield self._against_best(CROWD, FINISHED, 1.4)
        yield self._against_best(CROWD, WORST_RATE, 1)
        for case in WITH_ROOM:
            yield self._against_best(case, GOODPUT, 0.95)
            yield from (self._against_best(case, measure, 1.05) for measure in (MEAN_TTFT, P99_TTFT, LATENCY))
        for case in REPLICATED:
            yield from (self._against_one_replica(case, measure, 0.9) for measure in (GOODPUT, HITS))
        for case, target in KNEES.items():
            yield self._against_best_capacity(case, target)

    def _against_best(self, case: Case, measure: Measure, target: float | None = None) -> Verdict:
        case = self._on_engine(case)
        rivals = [(self._mean(case, name, measure), name) for name in self._contenders(case, measure)]
        best, rival = max(rivals) if measure.higher_is_better else min(rivals)
        ours = self._mean(case, "auto", measure)
        return Verdict(str(case), measure.name, ours, best, rival, target, measure.higher_is_better)

    def _against_one_replica(self, case: Case, measure: Measure, target: float) -> Verdict:
        alone = self._on_engine(case)
        shared = replace(alone, trouble="4 replicas")
        ours = self._mean(shared, "auto", measure)
        return Verdict(str(shared), measure.name, ours, self._mean(alone, "auto", measure), "1 replica", target)

    def _against_best_capacity(self, knee: Case, target: float) -> Verdict:
        knee = self._on_engine(knee)
        best, rival = max((self._capacity(knee, name), name) for name in self._contenders(knee, GOOD_FRACTION))
        ours = self._capacity(knee, "auto")
        return Verdict(knee.workload.removesuffix(".jsonl"), "capacity", ours, best, rival, target)

    def _on_engine(self, case: Case) -> Case:
        scales = LOAD_SCALES[self._engine]
        return case.scaled(scales.get(case.workload, scales[None]))

    def _mean(self, case: Case, policy: str, measure: Measure, seeds: Sequence[int] = ()) -> float:
        return fmean(measure.value(self._score_of(case, policy, seed)) for seed in seeds or self._seeds)

    def _contenders(self, case: Case, measure: Measure) -> list[str]:
        # Agents' results differ too much between seeds to rank baselines by one.
        seeds = self._seeds if case.workload == AGENTS else self._seeds[:1]
        ranked = sorted(
            case.baselines(), key=lambda name: self._mean(case, name, measure, seeds), reverse=measure.higher_is_better
        )
        return ranked[:CONTENDERS]

    def _capacity(self, case: Case, policy: str) -> float:
        """Steps the load up from one that passes, or down from one that fails, until that changes."""
        good = {case.load: self._mean(case, policy, GOOD_FRACTION)}
        rising = good[case.load] >= CAPACITY_GOOD_FRACTION
        while (good[case.load] >= CAPACITY_GOOD_FRACTION) == rising:
            case = case.scaled(CAPACITY_STEP if rising else 1 / CAPACITY_STEP)
            if case.load in good:
                break
            good[case.load] = self._mean(case, policy, GOOD_FRACTION)
        return capacity(good) or 0


def main(
    traces: Path,
    *,
    goal: Annotated[tuple[Goal, ...], SEVERAL] = (),
    seed: Annotated[tuple[int, ...], SEVERAL] = SEEDS,
    engine: tuple[str, ...] = tuple(LOAD_SCALES),
    save_baselines: Path | None = None,
) -> None:
    """Print Auto's simulated figures beside its targets, as Markdown.

    Parameters
    ----------
    traces
        A folder with agent_sessions.jsonl, conversation.jsonl and document_qa.jsonl.
    goal
        Check these goals, on 8b-h100, in place of the whole table. If one is missed, the exit status is 3.
    seed
        Figures are the mean over these. The first also draws the random fleets.
    engine
        Only this engine profile.
    save_baselines
        A folder that keeps the baselines' results. Empty it when they, the traces or the simulator change.
    """
    if unknown := set(engine) - LOAD_SCALES.keys():
        raise ConfigError(f"--engine {min(unknown)}: use one of {', '.join(LOAD_SCALES)}.")
    if goal and DEFAULT_ENGINE not in engine:
        raise ConfigError(f"The goals are set for {DEFAULT_ENGINE}. Leave out --engine.")
    for name in TRACES:  # Whatever is wrong with one shows before anything runs.
        open_source(str(traces / name))
    saved = Saved(save_baselines)
    if not goal:
        for name in engine:
            _print(f"Simulated on {name}", seed, _table(Simulations(traces, name, saved), seed))
        return
    simulations = Simulations(traces, DEFAULT_ENGINE, saved)
    with worker_pool() as workers:
        missed = [_print(f"{name}, simulated", seed, _check(name, simulations, workers, seed)) for name in goal]
    if any(missed):
        sys.exit(MISSED_THRESHOLD)


def _table(simulations: Simulations, seeds: Sequence[int]) -> Iterator[Verdict]:
    return Study(simulations.engine, lambda case, policy, seed: simulations.run(case, policy, seed).score, seeds).rows()


def _check(goal: Goal, simulations: Simulations, workers: Executor, seeds: Sequence[int]) -> Iterator[Verdict]:
    if goal == "never-worse":
        workloads = [*WORKLOADS, *(str(simulations.traces / name) for name in TRACES)]
        fleets = [Fleet.draw(seeds[0], number, workloads) for number in range(SWEPT_FLEETS)]
        auto, *rivals = (Contender(name, Scenario(), STRATEGIES[name]) for name in ("auto", *RIVALS))
        return goals.never_worse(list(Sweep(auto, rivals, len(seeds), simulations.saved).run(workers, fleets)))
    checks = {
        "no-collapse": goals.no_collapse,
        "no-collapse-with-retries": goals.no_collapse_with_retries,
        "priority": goals.priority,
        "objectives": goals.objectives,
        "released-gains": goals.released_gains,
    }
    return checks[goal](partial(simulations.rows, workers, seeds))


def _print(title: str, seeds: Sequence[int], verdicts: Iterator[Verdict]) -> bool:
    """True if a target was missed."""
    print(f"\n{title}, the mean of {len(seeds)} seeds\n\n{HEADING}")
    missed = False
    for verdict in verdicts:
        print(verdict, flush=True)
        missed |= verdict.missed
    return missed


if __name__ == "__main__":
    run_module("loadtest.targets", main)
