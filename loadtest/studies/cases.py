"""The fixed cases on which `Auto` is held to its targets, and their simulation."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from loadtest.engine.model import PROFILES
from loadtest.report.model import Row, Run
from loadtest.simulation.baselines import BASELINES, FLOW_CONTROL
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Change, Scenario
from loadtest.simulation.simulator import simulate
from loadtest.studies.saved import Saved
from loadtest.workloads.model import MAX_PAUSE_S
from loadtest.workloads.traffic import Traffic

SEEDS = (1, 2, 3)
AGENTS = "agent_sessions.jsonl"
CONVERSATION = "conversation.jsonl"
DOCUMENTS = "document_qa.jsonl"
TRACES = AGENTS, CONVERSATION, DOCUMENTS
STRATEGIES = {
    "auto": Strategy(),
    **BASELINES,
    **FLOW_CONTROL,
}
_IMPATIENT_S = 60


@dataclass(frozen=True)
class Case:
    workload: str
    load: float
    trouble: Literal["", "mixed speeds", "one dies", "4 replicas", "clients give up at 60 s"] = ""
    overloaded: bool = False
    max_pause_s: float = MAX_PAUSE_S
    endpoints: int | None = None  # None, here and in the next: the workload's own.
    seconds: float | None = None

    def scaled(self, factor: float) -> "Case":
        return replace(self, load=round(self.load * factor, 0 if self.workload == AGENTS else 3))

    def baselines(self) -> list[str]:
        """Flow control enters only past the knee. With room to spare, at its best cap it is just the blend."""
        caps = (3, 5, 8) if self.workload == AGENTS else (8, 12, 20)
        return [*BASELINES, *(f"flow-control-{cap}" for cap in caps if self.overloaded)]

    def __str__(self) -> str:
        pauses = "long pauses" if self.max_pause_s > MAX_PAUSE_S else ""
        return " ".join(filter(None, [self.workload.removesuffix(".jsonl"), f"{self.load:g}", pauses, self.trouble]))


@dataclass(frozen=True)
class Simulations:
    traces: Path
    engine: str
    saved: Saved = Saved()  # For baselines. `Auto` is always simulated afresh.

    def run(self, case: Case, policy: str, seed: int) -> Run:
        if policy == "auto":
            return self._simulate(case, policy, seed)
        key = f"{self.engine} {case} {case.endpoints} {case.seconds} {policy} {seed}"
        return self.saved.get(key, Run, lambda: self._simulate(case, policy, seed))

    def rows(self, workers: Executor, seeds: Sequence[int], case: Case, policies: Sequence[str]) -> list[Row]:
        """A row for each policy, in order."""
        started = {name: [workers.submit(self.run, case, name, seed) for seed in seeds] for name in policies}
        return [Row(name, case.load, [future.result() for future in futures]) for name, futures in started.items()]

    def _simulate(self, case: Case, policy: str, seed: int) -> Run:
        traffic = Traffic(
            workload=str(self.traces / case.workload) if case.workload in TRACES else case.workload,
            duration=case.seconds,
            max_pause=case.max_pause_s,
        )
        if case.trouble == "clients give up at 60 s":
            traffic = replace(traffic, sdk_timeout=_IMPATIENT_S)
        workload = traffic.build(case.load, seed)
        endpoints = case.endpoints or traffic.source.endpoints
        changes = {
            "mixed speeds": tuple(Change(0, "slow", number) for number in range(endpoints // 2)),
            "one dies": (Change(workload.until_s / 2, "kill"),),
        }
        profile = PROFILES[self.engine]
        replicas = 4 if case.trouble == "4 replicas" else 1
        scenario = Scenario(endpoints, profile, changes.get(case.trouble, ()), replicas=replicas)
        records = simulate(workload, scenario, STRATEGIES[policy], seed)
        return Run.of(policy, "simulated", case.load, seed, workload, records, profile)
