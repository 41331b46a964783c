"""`epp plan`: the fewest endpoints that meet an objective, under each policy."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from epp.common.errors import ConfigError
from loadtest.arguments import ABOVE_ZERO, SEVERAL, require_extra
from loadtest.cli.simulate import Entrant, capture_warnings, entrants_of, run_all
from loadtest.engine.profile_files import DEFAULT_ENGINE, read_profile
from loadtest.harness.processes import worker_pool
from loadtest.planning.chart import print_plan
from loadtest.planning.search import FleetPlan, Sizing, Trial
from loadtest.report.output import MISSED_THRESHOLD, Threshold, check_writable, write_file
from loadtest.simulation.scenario import Scenario
from loadtest.workloads.traffic import Traffic

_IMAGE_SUFFIXES = (".svg", ".png", ".pdf")


@Parameter(name="*", group="Traffic")
@dataclass(frozen=True, kw_only=True)
class PlannedTraffic(Traffic):
    load: Annotated[tuple[float, ...], ABOVE_ZERO] = ()
    """Users, requests a second, or a multiple of a trace's speed or of a mix."""
    seed: Annotated[tuple[int, ...], SEVERAL] = (1, 2, 3)
    """The objective is judged by their mean."""


def plan(
    *,
    require: tuple[str, ...] = ("good_fraction>=90%",),
    engine: str = DEFAULT_ENGINE,
    policy: Annotated[tuple[str, ...], SEVERAL] = ("auto", "go-epp", "least-request"),
    pool: str | None = None,
    max_endpoints: Annotated[int, ABOVE_ZERO] = 128,
    plot: Path | None = None,
    json: Path | None = None,
    traffic: PlannedTraffic = PlannedTraffic(),
) -> None:
    """Find the fewest endpoints that meet an objective.

    Parameters
    ----------
    require
        The objective, such as 'p99_ttft_s<2'. Repeat it to ask for several. If no fleet meets it, the exit status is 3.
    engine
        A file from `epp calibrate`, 8b-h100 or 70b-4xa100.
    policy
        Configuration files, or the names that `epp simulate` takes.
    pool
        The pool to take from a configuration file that has several.
    max_endpoints
        The largest fleet to try.
    plot
        Draw the plan in this SVG, PNG or PDF file.
    json
        Write every figure to this file.
    """
    objective = [Threshold.parse(written) for written in require]
    entrants = entrants_of(policy, Scenario(profile=read_profile(engine)), pool)
    _check_outputs(plot, json)
    if len(traffic.loads) > 1:
        raise ConfigError("a plan is for one --load.")
    found = FleetPlan(
        workload=", ".join([traffic.source.name, *traffic.describe()]),
        load=traffic.loads[0],
        load_unit=traffic.source.unit,
        engine=engine,
        objective=objective,
        warnings=capture_warnings(traffic, entrants),
        policies=_search(traffic, entrants, objective, max_endpoints),
    )
    print_plan(found)
    if json:
        write_file(json, msgspec.json.encode(found) + b"\n")
    if plot:
        from loadtest.planning.plot import render_plot

        write_file(plot, render_plot(found, plot.suffix[1:].lower()))
    if not any(sizing.endpoints for sizing in found.policies):
        sys.exit(MISSED_THRESHOLD)


def _check_outputs(plot: Path | None, json: Path | None) -> None:
    if plot:
        require_extra("matplotlib", "--plot")
        if plot.suffix.lower() not in _IMAGE_SUFFIXES:
            raise ConfigError(f"--plot {plot}: end its name with one of: {', '.join(_IMAGE_SUFFIXES)}.")
    for path in filter(None, (plot, json)):
        check_writable(path)


def _search(traffic: Traffic, entrants: list[Entrant], objective: list[Threshold], most: int) -> list[Sizing]:
    """Each round tries the next fleet of every policy at once."""
    sizings = {entrant.name: Sizing(entrant.name) for entrant in entrants}
    with worker_pool() as workers:
        while resized := [
            replace(entrant, scenario=replace(entrant.scenario, endpoints=size))
            for entrant in entrants
            if (size := sizings[entrant.name].next_size(traffic.source.endpoints, most))
        ]:
            runs = run_all(workers, traffic, [(entrant, traffic.loads[0]) for entrant in resized])
            for entrant in resized:
                own = [run for run in runs if run.name == entrant.name]
                if not all(run.score.requests for run in own):
                    raise ConfigError("no request falls in the scored window. Raise --load or --duration.")
                sizings[entrant.name].add(Trial.of(entrant.scenario.endpoints, own, objective))
    return list(sizings.values())
