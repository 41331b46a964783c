"""`epp simulate`: policies and configuration files side by side, on a virtual clock."""

import re
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from cyclopts import App, Parameter
from msgspec import structs
from rich.console import Console

from epp.common.errors import ConfigError
from epp.config.documents import read_document, read_file
from epp.config.loading import Given, current, load_config
from epp.config.model import SOURCE_KEYS, PoolConfig, listed_endpoints
from epp.config.policies import find_policy, installed_policies
from loadtest.arguments import ABOVE_ZERO, SEVERAL
from loadtest.engine.profile_files import DEFAULT_ENGINE, read_profile
from loadtest.harness.processes import worker_pool
from loadtest.planning.agreement import replay_warnings
from loadtest.report.capacity import next_load
from loadtest.report.model import Run
from loadtest.report.output import Output
from loadtest.simulation import simulator
from loadtest.simulation.baselines import BASELINES, FLOW_CONTROL
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Change, Scenario
from loadtest.workloads.traffic import Traffic
from routing.config.schema import Duration

_NAMED = {"auto": Strategy(), **BASELINES}
_SEARCH_ROUNDS = 8
_SEARCH_PRECISION = 0.1


@Parameter(name="*", group="Fleet")
@dataclass(frozen=True, kw_only=True)
class Fleet:
    endpoints: Annotated[int | None, ABOVE_ZERO] = None
    """How many model servers. Default: 16 for a Mooncake trace, otherwise 4."""
    engine: str = DEFAULT_ENGINE
    """8b-h100, 70b-4xa100, or a YAML file of your own constants."""
    slow: tuple[str, ...] = ()
    """Slow an endpoint down: 0@60x3 makes the first one three times slower from 60 s."""
    kill: tuple[str, ...] = ()
    """Kill an endpoint: 1@2m kills the second one at two minutes."""
    add: tuple[str, ...] = ()
    """Add an endpoint at this time."""
    replicas: Annotated[int, ABOVE_ZERO] = 1
    """How many pickers share the traffic."""
    usage_in_streams: bool = False
    """Let routing see token counts in streamed replies."""
    kv_events: bool = False
    """Engines publish KV events."""
    session_ids: bool = False
    """Let routing see a conversation id."""

    def scenario(self, default_endpoints: int) -> Scenario:
        endpoints = self.endpoints or default_endpoints
        changes = [_change("slow", text) for text in self.slow] + [_change("kill", text) for text in self.kill]
        added = [_change("add", text) for text in self.add]
        for change in changes:
            if change.endpoint >= (present := endpoints + sum(new.at_s < change.at_s for new in added)):
                raise ConfigError(f"--{change.action}: at {change.at_s:g} s the endpoints are 0 to {present - 1}.")
        return Scenario(
            endpoints,
            read_profile(self.engine),
            tuple(sorted(changes + added, key=attrgetter("at_s"))),
            usage_in_streams=self.usage_in_streams,
            kv_events=self.kv_events,
            session_ids=self.session_ids,
            replicas=self.replicas,
        )

    def describe(self, endpoints: int) -> str:
        changes = [f"{action} {text}" for action in ("slow", "kill", "add") for text in getattr(self, action)]
        replicas = [f"{self.replicas} pickers"] if self.replicas > 1 else []
        return ", ".join([f"{endpoints} x {self.engine}", *replicas, *changes])


@dataclass(frozen=True)
class Entrant:
    """A row of the report. Of several variants, the one with the best goodput stands for it."""

    name: str
    variants: dict[str, Strategy]
    scenario: Scenario


app = App(name="simulate")
app.command("loadtest.cli.sweep:sweep", name="sweep", help="Find the fleets on which a policy falls behind the others.")


@app.default
def simulate(
    *,
    policy: Annotated[tuple[str, ...], SEVERAL] = ("auto", "go-epp", "llm-d", "smg"),
    pool: str | None = None,
    find_capacity: bool = False,
    traffic: Traffic = Traffic(),  # noqa: B008
    fleet: Fleet = Fleet(),
    output: Output = Output(),  # noqa: B008
) -> None:
    """Compare policies on a virtual clock.

    Parameters
    ----------
    policy
        Configuration files, installed policies, or any of: auto, round-robin, least-request, go-epp, llm-d, lmetric,
        dynamo, smg, vllm-router, flow-control, all. Add -large-index to go-epp, llm-d, smg or vllm-router for a
        longer memory.
    pool
        The pool to take from a configuration file that has several.
    find_capacity
        Search for the highest load at which 90% of requests are good.
    """
    scenario = fleet.scenario(traffic.source.endpoints)
    entrants = entrants_of(policy, scenario, pool)
    setup = ", ".join([fleet.describe(scenario.endpoints), *traffic.describe()])
    with output.reporting(traffic.source, setup) as runs, worker_pool() as workers:
        runs += run_all(workers, traffic, [(entrant, load) for load in traffic.loads for entrant in entrants])
        runs[0].warnings += capture_warnings(traffic, entrants)
        for _ in range(_SEARCH_ROUNDS - 1 if find_capacity else 0):
            loads = [(entrant, _next_load(entrant.name, runs, traffic.source.unit == "users")) for entrant in entrants]
            runs += run_all(workers, traffic, [(entrant, load) for entrant, load in loads if load])


