"""`python -m loadtest.targets TRACES`: Auto beside the best baseline on each measure, in the simulator.

Every baseline runs on the first seed, and the two best on each measure run on the others too. For agents, all do.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Literal

import msgspec

from epp.common.errors import ConfigError
from epp.common.files import replace_file
from loadtest.arguments import run_module
from loadtest.engine.model import PROFILES
from loadtest.report.capacity import CAPACITY_GOOD_FRACTION, capacity
from loadtest.report.scoring import Score, score
from loadtest.simulation.baselines import BASELINES, FLOW_CONTROL
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Change, Scenario
from loadtest.simulation.simulator import simulate
from loadtest.workloads.model import Source, Workload
from loadtest.workloads.synthetic import BUILT_IN
from loadtest.workloads.traffic import Traffic
from routing.config.pool import PoolSettings, Queue
from routing.config.schema import Duration

SEEDS = (1, 2, 3)
TRACES = AGENTS, CONVERSATION, DOCUMENTS = "agent_sessions.jsonl", "conversation.jsonl", "document_qa.jsonl"
# Where the baselines' knee lies, against the 8B profile's. None stands for the other workloads.
LOAD_SCALES: dict[str, dict[str | None, float]] = {
    "8b-h100": {None: 1.0},
    "70b-4xa100": {AGENTS: 0.75, CONVERSATION: 0.143, None: 0.125},
}
CAPACITY_STEP = 1.1
CONTENDERS = 2  # On each measure.
STRATEGIES = {
    "auto": Strategy(),
    "auto-300": Strategy(PoolSettings("simulated", queue=Queue(max_wait=Duration(300)))),
    **BASELINES,
    **FLOW_CONTROL,
}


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
WORST_TURNS = Measure("worst tenth's turns", lambda s: s.worst_tenth_turns)
# The scored window ends with the first user to finish, so it is shorter under a faster policy.
WORST_RATE = Measure("worst tenth's turns/h", lambda s: 3600 * (s.worst_tenth_turns or 0) / (s.until_s - s.from_s))
MEAN_TTFT = Measure("mean TTFT", lambda s: s.mean_ttft_s, higher_is_better=False)
P99_TTFT = Measure("p99 TTFT", lambda s: s.p99_ttft_s, higher_is_better=False)
LATENCY = Measure("mean latency", lambda s: s.mean_latency_s, higher_is_better=False)


@dataclass(frozen=True)
class Case:
    workload: str
    load: float
    trouble: Literal["", "mixed speeds", "one dies", "4 replicas"] = ""
    overloaded: bool = False

    def scaled(self, factor: float) -> "Case":
        return replace(self, load=round(self.load * factor, 0 if self.workload == AGENTS else 3))

    def on(self, engine: str) -> "Case":
        scales = LOAD_SCALES[engine]
        return self.scaled(scales.get(self.workload, scales[None]))

    def __str__(self) -> str:
        return " ".join(filter(None, [self.workload.removesuffix(".jsonl"), f"{self.load:g}", self.trouble]))


CROWD = Case(AGENTS, 48, overloaded=True)
REPLICATED = [Case(AGENTS, 32, overloaded=True), Case(CONVERSATION, 8, overloaded=True)]
OVERLOADED = [REPLICATED[0], CROWD, REPLICATED[1], Case(DOCUMENTS, 10, overloaded=True)]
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


class Simulations:
    """Scores a policy on a case. With a `saved` folder, a baseline's score is kept there for later runs."""

    def __init__(self, traces: Path, engine: str, saved: Path | None) -> None:
        self._sources = BUILT_IN | {name: Traffic(workload=str(traces / name)).source for name in TRACES}
        self._engine, self._saved = engine, saved

    def score(self, case: Case, policy: str, seed: int) -> Score:
        if self._saved is None or policy.startswith("auto"):
            return self._simulate(case, policy, seed)
        file = self._saved / f"{self._engine} {case} {policy} {seed}.json"
        if not file.exists():
            replace_file(file, msgspec.json.encode(self._simulate(case, policy, seed)))
        return msgspec.json.decode(file.read_bytes(), type=Score)

    def _simulate(self, case: Case, policy: str, seed: int) -> Score:
        source, profile = self._sources[case.workload], PROFILES[self._engine]
        workload = _workload(source, case.load, seed)
        changes = {
            "mixed speeds": tuple(Change(0, "slow", number) for number in range(source.endpoints // 2)),
            "one dies": (Change(workload.until_s / 2, "kill"),),
        }
        replicas = 4 if case.trouble == "4 replicas" else 1
        scenario = Scenario(source.endpoints, profile, changes.get(case.trouble, ()), replicas=replicas)
        return score(workload, simulate(workload, scenario, STRATEGIES[policy], seed), profile.cold_prefill_s)


@lru_cache(len(SEEDS))
def _workload(source: Source, load: float, seed: int) -> Workload:
    return source.workload(load, seed)


class Study:
    """The rows of the table. Each target is a ratio of Auto's figure to the best baseline's."""

    def __init__(self, engine: str, score_of: Callable[[Case, str, int], Score]) -> None:
        self._engine, self._score_of = engine, cache(score_of)

    def rows(self) -> Iterator[str]:
        for case in OVERLOADED:
            yield self._against_best(case, GOODPUT, 2)
            yield self._against_best(case, P99_TTFT)
        for policy, target in ("auto", 1.5), ("auto-300", 2):
            yield self._against_best(CROWD, FINISHED, target, policy)
            yield self._against_best(CROWD, WORST_TURNS, 0.8, policy)
            yield self._against_best(CROWD, WORST_RATE, 0.8, policy)
        for case in WITH_ROOM:
            yield self._against_best(case, GOODPUT, 0.95)
            yield from (self._against_best(case, measure, 1.05) for measure in (MEAN_TTFT, P99_TTFT, LATENCY))
        for case in REPLICATED:
            yield from (self._against_one_replica(case, measure, 0.9) for measure in (GOODPUT, HITS))
        for case, target in KNEES.items():
            yield self._against_best_capacity(case, target)

    def _against_best(self, case: Case, measure: Measure, target: float | None = None, policy: str = "auto") -> str:
        case = case.on(self._engine)
        rivals = [(self._mean(case, name, measure), name) for name in self._contenders(case, measure)]
        best, rival = max(rivals) if measure.higher_is_better else min(rivals)
        label = measure.name if policy == "auto" else f"{measure.name}, maxWait 300"
        return _row(str(case), label, self._mean(case, policy, measure), best, rival, target, measure.higher_is_better)

    def _against_one_replica(self, case: Case, measure: Measure, target: float) -> str:
        alone = case.on(self._engine)
        shared = replace(alone, trouble="4 replicas")
        ours, best = self._mean(shared, "auto", measure), self._mean(alone, "auto", measure)
        return _row(str(shared), measure.name, ours, best, "1 replica", target)

    def _against_best_capacity(self, knee: Case, target: float) -> str:
        knee = knee.on(self._engine)
        best, rival = max((self._capacity(knee, name), name) for name in self._contenders(knee, GOOD_FRACTION))
        return _row(knee.workload.removesuffix(".jsonl"), "capacity", self._capacity(knee, "auto"), best, rival, target)

    def _mean(self, case: Case, policy: str, measure: Measure, seeds: tuple[int, ...] = SEEDS) -> float:
        return fmean(measure.value(self._score_of(case, policy, seed)) for seed in seeds)

    def _contenders(self, case: Case, measure: Measure) -> list[str]:
        # With room to spare, flow control at its best cap is the blend that it stands before.
        caps = ((3, 5, 8) if case.workload == AGENTS else (8, 12, 20)) if case.overloaded else ()
        names = [*BASELINES, *(f"flow-control-{cap}" for cap in caps)]
        seeds = (
            SEEDS if case.workload == AGENTS else SEEDS[:1]
        )  # Agents' seeds differ too much for one to speak for all.
        names.sort(key=lambda name: self._mean(case, name, measure, seeds), reverse=measure.higher_is_better)
        return names[:CONTENDERS]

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


def _row(
    case: str, measure: str, ours: float, best: float, rival: str, target: float | None, at_least: bool = True
) -> str:
    ratio = ours / best if best else ours * math.inf  # Nothing against nothing is NaN, which meets no target.
    verdict = ""
    if target:
        holds = ratio >= target if at_least else ratio <= target
        verdict = f"{'≥' if at_least else '≤'} {target:g} {'holds' if holds else 'MISSED'}"
    return f"| {case} | {measure} | {ours:.3g} | {best:.3g} | {rival} | {ratio:.2f} | {verdict} |"


def main(traces: Path, *, engine: tuple[str, ...] = tuple(LOAD_SCALES), save_baselines: Path | None = None) -> None:
    """Print Auto's simulated figures beside its targets, as Markdown.

    Parameters
    ----------
    traces
        A folder with agent_sessions.jsonl, conversation.jsonl and document_qa.jsonl.
    engine
        Only this engine profile.
    save_baselines
        A folder that keeps the baselines' results. Empty it when they, the traces or the simulator change.
    """
    if unknown := set(engine) - LOAD_SCALES.keys():
        raise ConfigError(f"--engine {min(unknown)}: use one of {', '.join(LOAD_SCALES)}.")
    if save_baselines:
        try:
            save_baselines.mkdir(parents=True, exist_ok=True)
        except OSError as cause:
            raise ConfigError(f"{save_baselines}: {cause.strerror}.") from None
    for name in engine:
        study = Study(name, Simulations(traces, name, save_baselines).score)
        print(f"\nSimulated on {name}, the mean of {len(SEEDS)} seeds\n")
        print("| Case | Measure | Auto | Best other | Which | Ratio | Target |\n" + "| --- " * 7 + "|")
        for row in study.rows():
            print(row, flush=True)


if __name__ == "__main__":
    run_module("loadtest.targets", main)
