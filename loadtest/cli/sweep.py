"""`epp simulate sweep`: where a policy falls behind the best of the others, over random fleets."""

from pathlib import Path
from typing import Annotated

import msgspec
from rich.console import Console
from rich.progress import track

from epp.common.errors import ConfigError
from epp.common.logs import printable
from loadtest.arguments import ABOVE_ZERO, FROM_ZERO, SEVERAL
from loadtest.cli.simulate import entrants_of
from loadtest.engine.profile_files import DEFAULT_ENGINE, read_profile
from loadtest.harness.processes import worker_pool
from loadtest.report.output import check_writable, write_file
from loadtest.report.table import print_table
from loadtest.simulation.scenario import Scenario
from loadtest.studies.fleets import MAX_RUN_REQUESTS, WORKLOADS, Fleet
from loadtest.studies.saved import Saved
from loadtest.studies.sweep import CLOSE, FIGURES, RIVALS, Contender, Result, Sweep, worst_ratios

_FLEET_HEADINGS = ["Fleet", "Endpoints", "Cache", "Slower", "x knee", "Load"]


def sweep(
    *,
    policy: str = "auto",
    against: Annotated[tuple[str, ...], SEVERAL] = RIVALS,
    fleets: Annotated[int, ABOVE_ZERO] = 200,
    only: Annotated[tuple[int, ...], FROM_ZERO, SEVERAL] = (),
    seed: int = 1,
    repeats: Annotated[int, ABOVE_ZERO] = 1,
    workloads: Annotated[tuple[str, ...], SEVERAL] = WORKLOADS,
    max_requests: Annotated[int, ABOVE_ZERO] = MAX_RUN_REQUESTS,
    engine: str = DEFAULT_ENGINE,
    pool: str | None = None,
    save_baselines: Path | None = None,
    json: Path | None = None,
) -> None:
    """Find the fleets on which a policy falls behind the best of the others.

    Parameters
    ----------
    policy
        The policy or configuration file to judge.
    against
        Its rivals, or all.
    fleets
        How many fleets to draw.
    only
        Run just the fleets with these numbers, and print every policy's figures.
    seed
        Another seed draws other fleets.
    repeats
        Average each figure over this many seeds of a fleet's traffic.
    workloads
        Those that the fleets take in turn. Paths of traces and mixes work too.
    max_requests
        About how many requests one run may have. More lets fast fleets be larger, and takes longer.
    engine
        The engine that is slowed down and given other caches.
    pool
        The pool to take from a configuration file that has several.
    save_baselines
        A folder that keeps the rivals' results. Empty it when they, the workloads or the simulator change.
    json
        Write every figure to this file.
    """
    scenario = Scenario(profile=read_profile(engine))
    judged, *others = _contenders([policy], scenario, pool)
    rivals = [rival for rival in _contenders(list(against), scenario, pool) if rival.name != judged.name]
    if others or not rivals:
        raise ConfigError("--policy names one policy, and --against at least one other.")
    if json:
        check_writable(json)
    drawn = [Fleet.draw(seed, number, workloads, max_requests) for number in only or range(fleets)]
    console = Console(stderr=True)
    results = []
    try:
        with worker_pool() as workers:
            running = Sweep(judged, rivals, repeats, Saved(save_baselines)).run(workers, drawn)
            for result in track(running, "Simulating", len(drawn), console=console, disable=not console.is_terminal):
                results.append(result)
    finally:  # After Ctrl-C, the fleets that are done are still reported.
        if results:
            names = ", ".join(rival.name for rival in rivals)
            print(printable(f"Simulated: {policy} against the best of {names}."))
            print(f"Seed {seed}, {len(results)} of {len(drawn)} fleets.\n")
            (_print_all if only else _print_gaps)(results)
            print(_summary(results))
            if json:
                write_file(json, msgspec.json.encode({"version": 1, "fleets": results}) + b"\n")


def _contenders(names: list[str], scenario: Scenario, pool: str | None) -> list[Contender]:
    return [
        Contender(name, entrant.scenario, strategy)
        for entrant in entrants_of(names, scenario, pool)
        for name, strategy in entrant.variants.items()
    ]


def _fleet_cells(result: Result) -> list[str]:
    fleet = result.fleet
    numbers = fleet.endpoints, fleet.kv_cache_tokens, fleet.slowdown, fleet.times_knee, result.load
    return [fleet.workload_label, str(fleet.number), *(f"{number:.7g}" for number in numbers)]


def _print_gaps(results: list[Result]) -> None:
    behind = [(gap, result) for result in results for gap in result.gaps() if gap.ratio < CLOSE]
    rows = [
        [
            *_fleet_cells(result),
            FIGURES[gap.figure],
            f"{gap.ours:.3g}",
            f"{gap.best:.3g}",
            gap.rival,
            f"{gap.ratio:.3f}",
        ]
        for gap, result in sorted(behind, key=lambda pair: pair[0].ratio)
    ]
    if rows:
        print_table([*_FLEET_HEADINGS, "Figure", "Ours /s", "Best /s", "Which", "Ratio"], rows)


def _print_all(results: list[Result]) -> None:
    rows = [
        [*_fleet_cells(result), name, *(f"{result.mean(name, figure):.3g}" for figure in FIGURES)]
        for result in results
        for name in result.scores
    ]
    print_table([*_FLEET_HEADINGS, "Policy", "Goodput /s", "Finished /s"], rows)


def _summary(results: list[Result]) -> str:
    ratios = worst_ratios(results)
    close = sum(ratio >= CLOSE for ratio in ratios)
    sentences = [f"Within 5% on goodput and requests finished in {close} of {len(ratios)} fleets."]
    if ratios:
        sentences.append(f"The worst ratio is {min(ratios):.3f}.")
    if thin := len(FIGURES) * len(results) - sum(1 for result in results for _ in result.gaps()):
        sentences.append(f"Figures with too few requests to compare: {thin}.")
    return " ".join(sentences)
