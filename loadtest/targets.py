"""`python -m loadtest.targets TRACES`: Auto beside the best baseline on each measure, in the simulator.

Every baseline runs on the first seed. Those that come near the best on some measure run on the others too.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from statistics import fmean

import msgspec
from cyclopts import App

from epp.documents import ConfigError
from loadtest.baselines import BASELINES, FLOW_CONTROL
from loadtest.engine import PROFILES
from loadtest.scoring import CAPACITY_GOOD_FRACTION, Score, capacity, score
from loadtest.simulator import Change, Scenario, Strategy, simulate
from loadtest.traces import open_source
from loadtest.workloads import BUILT_IN, Source, Workload
from routing.schema import Duration
from routing.settings import PoolSettings, Queue

SEEDS = (1, 2, 3)
AGENTS, CONVERSATION, DOCUMENTS = "agent_sessions.jsonl", "conversation.jsonl", "document_qa.jsonl"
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
    trouble: str = ""
    overloaded: bool = False

    def __str__(self) -> str:
        return " ".join(filter(None, [self.workload.removesuffix(".jsonl"), f"{self.load:g}", self.trouble]))


OVERLOADED = [
    Case(workload, load, overloaded=True)
    for workload, load in [(AGENTS, 32), (AGENTS, 48), (CONVERSATION, 8), (DOCUMENTS, 10)]
]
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
    def __init__(self, traces: Path, engine: str, saved: Path | None) -> None:
        self._traces, self._engine, self._saved = traces, engine, saved

    def rows(self) -> Iterator[str]:
        for case in map(self.moved, OVERLOADED):
            yield self._row(case, GOODPUT, 2)
            yield self._row(case, P99_TTFT)
        crowd = self.moved(OVERLOADED[1])
        for policy, times in ("auto", 1.5), ("auto-300", 2):
            yield self._row(crowd, FINISHED, times, policy)
            yield self._row(crowd, WORST_TURNS, 0.8, policy)
            yield self._row(crowd, WORST_RATE, 0.8, policy)
        for case in map(self.moved, WITH_ROOM):
            yield self._row(case, GOODPUT, 0.95)
            yield from (self._row(case, measure, 1.05) for measure in (MEAN_TTFT, P99_TTFT, LATENCY))
        for case in map(self.moved, OVERLOADED[::2]):
            shared = replace(case, trouble="4 replicas")
            for measure in GOODPUT, HITS:
                figures = (self.mean(shared, "auto", measure), self.mean(case, "auto", measure))
                yield _line(shared, measure.name, *figures, "1 replica", 0.9)
        for knee, times in KNEES.items():
            case = self.moved(knee)
            best, name = max((self._capacity(case, name), name) for name in self._contenders(case, GOOD_FRACTION))
            yield _line(
                case.workload.removesuffix(".jsonl"), "capacity", self._capacity(case, "auto"), best, name, times
            )

    def moved(self, case: Case) -> Case:
        scales = LOAD_SCALES[self._engine]
        return self._scaled(case, scales.get(case.workload, scales[None]))

    def mean(self, case: Case, policy: str, measure: Measure, seeds: tuple[int, ...] = SEEDS) -> float:
        return fmean(measure.of(self._score(case, policy, seed)) or 0 for seed in seeds)

    def _row(self, case: Case, measure: Measure, times: float | None = None, policy: str = "auto") -> str:
        rivals = [(self.mean(case, name, measure), name) for name in self._contenders(case, measure)]
        best, name = max(rivals) if measure.higher_is_better else min(rivals)
        label = measure.name if policy == "auto" else f"{measure.name}, maxWait 300"
        return _line(case, label, self.mean(case, policy, measure), best, name, times, measure.higher_is_better)

    def _contenders(self, case: Case, measure: Measure) -> list[str]:
        # With room to spare, flow control at its best cap is the blend that it stands before.
        caps = ((3, 5, 8) if case.workload == AGENTS else (8, 12, 20)) if case.overloaded else ()
        names = [*BASELINES, *(f"flow-control-{cap}" for cap in caps)]
        if case.workload == AGENTS:  # Its seeds differ too much for one to speak for the rest.
            return names if measure is not GOOD_FRACTION else self._leaders(case, names, measure, SEEDS)
        return self._leaders(case, names, measure, SEEDS[:1])

    def _leaders(self, case: Case, names: list[str], measure: Measure, seeds: tuple[int, ...]) -> list[str]:
        ranked = sorted(names, key=lambda name: self.mean(case, name, measure, seeds), reverse=measure.higher_is_better)
        return ranked[:CONTENDERS]

    def _capacity(self, case: Case, policy: str) -> float:
        good = {case.load: self.mean(case, policy, GOOD_FRACTION)}
        rising = good[case.load] >= CAPACITY_GOOD_FRACTION
        while (good[case.load] >= CAPACITY_GOOD_FRACTION) == rising:
            case = self._scaled(case, CAPACITY_STEP if rising else 1 / CAPACITY_STEP)
            if case.load in good:
                break
            good[case.load] = self.mean(case, policy, GOOD_FRACTION)
        return capacity(good) or 0

    @staticmethod
    def _scaled(case: Case, factor: float) -> Case:
        return replace(case, load=round(case.load * factor, 0 if case.workload == AGENTS else 3))

    @cache  # noqa: B019
    def _score(self, case: Case, policy: str, seed: int) -> Score:
        keeps = self._saved and not policy.startswith("auto")
        file = self._saved / f"{self._engine} {case} {policy} {seed}.json" if self._saved and keeps else None
        if file and file.exists():
            return msgspec.json.decode(file.read_bytes(), type=Score)
        source = _source(case.workload if case.workload in BUILT_IN else str(self._traces / case.workload))
        workload, profile = _workload(source, case.load, seed), PROFILES[self._engine]
        changes = {
            "mixed speeds": tuple(Change(0, "slow", number) for number in range(source.endpoints // 2)),
            "one dies": (Change(workload.until_s / 2, "kill"),),
        }
        replicas = 4 if case.trouble == "4 replicas" else 1
        scenario = Scenario(source.endpoints, profile, changes.get(case.trouble, ()), replicas=replicas)
        result = score(workload, simulate(workload, scenario, STRATEGIES[policy], seed), profile.cold_prefill_s)
        if file:
            file.write_bytes(msgspec.json.encode(result))
        return result


_source = cache(open_source)


@lru_cache(len(SEEDS))
def _workload(source: Source, load: float, seed: int) -> Workload:
    return source.workload(load, seed)


def _line(
    case: object, measure: str, ours: float, best: float, rival: str, times: float | None, at_least: bool = True
) -> str:
    ratio = ours / best if best else float("inf")
    target = ""
    if times:
        holds = ratio >= times if at_least else ratio <= times
        target = f"{'≥' if at_least else '≤'} {times:g} {'holds' if holds else 'MISSED'}"
    return f"| {case} | {measure} | {ours:.3g} | {best:.3g} | {rival} | {ratio:.2f} | {target} |"


def main(traces: Path, *, engine: tuple[str, ...] = tuple(LOAD_SCALES), save_baselines: Path | None = None) -> None:
    """Print Auto's simulated figures beside its targets, as Markdown.

    Parameters
    ----------
    traces
        A folder with agent_sessions.jsonl, conversation.jsonl and document_qa.jsonl.
    engine
        Only this engine profile.
    save_baselines
        A folder that keeps the baselines' results for the next run. Empty it when they or the simulator change.
    """
    if unknown := set(engine) - LOAD_SCALES.keys():
        raise ConfigError(f"--engine {min(unknown)}: use one of {', '.join(LOAD_SCALES)}.")
    for name in AGENTS, CONVERSATION, DOCUMENTS:
        _source(str(traces / name))
    if save_baselines:
        save_baselines.mkdir(parents=True, exist_ok=True)
    for name in engine:
        print(f"\nSimulated on {name}, the mean of {len(SEEDS)} seeds\n")
        print("| Case | Measure | Auto | Best other | Which | Ratio | Target |\n" + "| --- " * 7 + "|")
        for row in Study(traces, name, save_baselines).rows():
            print(row, flush=True)


if __name__ == "__main__":
    try:
        App(default_command=main)()
    except (ConfigError, OSError) as error:
        sys.exit(str(error))
