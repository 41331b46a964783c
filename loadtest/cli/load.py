"""`epp load`: a workload against a real gateway, model server or picker."""

import os
import sys
from contextlib import nullcontext, suppress
from itertools import product
from typing import Annotated

from epp.common.errors import ConfigError
from epp.config.options import LOOPBACK
from loadtest.arguments import ABOVE_ZERO, require_extra
from loadtest.engine.profile_files import DEFAULT_ENGINE, read_profile
from loadtest.harness.processes import exit_on_sigterm
from loadtest.load.plan import Plan
from loadtest.load.runner import Swarm, measure, worker_command
from loadtest.load.target import check_target
from loadtest.report.output import Output
from loadtest.workloads.traffic import Traffic


def load(
    url: str = f"http://{LOOPBACK}:8080",
    /,
    *,
    model: str = "",
    session_ids: bool = False,
    hide_lengths: bool = False,
    engine: str = DEFAULT_ENGINE,
    request_timeout: Annotated[float, ABOVE_ZERO] = Plan().request_timeout,
    join: str | None = None,
    traffic: Traffic = Traffic(),  # noqa: B008
    swarm: Swarm = Swarm(),  # noqa: B008
    output: Output = Output(),  # noqa: B008
) -> None:
    """Send a workload to a gateway, with Locust.

    Parameters
    ----------
    url
        An OpenAI-compatible server, or grpc://HOST:PORT for a picker's ext-proc port without TLS. An API key is taken
        from EPP_API_KEY.
    model
        Default: the first that the server lists.
    session_ids
        Name each conversation in an x-session-id header.
    hide_lengths
        Put a reply's length in min_tokens, where no router looks, instead of max_tokens. For simulated servers.
    engine
        The engine whose prefill time decides which requests are good: 8b-h100, 70b-4xa100 or a YAML file.
    request_timeout
        Seconds after which a request fails, with all of its retries.
    join
        Be a worker of the `epp load` that listens at this HOST:PORT.
    """
    require_extra("locust", "`epp load`")
    if join:
        os.execv(sys.executable, worker_command(join))
    check_target(url)
    profile = read_profile(engine)
    loads = traffic.loads
    traffic.build(loads[-1], traffic.seed[0])  # Whatever is wrong with it shows before anything is sent.
    if (swarm.web or swarm.remote_workers) and len(loads) * len(traffic.seeds) > 1:
        raise ConfigError("--web and --remote-workers take one --load and one --seed.")
    if swarm.web:
        print(f"Locust's page: http://{LOOPBACK}:{swarm.web}", file=sys.stderr)
    asked = Plan(model=model, session_ids=session_ids, hide_lengths=hide_lengths, request_timeout=request_timeout)
    setup = ", ".join([url, f"judged by the prefill time of {engine}", *traffic.describe()])
    exit_on_sigterm()
    with (
        output.reporting(traffic.source, setup) as runs,
        suppress(KeyboardInterrupt) if swarm.web else nullcontext(),  # With the page, Ctrl-C is the usual end.
    ):
        for amount, seed in product(loads, traffic.seeds):
            runs.extend(measure(url, asked.playing(traffic, amount, seed), profile, traffic.warm_up, swarm))
    if not any(run.ttft_percentiles_s for run in runs):
        raise ConfigError("no request in the scored window was answered.")