def entrants_of(policies: Sequence[str], scenario: Scenario, pool_name: str | None) -> list[Entrant]:
    names = [name for given in policies for name in ([*_NAMED, "flow-control"] if given == "all" else [given])]
    return [entrant_of(name, scenario, pool_name) for name in dict.fromkeys(names)]


def capture_warnings(traffic: Traffic, entrants: list[Entrant]) -> list[str]:
    setups = [(entrant.scenario, strategy) for entrant in entrants for strategy in entrant.variants.values()]
    return replay_warnings(traffic, setups)


def entrant_of(name: str, scenario: Scenario, pool_name: str | None = None) -> Entrant:
    if name == "flow-control":
        return Entrant(name, FLOW_CONTROL, scenario)
    if strategy := (_NAMED | FLOW_CONTROL).get(name):
        return Entrant(name, {name: strategy}, scenario)
    if name in installed_policies():
        return Entrant(name, {name: _strategy_for(name)}, scenario)
    if not Path(name).exists():
        names = ", ".join([*_NAMED, "flow-control", *installed_policies()])
        raise ConfigError(f"{name}: no such file or policy. The policies are: {names}.")
    pool = _read_pool(Path(name), pool_name)
    labels = [endpoint.labels for endpoint in listed_endpoints(pool.endpoints or ())]
    if (split := pool.traffic.split) and not any(labels):
        labels = [{split.label: side} for side in split.weights]
    strategy = Strategy(pool, scrape_interval_s=pool.metrics.interval)
    return Entrant(name, {name: strategy}, replace(scenario, labels=tuple(labels)))


def _strategy_for(algorithm: str) -> Strategy:
    try:
        return Strategy(policy=find_policy(algorithm))
    except ValueError as cause:
        raise ConfigError(f"--policy: {cause}.") from None


def run_once(traffic: Traffic, name: str, scenario: Scenario, strategy: Strategy, load: float, seed: int) -> Run:
    workload = traffic.build(load, seed)
    records = simulator.simulate(workload, scenario, strategy, seed)
    return Run.of(name, "simulated", load, seed, workload, records, scenario.profile)


def run_all(workers: Executor, traffic: Traffic, trials: list[tuple[Entrant, float]]) -> list[Run]:
    def start(entrant: Entrant, strategy: Strategy, load: float) -> list[Future[Run]]:
        once = partial(run_once, traffic, entrant.name, entrant.scenario, strategy, load)
        return [workers.submit(once, seed) for seed in traffic.seeds]

    started = [
        {variant: start(entrant, strategy, load) for variant, strategy in entrant.variants.items()}
        for entrant, load in trials
    ]
    runs = []
    with Console(stderr=True).status("") as status:
        for number, variants in enumerate(started, 1):
            status.update(f"Simulating {number} of {len(started)}")
            ended = {variant: [future.result() for future in futures] for variant, futures in variants.items()}
            _, best = max((fmean(run.score.goodput for run in ended[variant]), variant) for variant in ended)
            runs += [structs.replace(run, variant=best if len(ended) > 1 else None) for run in ended[best]]
    return runs


def _next_load(name: str, runs: list[Run], whole: bool) -> float | None:
    own = sorted((run for run in runs if run.name == name), key=attrgetter("load"))
    good = {load: fmean(run.score.good_fraction for run in same) for load, same in groupby(own, attrgetter("load"))}
    return next_load(good, _SEARCH_PRECISION, whole)


def _change(action: Literal["slow", "kill", "add"], text: str) -> Change:
    pattern, example = {
        "slow": (r"(?P<endpoint>\d+)@(?P<at>.+)x(?P<slowdown>[1-9]\d*(\.\d+)?)", "0@60x3"),
        "kill": (r"(?P<endpoint>\d+)@(?P<at>.+)", "1@60"),
        "add": (r"(?P<at>.+)", "60"),
    }[action]
    parts = match.groupdict() if (match := re.fullmatch(pattern, text)) else {}
    try:
        at_s = Duration.parse(parts.get("at"))
    except ValueError:
        raise ConfigError(f"--{action} {text}: write it like {example}.") from None
    return Change(float(at_s), action, int(parts.get("endpoint", 0)), float(parts.get("slowdown", 1)))


def _read_pool(path: Path, name: str | None) -> PoolConfig:
    data = read_document(read_file(path), str(path)).data
    written = data.get("pools") if isinstance(data, dict) else None
    has_endpoints = isinstance(written, list) and all(
        isinstance(p, dict) and p.keys() & SOURCE_KEYS.values() for p in written
    )
    pools = current(load_config(path, Given() if has_endpoints else Given(pool_name="simulated"))).pools
    chosen = [pool for pool in pools if len(pools) == 1 or pool.name == name]
    if not chosen:
        raise ConfigError(f"{path}: choose a pool with --pool: {', '.join(pool.name for pool in pools)}.")
    if chosen[0].rollout:
        raise ConfigError(f"{path}: a `rollout` cannot be simulated. Write one of its steps as `traffic.split`.")
    return chosen[0]
