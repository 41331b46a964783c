"""`python -m loadtest.compare`: real routers before simulated servers in real time, beside the simulator's figures."""

import shutil
import sys
from itertools import product
from typing import Annotated

import cyclopts

from epp.documents import ConfigError
from loadtest import peers
from loadtest.engine import PROFILES
from loadtest.load.plan import Plan
from loadtest.load.runner import measure
from loadtest.model_server.server import DEFAULT_MODEL
from loadtest.options import ABOVE_ZERO, DEFAULT_ENGINE, Traffic, require_extra
from loadtest.processes import exit_on_sigterm
from loadtest.report.model import Report, Run
from loadtest.report.output import Output
from loadtest.simulate import entrant_of, run_once
from loadtest.simulator import Scenario

# The policy that stands for each router in the simulator. Program scheduling has none.
_SIMULATED_AS = {"epp": "auto", "go-epp": "go-epp", "smg": "smg", "vllm-router": "vllm-router"}
# After the first token, servers send what they have this often. It spares the CPU, and moves no scored time.
_FLUSH_MS = 250


def compare(
    *routers: str,
    endpoints: Annotated[int | None, ABOVE_ZERO] = None,
    engine: str = DEFAULT_ENGINE,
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
        8b-h100 or 70b-4xa100.
    """
    require_extra("locust", "The comparison")
    output.check()
    if engine not in PROFILES:
        raise ConfigError(f"--engine must be one of: {', '.join(PROFILES)}.")
    # Locust asks for usage, to count cache hits, so the routers see it too.
    scenario = Scenario(endpoints or traffic.source.endpoints, PROFILES[engine], usage_in_streams=True)
    chosen = [_parse(written) for written in routers or ["epp"]]
    runs: list[Run] = []
    try:
        for load, seed, (name, program) in product(traffic.loads, traffic.seed, chosen):
            label = program if name == "epp" and program else name
            if name in _SIMULATED_AS:
                twin = entrant_of(_SIMULATED_AS.get(label, label), scenario)
                [strategy] = twin.variants.values()
                runs.append(run_once(traffic, f"{label} (simulated)", twin.scenario, strategy, load, seed))
            plan = Plan(model=DEFAULT_MODEL, hide_lengths=True, session_ids=name == "vllm-router-programs")
            with (
                peers.model_servers(scenario.endpoints, f"--profile={engine}", f"--flush-ms={_FLUSH_MS}") as addresses,
                peers.router(name, program, addresses, scenario.profile.kv_cache_tokens) as router,
            ):
                runs.extend(measure(label, router.url, plan.of(traffic, load, seed), scenario.profile, traffic.warm_up))
    finally:
        if any(run.origin == "measured" for run in runs):
            setup = f"{scenario.endpoints} x {engine}, simulated; rows not marked simulated ran in real time"
            output.deliver(Report.of(traffic.source, setup, runs))


def _parse(written: str) -> tuple[str, str]:
    name, _, program = written.partition("=")
    if name not in peers.ROUTERS:
        raise ConfigError(f"{name}: no such router. Use one of: {', '.join(peers.ROUTERS)}.")
    if name != "epp" and not shutil.which(program):
        raise ConfigError(f"{written}: no such program. Write it like {name}=PATH.")
    if name == "go-epp":
        peers.check_go_epp_is_confined()
    return name, program


if __name__ == "__main__":
    exit_on_sigterm()
    try:
        cyclopts.run(compare)
    except ConfigError as error:
        sys.exit(f"compare: {error}")
