"""`python -m loadtest.compare`: real routers before simulated servers or real vLLM, beside the simulator's figures."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from msgspec import structs

from epp.common.errors import ConfigError
from epp.config.documents import read_file
from loadtest.arguments import ABOVE_ZERO, require_extra, run_module
from loadtest.cli.simulate import Entrant, entrant_of, run_once
from loadtest.engine.profile_files import DEFAULT_ENGINE, read_profile
from loadtest.harness import peers
from loadtest.harness.processes import exit_on_sigterm
from loadtest.load.plan import Plan
from loadtest.load.runner import measure
from loadtest.model_server.server import DEFAULT_MODEL
from loadtest.report.model import Run
from loadtest.report.output import Output
from loadtest.simulation.scenario import Scenario
from loadtest.timed_vllm.install import Installation
from loadtest.timed_vllm.servers import context_window, timed_vllm
from loadtest.workloads.model import STATED_MAX_TOKENS
from loadtest.workloads.synthetic import MAX_CONTEXT_TOKENS
from loadtest.workloads.traffic import Traffic

# The policy that stands for each router in the simulator. Program scheduling has none.
_SIMULATED_AS = {"epp": "auto", "go-epp": "go-epp", "smg": "smg", "vllm-router": "vllm-router"}
# After the first token, servers send what they have this often. It spares the CPU, and moves no scored time.
_FLUSH_MS = 250
_MAX_LOST_FRACTION = 0.01  # Of a run's time. If vLLM falls further behind its profile, the report warns.


class _Rival(NamedTuple):
    name: str
    program: str
    label: str
    twin: Entrant | None  # Its stand-in in the simulator.
    model: str = DEFAULT_MODEL


def compare(
    *routers: str,
    endpoints: Annotated[int | None, ABOVE_ZERO] = None,
    engine: str = DEFAULT_ENGINE,
    servers: Literal["simulated", "vllm"] = "simulated",
    traffic: Traffic = Traffic(),  # noqa: B008
    output: Output = Output(),  # noqa: B008
) -> None:
    """Run a workload through each router in turn, with fresh servers for each.

    Parameters
    ----------
    routers
        epp, epp=CONFIG_FILE, go-epp=BINARY, smg=BINARY, vllm-router=BINARY or vllm-router-programs=BINARY.
    endpoints
        How many model servers.
    engine
        8b-h100, 70b-4xa100, or a YAML file of your own constants.
    servers
        vllm is real vLLM with no GPU, at the pace of --engine. Install it with python -m loadtest.timed_vllm.install.
    """
    require_extra("locust", "The comparison")
    profile = read_profile(engine)
    # Locust asks for usage, to count cache hits, so the routers see it too.
    scenario = Scenario(endpoints or traffic.source.endpoints, profile, usage_in_streams=True)
    rivals = [_rival(written, scenario) for written in routers or ["epp"]]
    traffic.build(traffic.loads[-1], traffic.seed[0])  # Whatever is wrong with it shows before anything starts.
    kind = "real vLLM with a timed forward pass" if servers == "vllm" else "simulated"
    described = ", ".join([f"{scenario.endpoints} x {engine}", kind, *traffic.describe()])
    setup = f"{described}; rows not marked simulated ran in real time"
    # A reply's length is hidden behind a large `max_tokens`, which vLLM refuses if it could pass the context window.
    hide_lengths = servers == "simulated" or context_window(profile) >= MAX_CONTEXT_TOKENS + STATED_MAX_TOKENS
    exit_on_sigterm()
    with output.reporting(traffic.source, setup) as runs:
        for load, seed, rival in product(traffic.loads, traffic.seeds, rivals):
            plan = Plan(model=rival.model, hide_lengths=hide_lengths, session_ids=rival.name == "vllm-router-programs")
            if servers == "vllm":
                fleet = _vllm_servers(scenario, rival.model, runs)
            else:
                flags = f"--model={rival.model}", f"--engine={engine}", f"--flush-ms={_FLUSH_MS}"
                fleet = peers.model_servers(scenario.endpoints, *flags)
            with (
                fleet as addresses,
                peers.router(rival.name, rival.program, addresses, profile.kv_cache_tokens, rival.model) as router,
            ):
                if twin := rival.twin:
                    [strategy] = twin.variants.values()
                    runs.append(run_once(traffic, f"{rival.label} (simulated)", twin.scenario, strategy, load, seed))
                for run in measure(router.url, plan.playing(traffic, load, seed), profile, traffic.warm_up):
                    runs.append(structs.replace(run, name=rival.label))


@contextmanager
def _vllm_servers(scenario: Scenario, model: str, runs: list[Run]) -> Iterator[list[str]]:
    """Yields their addresses. If they fall behind the profile, the last of `runs` gets a warning."""
    with timed_vllm(Installation.in_user_cache(), [0] * scenario.endpoints, scenario.profile, model) as fleet:
        yield fleet.addresses
        if (lost_s := fleet.lost_s()) > _MAX_LOST_FRACTION * runs[-1].score.until_s:
            warning = f"this machine was the limit: the mean vLLM server fell {lost_s:.1f} s behind its profile."
            runs[-1].warnings.append(f"{warning} Use fewer --endpoints, or more cores.")


def _rival(written: str, scenario: Scenario) -> _Rival:
    name, _, program = written.partition("=")
    if name not in peers.ROUTERS:
        raise ConfigError(f"{name}: no such router. Use one of: {', '.join(peers.ROUTERS)}.")
    if name == "epp" and program:
        read_file(Path(program))  # The simulator would take a policy's name too.
        twin = entrant_of(program, scenario)
        models = twin.variants[program].settings.models
        return _Rival(name, program, program, twin, models[0] if models else DEFAULT_MODEL)
    if name != "epp" and not shutil.which(program):
        raise ConfigError(f"{written}: no such program. Write it like {name}=PATH.")
    if name == "go-epp":
        peers.check_go_epp_is_confined()
    return _Rival(name, program, name, entrant_of(_SIMULATED_AS[name], scenario) if name in _SIMULATED_AS else None)


if __name__ == "__main__":
    run_module("loadtest.compare", compare)
