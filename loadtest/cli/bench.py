"""`epp bench`."""

import json
import random
import resource
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import App, Parameter, validators
from rich import box
from rich.console import Console
from rich.table import Table

from epp.common.errors import ConfigError
from loadtest.bench.behind_envoy import run_case
from loadtest.bench.cases import CASES, HEADLINE
from loadtest.bench.in_process import COMPARISONS, compare
from loadtest.bench.measures import Figures
from loadtest.bench.pauses.events import Events
from loadtest.bench.pauses.site import Sizes, model_servers, running
from loadtest.harness.processes import exit_on_sigterm

Results = Mapping[str, Figures | str]
Switch = Annotated[bool, Parameter(negative=())]
Program = Annotated[Path | None, Parameter(validator=validators.Path(exists=True, dir_okay=False))]
_SPARE_FILES = 400

app = App(name="bench", help="Measure the picker's CPU and latency.")


@app.default
def behind_envoy(
    *cases: str,
    go_epp: Program = None,
    smg: Program = None,
    vllm_router: Program = None,
    grpcio: Switch = False,
    seconds: Annotated[float, Parameter(validator=validators.Number(gte=0.5, lte=3600))] = 4,
    seed: int | None = None,
    json_file: Annotated[Path | None, Parameter(name="--json")] = None,
) -> None:
    """Measure the picker behind real Envoy, and any peers, in turn, in one run.

    Parameters
    ----------
    cases
        Names of cases, or `all`. Default: the headline ones.
    go_epp
        The Go EPP's binary.
    smg
        The `smg` command.
    vllm_router
        The `vllm-router` command.
    grpcio
        Also measure our grpcio transport.
    seconds
        How long each figure is measured for.
    seed
        Of the request bodies. Default: a new one each run.
    json_file
        Also write the figures here.
    """
    names = list(CASES if cases == ("all",) else cases or HEADLINE)
    if unknown := [name for name in names if name not in CASES]:
        raise ConfigError(f"there is no case {unknown[0]!r}. Use `all`, or some of: {', '.join(CASES)}.")
    given = {"go-epp": go_epp, "smg": smg, "vllm-router": vllm_router}
    programs = {"epp": ""} | ({"epp-grpcio": ""} if grpcio else {})
    programs |= {name: str(path.absolute()) for name, path in given.items() if path}
    # Each stream holds two sockets here, and two in the proxy.
    most_clients = (_raise_open_file_limit() - _SPARE_FILES) // 2
    exit_on_sigterm()
    seed = random.randrange(10**6) if seed is None else seed
    results = {}
    for name in names:
        case = CASES[name]
        if case.clients > most_clients:
            name, case = f"{name}, cut to {most_clients} by ulimit -n", replace(case, clients=most_clients)
        results[name] = _with_ratios(uvloop.run(run_case(case, programs, seconds, seed)))
        _show(name, results[name])
        if json_file:
            json_file.write_text(json.dumps({"seed": seed, "cases": results}, indent=1))
    if any(isinstance(subjects["epp"], str) for subjects in results.values()):
        raise SystemExit(1)


@app.command
def features(*, seed: int | None = None) -> None:
    """Measure, in process, what size, hashing, keys, waiting, rewrites and capture add to a request."""
    seed = random.randrange(10**6) if seed is None else seed
    _show("In process", {name: uvloop.run(compare(*setups, seed)) for name, setups in COMPARISONS.items()})


@app.command
def pauses(
    *, scale: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=4))] = 1, seed: int | None = None
) -> None:
    """Measure how long each event in a large picker keeps every stream waiting.

    Parameters
    ----------
    scale
        Of 1,000 endpoints, 100 pools, 30,000 keys, 3,000 tenants, 2,000 models, 20,000 waiting requests
        and full tables.
    seed
        Of the requests. Default: a new one each run.
    """
    sizes = Sizes().times(scale)

    async def measure(addresses: list[str]) -> Results:
        async with running(sizes, addresses) as site:
            events = Events(site, random.randrange(10**6) if seed is None else seed)
            return {name: figures async for name, figures in events.measured()}

    _raise_open_file_limit()
    with model_servers(sizes) as addresses:
        _show("The longest pause, in CPU time", uvloop.run(measure(addresses)))


def _raise_open_file_limit() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard, 65_536) if hard > 0 else 65_536
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _with_ratios(results: Results) -> Results:
    go = results.get("go-epp")
    for figures in results.values():
        if isinstance(figures, dict) and figures.get("envoy_cpu_us"):
            figures["times_envoy"] = figures["cpu_us"] / figures["envoy_cpu_us"]
            if isinstance(go, dict) and go["cpu_us"]:
                figures["times_go_epp"] = figures["cpu_us"] / go["cpu_us"]
    return results


def _show(title: str, results: Results) -> None:
    measured = {name: figures for name, figures in results.items() if isinstance(figures, dict)}
    columns = list(dict.fromkeys(key for figures in measured.values() for key in figures))
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", min_width=len(title))
    table.add_column(no_wrap=True)
    for column in columns:
        table.add_column(column.replace("_us", " µs").replace("_", " "), justify="right")
    for name, figures in measured.items():
        table.add_row(name, *(_number(figures[column]) if column in figures else "" for column in columns))
    Console().print(table)
    for name in results.keys() - measured.keys():
        print(f"  {name} {results[name]}")


def _number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
